"""The other studies run, at their quick scale, in test_notebooks.py."""

import contextlib
import re
import sqlite3

import numpy as np
import pandas as pd
import pytest

import tffdp
from tffdp.cli import main
from tffdp.privacy.display import format_epsilon
from tffdp.tools.studies import client_level, cross_silo, report, running, scaffold, schedules
from tffdp.tools.studies.baselines import low_pass
from tffdp.tools.studies.scaffold import paper_bound
from tffdp.tools.studies.schedules import PUBLISHED


def unpadded(markdown):
    return re.sub(" +", " ", markdown)


@pytest.mark.exhaustive
def test_the_schedules_study(tmp_path, capsys):
    arguments = ["reproduce", "schedules", "--data", "digits", "--scale", "quick"]
    arguments += ["--out", str(tmp_path)]
    assert main(arguments) == 0
    top = {path.name for path in tmp_path.iterdir()}
    assert top == {"published", "equal-epsilon", "plots", "report.md"}
    assert {path.name for path in (tmp_path / "published").iterdir()} == set(PUBLISHED)
    assert {path.name for path in (tmp_path / "equal-epsilon").iterdir()} == set(tffdp.SCHEDULES)

    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "these are not EMNIST results" in text and str(tmp_path) not in text
    assert text in capsys.readouterr().out
    for schedule, (rounds, *_) in PUBLISHED.items():
        run = tffdp.load_run(tmp_path / "published" / schedule)
        assert (run.plan.schedule, run.plan.noise_multiplier) == (schedule, 0.95)
        assert (run.plan.rounds, run.record["rounds"], run.record["seed"]) == (15, rounds // 10, 0)
        assert f"| {schedule} | {rounds // 10} | {format_epsilon(run.epsilon, 3)} |" in unpadded(
            text
        )
    for schedule in tffdp.SCHEDULES:
        run = tffdp.load_run(tmp_path / "equal-epsilon" / schedule / "seed0")
        assert (run.plan.schedule, run.epsilon) == (schedule, pytest.approx(2.99, abs=0.01))
    assert (tmp_path / "plots" / "equal-epsilon" / "overview.png").is_file()


@pytest.fixture
def database(tmp_path):
    """In TFF's format. Writer k has 3 training and k + 1 test images, all of the label k."""
    import tensorflow as tf

    examples, sizes = [], []
    for writer in range(8):
        image = tf.train.Example()
        image.features.feature["pixels"].float_list.value.extend([writer / 255] * 784)
        image.features.feature["label"].int64_list.value.append(writer)
        for split, count in [("digits_only_train", 3), ("digits_only_test", writer + 1)]:
            examples += [(split, f"f000{writer}_01", image.SerializeToString())] * count
            sizes.append((f"f000{writer}_01", split, count))
    path = tmp_path / "writers.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto);"
            "CREATE TABLE client_metadata (client_id, split_name, num_examples);"
        )
        connection.executemany("INSERT INTO examples VALUES (?, ?, ?)", examples)
        connection.executemany("INSERT INTO client_metadata VALUES (?, ?, ?)", sizes)
    return str(path)


@pytest.mark.parametrize(("wanted", "taken"), [(5, 5), (8, 8), (20, 8)])
def test_a_database_gives_its_chosen_writers_and_only_their_test_images(
    database, wanted, taken, monkeypatch
):
    monkeypatch.setattr(schedules, "TFF_EDITION", schedules.Counts(wanted, 1000, 100))
    available = tffdp.load(database)
    data = schedules.as_many_writers_as_tff(database, available)
    writers = [int(client[1:5]) for client in {*data.train.ids, *data.validation.ids}]
    assert len(writers) == taken
    assert sorted(data.test[0][1]) == [k for k in sorted(writers) for _ in range(k + 1)]

    text = unpadded("\n".join(schedules.about_the_data(data, available)))
    assert f"| This study | {taken} | {3 * taken} | {sum(writers) + taken} |" in text
    assert f"| TFF's edition | {wanted} | 1,000 | 100 |" in text
    assert ("| The whole file | 8 | 24 | 36 |" in text) == (taken == 5)
    assert ("The file has 8 writers. The study takes 5" in text) == (taken == 5)
    assert "writers.sqlite stands in" in text and database not in text


def test_the_published_runs_are_averaged_over_seeds(tmp_path, monkeypatch):
    monkeypatch.setitem(schedules.SEEDS, "quick", 3)
    monkeypatch.setattr(schedules, "PUBLISHED", {"flat": PUBLISHED["flat"]._replace(rounds=20)})
    monkeypatch.setattr(tffdp, "SCHEDULES", ("flat",))
    monkeypatch.setattr(tffdp.Comparison, "save", lambda *_: None)  # the plots take the longest
    x = np.random.default_rng(0).normal(size=(1000, 3))
    np.savez(
        tmp_path / "own.npz", x=x, y=(x[:, 0] > 0).astype(int), client_ids=np.arange(1000) // 5
    )
    out = tmp_path / "out"
    text = tffdp.reproduce("schedules", data=str(tmp_path / "own.npz"), scale="quick", out=out)

    runs = [tffdp.load_run(file.parent) for file in out.glob("published*/**/run.json")]
    assert sorted(run.record["seed"] for run in runs) == [0, 1, 2]
    losses = [run.test_loss for run in runs]
    assert f"| {np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f} | 0.5950 |" in unpadded(text)
    for written in [text, *(file.read_text("utf-8") for file in out.rglob("run.json"))]:
        assert str(tmp_path) not in written


def test_a_table_rounds_epsilon_up_and_says_why_it_is_conditional():
    runs = pd.DataFrame({"case": [*"aab"], "epsilon_spent": [1.0, 1.2301, 2.0]})
    runs["conditions"] = ["ε is conditional: the means."] * 2 + [None]
    rows = [[case, report.epsilon(each), None] for case, each in report.by_case(runs).items()]
    lines = unpadded(report.table(["Run", "ε", "Published"], rows, runs)).splitlines()
    assert lines[2:] == [r"| a | 1.24\* |", "| b | 2.00 |", "", r"\* ε is conditional: the means."]

    figure = report.curves(runs.assign(round=1, epsilon=1.0), {"epsilon": "ε"}, title="")
    assert "ε is conditional" in figure.legends[0].get_title().get_text()


def test_a_failed_run_leaves_no_report(tmp_path, capsys):
    (tmp_path / "published").mkdir()
    for schedule in PUBLISHED:
        (tmp_path / "published" / schedule).write_text("in the way")
    arguments = ["reproduce", "schedules", "--data", "digits", "--scale", "quick"]
    assert main([*arguments, "--out", str(tmp_path)]) == 2
    assert "flat failed: Cannot write" in capsys.readouterr().err
    assert not (tmp_path / "report.md").exists()


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ("scafold", {}, "Did you mean 'scaffold'"),
        ("baselines", {"scale": "huge"}, "Unknown scale"),
        ("client-level", {"engine": "slow"}, "Unknown engine"),
        ("baselines", {"data": "breast-cancer"}, "is for images"),
        *[
            (study, {"engine": "tff"}, "tff engine does not support unit example")
            for study in ("scaffold", "cross-silo", "baselines")
        ],
    ],
)
def test_a_mistake_is_refused_before_any_work(study, options, message, tmp_path):
    with pytest.raises(tffdp.UsageError, match=message):
        tffdp.reproduce(study, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.exhaustive
def test_the_tff_engine_takes_the_client_level_runs(tmp_path):
    requests = client_level.requests("digits", client_level.SCALES["quick"], "tff")
    running.check_all(tmp_path, requests, "quick")
    assert [name for name, each in requests.items() if each["engine"] != "tff"] == ["updates"]


def test_a_run_in_the_way_of_a_later_sweep_stops_the_first(tmp_path):
    request = {"data": "digits", "model": "logistic", "noise": 2, "rounds": 1}
    running.run_one(tmp_path / "second", request)
    with pytest.raises(tffdp.UsageError, match="second"):
        running.run_all(tmp_path, {"first": request, "second": request | {"noise": 3}}, "quick")
    assert not (tmp_path / "first").exists()


def test_the_papers_scale_estimates_what_is_left(tmp_path, capsys):
    short = {"data": "digits", "model": "logistic", "noise": 2, "rounds": 1}
    long = short | {"rounds": 1000, "local_steps": 10**6, "seeds": [0, 1]}
    running.run_one(tmp_path / "short", short)
    running.check_all(tmp_path, {"short": short}, "paper")
    assert "left" not in capsys.readouterr().err
    running.check_all(tmp_path, {"short": short, "long": long}, "paper")
    assert re.match(r"2 runs are left: about [\d,]+ (hours|days) of", capsys.readouterr().err)
    assert not (tmp_path / "long").exists()


@pytest.mark.parametrize(
    ("users", "records", "sigma", "expected"),
    [(100, 4000, 60, 12.907), (40, 2000, 30, 11.364), (100, 4000, 1e6, 12.900)],
)
def test_the_bound_of_noble_and_others(users, records, sigma, expected):
    bound = paper_bound(users=users, records=records, sigma=sigma, rounds=400, steps=50)
    assert bound == pytest.approx(expected, abs=0.02)


def test_an_even_split_spends_its_share_in_one_round_and_far_less_than_all_in_thirty():
    work = {"unit": "example", "batch_size": 128, "delta": 1 / 120_000}
    noise = cross_silo.even_split_noise([6000], 10, work | {"rounds": 30})
    work |= {"client_sizes": 6000, "local_steps": 47}
    plan = tffdp.Plan(clients=1, cohort=1, noise_multiplier=noise, rounds=30, **work)
    assert plan.epsilon(1) == pytest.approx(10 / 30, rel=1e-3)
    assert plan.epsilon() < 2


def test_merging_keeps_each_client_whole():
    data = tffdp.load("digits", clients=5)
    silos = running.merge_clients(data, [[0, 3], [1]])
    assert len(silos.train) == 2
    assert {*silos.train.rows_of(0)} == {*data.train.rows_of(0), *data.train.rows_of(3)}
    assert {*silos.train.rows_of(1)} == {*data.train.rows_of(1)}


@pytest.mark.parametrize("shape", [(28, 28), (12, 20, 3)])
def test_the_low_pass_filter_keeps_what_is_smooth_and_drops_most_noise(shape):
    noise = np.random.default_rng(0).normal(size=(np.prod(shape), 200))
    wave = np.cos(np.pi * (np.indices(shape)[1].reshape(-1, 1) + 0.5) * 8 / shape[1])
    bias = np.arange(200.0)
    np.testing.assert_allclose(low_pass([wave], shape=shape, keep=9)[0], wave, atol=1e-5)
    kernel, same = low_pass([noise, bias], shape=shape, keep=9)
    assert kernel.var() == pytest.approx(81 / (shape[0] * shape[1]), rel=0.05)
    assert same is bias


def test_the_grid_of_rates_widens_until_the_best_is_inside(tmp_path):
    scale = scaffold.SCALES["quick"]._replace(rates=(0.003,), tuning=(1, 25, 1))
    options = {"clients": 5, "examples_per_client": 250, "partition": "iid"}
    problem = scaffold.Problem("logistic", "iid", "linear", 1, True, "digits", options)
    data = tffdp.load("digits", **options, unit="example", val_fraction=0)
    rates = dict.fromkeys(scaffold.ALGORITHMS, 1.0)
    request = scaffold.requests(problem, data, scale, rates)["tuning"]
    sweep, chosen = scaffold.tune(tmp_path, problem, request, scale)
    for name, rate in chosen.items():
        tried = sweep.runs[sweep.runs.case.str.startswith(name)].set_index("case").val_loss
        assert tried.idxmin() == f"{name}, K=1, rate={rate:g}"
        assert rate > 0.01 and 0 < tried.argmin() < len(tried) - 1


def test_the_main_scale_has_the_papers_own_work():
    silos = cross_silo.request("images", "digits", cross_silo.SCALES["main"])
    paper = cross_silo.request("images", "digits", cross_silo.SCALES["paper"])
    by_name = {case["name"]: case | {"data": None} for case in paper["cases"]}
    assert all(case | {"data": None} == by_name[case["name"]] for case in silos["cases"])
    assert [case.get("model") for case in silos["cases"]] == ["cnn", "cnn", "cnn", None]

    sweeps = client_level.requests("digits", client_level.SCALES["main"], "fast")
    for name, rounds in {"no-privacy": 380, "k100": 11, "k1000": 54}.items():
        case = sweeps[name]["cases"][0]
        assert (case["rounds"], case["local_steps"], case["batch_size"]) == (rounds, 40, 60)
