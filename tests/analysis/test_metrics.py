import re

import pandas as pd
import pytest

from tffdp import compare
from tffdp.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


def as_percentages(log, sign):
    return re.sub(r",(0\.[268]),(?=2.1|1.5|0.9,)", lambda m: f",{float(m[1]) * 100}{sign},", log)


FORMS = {
    "German Excel": lambda log: (
        "\ufeffLauf 1;;\r\n;;\r\n" + log.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    ),
    "typed": lambda log: log.replace(",,,", ",None,None,").replace(",", ", ").replace("_", " "),
    "other names": lambda log: log.replace("val_acc", "Validation Accuracy").replace("sigma", "σ"),
    "pandas index": lambda log: "".join(
        f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(log.splitlines())
    ),
    "reordered": lambda log: each_line(log, lambda line: ",".join(line.split(",")[::-1])),
    "a column of notes": lambda log: each_line(log, lambda line: line + ",note"),
    "from 0": lambda log: re.sub(r"^\d", lambda m: str(int(m[0]) - 1), log, flags=re.M),
    "percent signs": lambda log: as_percentages(log, "%"),
    "percent heading": lambda log: as_percentages(log, "").replace("val_acc", "val_acc (%)"),
    "newest first": lambda log: "\n".join(log.splitlines()[:1] + log.splitlines()[:0:-1]) + "\n",
    "resumed": lambda log: log.replace("\n4,", f"\n{log.splitlines()[0]}\n4,"),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_log_read_alike(form, log, write):
    assert FORMS[form](log) != log
    expected = compare(write("a/log.csv")).frame
    pd.testing.assert_frame_equal(compare(write("b/log.csv", FORMS[form](log))).frame, expected)


def test_frame_is_tidy_and_keeps_further_numeric_columns(write):
    frame = compare(write("a.csv", "round,val_acc,clip\n1,,0.1\n2,0.5,0.2\n"), write("b.csv")).frame
    assert frame.run.tolist() == ["a"] * 2 + ["b"] * 6
    assert frame["round"].tolist() == [1, 2, 1, 2, 3, 4, 5, 6]
    assert frame["clip"].dropna().tolist() == [0.1, 0.2]


def test_percentages_without_a_sign_are_read_with_a_warning(log, write):
    with pytest.warns(UserWarning, match="val_acc .* percentage"):
        frame = compare(write("a.csv", as_percentages(log, ""))).frame
    assert frame.val_acc.dropna().tolist() == [0.2, 0.6, 0.8]


def test_every_share_may_be_a_percentage(write):
    text = "round,val_balanced_acc,val_f1 (%),val_roc_auc,val_rmse\n1,60%,50,75,80\n"
    with pytest.warns(UserWarning, match="val_roc_auc .* percentage"):
        row = compare(write("a.csv", text)).table.iloc[0]
    assert (row.val_balanced_acc, row.val_f1, row.val_roc_auc, row.val_rmse) == (0.6, 0.5, 0.75, 80)


@pytest.mark.parametrize("first", ["0,0,,,0.1,2.3,", "0,,,,0.1,2.3,"])
def test_an_evaluation_before_training_stays_round_0(first, log, write):
    frame = compare(write("a.csv", log.replace("\n1,", f"\n{first}\n1,"))).frame
    assert frame["round"].tolist() == list(range(7))


def test_flowers_score_of_the_untrained_model_is_no_round(write):
    text = "round,test_loss,test_acc\n0,2.3,0.1\n1,1.6,0.5\n2,1.1,0.6\n"
    assert compare(write("server.csv", text)).table.rounds[0] == 2


def test_a_chart_exported_from_weights_and_biases(write):
    runs = {"calm - sea": [0.3, None, 0.7], "brisk": [0.2, 0.4, 0.5]}
    columns = {f"{n} - val/acc{end}": v for n, v in runs.items() for end in ("", "__MIN", "__MAX")}
    pd.DataFrame({"Step": [1, 2, 3], **columns}).to_csv("export.csv", index=False, quoting=1)
    table = compare("export.csv").table
    assert table[["run", "val_acc"]].values.tolist() == [["calm - sea", 0.7], ["brisk", 0.5]]


def test_a_row_for_each_metric_is_refused_with_its_header(write):
    text = "run_id,key,value,step\n7f3a,epsilon,0.5,1\n7f3a,val_accuracy,0.2,1\n"
    with pytest.raises(UsageError, match="header is: run_id, key, value, step"):
        compare(write("mlflow.csv", text))


@pytest.mark.parametrize(
    "tail", ["7,4.", "7,4.\n", "7,4.5,0.9,0.7,,,", "7,4.5,0.9,0.7,,,0.9", "7,4.5,0.9,0.7,,,0."]
)
def test_a_cut_last_line_is_left_out(tail, log, write):
    with pytest.warns(UserWarning, match="line 8 is incomplete"):
        row = compare(write("a.csv", log + tail)).table.iloc[0]
    assert (row.rounds, row.epsilon) == (6, 4.0)


def test_rows_without_their_empty_last_cells_are_whole(write):
    text = "round,train_acc,val_acc\n1,0.1\n2,0.2,0.3\n3,0.4\n"
    assert compare(write("a.csv", text)).frame.train_acc.tolist() == [0.1, 0.2, 0.4]


def test_a_log_that_starts_again_is_never_merged(log, write):
    with pytest.raises(UsageError, match="starts again at line 9"):
        compare(write("a.csv", log + log))
    with pytest.raises(UsageError, match="starts again at line 8"):
        compare(write("a.csv", log + log.split("\n", 1)[1]))


def test_falling_epsilon_gives_no_area(log, write):
    with pytest.warns(UserWarning, match="ε falls"):
        table = compare(write("a.csv", log.replace("6,4.0", "6,1.2"))).table
    assert table.auc.isna().all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5,0.4", "about 2,0.4", "line 4, 'about 2'.*epsilon"),
        ("1.5,0.4", "-1.5,0.4", "line 4, '-1.5'.*epsilon"),
        ("0.55", "550", "line 5, '550'.*train_acc"),
        ("0.55", "0,55", "line 5"),
        ("\n3,", "\n2.5,", "line 4, '2.5'.*round"),
        ("\n3,", "\n,", "line 4, ''.*round"),
        ("val_loss", "Val Acc", "two columns for val_acc"),
        ("round", "day", "needs a column round"),
    ],
)
def test_bad_cells_are_named(old, new, message, log, write):
    with pytest.raises(UsageError, match=message):
        compare(write("a.csv", log.replace(old, new)))
