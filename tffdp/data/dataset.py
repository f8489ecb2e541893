"""The federated data set: training clients, validation data and a pooled test set."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Clients:
    """Clients of any sizes, as row numbers into arrays that they share (often memory-mapped).

    Client i holds the rows `rows[offsets[i]:offsets[i + 1]]`.
    """

    features: np.ndarray  # uint8 pixels, or float32
    labels: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray
    ids: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)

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
        """Fresh float32 inputs (pixels in [0, 1]) and int32 labels of the given rows."""
        inputs = np.asarray(self.features)[rows]
        if inputs.dtype == np.uint8:
            inputs = np.divide(inputs, np.float32(255), dtype=np.float32)
        return inputs, np.asarray(self.labels)[rows].astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Column:
    """A table's input column: one number, or one indicator for each of its categories."""

    name: str
    categories: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """Maps flat inputs to `(x - mean) / scale`, times `components` if given.

    It is applied by the model's first layers, so that a saved model takes raw inputs.
    """

    mean: np.ndarray
    scale: np.ndarray
    components: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class FederatedData:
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

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.train.features.shape[1:]
