import pandas as pd
import pytest
from scipy import stats

import tffdp
from tffdp.tools.studies import spending


@pytest.mark.exhaustive
def test_each_method_is_tuned_and_paired_with_flat(tmp_path, monkeypatch):
    methods = ["flat", "cosine 3", "plateau", "tree"]
    every = spending.methods(spending.SCALES["quick"])
    monkeypatch.setattr(spending, "methods", lambda scale: {name: every[name] for name in methods})
    report = tffdp.reproduce("spending", data="digits", scale="quick", out=tmp_path)
    table = pd.read_csv(tmp_path / "table.csv").set_index("way")
    assert table.index.tolist() == methods and table.epsilon_spent.between(2.999, 3).all()

    runs = [tffdp.load_run(file.parent) for file in tmp_path.rglob("run.json")]
    trees = [run for run in runs if run.plan.mechanism == "tree"]
    tried = {
        r.record["server_lr"]: r.metrics.val_acc.iloc[-1] for r in trees if not r.record["seed"]
    }
    rate = table.server_lr["tree"]
    assert tried[rate] >= max(tried[rate / 2], tried[rate * 2])

    listed = pd.read_csv(tmp_path / "runs" / "runs.csv")
    tree, flat = (listed.test_acc[listed.case.str.contains(way)] for way in ("tree", "flat"))
    low, high = stats.ttest_rel(100 * tree, 100 * flat).confidence_interval()
    gain, margin = table.loc["tree", ["gain", "margin"]]
    assert (gain - margin, gain + margin) == pytest.approx((low, high), abs=1e-3)
    assert f"{gain:+.2f} ± {margin:.2f}" in report and "not federated EMNIST results" in report

    assert tffdp.reproduce("spending", data="digits", scale="quick", out=tmp_path) == report
    assert len(list(tmp_path.rglob("run.json"))) == len(runs)


def test_gains_are_paired_by_seed():
    flat, tree = [0.5, 0.7, 0.9], [0.52, 0.71, 0.93]
    runs = pd.DataFrame({"way": ["flat"] * 3 + ["tree"] * 3, "seed": [0, 1, 2, 2, 1, 0]})
    runs["test_acc"] = flat + tree[::-1]
    runs["epsilon_spent"] = [3, 3, 3, 2.9, 3, 2.8]
    runs = runs.assign(data="own", recipe="best", epsilon=3, server_lr=1.0, conditions="why")
    row = spending.paired_differences(runs).set_index("way").loc["tree"]
    low, high = stats.ttest_rel(tree, flat).confidence_interval()
    assert (row.gain - row.margin, row.gain + row.margin) == pytest.approx((100 * low, 100 * high))
    assert (row.seeds, row.epsilon_spent, row.conditions) == (3, 3, "why")


@pytest.mark.parametrize(("cohort", "expected"), [(95, 91), (304, 304), (5, 30)])
def test_a_cyclic_cohort_wastes_no_participation(cohort, expected):
    assert spending.cohort_for_cycle(3045, cohort, rounds=100) == expected

    def epsilon(cohort):
        plan = {"noise_multiplier": 5, "rounds": 100, "sampler": "cyclic"}
        return tffdp.Plan(clients=3045, cohort=cohort, **plan).epsilon()

    assert epsilon(expected - 1) == epsilon(expected) < epsilon(expected + 1)


def test_tuning_is_not_caught_among_drowned_models():
    scores = {4: 0.10, 2: 0.10, 1: 0.18, 0.5: 0.14, 0.25: 0.6, 0.125: 0.7, 0.0625: 0.5}
    assert spending.tune(scores.get, 2, spending.Trial(2, 0.8)) == (0.125, 0.7)
    assert spending.tune(scores.get, 2, spending.Trial(2, 0.2)) == (1, 0.18)
    half_drowned = scores | {1: 0.3, 2: 0.48}
    assert spending.tune(half_drowned.get, 2, spending.Trial(2, 0.8)) == (0.125, 0.7)
