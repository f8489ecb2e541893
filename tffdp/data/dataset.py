"""The federated data set: training clients, validation data and a pooled test set."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import html
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tffdp.data.pool import Clients, Column
from tffdp.data.preprocessing import Preprocessing
from tffdp.errors import UsageError, one_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_COLUMNS_SHOWN = 50


@dataclasses.dataclass(frozen=True, eq=False)
class FederatedData:
    """What `load` returns. Label or token k stands for `classes[k]`; a regression has none."""

    name: str
    train: Clients
    validation: Clients
    test: Clients
    classes: tuple[str, ...]
    is_image: bool = False
    columns: tuple[Column, ...] = ()  # tables only
    preprocessing: Preprocessing | None = None
    caveats: tuple[str, ...] = ()  # sentences for the privacy statement's list of what is left out
    options: dict[str, object] = dataclasses.field(default_factory=dict)  # how it was loaded
    conditions: tuple[str, ...] = ()  # what was taken from the data without noise; see Run
    task: str = "classification"
    target_scaling: tuple[float, float] | None = None  # a regression's centre and scale
    person_ids: tuple[str, ...] = ()
    _other_columns: tuple[tuple[str, str], ...] = ()  # the role and name of each that is no input
    _is_public: bool = False  # a named data set
    _test_owners: tuple[np.ndarray, Sequence[str]] | None = None  # each row's place among these ids
    _has_ink_at_one: bool = False  # grey images whose background the kit has put at 0
    # Splits these features again: as `load` did, and as the first release did.
    _split_again: Callable[[np.ndarray], tuple[FederatedData, FederatedData]] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.train.features.shape[1:]

    @functools.cached_property
    def test_by_client(self) -> Clients | None:
        """The test rows, grouped by their client. None if they have no clients."""
        if self._test_owners is None:
            return None
        owners, ids = self._test_owners
        # -1, the place of a row without a client, finds the last id.
        return self.test.regrouped(self.test.rows, owners[self.test.rows], [*ids, "(no client)"])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short digest that changes with the examples, their split or the preprocessing."""
        parts = (self.train, self.validation, self.test)
        shared = {id(part.features): part.features for part in parts}
        # A CRC for the bulk: it is several times as fast, and the danger is accident, not forgery.
        bulk = [(x.shape, zlib.crc32(np.ascontiguousarray(x).data)) for x in shared.values()]
        return self._digest(bulk)

    def _digest(self, bulk: object = None) -> str:
        """A digest of all but the features, for which `bulk` stands."""
        digest = hashlib.sha256(repr((bulk, self.classes, self.columns)).encode())
        if self.task != "classification":
            digest.update(repr((self.task, self.target_scaling)).encode())
        if origins := {column.name: column.origin for column in self.columns if column.origin}:
            digest.update(repr(origins).encode())
        for part in (self.train, self.validation, self.test):
            for numbers in (part.rows, part.offsets, part.labels[part.rows]):
                dtype = "<f8" if numbers.dtype.kind == "f" else "<i8"
                digest.update(numbers.astype(dtype).tobytes())
            if part.persons is not None:
                digest.update(part.persons[part.rows].astype("<i8").tobytes())
        if self.preprocessing:
            digest.update(self.preprocessing.to_bytes())
        return digest.hexdigest()[:16]

    def _notice_edits(self) -> None:
        """Forgets the fingerprint, since the arrays may have been changed in place."""
        before = vars(self).pop("fingerprint", None)
        if before is not None and before != self.fingerprint:
            vars(self).pop("_first_release", None)

    def _for_unit(self, unit: str) -> FederatedData:
        """A split may have read the clients' sizes or persons, which at client level are secret."""
        if self._is_public or unit != "client":
            return self
        if self.person_ids:
            condition = "which persons the clients hold, by a split that keeps persons whole"
        elif self.options.get("unit") == "example":
            condition = "the clients' sizes, by a split that was made for example level"
        else:
            return self
        conditions = tuple(dict.fromkeys([*self.conditions, condition]))
        return dataclasses.replace(self, conditions=conditions)

    def _as_first_release(self) -> FederatedData | None:
        """The data as the first release loaded it, for its stored runs. None if it is the same."""
        return self._first_release

    @functools.cached_property
    def _first_release(self) -> FederatedData | None:
        if self._split_again is None:
            return None
        try:
            loaded, first = self._split_again(self.train.features)
        except UsageError:  # the first release refused this call, so it stored no run
            return None
        if self.options.get("pooled"):
            loaded, first = loaded.pooled(), first.pooled()
        was_edited = loaded._digest() != self._digest()
        if was_edited or first._digest() == self._digest():
            return None
        return dataclasses.replace(first, name=self.name, options=self.options | first.options)

    def pooled(self) -> FederatedData:
        """The same data with all training clients merged into one, for centralised training."""
        options = {**self.options, "pooled": True}
        return dataclasses.replace(self, train=self.train.pooled(), options=options)

    def to_tff(self, split: str = "train") -> Any:
        """The "train", "validation" or "test" clients as a `tff.simulation.datasets.ClientData`.

        Elements hold `label` and `pixels` for images, and otherwise `x` and `y`. As in TFF's
        EMNIST, the background of the kit's grey images is 1.
        """
        clients = getattr(self, one_of("split", split, ("train", "validation", "test")))
        if not len(clients):
            raise UsageError(f"{self.name} was loaded with no {split} data.")
        from tffdp.data.client_data import ClientData  # TFF takes seconds to load

        return ClientData(clients, self.task, inverts_pixels=self._has_ink_at_one)

    def plot(self, kind: str = "labels", ax: Axes | None = None) -> Figure:
        """Draws the training clients' "sizes", "labels" (who holds what) or image "examples"."""
        from tffdp.data import plots

        return plots.draw(self.name, self.train, self.classes, kind, ax)

    def __repr__(self) -> str:
        return "\n  ".join([self.name, *(f"{key}: {text}" for key, text in self._summary())])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{key}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for key, text in self._summary()
        )
        return f"<table><caption>{html.escape(self.name)}</caption>{rows}</table>"

    def _summary(self) -> list[tuple[str, str]]:
        train, validation = self.train, self.validation
        sizes = f"{train.sizes.min():,} to {train.sizes.max():,} each"
        shape = " x ".join(map(str, self.shape))
        inputs = "tokens" if self.task == "next-token" else "pixels" if self.is_image else "numbers"
        lines = [
            ("training", f"{len(train):,} clients, {len(train.rows):,} examples ({sizes})"),
            ("validation", f"{len(validation):,} clients, {len(validation.rows):,} examples"),
            ("test", f"{len(self.test.rows):,} examples"),
            ("inputs", f"{shape} {inputs}"),
            self._summary_of_labels(),
        ]
        if train.persons is not None:
            parts = {"training": train, "validation": validation, "test": self.test}
            persons = (np.setdiff1d(train.persons[part.rows], [-1]) for part in parts.values())
            counts = (f"{len(each):,} {name}" for each, name in zip(persons, parts, strict=True))
            lines.append(("persons", ", ".join(counts)))
        lines += self._summary_of_columns()
        if self.conditions:
            taken = "; ".join(self.conditions)
            lines.append(("taken without noise", f"{taken}. Any ε is conditional on these."))
        return lines + [("note", caveat) for caveat in self.caveats]

    def _summary_of_labels(self) -> tuple[str, str]:
        if self.task == "regression":
            labels = self.train.labels[self.train.rows]
            return "regression", f"labels from {labels.min():g} to {labels.max():g}"
        if self.task == "next-token":
            return "next-token", f"a vocabulary of {len(self.classes):,}, in which 0 is padding"
        classes = ", ".join(self.classes[:10]) + (", ..." if len(self.classes) > 10 else "")
        return "classes", f"{len(self.classes)} ({classes})"

    def _summary_of_columns(self) -> list[tuple[str, str]]:
        """What became of each of a table's columns."""
        names = collections.defaultdict(list)
        for column in self.columns:
            if column.categories:
                names["categorical columns"].append(f"{column.name} ({column.width})")
            else:
                less = f" (less {column.origin:.15g})" if column.origin else ""
                names["numeric columns"].append(column.name + less)
        for role, name in self._other_columns:
            names[role].append(name)
        for listed in names.values():
            if len(listed) > _MOST_COLUMNS_SHOWN:
                listed[_MOST_COLUMNS_SHOWN:] = [f"and {len(listed) - _MOST_COLUMNS_SHOWN:,} more"]
        return [(role, ", ".join(listed)) for role, listed in names.items()]
