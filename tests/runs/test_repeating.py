"""`like=`, and the command in a run's folder."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tffdp
from tffdp.cli import main
from tffdp.runs import repeating
from tffdp.runs.identity import identify
from tffdp.training.experiment import Request, resolve

STORED = Path(__file__).parents[1] / "stored"
OWN = runpy.run_path(str(STORED / "own_code.py"), run_name="own_code")
BEST = {"recipe": "best", "epsilon": 4, "rounds": 3, "model": "linear", "accountant": "rdp"}
pytestmark = pytest.mark.filterwarnings("ignore:.*first release", "ignore:.*its callback")


@pytest.fixture(scope="module")
def best(tmp_path_factory):
    out = tmp_path_factory.mktemp("best")
    return tffdp.train("digits", clients=60, seed=0, out=out, progress=False, **BEST)


def record_of(data, plan=None, **keywords):
    """What `train` would record, without training."""
    return identify(resolve(Request.of(data, plan, keywords))).record


def record_like(run, data=None, plan=None, **changes):
    data, plan, keywords = repeating.arguments(run, data, plan, changes)
    return record_of(data, plan, **keywords)


def older(run):
    """The run as a release that did not record the call would have left it."""
    return tffdp.Run(run.path, {key: value for key, value in run.record.items() if key != "given"})


def test_the_folder_alone_repeats_the_run_and_so_does_its_command(best, tmp_path):
    assert main(["train", "--like", str(best.path), "--out", str(tmp_path / "like")]) == 0
    assert main([*shlex.split(best.record["command"])[1:], "--out", str(tmp_path / "flags")]) == 0
    for name in ("like", "flags"):
        again = tffdp.load_run(tmp_path / name)
        assert again.record == best.record
        pd.testing.assert_frame_equal(again.metrics, best.metrics)


@pytest.mark.parametrize(
    "change",
    [
        {"epsilon": 1},
        {"rounds": 9},
        {"clients": 100},
        {"seed": None},
        {"model": "mlp"},
        {"recipe": "thesis", "clip": "adaptive"},
        {"local_epochs": 2},
        {"unit": "example", "clients": 3},
        {"mechanism": "tree"},
        {"trust": "local"},
        {"folds": 3, "fold": 1},
        {"data": "breast-cancer"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_gives_what_the_first_call_would_have_with_it(best, change):
    first_call = {"data": "digits", "clients": 60, "seed": 0, **BEST}
    assert record_like(best, **change) == record_of(**first_call | change)


def test_a_budget_is_never_taken_away(best):
    assert record_like(best, epsilon=None) == record_like(best)


def test_noise_replaces_the_budget_and_keeps_the_cohort_that_it_chose(train, digits):
    run = train(digits, epsilon=8, rounds=2, model="linear")
    twin = record_like(run, noise=0)
    assert (twin["noise_multiplier"], twin["cohort"]) == (0, run.plan.cohort)
    assert run.plan.cohort < len(digits.train)


def test_a_budget_makes_a_run_with_no_clip_private(train, digits):
    run = train(digits, noise=0, clip="none", rounds=2, model="linear")
    plan = tffdp.Plan(**record_like(run, epsilon=2)["plan"])
    assert plan.epsilon() == pytest.approx(2, rel=1e-3)


def test_an_older_folder_keeps_its_epsilon_and_gets_the_recipes_new_rates(best):
    assert record_like(older(best)) == record_like(best)
    assert record_like(older(best), epsilon=1) == record_like(best, epsilon=1)
    longer = record_like(older(best), rounds=30)
    assert tffdp.Plan(**longer["plan"]).epsilon() == pytest.approx(best.epsilon, rel=1e-3)
    assert longer["server_lr"] == record_like(best, rounds=30)["server_lr"]
    assert longer["server_lr"] < best.record["server_lr"]


@pytest.mark.parametrize("form", [lambda run: run, older], ids=["new", "older"])
def test_a_rate_that_was_given_stays(form, train, digits):
    run = train(digits, server_lr=0.123, **BEST)
    assert record_like(form(run), epsilon=1)["server_lr"] == 0.123


@pytest.mark.parametrize("has_plan", [True, False])
def test_epochs_at_example_level(has_plan, train):
    data = tffdp.load("digits", unit="example", clients=2, partition="dirichlet:1")
    planned = {"unit": "example", "epsilon": 5, "rounds": 2, "batch_size": 300, "local_epochs": 2}
    arguments = {"plan": tffdp.calibrate(data, **planned)} if has_plan else planned
    run = train(data, model="linear", **arguments)
    for form in (run, older(run)):
        assert record_like(form)["experiment"] == run.record["experiment"]
        longer = tffdp.Plan(**record_like(form, rounds=4)["plan"])
        assert longer.local_steps == run.plan.local_steps
        assert longer.epsilon() == pytest.approx(5, rel=1e-3)


def test_budgets_by_client_are_kept_or_asked_for(train):
    data = tffdp.load("digits", unit="example", clients=2)
    planned = {"unit": "example", "rounds": 1, "per_client_noise": True}
    planned |= {"epsilon": {"0": 1, "1": 3}}
    run = train(data, model="linear", **planned)
    assert record_like(run)["plan"] == run.record["plan"]
    assert "--epsilon" in run.record["command"]
    run = train(data, tffdp.calibrate(data, **planned), model="linear")
    assert record_like(run)["plan"] == run.record["plan"] and "--like" in run.record["command"]
    with pytest.raises(tffdp.UsageError, match="Give epsilon"):
        record_like(run, rounds=2)


@pytest.mark.parametrize("stored", sorted(STORED.glob("format*/*")), ids=lambda path: path.name)
def test_a_stored_run_is_found_again_from_its_folder(stored, tmp_path):
    (out,) = shutil.copytree(stored / "finished", tmp_path / "runs").iterdir()
    own = OWN["CALLS"][stored.name]() if stored.name in OWN["CALLS"] else {}
    needed = {name: own[name] for name in ("transform_update", "model") if name in own}
    if isinstance(own.get("data"), pd.DataFrame):
        needed["data"] = own["data"]
    assert tffdp.train(like=out, root=out.parent, **needed) == tffdp.load_run(out)


@pytest.mark.filterwarnings("ignore:Round .* differently")
def test_an_unfinished_run_resumes(tmp_path, capsys):
    stored = STORED / "format1" / "adaptive"
    (out,) = shutil.copytree(stored / "unfinished", tmp_path / "runs").iterdir()
    assert main(["train", "--like", str(out), "--out", str(out)]) == 0
    assert "Resuming" in capsys.readouterr().err
    finished = tffdp.load_run(stored / "finished" / out.name)
    assert tffdp.load_run(out).test_loss == pytest.approx(finished.test_loss, rel=1e-4)


def test_it_asks_for_the_data_and_the_code_and_names_no_folder(train, tmp_path):
    table = OWN["table"]()
    table.to_csv(file := tmp_path / "my wards.csv", index=False)
    table[:60].to_csv(test := tmp_path / "test.csv", index=False)
    own = {"data": file, "test": test, "transform_update": OWN["largest"]}
    run = train(client_column="site", schedule=lambda t, _: 1 + t, **own, **OWN["QUICK"])
    assert str(tmp_path) not in json.dumps(run.record) + run.statement()
    assert run.record["command"] == (
        "tffdp.train(like=RUN, data=..., test=..., transform_update=...)"
    )
    for name in own:
        with pytest.raises(tffdp.UsageError, match=f"{name}="):
            tffdp.train(like=run, **{key: own[key] for key in own if key != name})
    assert tffdp.train(like=run, out=run.path, **own) == run


def test_it_asks_for_a_rate_that_is_code_and_keeps_a_list_and_a_dict(train, digits):
    plain = {"class_weight": {1: 2.0, "7": 3.0}, "server_lr": [1.0, 0.5], "model": "linear"}
    code = {"client_lr": lambda round_: 0.1 / (1 + round_)}
    run = train(digits, noise=1, rounds=2, **plain, **code)
    with pytest.raises(tffdp.UsageError, match=r"like=\.\.\., client_lr=\.\.\.\)"):
        tffdp.train(like=run)
    assert tffdp.train(like=run, out=run.path, **code) == run


def test_other_data_under_the_same_name_is_noticed():
    (path,) = (STORED / "format1" / "table" / "finished").iterdir()
    edited = OWN["table"]().assign(dose=lambda table: np.sqrt(table.dose))
    with pytest.warns(UserWarning, match="not the data"):
        record_like(tffdp.load_run(path), edited)


def test_a_run_in_place_of_data_is_told_what_to_do(best):
    for given in (best, best.path, str(best.path), None):
        with pytest.raises(tffdp.UsageError, match="like="):
            tffdp.train(given)
