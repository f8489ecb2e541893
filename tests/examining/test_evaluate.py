import tracemalloc

import keras
import numpy as np
import pytest
from sklearn.metrics import recall_score

import tffdp

pytestmark = pytest.mark.filterwarnings("ignore:δ = ")


def test_scores_by_class_are_recalls_and_add_up_to_the_runs(on_digits, digits):
    x, y = digits.test[0]
    table = on_digits.evaluate(by="class")
    guesses = np.argmax(keras.saving.load_model(on_digits.model_path)(x), axis=1)
    np.testing.assert_allclose(table.acc, recall_score(y, guesses, average=None))
    assert table["class"].tolist() == list(digits.classes)
    assert np.average(table.loss, weights=table.examples) == pytest.approx(
        on_digits.test_loss, 1e-4
    )
    with pytest.raises(tffdp.UsageError, match="data set"):
        on_digits.evaluate("class")
    worst = table.sort_values("acc", kind="stable").iloc[0]
    ax = table.plot_spread().axes[0]
    assert ax.get_xticklabels()[0].get_text() == worst["class"]
    assert f"worst tenth: {worst.acc:.3g}" in ax.get_legend_handles_labels()[1]


def test_scores_by_client(on_wards, wards):
    table = on_wards.evaluate(wards, by="client").set_index("client")
    is_right = wards.label == on_wards.predict(wards)
    assert table.acc.to_dict() == is_right.groupby(wards.site).mean()[table.index].to_dict()
    assert len(table) == 12 and table.acc.mean() == pytest.approx(on_wards.test_acc)
    ax = table[:5].plot_spread().axes[0]
    assert len(ax.get_xticklabels()) == 5 and ax.get_title().endswith("(not private)")
    for without_spread in table[:0], table[["loss"]], on_wards.evaluate(wards):
        with pytest.raises(tffdp.UsageError, match="no spread"):
            without_spread.plot_spread()


def test_simulated_clients_are_scored_on_validation_with_a_warning(on_digits, digits):
    with pytest.warns(UserWarning, match="validation"):
        table = on_digits.evaluate(digits, by="client")
    assert tuple(table.client) == digits.validation.ids


def test_a_regression_is_in_the_labels_units(trained, wards):
    table = wards.assign(label=1000 + 50.5 * wards.dose)
    run = trained(table, client_column="site", cohort=10, rounds=50)
    errors = run.predict(table) - table.label
    assert errors.abs().mean() < 0.1 * table.label.std()
    scores = run.evaluate(table, by="client").set_index("client")
    expected = np.sqrt(np.square(errors).groupby(table.site).mean())
    np.testing.assert_allclose(scores.rmse, expected[scores.index], rtol=1e-3)
    overall = run.evaluate(table)
    assert overall.rmse[0] == pytest.approx(run.record["test_rmse"], rel=1e-3)
    assert list(overall) == ["examples", "rmse", "mae"]
    bars = run.evaluate(table, by="client").plot_spread().axes[0].patches
    assert bars[0].get_data().values[0] == scores.rmse.max()
    assert 0 < tffdp.attack(run, table).auc < 1
    with pytest.raises(tffdp.UsageError, match="no classes"):
        run.evaluate(table, by="class")


def test_next_tokens_are_scored_without_their_padding(trained):
    random = np.random.default_rng(0)
    tokens = random.integers(1, 6, size=(200, 7))
    tokens[np.arange(7) > random.integers(7, size=(200, 1))] = 0  # some rows have no target
    data = tffdp.load((tokens[:, :-1], tokens[:, 1:], np.arange(200) // 4), task="next-token")
    run = trained(data, model=None, rounds=2)
    x, y = data.test[0]
    is_right = run.predict(x) == np.array(data.classes)[y]
    assert is_right[y != 0].mean() == pytest.approx(run.test_acc)
    for by in (None, "client", "class"):
        table = run.evaluate(data, by).dropna()
        assert table.tokens.sum() == np.count_nonzero(y)
        assert np.average(table.acc, weights=table.tokens) == pytest.approx(run.test_acc)
        assert np.average(table.loss, weights=table.tokens) == pytest.approx(run.test_loss, 1e-4)
    assert table["class"].tolist() == list(data.classes[1:])
    assert 0 < tffdp.attack(run, data).auc < 1


@pytest.mark.parametrize("use", [tffdp.Run.evaluate, tffdp.attack])
def test_data_that_is_not_the_runs_is_refused(use, on_wards, wards):
    resplit = tffdp.load(wards, client_column="site", split_seed=1)
    edited = wards.assign(dose=wards.dose.mask(wards.index == 3, 0))
    for data, cause in (resplit, "not the data"), (edited, "not the data"), (None, "data="):
        with pytest.raises(tffdp.UsageError, match=cause):
            use(on_wards, data)


def test_a_large_vocabulary_is_scored_in_small_batches(trained):
    tokens = np.random.default_rng(0).integers(1, 5000, size=(500, 41))
    x, y = tokens[:, :-1], tokens[:, 1:]
    data = tffdp.load((x[:4], y[:4]), test=(x, y), clients=1, val_fraction=0, task="next-token")
    layers = [keras.layers.Embedding(5000, 2), keras.layers.Dense(5000)]
    model = keras.Sequential([keras.Input([40]), *layers])
    run = trained(data, model=model, rounds=1, recipe="thesis")
    tracemalloc.start()
    table = run.evaluate(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table.tokens[0] == y.size and peak < y.size * 5000 * 4  # all the outputs at once
