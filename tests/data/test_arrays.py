import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from tffdp import UsageError, load

WHOLE = {"val_fraction": 0, "test_fraction": 0}
X, Y = np.ones((4, 2)), np.array([0, 1, 0, 1])


def test_forms_of_the_same_clients_agree(xy, tmp_path):
    x, y = xy
    ids = np.arange(200) // 100
    np.savez(tmp_path / "own.npz", X=x, y=y, client_ids=ids)
    pairs = [(x[:100], y[:100]), (x[100:].tolist(), y[100:, None])]
    sources = [(x, y, ids), pairs, dict(zip("ab", pairs, strict=True)), tmp_path / "own.npz"]
    loaded = [load(source, **WHOLE) for source in sources]
    assert len({data.fingerprint for data in loaded}) == 1
    assert (loaded[2].train.ids, loaded[2].preprocessing) == (("a", "b"), None)
    np.testing.assert_array_equal(loaded[0].train[1][0], x[100:])


def test_only_images_are_scaled():
    images = load((np.full((4, 5, 5), 255, np.uint8), Y), **WHOLE)
    counts = load((np.full((4, 25), 255, np.uint8), Y), **WHOLE)
    assert (images.is_image, images.train[0][0].max()) == (True, 1)
    assert (counts.is_image, counts.train[0][0].max()) == (False, 255)


def test_a_test_set_shares_the_classes(tmp_path):
    train, test = (X, ["dog", "cat", "dog", "cat"]), (X[:2], ["emu", "dog"])
    data = load(train, test=test)
    assert (data.classes, data.test[0][1].tolist()) == (("cat", "dog", "emu"), [2, 1])
    np.savez(tmp_path / "a.npz", x_train=X, y_train=train[1], x_test=test[0], y_test=test[1])
    assert load(tmp_path / "a.npz").fingerprint == data.fingerprint
    with pytest.raises(UsageError, match="test_fraction does not apply"):
        load(train, test=test, test_fraction=0.1)


def test_one_hot_labels_have_a_class_for_each_column():
    data = load((X, np.eye(3)[Y]), **WHOLE)
    assert (data.classes, data.conditions) == (("0", "1", "2"), ())
    assert data.train[0][1].tolist() == Y.tolist()
    assert load((X, np.eye(2)[Y]), schema={"label": ["b", "a"]}).classes == ("b", "a")
    with pytest.raises(UsageError, match="one-hot over the classes"):
        load((X, np.eye(3)[Y]), schema={"label": ["b", "a"]})


def test_memory_follows_the_number_of_examples():
    ids = np.concatenate([np.zeros(100_000, int), np.repeat(np.arange(1, 1001), 10)])
    source = np.ones((len(ids), 20), np.float32), ids % 2, ids
    tracemalloc.start()
    data = load(source, standardize=True, **WHOLE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(data.train), data.train.sizes.max()) == (1001, 100_000)
    assert peak < 15 * source[0].nbytes  # padding to the largest client would take 900 times


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X, Y[:3]), "4 inputs but 3 labels"),
        ((X, np.eye(4) / 2), "one-hot"),
        ((X, [0, np.nan, 1, 1]), "y must be.*NaN"),
        ((X, Y * 250_000), 'task="regression"'),
        ((X, Y * 0), "2 to 10,000 classes"),
        ((X, ["a", None, "b", "a"]), "y is blank in row 1"),
        ((X, Y, [1, 2, np.nan, 3]), "client_ids must be"),
        ((X, Y, [1, 2]), "client_ids must be"),
        ((X, Y, [0.63, 2.38] * 2), "not weights"),
        ((X, Y, ["u1", "U1"] * 2), "exact_ids"),
        ((X * [[1], [1], [np.inf], [1]], Y), "x must be.*infs"),
        (([["a"]] * 4, Y), "could not convert"),
        ((scipy.sparse.csr_array(X), Y), "sparse"),
        ((np.ma.masked_equal(X, 1), Y), "masked"),
        ((X, Y, [[1], [1, 2]]), "client_ids must be a dense array"),
        ("~nobody-at-all.csv", "No such file"),
        ([(X, Y), (X[:0], Y[:0])], "Client 1: x.*empty"),
        ([(X, Y), (X[:, :1], Y)], "of one kind"),
        ([X, Y], "Cannot load this list"),
        (((X, Y), (X, Y)), "test="),
        ([(X, np.eye(4)), (X, Y)], "of one kind"),
    ],
)
def test_bad_arrays(source, message):
    with pytest.raises(UsageError, match=message):
        load(source)
