"""What a backend gives back: the sum over some of a round's clients."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tffdp.algorithms.states import Arrays
from tffdp.models.layout import Tally
from tffdp.privacy.mechanism import Contribution


@dataclass
class Metrics:
    """What a round measured without noise. It goes to the log, and never to the server."""

    tally: Tally = field(default_factory=Tally)
    had_nonfinite_update: bool = False
    of_mechanism: dict[str, float] = field(default_factory=dict)  # its log columns
    # The rest is kept only for diagnostics.
    cohort: int = 0
    clipped: int = 0
    raw_total: np.ndarray | float = 0.0
    raw_norms: list[float] = field(default_factory=list)

    def add(self, other: Self) -> None:
        self.tally = self.tally.plus(other.tally)
        self.had_nonfinite_update |= other.had_nonfinite_update
        for name in ("cohort", "clipped", "raw_total", "raw_norms"):
            vars(self)[name] += getattr(other, name)


@dataclass
class CohortSum:
    contribution: Contribution = field(default_factory=Contribution)
    metrics: Metrics = field(default_factory=Metrics)
    client_states: dict[int, Arrays] = field(default_factory=dict)
    unclipped: dict[str, np.ndarray] = field(default_factory=dict)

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
