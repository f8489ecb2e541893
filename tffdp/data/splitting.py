"""Splits a pool into training clients, validation data and a test set.

What one client holds must not change what another trains on. So whole clients are chosen from the
public roster; a client's rows are held out by the seed, its id and its own size; and rows without
an owner are split by their position and number. Which persons a client holds is public, and their
numbers of rows are not: so persons are held out and partitioned whole, from their roster.

Only a *stratified* split, which is for public data, breaks this rule. It draws test rows from each
class in proportion, and evens out the rounding over all the clients' sizes.
"""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from tffdp.data import partitions
from tffdp.data.files import check_limit
from tffdp.data.options import DataOptions
from tffdp.data.pool import Pool
from tffdp.errors import UsageError

FEW_CLIENTS = 50  # with fewer, a held-out tenth of them is too small a sample
TRAIN, VALIDATION, TEST = range(3)
_TEST_DRAWS, _CLIENT_DRAWS, _VALIDATION_DRAWS = range(3)
_SIZES_CONDITION = "the sizes of the data's own clients, whose rows were partitioned anew"

Rows = np.ndarray  # an entry for each row


@dataclasses.dataclass
class Split:
    """Row `rows[i]` goes to the client `ids[owners[i]]`, or to none for -1, and to `parts[i]`."""

    rows: np.ndarray
    owners: np.ndarray
    parts: np.ndarray
    ids: Sequence[str]
    caveats: list[str] = dataclasses.field(default_factory=list)
    conditions: list[str] = dataclasses.field(default_factory=list)


def split(pool: Pool, options: DataOptions, *, stratified: bool) -> Split:
    """Splits by `options`, whose defaults have been filled in. Its rows index the pool's labels."""
    is_kept = np.ones(len(pool.labels), bool) if pool.is_kept is None else pool.is_kept
    is_test = np.zeros_like(is_kept) if pool.is_test is None else pool.is_test
    rows, places = np.flatnonzero(~is_test), np.cumsum(is_kept) - 1
    owners = np.full(len(is_kept), -1)
    if pool.owners is not None and options.partition is None:
        owners = pool.owners
        rows = rows[np.isin(owners[rows], _chosen_clients(owners[rows], options))]

    if pool.persons is not None:
        rows = rows[pool.persons[rows] >= 0]
        made = _by_person(Split(rows, owners[rows], rows, pool.ids), pool.persons, options)
        if np.isin(pool.persons[is_test], pool.persons[rows]).any():
            made.caveats.append("Some test rows are of persons who have training rows too.")
    elif options.partition is None:
        rows = rows[owners[rows] >= 0]
        parts = _by_client(owners[rows], pool.ids, options, stratified)
        made = Split(rows, owners[rows], parts, pool.ids)
    else:
        # A row that is dropped may have no label to go by.
        rows = rows[is_kept[rows]] if partitions.parse(options.partition).uses_labels else rows
        made = _simulated(rows, pool.labels[places], options, stratified)
        if pool.owners is not None and options.unit == "client" and not stratified:
            made.conditions.append(_SIZES_CONDITION)
    if not is_kept.all():
        _drop_bad_rows(made, pool, is_kept, options)
    own_test = np.flatnonzero(is_test & is_kept)
    made.rows = places[np.r_[made.rows, own_test]]
    made.owners = np.r_[made.owners, owners[own_test]]
    made.parts = np.r_[made.parts, np.full(len(own_test), TEST)]
    return made


def _draws(options: DataOptions, step: int) -> Generator:
    """One for each step, so that one option does not reshuffle what another decides."""
    return np.random.default_rng(options.split_seed).spawn(3)[step]


def _chosen_clients(owners: np.ndarray, options: DataOptions) -> np.ndarray:
    roster = np.setdiff1d(owners, [-1])
    if (options.clients or 0) > len(roster):
        advice = "Ask for fewer, or give a partition, such as iid, to simulate more"
        raise UsageError(f"The data has only {len(roster):,} clients. {advice}.")
    return _draws(options, _CLIENT_DRAWS).permutation(roster)[: options.clients]


def _by_client(owners: Rows, ids: Sequence[str], options: DataOptions, stratified: bool) -> Rows:
    """Each row's part, from holding out some of the pool's own clients or some rows of each."""
    roster, sizes = np.unique(owners, return_counts=True)
    whole = options.unit == "client" and len(roster) >= FEW_CLIENTS
    if stratified:
        return _parts(owners, options, whole=whole)
    # Only at example level are sizes public, and may show that clients have no rows to spare.
    if whole or (options.unit == "example" and sizes.mean() < 1.25):
        return _parts(owners, options, whole=True)
    _check_folds(options, len(owners))
    each = [_parts_of_client(ids[i], n, options) for i, n in zip(roster, sizes, strict=True)]
    return np.concatenate(each)[np.argsort(np.argsort(owners, kind="stable"))]


def _parts_of_client(id_: str, size: int, options: DataOptions) -> np.ndarray:
    """The part of each of a client's rows. At least one row is left to train on."""
    key = int.from_bytes(hashlib.sha256(id_.encode(errors="surrogatepass")).digest())
    rng = np.random.default_rng(np.random.SeedSequence(options.split_seed, spawn_key=(key,)))
    # Rounding at random keeps the overall fractions right even when clients are tiny.
    test_draw, validation_draw = rng.random(2)
    test_size = min(int((options.test_fraction or 0) * size + test_draw), size - 1)
    ranks = np.arange(size - test_size)
    if options.folds:
        is_held = (ranks + int(validation_draw * options.folds)) % options.folds == options.fold
    else:
        is_held = ranks < int((options.val_fraction or 0) * len(ranks) + validation_draw)
    is_held[-1] &= not is_held.all()
    parts = np.r_[np.full(test_size, TEST), np.where(is_held, VALIDATION, TRAIN)]
    return parts[rng.permutation(size)]


def _by_person(made: Split, persons: np.ndarray, options: DataOptions) -> Split:
    """Holds out whole persons, from every client that has rows of theirs."""
    roster, places = np.unique(persons[made.rows], return_inverse=True)
    parts = _parts(roster, options, whole=True)
    if options.partition is not None and options.clients:
        rest, training = np.flatnonzero(parts != TEST), np.sum(parts == TRAIN)
        if options.clients > training:
            raise UsageError(f"{training:,} training persons are too few. Ask for fewer clients.")
        # All clients get equally many training persons.
        order = np.lexsort((_draws(options, _CLIENT_DRAWS).random(len(rest)), parts[rest] != TRAIN))
        silos = np.full(len(roster), -1)
        silos[rest] = np.argsort(order) % options.clients
        made.owners, made.ids = silos[places], [*map(str, range(options.clients))]
    # A client of several persons keeps one to train on. A client of one is held out with them.
    for client in np.setdiff1d(made.owners, [-1, *made.owners[parts[places] == TRAIN]]):
        if len(held := np.unique(places[made.owners == client])) > 1:
            parts[held[0]] = TRAIN
    return dataclasses.replace(made, parts=parts[places])


def _simulated(rows: Rows, labels: Rows, options: DataOptions, stratified: bool) -> Split:
    """Holds out test rows, and partitions the rest among new clients."""
    partition, rng = partitions.parse(options.partition), _draws(options, _CLIENT_DRAWS)
    clients, each = options.clients or 0, options.examples_per_client or 0
    check_limit("clients times examples_per_client", "places", clients * each, 50_000_000)
    if each and (partition.kind == "dirichlet" or each % partition.shards):
        raise UsageError(f"The partition {partition} cannot give each client exactly {each:,}.")
    strata = labels[rows] if stratified else np.zeros_like(rows)
    is_test = _hold_out(strata, options.test_fraction, _draws(options, _TEST_DRAWS), whole=False)
    rows, test_rows, caveats = rows[~is_test], rows[is_test], []
    labels = labels if partition.uses_labels else np.zeros(len(labels))
    if clients * each > len(rows):
        caveats.append(f"{len(rows):,} examples are repeated to fill {clients * each:,} places.")
        if options.unit == "example":
            raise UsageError(f"{caveats[0]} That would void an example-level guarantee.")
        caveats[0] += " That flatters the accuracy, and voids any guarantee for a single example."
        # The clients that are held out draw on rows of their own.
        is_client_held = _validation(np.arange(clients), options, whole=True)
        rows, sides = rng.permutation(rows), []
        for side in np.unique(is_client_held):
            members = np.flatnonzero(is_client_held == side)
            if not len(own := rows[np.resize(is_client_held, len(rows)) == side]):
                raise UsageError(f"{len(rows):,} examples are too few to hold any out.")
            own = np.resize(own, len(members) * each)
            sides.append((own, members[partition.assign(labels[own], len(members), rng)]))
        rows, owners = np.concatenate(sides, axis=1)
        is_held = is_client_held[owners]
    else:
        rows = rng.choice(rows, clients * each, replace=False) if each else rows
        owners = partition.assign(labels[rows], clients, rng)
        whole = options.unit == "client" and clients >= FEW_CLIENTS
        is_held = _validation(owners, options, whole=whole)
    if options.unit == "client":
        caveat = "one person's examples may lie with several clients"
        caveats.append(f"The clients are simulated (partition {partition}): {caveat}.")
    parts = np.r_[np.where(is_held, VALIDATION, TRAIN), np.full(len(test_rows), TEST)]
    owners, ids = np.r_[owners, np.full(len(test_rows), -1)], [*map(str, range(clients))]
    conditions = ["the labels, by which the examples were partitioned"] * partition.uses_labels
    return Split(np.r_[rows, test_rows], owners, parts, ids, caveats, conditions)


def _drop_bad_rows(made: Split, pool: Pool, is_kept: np.ndarray, options: DataOptions) -> None:
    """Rows are dropped after the split, so that one turning bad moves no other row."""
    units, kind = made.owners, "clients"
    if pool.persons is not None:  # each person, as held by each client
        units, kind = made.owners * len(pool.person_ids) + pool.persons[made.rows], "persons"
    training, stays = np.unique(units[made.parts == TRAIN]), is_kept[made.rows]
    made.rows, made.owners, made.parts = made.rows[stays], made.owners[stays], made.parts[stays]
    # A client with no training row left takes back one that it held out.
    emptied = np.setdiff1d(training, units[stays][made.parts == TRAIN])
    present, first_places = np.unique(units[stays], return_index=True)
    made.parts[first_places[np.isin(present, emptied)]] = TRAIN
    if TRAIN not in made.parts:
        raise UsageError("Every training row has a bad cell, so none is left.")
    if not np.isin(emptied, present).all():
        made.conditions.append(f"which {kind} have a row with no bad cell")
    if options.unit == "example" and kind == "clients":
        caveat = "the public sizes count only the rows that were kept"
        made.caveats.append(f"Which rows were dropped as bad: {caveat}.")


def _parts(groups: np.ndarray, options: DataOptions, *, whole: bool) -> np.ndarray:
    is_test = _hold_out(groups, options.test_fraction, _draws(options, _TEST_DRAWS), whole=whole)
    parts = np.full(len(groups), TEST)
    is_held = _validation(groups[~is_test], options, whole=whole)
    parts[~is_test] = np.where(is_held, VALIDATION, TRAIN)
    return parts


def _validation(groups: np.ndarray, options: DataOptions, *, whole: bool) -> np.ndarray:
    """Marks the rows of the fold, or of the fraction, that is held out."""
    rng = _draws(options, _VALIDATION_DRAWS)
    if not options.folds:
        return _hold_out(groups, options.val_fraction, rng, whole=whole)
    present, places = np.unique(groups, return_inverse=True)
    _check_folds(options, len(present if whole else groups))
    if whole:
        return rng.permutation(len(present))[places] % options.folds == options.fold
    return np.argsort(np.lexsort((rng.random(len(groups)), places))) % options.folds == options.fold


def _check_folds(options: DataOptions, available: int) -> None:
    if (options.folds or 0) > available:
        raise UsageError(
            f"{available:,} clients, persons or rows cannot make {options.folds:,} folds."
        )


def _hold_out(groups: Rows, fraction: float | None, rng: Generator, *, whole: bool) -> Rows:
    """Marks a fraction of the groups if `whole`, else of each group's rows, never all of them.

    Without `whole`, the rows that are marked in one group depend on the sizes of all groups.
    """
    if not fraction:
        return np.zeros(len(groups), bool)
    present, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    wanted, spare = max(1, round(fraction * len(groups))), len(groups) - len(present)
    if whole or 2 * spare < wanted:  # groups of one row have none to spare
        count = min(max(1, round(fraction * len(present))), len(present) - 1)
        return np.isin(groups, rng.permutation(present)[:count])
    # Rounding the running total keeps the overall fraction right even when groups are tiny.
    counts = np.diff(np.cumsum(sizes - 1) * min(wanted, spare) // spare, prepend=0)
    ranks = np.argsort(np.lexsort((rng.random(len(groups)), places)))
    return ranks - (np.cumsum(sizes) - sizes)[places] < counts[places]
