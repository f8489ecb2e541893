"""From clients' updates to the round's sum. On every backend, each update passes through here."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tffdp.algorithms.interface import Arrays
from tffdp.algorithms.round import Job, State
from tffdp.models.layout import Tally
from tffdp.privacy.clipping import norms_of
from tffdp.privacy.mechanisms.interface import Contribution, Senders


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

    def add(self, other: Metrics) -> None:
        self.tally = self.tally.plus(other.tally)
        self.had_nonfinite_update |= other.had_nonfinite_update
        self.cohort += other.cohort
        self.clipped += other.clipped
        self.raw_total = self.raw_total + other.raw_total
        self.raw_norms += other.raw_norms


@dataclasses.dataclass
class CohortSum:
    """What some of a round's clients did."""

    contribution: Contribution
    metrics: Metrics
    client_states: dict[int, Arrays] = dataclasses.field(default_factory=dict)
    unclipped: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def empty(cls, job: Job) -> CohortSum:
        return cls(job.mechanism.no_contribution(job.network.layout.size), Metrics())

    def add(self, other: CohortSum) -> None:
        total, votes, survivors = self.contribution
        more = other.contribution
        total += more.total
        self.contribution = Contribution(total, votes + more.votes, survivors + more.survivors)
        self.metrics.add(other.metrics)
        self.client_states |= other.client_states
        for name, array in other.unclipped.items():
            self.unclipped[name] = self.unclipped.get(name, 0) + array


def scales_and_weights(job: Job, state: State, cohort: np.ndarray) -> np.ndarray:
    """A row for each client: the algorithm's factor on its update, and its weight in the sum."""
    factors = np.ones((len(cohort), 2), np.float32)
    if len(cohort) and job.algorithm.update_scales:
        factors[:, 0] = job.algorithm.update_scales(job, cohort)
    if len(cohort) and job.settings.weighting == "size":
        sizes = job.sizes[cohort]
        factors[:, 1] = sizes / sizes.sum() * job.plan.cohort_sizes[state.round]
    return factors


def contribute(
    job: Job,
    state: State,
    clients: np.ndarray,
    deltas: np.ndarray,
    factors: np.ndarray,
    tallies: Sequence[Tally],
) -> CohortSum:
    """The arrays have a row for each client. The mechanism acts last, so nothing undoes it."""
    updates = _times(deltas, factors[:, :1])
    if transform := job.settings.transform_update:
        layout = job.network.layout
        results = [transform(layout.split(update.copy())) for update in updates]
        updates = np.stack(
            [layout.join_checked("What transform_update returns", each) for each in results]
        )
    updates = _times(updates, factors[:, 1:])
    senders = Senders(job.key, state.round, clients)
    contribution, norms = job.mechanism.contribute(updates, state.privacy, senders)

    is_finite = np.isfinite(norms)
    tally = Tally(*np.array(tallies)[is_finite].sum(axis=0))
    metrics = Metrics(tally, had_nonfinite_update=not is_finite.all())
    if job.settings.diagnostics:
        metrics.cohort = len(deltas)
        metrics.clipped = int(np.sum(norms[is_finite] > state.privacy.clip))
        metrics.raw_total = deltas[is_finite].sum(axis=0, dtype=float)
        metrics.raw_norms = norms_of(deltas[is_finite]).tolist()
    return CohortSum(contribution, metrics)


def _times(updates: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return updates if (factors == 1).all() else updates * factors  # usually, it saves a copy
