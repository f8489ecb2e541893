"""Examples as a source gave them (a pool), and as clients hold them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import string
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from tffdp.errors import UsageError, listing

_MAX_EXAMPLES = 50_000_000
_MAX_VALUES = 2_000_000_000  # examples x inputs
MAX_CLASSES = 10_000
FAR_FROM_ZERO = 10_000  # times a column's range: float32 then has three digits left for it
TASKS = ("classification", "regression", "next-token")
DIGITS = tuple(string.digits)
CHARACTERS = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
# What a reader may take from the data without noise.
CLASSES_CONDITION = "the list of classes"
TYPES_CONDITION = "the columns' types"
CATEGORIES_CONDITION = "the categories of text columns"
FILL_CONDITION = "the values that fill bad cells"


@dataclasses.dataclass(frozen=True, eq=False)
class Clients:
    """Clients of any sizes, as row numbers into arrays that they share (often memory-mapped).

    Client i holds the rows `rows[offsets[i]:offsets[i + 1]]`.
    """

    features: np.ndarray  # uint8 pixels, or float32
    labels: np.ndarray  # class numbers, float32 quantities, or a row of token numbers
    rows: np.ndarray
    offsets: np.ndarray
    ids: tuple[str, ...]
    # Indexed like `labels`: a place in the data's `person_ids`. A test row may have none, -1.
    persons: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Clients: {len(self):,} with {len(self.rows):,} examples>"

    def __getitem__(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and labels of one client."""
        return self.take(self.rows_of(client))

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def rows_of(self, client: int) -> np.ndarray:
        client = range(len(self))[client]
        return self.rows[self.offsets[client] : self.offsets[client + 1]]

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fresh float32 inputs (pixels in [0, 1]) and int32 labels, or float32 in a regression."""
        inputs, labels = np.asarray(self.features)[rows], np.asarray(self.labels)[rows]
        if inputs.dtype == np.uint8:
            inputs = np.divide(inputs, np.float32(255), dtype=np.float32)
        elif inputs.dtype == np.int16:  # features that are kept in half the memory
            inputs = inputs.astype(np.float32)
        return inputs, labels.astype(np.float32 if labels.dtype.kind == "f" else np.int32)

    def regrouped(self, rows: np.ndarray, owners: np.ndarray, ids: Sequence[str]) -> Clients:
        """Gives `rows[i]` to the client `ids[owners[i]]`. Those who get nothing are left out."""
        present, sizes = np.unique(owners, return_counts=True)
        return dataclasses.replace(
            self,
            rows=rows[np.lexsort((rows, owners))],
            offsets=np.concatenate([[0], np.cumsum(sizes)]),
            ids=tuple(ids[owner] for owner in present),
        )

    def pooled(self) -> Clients:
        """The same examples, held by one client."""
        return dataclasses.replace(self, offsets=np.array([0, len(self.rows)]), ids=("pooled",))


@dataclasses.dataclass(frozen=True)
class Column:
    """A table's input column: one number, or one indicator for each of its categories."""

    name: str
    categories: tuple[str, ...] | None = None
    # From the schema. They stay out of the repr, which the fingerprints of stored runs hash.
    is_declared: bool = dataclasses.field(default=False, repr=False)
    bounds: tuple[float, float] | None = dataclasses.field(default=None, repr=False)
    # Taken off each number, and off the bounds, where float32 could not tell the numbers apart.
    origin: float = dataclasses.field(default=0.0, repr=False)

    @property
    def width(self) -> int:
        """How many inputs it takes up."""
        return len(self.categories) if self.categories else 1


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """A source's examples, before they are partitioned or held out.

    `is_test`, `owners`, `persons` and `is_kept` have an entry for each row of the source.
    `features` and `labels` lack the rows that were dropped for a bad cell.
    """

    features: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    task: str = "classification"
    label_bounds: tuple[float, float] | None = None  # a regression's, from the schema
    is_test: np.ndarray | None = None  # None if the source has no test set
    owners: np.ndarray | None = None  # a place in `ids`, or -1; None if rows have no owner
    is_kept: np.ndarray | None = None  # None if no row was dropped
    ids: Sequence[str] = ()
    persons: np.ndarray | None = None  # a place in `person_ids`, or -1
    person_ids: Sequence[str] = ()  # in order of appearance
    ids_follow_rows: bool = False  # `ids` are in order of appearance, which is not public
    repeats_rows: bool = False  # clients hold several copies of each of their rows
    pixels_as_given: bool = False  # a user's arrays, whose background may have any shade
    default_clients: int | None = None  # for a partition of rows that have no owner
    default_test_fraction: float = 0.2
    columns: tuple[Column, ...] = ()
    other_columns: tuple[tuple[str, str], ...] = ()  # the role and name of each that is no input
    caveats: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()

    @property
    def source_rows(self) -> int:
        return len(self.labels if self.is_kept is None else self.is_kept)

    @property
    def training_rows(self) -> np.ndarray:
        """The source's rows that are not in its own test set."""
        if self.is_test is None:
            return np.arange(self.source_rows)
        return np.flatnonzero(~self.is_test)

    @property
    def roster(self) -> np.ndarray:
        """The source's own clients, less any that have only test rows."""
        assert self.owners is not None
        return np.setdiff1d(self.owners[self.training_rows], [-1])

    def without_dropped_rows(self) -> Pool:
        """The pool of a source that never had the rows that were dropped."""
        if self.is_kept is None:
            return self
        is_test = None if self.is_test is None else self.is_test[self.is_kept]
        pool = dataclasses.replace(self, is_test=is_test, is_kept=None)
        if self.owners is None:
            return pool
        owners, ids = numbered(self.ids[i] if i >= 0 else "" for i in self.owners[self.is_kept])
        return dataclasses.replace(pool, owners=owners, ids=ids)

    @property
    def is_image(self) -> bool:
        return is_image(self.features)

    def group(self, rows: np.ndarray, owners: np.ndarray, ids: Sequence[str]) -> Clients:
        persons = None if self.persons is None else self.kept(self.persons)
        nobody = Clients(self.features, self.labels, np.arange(0), np.arange(1), (), persons)
        return nobody.regrouped(rows, owners, ids)

    def kept(self, entries: np.ndarray) -> np.ndarray:
        """From an entry for each row of the source to an entry for each label."""
        return entries if self.is_kept is None else entries[self.is_kept]

    def noting(self, *caveats: str) -> Pool:
        return dataclasses.replace(self, caveats=self.caveats + caveats)

    def expecting(
        self, title: str, *, train: int, test: int, found: tuple[int, int] | None = None
    ) -> Pool:
        """Says so if files with the right names are not the published data set."""
        found = found or (len(self.training_rows), self.source_rows - len(self.training_rows))
        if found == (train, test):
            return self
        caveat = (
            f"This is not the official {title}: it has {found[0]:,} training and {found[1]:,} "
            f"test examples, not {train:,} and {test:,}."
        )
        warnings.warn(caveat, stacklevel=2)
        return self.noting(caveat)


def is_image(features: np.ndarray) -> bool:
    return features.ndim == 3 or (features.ndim == 4 and features.shape[-1] in (1, 3, 4))


def numbered(ids: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    """Each id's place among the distinct ids, and those, in order of appearance."""
    places: dict[str, int] = {}
    return np.array([places.setdefault(id_, len(places)) for id_ in ids]), list(places)


def loses_digits(numbers: np.ndarray) -> bool:
    """Whether numbers lie so far from 0 that float32 merges them, as it does Unix times."""
    least, most = float(numbers.min()), float(numbers.max())
    if min(abs(least), abs(most)) <= FAR_FROM_ZERO * (most - least):
        return False
    return len(np.unique(numbers.astype(np.float32))) < len(np.unique(numbers))


def check_client_names(source: str, names: Sequence[str]) -> None:
    """Refuses files, folders or keys that would each be a client, but are something else."""
    words = {name: set(re.split(r"[\W\d_]+", name.lower())) for name in names}
    training = [name for name in names if words[name] & {"train", "training"}]
    held = [name for name in names if words[name] & {"test", "testing", "val", "validation"}]
    if len(names) > 1 and ((training and held) or "test" in map(str.lower, names)):
        raise UsageError(
            f"{source} holds {listing([*training[:1], held[0]])}, which would be trained on alike. "
            "Give a test set apart, as in load(train, test=test), or rename them if they are "
            "clients."
        )
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise UsageError(f"{source} holds {count} clients named {name!r}. Keep one, or rename.")


def check_classes(name: str, count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise UsageError(f"{name} must hold 2 to {MAX_CLASSES:,} classes, but holds {count:,}.")


def check_size(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape[:1]) > _MAX_EXAMPLES or math.prod(shape) > _MAX_VALUES:
        raise UsageError(
            f"{name} holds {' x '.join(f'{length:,}' for length in shape)} values, and the limit "
            f"is {_MAX_EXAMPLES:,} examples or {_MAX_VALUES:,} values."
        )


def check_labels(name: str, labels: np.ndarray, classes: int) -> None:
    wrong = labels[(labels < 0) | (labels >= classes)]
    if len(wrong):
        raise UsageError(f"{name} has the label {wrong[0]:g}, outside 0 to {classes - 1:,}.")
