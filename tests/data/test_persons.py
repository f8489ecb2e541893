"""Persons with several rows, and test rows that keep their client."""

import numpy as np
import pandas as pd
import pytest

from tffdp import UsageError, load

SCHEMA = {"key": (0, 10**6), "label": (0, 10)}
BY_PERSON = {"person_column": "patient", "schema": SCHEMA, "unit": "person"}
OWN_SILOS = BY_PERSON | {"client_column": "silo"}


def visits(rng, patient, silos, start):
    size = len(silos)
    keys, labels = start + np.arange(size), rng.uniform(0, 10, size)
    return pd.DataFrame({"silo": silos, "patient": patient, "key": keys, "label": labels})


def random_table(rng, patients=30):
    parts = [
        visits(rng, f"p{n}", rng.choice(list("abc"), rng.integers(1, 6)), 10 * n)
        for n in range(patients)
    ]
    return pd.concat(parts).sample(frac=1, random_state=rng).reset_index(drop=True)


def places(data):
    """Where each person's rows are, and what they hold."""
    found = {}
    for part in ("train", "validation", "test"):
        clients = getattr(data, part)
        for place, id_ in enumerate(clients.ids):
            for row in clients.rows_of(place):
                person = clients.persons[row]
                entry = (part, place, id_, person, clients.features[row, 0], clients.labels[row])
                found.setdefault(data.person_ids[person], []).append(entry)
    return found


@pytest.mark.parametrize("seed", range(18))
def test_replacing_a_persons_rows_moves_nobody(seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng)
    silos = [
        OWN_SILOS,
        OWN_SILOS | {"partition": "iid", "clients": 4},
        BY_PERSON | {"drop_columns": "silo"},
    ][seed % 3]
    holding = [{}, {"folds": 3, "fold": 1}][seed % 2]
    options = silos | holding | {"split_seed": seed}
    target = table.patient[0]
    held_by = table.silo[table.patient == target].unique()
    new_rows = visits(rng, target, np.repeat(held_by, rng.choice([1, 50])), 1000)
    neighbour = pd.concat([table[table.patient != target], new_rows])
    one, other = load(table, **options), load(neighbour, **options)
    before, after = places(one), places(other)
    assert {entry[:4] for entry in before.pop(target)} == {entry[:4] for entry in after.pop(target)}
    assert before == after
    assert one.conditions == other.conditions == ()
    assert one.target_scaling == other.target_scaling
    assert all(len({entry[0] for entry in entries}) == 1 for entries in before.values())


def test_folds_hold_out_each_person_once_and_silos_are_even():
    table, options = random_table(np.random.default_rng(0)), BY_PERSON | {"drop_columns": "silo"}
    folds = [load(table, folds=4, fold=fold, clients=3, **options) for fold in range(4)]
    held = [np.unique(data.train.persons[data.validation.rows]) for data in folds]
    assert [len(persons) for persons in held] == [6] * 4
    assert len(np.unique(held)) == 24
    train = folds[0].train
    assert [len(set(train.persons[train.rows_of(silo)])) for silo in range(3)] == [6] * 3


def test_a_small_client_keeps_a_person_to_train_on():
    table = visits(np.random.default_rng(0), range(8), list("aabbccdd"), 0)
    for seed in range(10):
        data = load(table, test_fraction=0.5, val_fraction=0, split_seed=seed, **OWN_SILOS)
        assert data.train.ids == tuple("abcd")
    assert len(load(table.assign(silo=table.patient), **OWN_SILOS).train) == 5


def test_the_fingerprint_sees_whose_rows_they_are():
    table = random_table(np.random.default_rng(0))
    swapped = table.assign(patient=table.patient[::-1].to_numpy())
    options = OWN_SILOS | {"val_fraction": 0, "test_fraction": 0}
    assert load(table, **options).fingerprint != load(swapped, **options).fingerprint


def test_the_roster_of_persons_is_a_condition_at_client_level():
    data = load(random_table(np.random.default_rng(0)), **OWN_SILOS)
    assert data.for_unit("person").conditions == data.for_unit("example").conditions == ()
    assert "which persons" in data.for_unit("client").conditions[0]


def test_bad_rows_move_nobody_and_a_lost_person_is_a_condition():
    table = random_table(np.random.default_rng(0))
    before = places(load(table, **OWN_SILOS))
    lost = next(person for person, entries in before.items() if entries[0][0] == "train")
    table.loc[table.patient == lost, "label"] = np.nan
    with pytest.warns(UserWarning, match="bad"):
        data = load(table, bad_rows="drop", **OWN_SILOS)
    assert data.conditions == ("which persons have a row with no bad cell",)
    assert places(data) == {person: before[person] for person in before if person != lost}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "iid", "clients": 25}, "persons.* to 22, not 25"),
        ({"partition": "iid", "examples_per_client": 2}, "cuts through persons"),
        ({"partition": "shards:2"}, "cuts through persons"),
        ({"folds": 25, "fold": 0}, "folds.* to 24, not 25"),
        ({"person_column": "patinet"}, "no column 'patinet'"),
    ],
)
def test_what_persons_rule_out(options, message):
    with pytest.raises(UsageError, match=message):
        load(random_table(np.random.default_rng(0)), **OWN_SILOS | options)


def test_test_rows_keep_their_client(xy):
    x, y = xy
    ids = np.arange(200) // 20
    for data in (load((x, y, ids)), load((x, y, ids), test=(x[:50], y[:50], ids[:50]))):
        by_client = data.test_by_client
        assert sorted(by_client.rows) == sorted(data.test.rows)
        for place, id_ in enumerate(by_client.ids):
            assert set(by_client[place][0][:, 0] // 20) == {int(id_)}
    assert load(xy).test_by_client is None
    assert load((x, y, ids), test=xy).test_by_client is None
