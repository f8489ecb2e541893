"""Splits a pool into training clients, validation data and a test set.

What one client holds must not change what another trains on. So whole clients are chosen from the
public roster; a client's rows are held out by the seed, its id and its own size; and rows without
an owner are split by their position and number. Which persons a client holds is public, and their
numbers of rows are not: so persons are held out and partitioned whole, from their roster.
"""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tffdp.data import partitions
from tffdp.data.holding_out import (
    TEST,
    TRAIN,
    VALIDATION,
    check_folds,
    has_many_clients,
    hold_out,
    hold_out_validation,
    parts_of_client,
)
from tffdp.data.options import DataOptions
from tffdp.data.partitions import Partition
from tffdp.data.pool import Clients, Pool
from tffdp.errors import UsageError, listing

LABELS_CONDITION = "the labels, by which the examples were partitioned"
SIZES_CONDITION = "the sizes of the data's own clients, whose rows were partitioned anew"
_ROSTER_CONDITION = "which clients have a row with no bad cell"
_PERSONS_CONDITION = "which persons have a row with no bad cell"
_MOST_PLACES = 50_000_000  # clients x examples_per_client


class Split(NamedTuple):
    train: Clients
    validation: Clients
    test: Clients
    caveats: list[str]
    conditions: list[str]
    test_owners: np.ndarray | None  # indexed like the labels: a place in `ids`, or -1
    ids: Sequence[str]
    person_ids: Sequence[str]


@dataclasses.dataclass
class _Assignment:
    """Row `rows[i]` of the source goes to the client `ids[owners[i]]` and the part `parts[i]`."""

    rows: np.ndarray
    owners: np.ndarray
    parts: np.ndarray
    ids: Sequence[str]
    caveats: list[str] = dataclasses.field(default_factory=list)
    conditions: list[str] = dataclasses.field(default_factory=list)


def split(pool: Pool, options: DataOptions) -> Split:
    """Splits by `options`, whose defaults have been filled in."""
    if pool.persons is not None:
        pool = _with_public_order(pool)
        return _gather(pool, _assign_persons(pool, options), options)
    if options.partition is None:
        pool = _with_public_order(pool)
        assignment = _keep_clients(pool, options)
    else:
        if partitions.parse(options.partition).uses_labels:
            pool = pool.without_dropped_rows()  # these may have no label
        assignment = _simulate_clients(pool, options, strata=np.zeros(pool.source_rows, int))
        if pool.owners is not None and options.unit == "client":
            assignment.conditions.append(SIZES_CONDITION)
    if pool.is_kept is not None:
        _leave_out_dropped_rows(assignment, pool.is_kept, options.unit)
    return _gather(pool, assignment, options)


def split_as_first_release(pool: Pool, options: DataOptions) -> Split:
    """The split of the named data sets, and of the runs that the first release stored.

    It breaks the rule above: the test set is stratified by label, and the rows held out of a
    client depend on the other clients' sizes. The pool must have no dropped rows.
    """
    if options.partition is not None:
        return _gather(pool, _simulate_clients(pool, options, strata=pool.labels), options)
    test_rng, client_rng, validation_rng = _generators(options)
    rows, owners = _rows_of_chosen_clients(pool, options.clients, client_rng)
    parts = np.where(hold_out(owners, options.test_fraction, test_rng, whole=False), TEST, TRAIN)
    rest = np.flatnonzero(parts == TRAIN)
    whole = has_many_clients(owners[rest], options)
    parts[rest[hold_out_validation(owners[rest], options, validation_rng, whole=whole)]] = (
        VALIDATION
    )
    return _gather(pool, _Assignment(rows, owners, parts, pool.ids), options)


def _generators(options: DataOptions) -> list[np.random.Generator]:
    """One for each step, so that one option does not reshuffle what another decides."""
    return np.random.default_rng(options.split_seed).spawn(3)


def _with_public_order(pool: Pool) -> Pool:
    """Sorts ids that came from rows, 2 before 10: training keys randomness by a client's index."""
    if pool.owners is not None and pool.ids_follow_rows:
        owners, ids = _sorted(pool.owners, pool.ids)
        pool = dataclasses.replace(pool, owners=owners, ids=ids)
    if pool.persons is not None:
        persons, ids = _sorted(pool.persons, pool.person_ids)
        pool = dataclasses.replace(pool, persons=persons, person_ids=ids)
    return pool


def _sorted(places: np.ndarray, ids: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """The same ids, less those that no row has, in order; and each row's new place among them."""
    used = [ids[place] for place in np.unique(places[places >= 0])]
    used.sort(key=lambda id_: (re.sub(r"\d+", lambda number: number[0].zfill(30), id_), id_))
    new_places = {id_: place for place, id_ in enumerate(used)}
    renumbered = np.array([new_places.get(id_, -1) for id_ in ids])
    return np.where(places < 0, -1, renumbered[places]), used


def _keep_clients(pool: Pool, options: DataOptions) -> _Assignment:
    """Holds out some of the pool's own clients, or some rows of each."""
    test_rng, client_rng, validation_rng = _generators(options)
    rows, owners = _rows_of_chosen_clients(pool, options.clients, client_rng)
    roster, sizes = np.unique(owners, return_counts=True)
    parts = np.full(len(rows), TRAIN)
    # Only at example level are sizes public, and may show that clients have no rows to spare.
    if has_many_clients(owners, options) or (options.unit == "example" and sizes.mean() < 1.25):
        parts[hold_out(owners, options.test_fraction, test_rng, whole=True)] = TEST
        rest = np.flatnonzero(parts == TRAIN)
        parts[rest[hold_out_validation(owners[rest], options, validation_rng, whole=True)]] = (
            VALIDATION
        )
    else:
        check_folds(options.folds or 0, len(rows), "rows")
        by_client = np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])
        for client, places in zip(roster, by_client, strict=True):
            parts[places] = parts_of_client(pool.ids[client], len(places), options)
    return _Assignment(rows, owners, parts, pool.ids)


def _simulate_clients(pool: Pool, options: DataOptions, strata: np.ndarray) -> _Assignment:
    """Holds out test rows of each stratum, and partitions the rest among new clients."""
    assert options.partition is not None
    assert options.clients is not None
    partition, clients = partitions.parse(options.partition), options.clients
    labels = pool.labels if partition.uses_labels else np.zeros(pool.source_rows, int)
    test_rng, client_rng, validation_rng = _generators(options)
    rows = pool.training_rows
    is_test = hold_out(strata[rows], options.test_fraction, test_rng, whole=False)
    rows, test_rows = rows[~is_test], rows[is_test]

    caveats = []
    places = _places(options, partition, clients, len(rows))
    if places > len(rows):
        caveats.append(
            f"{len(rows):,} examples are repeated to fill {places:,} places. That flatters "
            "the accuracy, and voids any guarantee for a single example."
        )
        is_client_held = hold_out_validation(
            np.arange(clients), options, validation_rng, whole=True
        )
        each = places // clients
        rows, owners = _repeated(labels, rows, is_client_held, each, partition, client_rng)
        is_held = is_client_held[owners]
    else:
        if options.examples_per_client:
            rows = client_rng.choice(rows, places, replace=False)
        owners = partition.assign(labels[rows], clients, client_rng)
        whole = has_many_clients(owners, options)
        is_held = hold_out_validation(owners, options, validation_rng, whole=whole)
    if options.unit == "client":
        caveats.append(
            f"The clients are simulated (partition {partition}): one person's examples may "
            "lie with several clients."
        )
    return _Assignment(
        np.concatenate([rows, test_rows]),
        np.concatenate([owners, np.full(len(test_rows), -1)]),
        np.concatenate([np.where(is_held, VALIDATION, TRAIN), np.full(len(test_rows), TEST)]),
        [str(client) for client in range(clients)],
        caveats,
        [LABELS_CONDITION] if partition.uses_labels else [],
    )


def _assign_persons(pool: Pool, options: DataOptions) -> _Assignment:
    """Holds out whole persons, from every client that has rows of theirs."""
    assert pool.persons is not None
    test_rng, client_rng, validation_rng = _generators(options)
    if options.partition is None:
        rows, owners = _rows_of_chosen_clients(pool, options.clients, client_rng)
    else:
        rows, owners = pool.training_rows, np.full(len(pool.training_rows), -1)
    has_person = pool.persons[rows] >= 0
    rows, owners = rows[has_person], owners[has_person]
    roster, places = np.unique(pool.persons[rows], return_inverse=True)

    parts = np.where(hold_out(roster, options.test_fraction, test_rng, whole=True), TEST, TRAIN)
    rest = np.flatnonzero(parts == TRAIN)
    check_folds(options.folds or 0, len(rest), "persons")
    parts[rest[hold_out_validation(roster[rest], options, validation_rng, whole=True)]] = VALIDATION
    ids = pool.ids
    if options.partition is not None:
        silos = np.full(len(roster), -1)
        silos[rest] = _silos_of_persons(parts[rest] == TRAIN, options, client_rng)
        owners, ids = silos[places], [str(silo) for silo in range(silos.max() + 1)]
    # A client of several persons keeps one to train on. A client of one is held out with them.
    for client in _untrained(owners, parts[places]):
        if len(persons := np.unique(places[owners == client])) > 1:
            parts[persons[0]] = TRAIN
    assignment = _Assignment(rows, owners, parts[places], ids)
    if names := [ids[client] for client in _untrained(owners, assignment.parts)]:
        warnings.warn(f"Clients held out with their only person: {listing(names)}.", stacklevel=2)
    if pool.is_test is not None and np.isin(pool.persons[pool.is_test], roster).any():
        assignment.caveats.append("Some test rows are of persons who have training rows too.")
    if pool.is_kept is not None:
        _leave_out_rows_of_persons(assignment, pool)
    return assignment


def _untrained(owners: np.ndarray, parts: np.ndarray) -> np.ndarray:
    return np.setdiff1d(owners[owners >= 0], owners[parts == TRAIN])


def _silos_of_persons(
    is_training: np.ndarray, options: DataOptions, rng: np.random.Generator
) -> np.ndarray:
    """Each person's simulated client. All clients get equally many training persons."""
    assert options.clients is not None
    if options.clients > is_training.sum():
        raise UsageError(
            f"{is_training.sum():,} training persons are too few for {options.clients:,} clients."
        )
    order = np.lexsort((rng.random(len(is_training)), ~is_training))
    return np.argsort(order) % options.clients


def _leave_out_rows_of_persons(assignment: _Assignment, pool: Pool) -> None:
    assert pool.persons is not None
    assert pool.is_kept is not None
    stays, is_train = pool.is_kept[assignment.rows], assignment.parts == TRAIN
    if not (stays & is_train).any():
        raise UsageError("Every training row has a bad cell, so none is left.")
    pairs = np.stack([assignment.owners, pool.persons[assignment.rows]], axis=1)
    lost = {*map(tuple, pairs[is_train & ~stays])} - {*map(tuple, pairs[is_train & stays])}
    if lost:
        assignment.conditions.append(_PERSONS_CONDITION)
    assignment.rows = (np.cumsum(pool.is_kept) - 1)[assignment.rows[stays]]
    assignment.owners, assignment.parts = assignment.owners[stays], assignment.parts[stays]


def _leave_out_dropped_rows(assignment: _Assignment, is_kept: np.ndarray, unit: str) -> None:
    """Rows are dropped after the split, so that one turning bad moves no other row."""
    training_clients = np.unique(assignment.owners[assignment.parts == TRAIN])
    stays = is_kept[assignment.rows]
    owners, parts = assignment.owners[stays], assignment.parts[stays]
    assignment.rows = (np.cumsum(is_kept) - 1)[assignment.rows[stays]]
    assignment.owners, assignment.parts = owners, parts

    # A client with no training row left takes back one that it held out.
    emptied = np.setdiff1d(training_clients, owners[parts == TRAIN])
    present, first_places = np.unique(owners, return_index=True)
    parts[first_places[np.isin(present, emptied)]] = TRAIN
    lost = np.setdiff1d(emptied, present)
    if len(lost) == len(training_clients):
        raise UsageError("Every training row has a bad cell, so none is left.")
    if len(lost):
        assignment.conditions.append(_ROSTER_CONDITION)
    if unit == "example":
        assignment.caveats.append(
            "Which rows were dropped as bad: the public sizes count only the rows that were kept."
        )


def _gather(pool: Pool, assignment: _Assignment, options: DataOptions) -> Split:
    rows, owners, ids = assignment.rows, assignment.owners, assignment.ids
    is_train, is_validation = assignment.parts == TRAIN, assignment.parts == VALIDATION
    test_rows, test_owners = rows[assignment.parts == TEST], owners[assignment.parts == TEST]
    if pool.is_test is not None:
        test_rows = np.flatnonzero(pool.kept(pool.is_test))
        test_owners = np.full(len(test_rows), -1)
        if pool.owners is not None and options.partition is None:
            test_owners = pool.kept(pool.owners)[test_rows]
    owner_of_row = np.full(len(pool.labels), -1, np.int32)
    owner_of_row[test_rows] = test_owners

    caveats = list(assignment.caveats)
    if np.isin(test_owners, owners[is_train]).any():
        caveats.append("Test examples belong to training clients; scores on them get no noise.")
    if np.isin(owners[is_validation], owners[is_train]).any():
        caveats.append("Validation rows belong to training clients; scores on them get no noise.")
    return Split(
        pool.group(rows[is_train], owners[is_train], ids),
        pool.group(rows[is_validation], owners[is_validation], ids),
        pool.group(test_rows, np.zeros_like(test_rows), ["test"]),
        caveats,
        assignment.conditions,
        owner_of_row if (test_owners >= 0).any() else None,
        ids,
        pool.person_ids,
    )


def _rows_of_chosen_clients(
    pool: Pool, count: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `count` clients chosen at random, or of all, and their owners."""
    assert pool.owners is not None
    rows, roster = pool.training_rows, pool.roster
    if count is not None and count > len(roster):
        raise UsageError(
            f"The data has {len(roster):,} clients, not {count:,}. Ask for fewer, or give a "
            "partition, such as iid, to simulate more."
        )
    rows = rows[np.isin(pool.owners[rows], rng.permutation(roster)[:count])]
    return rows, pool.owners[rows]


def _places(options: DataOptions, partition: Partition, clients: int, examples: int) -> int:
    """How many examples the clients are to hold in all."""
    each = options.examples_per_client
    if each is None:
        return examples
    if not partition.gives_exactly(each):
        raise UsageError(
            f"The partition {partition} cannot give each client exactly {each:,} examples. Use "
            "iid, similarity, or a number of shards that divides examples_per_client."
        )
    if options.unit == "example" and clients * each > examples:
        raise UsageError(
            f"{clients:,} clients of {each:,} examples need {clients * each:,}, and there are "
            f"{examples:,}. Repeating them would void an example-level guarantee: ask for fewer."
        )
    if clients * each > _MOST_PLACES:
        raise UsageError(f"clients times examples_per_client may be {_MOST_PLACES:,} at most.")
    return clients * each


def _repeated(
    labels: np.ndarray,
    rows: np.ndarray,
    is_held: np.ndarray,
    each: int,
    partition: Partition,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Rows, repeated until every client has `each`, and their owners.

    The clients that are held out draw on rows of their own, so that no training client has them.
    """
    rows = rng.permutation(rows)
    is_for_held = is_held[np.arange(len(rows)) % len(is_held)]
    copies, owners = [], []
    for side in np.unique(is_held):
        members, distinct = np.flatnonzero(is_held == side), rows[is_for_held == side]
        if not len(distinct):
            raise UsageError(f"{len(rows):,} examples are too few to hold any out for validation.")
        copies.append(np.resize(distinct, len(members) * each))
        owners.append(members[partition.assign(labels[copies[-1]], len(members), rng)])
    return np.concatenate(copies), np.concatenate(owners)
