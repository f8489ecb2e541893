"""The Gaussian mechanism on the sum of clipped updates, for client-level privacy.

McMahan, Ramage, Talwar and Zhang 2018, "Learning Differentially Private Recurrent Language
Models", Algorithm 1, with FlatClip, the fixed-denominator estimator f̃_f and every weight w_k = 1.
Their S is the clip, their z the noise multiplier, and their qW the expected cohort. They clip
after each local step; as in TFF, the update is clipped here once, when it is complete.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tffdp import seeds
from tffdp.errors import UsageError
from tffdp.privacy import clipping, noise, samplers
from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.display import span
from tffdp.privacy.mechanisms.interface import (
    Contribution,
    Description,
    Noise,
    PrivacyState,
    Senders,
)

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client
    from tffdp.models.layout import Tally
    from tffdp.models.network import Network
    from tffdp.privacy.plan import Plan


class Gaussian:
    """`interface.Mechanism` says what each method is for."""

    default_sampler = "poisson"
    default_clip: float | str = "adaptive"

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    # The server's side of a round.

    def contribute(
        self, updates: np.ndarray, state: PrivacyState, senders: Senders
    ) -> tuple[Contribution, np.ndarray]:
        """FlatClip: each whole update is scaled by min(1, S / ‖Δ‖)."""
        total, norms = clipping.clipped_sum(updates, state.clip)
        return Contribution(total, clipping.votes(self.plan, norms, state.clip)), norms

    def no_contribution(self, size: int) -> Contribution:
        return Contribution(np.zeros(size, np.float32), votes=0)

    def draw_noise(self, key: int, round_: int, size: int, factor: float) -> Noise | None:
        on_total = np.zeros(size)
        if self.plan.noise_multiplier:
            on_total = noise.for_round(key, seeds.Stream.UPDATE_NOISE, round_, size)
        (on_votes,) = noise.for_round(key, seeds.Stream.COUNT_NOISE, round_, 1)
        return Noise(factor * on_total, factor * on_votes)

    def release(
        self, summed: Contribution, draws: Noise | None, state: PrivacyState, round_: int
    ) -> tuple[np.ndarray | None, PrivacyState]:
        """(Σ Δ + N(0, (zS)²)) / qW. The divisor is the same however many clients came."""
        assert draws is not None
        plan, total = self.plan, summed.total
        expected_cohort = plan.cohort_sizes[round_]  # an IndexError past the plan's end
        if plan.noise_multiplier:
            standard_deviation = self._update_noise[round_] * state.clip
            # The sign makes no difference to privacy. With this one, a seed gives TFF's result.
            total = total - (standard_deviation * draws.on_total).astype(np.float32)

        next_clip = clipping.planned_clip(plan, round_ + 1)
        if plan.clip == "adaptive":  # Andrew et al. 2021; clipping.py explains the votes
            votes = summed.votes + self._count_noise[round_] * draws.on_votes
            next_clip = clipping.adapted_clip(state.clip, votes, expected_cohort)
        return total / np.float32(expected_cohort), state._replace(clip=next_clip)

    def log_columns(self, survivors: int) -> dict[str, float]:
        return {}

    @functools.cached_property
    def _update_noise(self) -> np.ndarray:
        return clipping.update_noise(self.plan)

    @functools.cached_property
    def _count_noise(self) -> np.ndarray:
        return clipping.count_noise(self.plan)

    # A client trains as it would without privacy.

    def batches(self, rows: np.ndarray, client: Client) -> Iterator[np.ndarray]:
        random = client.random(seeds.Stream.BATCHES)
        return samplers.shuffled_batches(rows, client.steps, client.settings.batch_size, random)

    def gradient(
        self, network: Network, weights: np.ndarray, x: np.ndarray, y: np.ndarray, client: Client
    ) -> tuple[np.ndarray, Tally]:
        return network.gradient(weights, x, y, client.random(seeds.Stream.LAYERS))

    # What it is charged, and what the statement says.

    def ledger(self) -> Ledger:
        return self.plan.ledger

    def check(self) -> None:
        plan = self.plan
        if plan.accountant == "pld" and plan.sampler not in ("poisson", "cyclic"):
            raise UsageError("The pld accountant does not cover fixed-size cohorts. Use rdp.")
        is_constant = plan.schedule == "flat" and len(set(plan.cohort_sizes)) == 1
        if plan.sampler == "cyclic" and not is_constant:
            raise UsageError(
                "The cyclic sampler, which correlated noise needs, is accounted only for the "
                "flat schedule and a constant cohort."
            )

    def describe(self, rounds: int) -> Description:
        plan, sampler = self.plan, samplers.sampler_of(self.plan)
        sampling = sampler.description.format(
            cohort=f"{span(plan.cohort_sizes[:rounds])} of {plan.clients:,} clients",
            participations=samplers.most_participations(plan, rounds),
            separation=plan.clients // plan.cohort_sizes[0],
        )
        public = "The roster of clients, and who takes part when, are treated as public."
        if sampler.is_secret:
            public = (
                "Who took part in a round, and how many, must stay secret. The roster of clients "
                "is treated as public."
            )
        trust = "the server sees the clipped updates, and adds the noise"
        protected = "all the data of one client"
        return Description(protected, sampler.adjacency, sampling, trust, (public,))

    @property
    def name(self) -> str:
        return self.plan.schedule_name

    @property
    def remembered_vectors(self) -> int:
        return 0

    def total_noise(self) -> float:
        return math.hypot(*np.divide(self.plan.noise_multipliers, self.plan.cohort_sizes))
