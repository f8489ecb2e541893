import numpy as np
import pytest

from tffdp import UsageError, load


@pytest.mark.parametrize(("clients", "unit"), [(50, "client"), (7, "client"), (50, "example")])
def test_each_row_is_held_out_once(xy, clients, unit):
    plain = load(xy, clients=clients, unit=unit, val_fraction=0)
    folds = [load(xy, clients=clients, unit=unit, folds=3, fold=i) for i in range(3)]
    held = np.concatenate([data.validation.rows for data in folds])
    assert sorted(held) == sorted(plain.train.rows)
    for data in folds:
        assert sorted([*data.train.rows, *data.validation.rows]) == sorted(held)
        assert list(data.test.rows) == list(plain.test.rows)
    assert len({data.fingerprint for data in folds}) == 3


def test_many_clients_are_held_out_whole(xy):
    folds = [load(xy, clients=50, folds=3, fold=i) for i in range(3)]
    assert [len(data.validation) for data in folds] == [17, 17, 16]
    assert not any(set(data.train.ids) & set(data.validation.ids) for data in folds)


def test_few_clients_each_give_an_even_share_of_rows(xy):
    folds = [load(xy, clients=7, folds=3, fold=i) for i in range(3)]
    assert np.ptp([data.validation.sizes for data in folds], axis=0).max() <= 1
    assert all(data.train.ids == data.validation.ids for data in folds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3}, "Cross-validation takes"),
        ({"fold": 0}, "Cross-validation takes"),
        ({"folds": 3, "fold": 0, "val_fraction": 0.1}, "no val_fraction"),
        ({"folds": 1, "fold": 0}, "at least 2"),
        ({"folds": 3, "fold": 3}, "a fold under it"),
        ({"folds": 51, "fold": 0}, "from 1 to 50, not 51"),
    ],
)
def test_bad_folds_are_refused(xy, options, message):
    with pytest.raises(UsageError, match=message):
        load(xy, clients=50, **options)
