"""Training sees a model's trainable weights as one flat vector. This is the way there and back."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tffdp.errors import UsageError


class Layout:
    """The shapes of the trainable variables, in order."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.shapes = list(shapes)
        self.sizes = [math.prod(shape) for shape in shapes]
        self.size = sum(self.sizes)
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        self.places = [slice(start, end) for start, end in bounds]

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """Views of a flat vector, or of one for each client, in the variables' shapes."""
        clients = weights.shape[:-1]
        parts = zip(self.places, self.shapes, strict=True)
        return [weights[..., place].reshape(clients + shape) for place, shape in parts]

    def join_checked(self, what: str, parts: object) -> np.ndarray:
        """The flat form of what came from a user's code."""
        if not isinstance(parts, list | tuple) or list(map(np.shape, parts)) != self.shapes:
            raise UsageError(f"{what} must be a list of arrays of the shapes {self.shapes}.")
        return join(parts)


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)


class Tally(NamedTuple):
    """Sums over the examples that were trained on."""

    loss: float = 0.0
    correct: float = 0.0
    examples: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(self, other, strict=True)))
