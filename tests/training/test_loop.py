import json
import math

import filelock
import pytest

import tffdp
from tffdp import UsageError

QUICK = {"noise": 1, "cohort": 10, "rounds": 7, "model": "linear"}


def test_the_run_folder(train, digits):
    run = train(digits, schedule="cosine", seed=None, **QUICK)
    files = {path.name for path in run.path.glob("[!.]*")}
    assert files == {"metrics.csv", "run.json", "statement.md", "model.keras"}  # and no key
    metrics = run.metrics
    assert ",".join(metrics).startswith("round,epsilon,train_acc,train_loss,val_acc,val_loss,sigma")
    assert metrics["round"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert metrics.dropna(subset="val_acc")["round"].tolist() == [5, 7]
    assert tuple(metrics.sigma) == run.plan.noise_multipliers
    assert tuple(metrics.epsilon) == run.plan.epsilons
    expected = {"format": 2, "data": "digits", "unit": "client", "clients": 54, "cohort": 10}
    expected |= {
        "rounds": 7,
        "stop_reason": "completed",
        "seed": None,
        "epsilon": metrics.epsilon[6],
    }
    assert expected.items() <= tffdp.load_run(run.path).record.items()


def test_an_infinite_epsilon_is_null_in_strict_json(train, digits):
    run = train(digits, **(QUICK | {"noise": 0}))
    record = json.loads((run.path / "run.json").read_text(), parse_constant=pytest.fail)
    assert record["epsilon"] is None and run.epsilon == run.metrics.epsilon[0] == math.inf


def test_it_stops_before_the_budget_is_passed(train, digits):
    run = train(digits, max_epsilon=4, **QUICK)
    done = run.record["rounds"]
    assert run.epsilon == run.plan.epsilon(done) <= 4 < run.plan.epsilon(done + 1)
    assert run.record["stop_reason"] == "max_epsilon" and len(run.metrics) == done


def test_a_stop_fixed_beforehand_is_charged_its_own_rounds(train, digits):
    run = train(digits, stop_after=3, **QUICK)
    assert (run.epsilon, run.record["stop_reason"]) == (run.plan.epsilon(3), "stop_after")


def test_a_stop_on_results_is_charged_the_whole_plan(train, digits):
    run = train(digits, patience=2, eval_every=1, server_lr=0, **QUICK)
    assert (run.record["rounds"], run.record["stop_reason"]) == (3, "patience")
    assert run.epsilon == run.plan.epsilon() > run.metrics.epsilon.max()
    assert "3 of 7 rounds" in run.statement()


def test_a_protected_clients_rows_never_decide_the_stop(train):
    with pytest.raises(UsageError, match="protected clients"):
        train("digits", clients=20, patience=2, **QUICK)


def test_a_run_that_diverges_says_so(train, digits):
    with pytest.warns(UserWarning, match="diverged"):
        run = train(digits, server_lr=1e38, clip=1e3, **QUICK)
    assert run.record["stop_reason"] == "diverged" and run.epsilon == run.plan.epsilon()


def test_a_callback_and_test_scores_add_columns(train, digits):
    run = train(digits, callback=lambda t, model: {"twice": 2 * t}, log_test=True, **QUICK)
    assert run.metrics.twice.tolist() == [2, 4, 6, 8, 10, 12, 14]
    assert run.metrics.test_acc.iloc[-1] == run.test_acc
    assert not run.metrics.filter(like="nonprivate").size


def test_the_same_call_reloads_and_another_is_refused(train, digits, tmp_path):
    out = tmp_path / "run"
    train(digits, out=out, **QUICK)
    (out / "notes.txt").write_text("mine")
    written = (out / "metrics.csv").stat().st_mtime_ns
    train(digits, out=out, **QUICK)
    for data, change, cause in [
        (digits, {"client_lr": 0.5}, "client_lr is 0.01 there and 0.5 here"),
        (digits, {"rounds": 8}, "rounds is 7 there and 8 here"),
        (tffdp.load("digits", clients=60, split_seed=1), {}, "data_fingerprint"),
    ]:
        with pytest.raises(UsageError, match=cause):
            train(data, out=out, **(QUICK | change))
    assert (out / "metrics.csv").stat().st_mtime_ns == written
    assert len(train(digits, out=out, overwrite=True, **(QUICK | {"rounds": 2})).metrics) == 2
    assert (out / "notes.txt").read_text() == "mine"


def test_other_peoples_files_and_other_processes_are_respected(train, digits, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="Another process"):
        train(digits, out=tmp_path, **QUICK)
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(UsageError, match="already holds"):
        train(digits, out=tmp_path, **QUICK)
    with pytest.raises(UsageError, match="Cannot write"):
        train(digits, out=tmp_path / "metrics.csv" / "run", **QUICK)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 3}, "not both"),
        ({"client_rl": 1}, "Did you mean 'client_lr'"),
        ({"noise_multiplier": 1}, r"Did you mean 'noise'[^:]*$"),
        ({"client_lr": math.nan}, "client_lr"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"model": "mpl"}, "Unknown model"),
        ({"cohort": 55}, "from 1 to 54"),
        ({"stop_after": 8}, "stop_after"),
        ({"max_epsilon": 0.1}, "first round alone"),
        ({"clients": 10}, "already loaded"),
        ({"recipe": "fastest"}, "Unknown recipe"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(train, digits, tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        train(digits, **(QUICK | options))
    assert not list(tmp_path.iterdir())


def test_repeated_examples_are_refused_at_example_level(train):
    repeated = tffdp.load("digits", clients=60, examples_per_client=50)
    with pytest.raises(UsageError, match="repeats examples"):
        train(repeated, unit="example", **QUICK)


def test_a_plan_must_match_the_data_and_the_options(train, digits):
    plan = tffdp.Plan(clients=60, cohort=5, noise_multiplier=1, rounds=2)
    with pytest.raises(UsageError, match="for 60 clients"):
        train(digits, plan)
    with pytest.raises(UsageError, match="already fixes noise"):
        train(digits, plan, noise=0)


def test_folders_are_named_from_the_settings_and_found_again(train, digits, tmp_path):
    def folder(**change):
        return train(digits, out=None, root=tmp_path, **QUICK | change).path

    assert folder() == folder() == folder(eval_every=5) != folder(eval_every=2)
    assert folder(seed=1).name == folder().name.replace("seed0", "seed1")
