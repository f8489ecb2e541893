import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tffdp import UsageError
from tffdp.data import load, partitions

ANY_PARTITION = st.one_of(
    st.just("iid"),
    st.floats(1e-3, 100).map("dirichlet:{}".format),
    st.integers(1, 2).map("shards:{}".format),
    st.floats(0, 1).map("similarity:{}".format),
)


def class_counts(partition):
    labels = np.arange(6000) % 10
    owners = partitions.parse(partition).assign(labels, 20, np.random.default_rng(0))
    return np.array([np.bincount(labels[owners == c], minlength=10) for c in range(20)])


@given(ANY_PARTITION, st.integers(1, 60), st.integers(0, 40), st.integers(0, 9))
def test_no_client_is_empty(partition, clients, spare, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=2 * clients + spare)
    assert set(partitions.parse(partition).assign(labels, clients, rng)) == set(range(clients))


@given(
    partition=st.none() | ANY_PARTITION,
    owners=st.integers(1, 150),
    fractions=st.tuples(st.floats(0, 0.99), st.floats(0, 0.3)),
    unit=st.sampled_from(["client", "example"]),
    seed=st.integers(0, 9),
)
def test_no_example_is_lost_or_doubled(partition, owners, fractions, unit, seed):
    rng = np.random.default_rng(seed)
    source = np.arange(500.0), rng.integers(4, size=500), rng.integers(owners, size=500)
    options = {"val_fraction": fractions[0], "test_fraction": fractions[1], "split_seed": seed}
    data = load(source, partition=partition, unit=unit, **options)
    parts = data.train, data.validation, data.test
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(500))
    assert len(data.train) > 0
    assert all(part.sizes.all() for part in parts)
    assert load(source, partition=partition, unit=unit, **options).fingerprint == data.fingerprint
    if partition is None:
        for client, name in enumerate(data.train.ids):
            assert set(source[2][data.train.rows_of(client)]) == {int(name)}


def test_shards_hold_few_classes():
    counts = class_counts("shards:2")
    assert set(counts.sum(axis=1)) == {300}
    assert np.count_nonzero(counts, axis=1).max() == 2


@pytest.mark.parametrize(
    ("partition", "least", "most"),
    [
        ("iid", 0.1, 0.15),
        ("similarity:1", 0.1, 0.15),
        ("similarity:0.1", 0.88, 0.92),
        ("similarity:0", 1, 1),
        ("dirichlet:100", 0.1, 0.15),
        ("dirichlet:0.1", 0.5, 0.85),
    ],
)
def test_share_of_the_commonest_class(partition, least, most):
    counts = class_counts(partition)
    assert least <= np.mean(counts.max(axis=1) / counts.sum(axis=1)) <= most


@pytest.mark.parametrize(
    "text",
    ["idd", "iid:2", "dirichlet", "dirichlet:0", "dirichlet:nan", "shards:1.5", "similarity:2"],
)
def test_bad_partitions(text):
    with pytest.raises(UsageError, match=text.partition(":")[0]):
        partitions.parse(text)
