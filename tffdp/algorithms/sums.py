"""What a backend gives back: the sum over some of a round's clients."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np

from tffdp.algorithms.states import Arrays
from tffdp.models.layout import Tally
from tffdp.privacy.mechanism import Contribution


@dataclasses.dataclass
class Metrics:
    """What a round measured without noise. It goes to the log, and never to the server."""

    tally: Tally = dataclasses.field(default_factory=Tally)
    had_nonfinite_update: bool = False
    of_mechanism: dict[str, float] = dataclasses.field(default_factory=dict)  # its log columns
    # The rest is kept only for diagnostics.
    cohort: int = 0
    clipped: int = 0
    raw_total: np.ndarray | float = 0.0
    raw_norms: list[float] = dataclasses.field(default_factory=list)

    def add(self, other: Self) -> None:
        self.tally = self.tally.plus(other.tally)
        self.had_nonfinite_update |= other.had_nonfinite_update
        self.cohort += other.cohort
        self.clipped += other.clipped
        self.raw_total += other.raw_total
        self.raw_norms += other.raw_norms


@dataclasses.dataclass
class CohortSum:
    contribution: Contribution = dataclasses.field(default_factory=Contribution)
    metrics: Metrics = dataclasses.field(default_factory=Metrics)
    client_states: dict[int, Arrays] = dataclasses.field(default_factory=dict)
    unclipped: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable[Self]) -> Self:
        """They are added in order, and one at a time, so that few are held at once."""
        total = cls()
        for part in parts:
            total.contribution = total.contribution.plus(part.contribution)
            total.metrics.add(part.metrics)
            total.client_states |= part.client_states
            for name, array in part.unclipped.items():
                total.unclipped[name] = total.unclipped.get(name, 0) + array
        return total
