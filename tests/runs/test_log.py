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


def test_tffs_metrics_fill_the_training_columns_and_keep_their_own(tmp_path):
    log = CsvLogger(tmp_path / "log.csv")
    log.write(1, loss=np.float32(2.5), sparse_categorical_accuracy=0.25, num_examples=7)
    log.write(2, loss=2.0, train_loss=1.5)
    log.write(3, loss=0.0, sparse_categorical_accuracy=0.0, num_examples=0)  # an empty cohort
    table = pd.read_csv(log.path)
    np.testing.assert_equal(table.train_loss.to_numpy(), [2.5, 1.5, np.nan])
    np.testing.assert_equal(table.train_acc.to_numpy(), [0.25, np.nan, np.nan])
    np.testing.assert_equal(table.loss.to_numpy(), [2.5, 2, 0])
    np.testing.assert_equal(table.sparse_categorical_accuracy.to_numpy(), [0.25, np.nan, 0])


def test_compare_reads_a_log_of_tffs_metrics(tmp_path):
    log = CsvLogger(tmp_path / "log.csv", PLAN)
    log.write(1, loss=2.5, sparse_categorical_accuracy=0.25, val_acc=0.5, val_loss=2.0)
    row = tffdp.compare(log.path).frame.iloc[0]
    assert (row.train_loss, row.train_acc, row.val_loss, row.val_acc) == (2.5, 0.25, 2.0, 0.5)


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


def test_only_a_log_is_overwritten_and_only_if_asked(tmp_path):
    (tmp_path / "log.csv").write_text("mine")
    with pytest.raises(UsageError, match="exists"):
        CsvLogger(tmp_path / "log.csv", overwrite=True)
    assert (tmp_path / "log.csv").read_text() == "mine"
    CsvLogger(tmp_path / "ours.csv").write(1)
    with pytest.raises(UsageError, match="overwrite"):
        CsvLogger(tmp_path / "ours.csv")
    assert pd.read_csv(CsvLogger(tmp_path / "ours.csv", overwrite=True).path).empty
