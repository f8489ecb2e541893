"""Logs as Keras, TFF and students write them."""

import warnings

import pytest

from tffdp import compare
from tffdp.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:These runs differ")

OF_TFF = (
    "key,round_number,client_work/train/sparse_categorical_accuracy,client_work/train/loss,"
    "evaluation/client_work/eval/current_round_metrics/loss,"
    "evaluation/client_work/eval/total_rounds_metrics/loss"
)


@pytest.mark.parametrize(
    ("header", "columns", "assumed"),
    [
        ("epoch,accuracy,loss,val_accuracy,val_loss", "train_acc train_loss val_acc val_loss", ""),
        ("epoch,binary_accuracy,val_binary_accuracy", "train_acc val_acc", ""),
        ("epoch,root_mean_squared_error,val_root_mean_squared_error", "train_rmse val_rmse", ""),
        ("epoch,accuracy", "train_acc", "read as train_acc"),
        ("Round,Accuracy", "val_acc", "read as val_acc"),
        ("round,accuracy,loss,epsilon", "val_acc val_loss epsilon", "loss is read as val_loss"),
        ("round,train_loss,Global Accuracy", "train_loss val_acc", "read as val_acc"),
        ("round,loss,test_acc", "train_loss test_acc", "loss is read as train_loss"),
        ("round,test_acc,test_loss", "test_acc test_loss", ""),
        ("round_num,train/loss,eval/sparse_categorical_accuracy", "train_loss val_acc", ""),
        (OF_TFF, "? train_acc train_loss val_loss ?", ""),
        ("Rounds,Accuracy (test),valLoss,epsilon_spent", "test_acc val_loss epsilon", ""),
        ("Communication Round,acc_valid,NoiseMultiplier", "val_acc sigma", ""),
        ("epoch,train_acc1,Val Acc@1,Privacy Budget (ε)", "train_acc val_acc epsilon", ""),
        ("server_round,centralized_accuracy", "val_acc", "read as val_acc"),
        ("round,epsilon,fedavg_acc", "epsilon fedavg_acc", ""),
        ("Step,val_acc,global_val_acc", "val_acc ?", ""),
        ("round,val_acc,recall (cat),recall (dog)", "val_acc recall_(cat) recall_(dog)", ""),
    ],
)
def test_each_column_gets_its_meaning(header, columns, assumed, write):
    values = [(place + 1) / 10 for place in range(len(columns.split()))]
    cells = [1 if header == OF_TFF and value == 0.1 else value for value in values]
    with warnings.catch_warnings(record=True, action="always") as caught:
        frame = compare(write("a.csv", f"{header}\n1,{','.join(map(str, cells))}\n")).frame
    expected = dict(zip(columns.split(), values, strict=True))
    expected.pop("?", None)
    assert frame.loc[0, list(expected)].to_dict() == expected
    assert bool(caught) == bool(assumed) and assumed in " ".join(str(w.message) for w in caught)


def test_what_keras_itself_logs():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax", False, "ones")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], run_eagerly=True)
    x, y = keras.ops.array([[1.0], [-1.0]]), keras.ops.array([0, 1])
    logger = keras.callbacks.CSVLogger("keras.csv")
    history = model.fit(x, y, epochs=2, validation_data=(2 * x, y), callbacks=[logger], verbose=0)
    frame = compare("keras.csv").frame
    assert frame["round"].tolist() == [1, 2]
    assert frame.train_loss.tolist() == pytest.approx(history.history["loss"])
    assert frame.val_loss.tolist() == pytest.approx(history.history["val_loss"])


def test_a_table_of_final_losses_is_not_a_log(write):
    with pytest.raises(UsageError, match="needs a column round"):
        compare(write("a.csv", "method,loss,val_loss\na,1,2\nb,3,4\n"))


def test_a_column_for_each_run_is_refused_with_the_way_out(write):
    with pytest.raises(UsageError, match=r"such as val_acc.*sgd_acc, prox_acc"):
        compare(write("a.csv", "round,sgd_acc,prox_acc\n1,0.5,0.6\n"))


def test_two_columns_that_may_mean_the_same_are_not_chosen_between(write):
    with pytest.raises(UsageError, match="two columns for val_acc"):
        compare(write("a.csv", "round,accuracy,avg_acc\n1,0.5,0.6\n"))


@pytest.mark.parametrize("column", ["test_acc", "train_acc"])
def test_a_log_with_no_validation_still_has_a_score_and_a_plot(column, write):
    comparison = compare(write("a.csv", f"round,{column}\n1,0.25\n2,0.5\n"))
    assert comparison.table[column][0] == 0.5 and "0.5000" in str(comparison)
    assert comparison.plot().axes[0].lines[0].get_ydata().tolist() == [0.25, 0.5]


@pytest.mark.parametrize(
    ("columns", "runs", "names", "groups"),
    [
        ("method", ["avg", "dp/sgd"], ["avg", "dp|sgd"], 2),
        ("NoiseMultiplier", ["0.0", "0.5"], ["sigma=0.0", "sigma=0.5"], 2),
        ("seed", ["0", "1"], ["all/seed0", "all/seed1"], 1),
        ("lr,method", ["1,a", "2,b"], ["a", "b"], 2),
        ("seed,run", ["0,a", "1,a", "0,b"], ["a/seed0", "a/seed1", "b/seed0"], 2),
    ],
)
def test_a_file_may_hold_several_runs(columns, runs, names, groups, write):
    rows = [
        f"{cells},{round_},{(index + round_) / 10},{index}{round_}.5\n"
        for round_ in (1, 2)
        for index, cells in enumerate(runs)
    ]
    table = compare(write("all.csv", "".join([f"{columns},round,val_acc,seconds\n", *rows]))).table
    assert table.run.tolist() == names and table.group.nunique() == groups
    assert table.val_acc.tolist() == [0.2, 0.3, 0.4][: len(runs)]


def test_a_stray_row_changes_no_other_run(write):
    text = "method,round,val_acc\na,1,0.5\na,2,0.6\nb,1,0.7\nb,2,0.8\nTotal,6,2.6\n"
    with pytest.warns(match="percentage"):
        assert compare(write("a.csv", text)).table.val_acc.tolist()[:2] == [0.6, 0.8]


@pytest.mark.parametrize("column", ["client_id", "Hospital", "epoch", "split"])
def test_rows_for_the_parts_of_a_round_are_not_runs(column, write):
    with pytest.raises(UsageError, match="one row a round"):
        compare(write("a.csv", f"{column},round,val_acc\n1,1,.1\n2,1,.2\n1,2,.3\n2,2,.4\n"))


def test_a_second_attempt_is_not_told_apart_by_its_times(write):
    with pytest.raises(UsageError, match="starts again at line 4"):
        compare(write("a.csv", "round,val_acc,time\n1,.1,9:01\n2,.2,9:02\n1,.1,9:03\n2,.3,9:04\n"))


def test_a_second_attempt_with_another_schedule_is_not_split_by_its_noise(write):
    with pytest.raises(UsageError, match="starts again at line 4"):
        compare(write("a.csv", "round,val_acc,sigma\n1,.1,2\n2,.2,1\n1,.1,4\n2,.3,3\n"))
