"""Scores other than accuracy: regression's, an imbalanced table's and a user's own."""

import pandas as pd
import pytest
from matplotlib.figure import Figure

from tffdp import compare
from tffdp.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STANDARD = "round,epsilon,train_acc,train_loss,val_acc,val_loss,sigma"
REGRESSION = f"{STANDARD},val_rmse,val_mae,val_r2\n1,1,,0.9,,0.8,1,12,9,0.1\n"
REGRESSION += "2,4,,0.7,,0.6,1,10,8,0.3\n"
IMBALANCED = f"{STANDARD},val_balanced_acc,val_roc_auc,val_f1,Bytes/s,auc\n"
IMBALANCED += "1,1,0.9,0.3,0.94,0.3,1,0.5,0.7,0.1,10,7\n2,4,0.9,0.2,0.96,0.2,1,0.6,0.8,0.3,20,8\n"


@pytest.fixture
def regression(write_run):
    scores = {"test_acc": None, "test_rmse": 11.0, "test_mae": 8.5, "test_r2": 0.25}
    return compare(write_run("a", REGRESSION, task="regression", **scores))


@pytest.fixture
def imbalanced(write_run):
    scores = {"test_balanced_acc": 0.61, "test_roc_auc": 0.87, "test_f1": 0.33}
    return compare(write_run("a", IMBALANCED, **scores))


def test_regression_has_its_own_tables(regression):
    for table in regression.table, regression.over_seeds:
        assert table.loc[0, ["val_rmse", "val_r2", "test_rmse"]].tolist() == [10, 0.3, 11]
    heading, row = (line.split() for line in str(regression).splitlines()[:2])
    cells = dict(zip(heading, row, strict=True))
    assert (cells["val_rmse"], cells["test_r2"]) == ("10.0000", "0.2500") and "val_acc" not in cells
    assert "Val. RMSE" in regression.to_latex() and "Test R$^2$" in regression.to_latex()


def test_regression_has_its_own_plots(regression):
    by_round, by_epsilon, *_ = regression.plot().axes
    assert by_round.get_ylabel() == by_epsilon.get_ylabel() == "Validation RMSE"
    assert by_epsilon.lines[0].get_xydata().tolist() == [[1, 12], [4, 10]]
    assert regression.plot(ax=Figure().subplots()).axes[0].get_ylabel() == "Validation RMSE"
    kinds = {path.stem for path in regression.save("out")}
    assert {"val_rmse", "val_rmse_vs_epsilon", "test_rmse"} < kinds and "accuracy" not in kinds


def test_errors_of_any_scale_keep_their_digits(write):
    for seed in 1, 3:
        write(f"a_seed{seed}.csv", f"round,val_rmse,test_rmse\n1,{seed}e-6,{seed}e9\n")
    text = str(compare("."))
    assert "3.000e-06  3.000e+09" in text and "2.000e-06 ± 1.414e-06" in text


def test_a_diverged_regression_does_not_show_its_earlier_error(write_run):
    write_run("a", REGRESSION + "3,4,,,,,1,,,\n", stop_reason="diverged")
    with pytest.warns(UserWarning, match="a/metrics.csv.*diverged"):
        assert compare("a", write_run("b", REGRESSION)).table.val_rmse.isna().tolist() == [1, 0]


def test_the_mean_over_epsilon_is_not_called_auc_and_roc_auc_is_beside_it(imbalanced):
    latex = imbalanced.to_latex()
    assert r"Mean acc. over $\varepsilon$" in latex and "Test ROC-AUC" in latex
    assert latex.count("AUC") == latex.count("ROC-AUC")
    saved = pd.read_csv(imbalanced.save("out", kinds=[])[0])
    assert saved.loc[0, ["auc", "val_f1", "test_f1"]].tolist() == pytest.approx([0.95, 0.3, 0.33])


@pytest.mark.parametrize(
    ("kind", "points", "label"),
    [
        ("val_f1", [[1, 0.1], [2, 0.3]], "Validation F1"),
        ("Val Balanced Accuracy", [[1, 0.5], [2, 0.6]], "Validation balanced accuracy"),
        ("val_roc_auc_vs_epsilon", [[1, 0.7], [4, 0.8]], "Validation ROC-AUC"),
        ("Bytes/s", [[1, 10], [2, 20]], "bytes/s"),
        ("logged_auc", [[1, 7], [2, 8]], "logged_auc"),
        ("test_f1", [[0.33, 0]], "Run"),
    ],
)
def test_any_column_can_be_plotted(kind, points, label, imbalanced):
    (ax,) = imbalanced.plot(kind).axes
    assert (ax.lines[0].get_xydata().tolist(), ax.get_ylabel()) == (points, label)


def test_a_column_is_saved_under_a_safe_name_and_a_wrong_one_is_corrected(imbalanced):
    assert imbalanced.save("out", kinds="bytes/s")[-1].as_posix() == "out/bytes_s.pdf"
    with pytest.raises(UsageError, match="Did you mean 'val_roc_auc'"):
        imbalanced.plot("val_rocauc")


def test_a_metric_of_ones_own_is_in_the_table(write_run):
    log = f"{STANDARD},val_top_k_accuracy\n1,4,,,0.5,,1,0.7\n"
    table = compare(write_run("a", log, test_top_k_accuracy=0.6)).table
    assert table.loc[0, ["val_top_k_acc", "test_top_k_acc"]].tolist() == [0.7, 0.6]
