import gzip
from pathlib import Path
from types import SimpleNamespace

import pytest

from tffdp import compare
from tffdp.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def names(*paths, **options):
    return compare(*paths, **options).table.run.tolist()


def groups(*paths, **options):
    return compare(*paths, **options).table.group.tolist()


def test_a_folder_is_searched_for_runs_and_bare_logs(write, write_run):
    write_run("runs/deep/er/run10")
    write_run("runs/deep/er/run2")
    write("runs/mine.csv")
    write("runs/.ipynb_checkpoints/mine-checkpoint.csv")
    compare("runs").save("runs", kinds=[])
    assert names("runs") == ["run2", "run10", "mine"]


def test_every_file_that_gives_no_run_is_named_and_hides_no_other(log, write, write_run):
    packed = gzip.compress(log.replace(",", "\t").encode())
    Path(write("runs/sound.tsv.gz")).write_bytes(packed)
    write_run("runs/done")
    write_run("runs/damaged", epsilon="three")
    Path(write_run("runs/lost"), "metrics.csv").unlink()
    write("runs/bad_cell.csv", log.replace("0.55", "high"))
    write_run("runs/short", rounds=66)
    write("runs/patients.csv", "age,label\n30,1\n")
    write("runs/twice.csv", log + log)
    Path("runs/utf16.csv").write_text(log, encoding="utf-16")
    passed_over = ["damaged/run.json", "lost/metrics.csv", "bad_cell.csv", "short/metrics.csv"]
    passed_over += ["patients.csv", "twice.csv", "utf16.csv"]

    with pytest.warns(UserWarning) as caught:
        comparison = compare("runs")
    assert comparison.table.run.tolist() == ["done", "sound"] and len(caught) == len(passed_over)
    warned = " ".join(str(each.message) for each in caught)
    for text in warned, str(comparison), comparison.to_markdown(), comparison.to_latex():
        assert [name for name in passed_over if f"runs/{name}" not in text] == []


def test_a_broken_log_that_is_named_hides_no_other_either(log, write):
    with pytest.warns(UserWarning, match=r"b.csv.*line 5"):
        assert names(write("a.csv"), write("b.csv", log.replace("0.55", "x"))) == ["a"]


def test_a_run_may_be_called_like_a_group(seeds, write_run):
    write_run("runs/cosine", experiment="another")
    assert groups(seeds) == ["cosine", *["cosine/seed0"] * 3, "flat"]


def test_a_run_may_be_called_reference(write_run):
    write_run("runs/reference")
    assert names("runs") == ["reference"]


def test_a_group_of_runs_with_other_names_says_so(write_run):
    comparison = compare(write_run("monday", experiment="x"), write_run("friday", experiment="x"))
    assert "group monday holds runs that differ only in seed: monday, friday." in str(comparison)


def test_reference_runs_are_compared_only_when_named(write_run):
    write_run("runs/reference/flat")
    with pytest.raises(UsageError, match="runs/reference must be named"):
        compare("runs")
    write_run("runs/mine")
    assert names("runs") == names(".") == ["mine"]
    assert names("runs", "runs/reference") == ["mine", "flat"]


def test_runs_paths_and_lists_keep_their_order_and_count_once(write, write_run):
    run = SimpleNamespace(path=Path(write_run("z")))
    assert names([run, write("a.csv")], "z/metrics.csv", Path("a.csv").resolve()) == ["z", "a"]


def test_decimals_in_names_are_in_order(write):
    ordered = ["lr=0.01/seed0", "lr=0.01/seed1", "lr=0.05/seed0", "lr=0.1/seed0", "lr=2/seed0"]
    for name in ordered:
        write(f"{name}.csv")
    assert names(".") == ordered


def test_equal_names_are_told_apart(write, write_run):
    assert names(write("x/a/log.csv"), write("x/b/log.csv")) == ["a/log", "b/log"]
    assert names(write_run("flat"), write("flat.csv")) == ["flat", "flat.csv"]


def test_seeds_of_one_experiment_are_a_group(seeds, write_run):
    assert names(seeds) == ["cosine/seed0", "cosine/seed1", "cosine/seed2", "flat"]
    assert groups(seeds) == ["cosine"] * 3 + ["flat"]
    assert groups(seeds, write_run("old/cosine")) == ["runs/cosine"] * 3 + ["flat", "old/cosine"]


def test_other_settings_or_a_repeated_seed_stay_out_of_the_group(seeds, write_run):
    write_run("runs/cosine/seed3", experiment="another", seed=3)
    write_run("runs/copy", experiment="cosine", seed=0)
    assert groups("runs/cosine", "runs/copy") == ["cosine"] * 3 + ["cosine/seed3", "copy"]


def test_an_unfinished_seed_stays_out_of_the_group(seeds, write_run):
    write_run("runs/cosine/seed3", experiment="cosine", seed=3, stop_reason=None)
    with pytest.warns(UserWarning, match="cosine/seed3.*not finished"):
        assert groups("runs/cosine") == ["cosine"] * 3 + ["cosine/seed3"]


def test_bare_logs_are_grouped_by_their_seed_suffix(write):
    files = [write(f"{name}.csv") for name in ["flat_seed0", "flat_seed1", "lr1", "lr2"]]
    assert groups(files) == ["flat", "flat", "lr1", "lr2"]


@pytest.mark.parametrize("labels", [{"cosine": "A", "flat": "B"}, ["A", "B"]])
def test_labels_rename_groups_and_their_runs(labels, seeds):
    assert names(seeds, labels=labels) == ["A/seed0", "A/seed1", "A/seed2", "B"]
    assert groups(seeds, labels=labels) == ["A", "A", "A", "B"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"cosin": "A"}, "No run is named 'cosin'. The names are: cosine, flat"),
        (["A"], "needs 2"),
        ({"cosine": "flat"}, "same name"),
    ],
)
def test_bad_labels_are_refused(labels, message, seeds):
    with pytest.raises(UsageError, match=message):
        compare(seeds, labels=labels)


def test_what_cannot_be_used_in_a_folder_is_left_out_with_a_warning(log, write, write_run):
    write_run("runs/done")
    write_run("runs/starting", log.splitlines(keepends=True)[0])
    write("runs/nothing.csv", "")
    with pytest.warns(UserWarning, match="starting.*some rows"), pytest.warns(match="nothing.csv"):
        assert names("runs") == ["done"]


def test_a_finished_run_that_lost_rows_is_not_averaged(seeds, log, write_run):
    write_run("runs/cosine/seed3", log.split("5,3.0")[0], experiment="cosine", seed=3, rounds=6)
    with pytest.warns(UserWarning, match="Left out runs/cosine/seed3.* 4 rounds"):
        cosine = compare("runs/cosine").over_seeds.iloc[0]
    assert (cosine.seeds, cosine.val_acc) == (3, pytest.approx(0.8))


@pytest.mark.parametrize("text", ['{"format": 1', "[]", '{"format": 99}', '{"epsilon": "three"}'])
def test_a_log_is_not_read_without_its_damaged_record(text, write):
    write("a/metrics.csv")
    write("a/run.json", text)
    with pytest.raises(UsageError, match=r"a/run\.json"):
        compare("a")


def test_a_record_that_links_to_nothing_is_not_passed_over(write):
    Path(write("a/metrics.csv")).with_name("run.json").symlink_to("gone")
    with pytest.raises(UsageError, match=r"Cannot read a/run\.json"):
        compare("a")


def test_links_back_to_a_folder_end_the_search(write):
    write("runs/a.csv")
    for name in "xy":
        Path("runs", name).symlink_to(".")
    assert names("runs") == ["a"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "No runs"),
        (["~nobody-at-all"], "all does not exist"),
        (["a" * 300], "does not exist"),
        ([3], "path is needed"),
        (["."], "No runs in"),
    ],
)
def test_bad_paths_are_refused(paths, message):
    with pytest.raises(UsageError, match=message):
        compare(*paths)
