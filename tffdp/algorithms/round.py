"""One round of federated learning with privacy, and the values that pass through it.

McMahan, Ramage, Talwar and Zhang 2018, "Learning Differentially Private Recurrent Language
Models", Algorithm 1: this is the body of its main training loop. Their θ is the weights, their Cᵗ
the cohort, and their Δᵗ the mean update.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tffdp import seeds, threads
from tffdp.algorithms import checks
from tffdp.algorithms.interface import Algorithm, Arrays, Server
from tffdp.privacy import samplers
from tffdp.privacy.mechanisms.interface import Mechanism, PrivacyState

if TYPE_CHECKING:
    from tffdp.algorithms.settings import RoundSettings
    from tffdp.backends import Backend
    from tffdp.backends.cohort import Metrics
    from tffdp.data import FederatedData
    from tffdp.models.network import Network
    from tffdp.privacy.plan import Plan


@dataclasses.dataclass(frozen=True)
class Job:
    """Everything that stays fixed during a run."""

    data: FederatedData
    plan: Plan
    settings: RoundSettings
    network: Network
    algorithm: Algorithm
    mechanism: Mechanism
    backend: Backend
    key: int = dataclasses.field(repr=False)  # every random draw follows from it

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """Each training client's size. At person level it counts persons, since rows are secret."""
        if self.plan.unit == "person":
            return np.broadcast_to(self.plan.client_sizes, self.plan.clients)
        return self.data.train.sizes

    def in_round(self, round_: int) -> Job:
        """With that round's learning rates, if they change."""
        settings = self.settings.in_round(round_)
        return self if settings is self.settings else dataclasses.replace(self, settings=settings)

    def cohort(self, round_: int) -> np.ndarray:
        """The clients that are sampled and then report. Each drops out by a coin of its own."""
        sampled = samplers.draw_cohort(self.plan, self.key, round_)
        if not self.settings.client_dropout:
            return sampled
        coins = seeds.generator(self.key, seeds.Stream.DROPOUT, round_).random(self.plan.clients)
        return sampled[coins[sampled] >= self.settings.client_dropout]


@dataclasses.dataclass(frozen=True)
class State:
    """Everything that changes during a run, which is what a checkpoint holds."""

    round: int  # how many are done, and so the number of the next, counted from 0
    weights: np.ndarray  # all the trainable ones, as one flat vector
    privacy: PrivacyState
    server: Arrays = dataclasses.field(default_factory=dict)
    clients: dict[int, Arrays] = dataclasses.field(default_factory=dict)
    average: np.ndarray | None = None  # of late rounds' weights, under `average_last`

    @property
    def model_weights(self) -> np.ndarray:
        """What is scored and saved."""
        return self.weights if self.average is None else self.average


# An engine does a whole round: `federated_round` for one job, or TFF's own. A backend does only the
# clients' part of `federated_round`.
Engine = Callable[[State, float], tuple[State, "Metrics"]]


def federated_round(job: Job, state: State, noise_factor: float = 1.0) -> tuple[State, Metrics]:
    """The next state, and what the round measured. Only `react=` changes the noise factor."""
    job, mechanism, t = job.in_round(state.round), job.mechanism, state.round
    cohort = job.cohort(t)
    # The noise does not depend on the clients, so it is drawn while they train.
    draws = threads.start(mechanism.draw_noise, job.key, t, len(state.weights), noise_factor)

    # For each client: algorithm.client_update, and then mechanism.contribute, which clips.
    summed = job.backend.sum_clients(job, state, cohort)
    mean, privacy = mechanism.release(summed.contribution, draws.result(), state.privacy, t)
    summed.metrics.of_mechanism = mechanism.log_columns(summed.contribution.survivors)
    clients = state.clients | summed.client_states
    if mean is None:  # a secure sum of too few clients: the server's optimizer waits too
        waiting = dataclasses.replace(state, round=t + 1, privacy=privacy, clients=clients)
        return waiting, summed.metrics

    server = Server(t, state.weights, state.server, job.plan, job.settings, job.network.layout)
    # Under client-level privacy `unclipped` is empty: an algorithm that fills it is refused.
    result = job.algorithm.server_update(server, mean, summed.unclipped)
    weights, server_state = checks.server_result(result, state.weights)
    return State(t + 1, weights, privacy, server_state, clients, state.average), summed.metrics
