import numpy as np
import pandas as pd
import pytest

import tffdp
from tffdp import CsvLogger, Plan, UsageError

PLAN = Plan(clients=100, cohort=10, noise_multiplier=1, rounds=2, schedule=[2, 1])


def test_each_row_is_on_disk_with_the_plans_figures(tmp_path):
    log = CsvLogger(tmp_path / "new" / "log.csv", PLAN)
    log.write(1, train_loss=np.float32(2.5), train_acc=np.nan, val_acc=None)
    assert log.path.read_text().splitlines() == [
        "round,epsilon,train_acc,train_loss,val_acc,val_loss,sigma",
        f"1,{PLAN.epsilon(1)},,2.5,,,2.0",
    ]
    log.write(2, val_acc=0.5, mine=7)
    assert pd.read_csv(log.path).mine.fillna(0).tolist() == [0, 7]
    assert tffdp.compare(log.path).table.epsilon[0] == pytest.approx(PLAN.epsilon())


def test_no_plan_means_no_privacy(tmp_path):
    CsvLogger(tmp_path / "log.csv").write(1)
    assert pd.read_csv(tmp_path / "log.csv").epsilon[0] == np.inf


@pytest.mark.parametrize(
    ("round_number", "values"),
    [(1, {}), (3, {}), (2, {"epsilon": 0.1}), (2, {"note": "text"}), (2, {"=1+1": 2})],
)
def test_a_bad_row_is_refused_and_not_written(tmp_path, round_number, values):
    log = CsvLogger(tmp_path / "log.csv", PLAN)
    log.write(1)
    with pytest.raises(UsageError):
        log.write(round_number, **values)
    assert len(pd.read_csv(log.path)) == 1


def test_a_log_is_not_overwritten_unasked(tmp_path):
    (tmp_path / "log.csv").write_text("mine")
    with pytest.raises(UsageError, match="exists"):
        CsvLogger(tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_text() == "mine"
