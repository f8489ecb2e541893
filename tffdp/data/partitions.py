"""Partitions of examples among simulated clients. None leaves a client empty."""

from typing import Any, NamedTuple

import numpy as np

from tffdp.data.spreadsheet import to_numbers
from tffdp.errors import UsageError, one_of

_FORMS = "iid, dirichlet:A with A above 0, shards:S with a whole S, or similarity:G from 0 to 1"


class Partition(NamedTuple):
    kind: str
    parameter: float = 1

    def __str__(self) -> str:
        return self.kind if self.kind == "iid" else f"{self.kind}:{self.parameter:g}"

    @property
    def uses_labels(self) -> bool:
        return self.kind != "iid" and self != ("similarity", 1)

    @property
    def shards(self) -> int:
        """How many pieces a client's examples come in."""
        return int(self.parameter) if self.kind == "shards" else 1

    def assign(self, labels: np.ndarray, clients: int, rng: Any) -> np.ndarray:
        """Each example's client."""
        count, pieces = len(labels), clients * self.shards
        if pieces > count:
            raise UsageError(f"{count:,} examples are too few for {self}. Ask for fewer clients.")
        if self.kind == "dirichlet":
            return _dirichlet(labels, clients, self.parameter, rng)
        # The examples are put in an order and cut into equal pieces. Shards are sorted by label.
        # Otherwise evenly spaced places, a share G of all, keep their random example.
        holders = rng.permutation(pieces) % clients if self.kind == "shards" else np.arange(pieces)
        share = 0 if self.kind == "shards" else self.parameter
        is_sorted = np.diff(np.floor(np.arange(count + 1) * share)) == 0
        rows = rng.permutation(count)
        rows[is_sorted] = rows[is_sorted][np.argsort(labels[rows[is_sorted]], kind="stable")]
        return holders[np.argsort(rows) * pieces // count]


def parse(text: object) -> Partition:
    name, _, parameter = str(text).partition(":")
    kind = one_of("partition", name, ("iid", "dirichlet", "shards", "similarity"))
    number = float(to_numbers([parameter])[0])
    fits = {"iid": not parameter, "dirichlet": 0 < number < 1e12, "similarity": 0 <= number <= 1}
    if not fits.get(kind, number >= 1 and number % 1 == 0):
        raise UsageError(f"The partition must be {_FORMS}, not {text!r}.")
    return Partition(kind, 1 if kind == "iid" else number)


def _dirichlet(labels: np.ndarray, clients: int, alpha: float, rng: Any) -> np.ndarray:
    """Shares out each class in proportions drawn from Dirichlet(α)."""
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet(np.full(clients, alpha)))
    # Whoever drew nothing takes an example from a client that has more than one.
    served, first_rows = np.unique(owners, return_index=True)
    empty = np.setdiff1d(np.arange(clients), served)
    spare = np.delete(np.arange(len(labels)), first_rows)
    owners[rng.choice(spare, len(empty), replace=False)] = empty
    return owners
