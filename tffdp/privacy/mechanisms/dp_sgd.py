"""DP-SGD on each client, for example-level privacy.

Abadi et al. 2016, "Deep Learning with Differential Privacy", Algorithm 1. Each client adds its own
noise and has its own account, so the guarantee also holds toward the server.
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

_MOST_LEDGER_ENTRIES = 20_000_000


class DpSgd:
    default_sampler = "fixed"
    default_clip = 1.0
    remembered_vectors = 0

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    # The client's side of a round.

    def batches(self, rows: np.ndarray, client: Client) -> Iterator[np.ndarray]:
        random = client.random(seeds.Stream.BATCHES)
        for _ in range(client.steps):
            yield rows[samplers.poisson_sample(random, len(rows), client.settings.batch_size)]

    def gradient(
        self, network: Network, weights: np.ndarray, x: np.ndarray, y: np.ndarray, client: Client
    ) -> tuple[np.ndarray, Tally]:
        """(Σ clipped gradients + N(0, (σC)²)) / L, where L is the expected size of a batch."""
        clip = clipping.planned_clip(self.plan, client.round)
        layers = client.random(seeds.Stream.LAYERS)
        total, tally = network.clipped_gradient_sum(weights, x, y, layers, clip)
        return self.noised_mean(total, client), tally

    def noised_mean(self, total: np.ndarray, client: Client) -> np.ndarray:
        if standard_deviation := self.step_noise(client.round, client.index):
            random = client.random(seeds.Stream.GRADIENT_NOISE)
            noise.add_to_gradient(total, standard_deviation, random)
        # Dividing by the real size would tell who is in the batch.
        total /= np.float32(min(client.settings.batch_size, client.size))
        return total

    def step_noise(self, round_: int, client_index: int) -> float:
        """σC: the standard deviation of what this client adds to each step's clipped sum."""
        multiplier = self.plan.noise_multipliers[round_] * float(self._factors[client_index])
        return multiplier * clipping.planned_clip(self.plan, round_) if multiplier else 0.0

    @functools.cached_property
    def _factors(self) -> np.ndarray:
        """Each client's factor on the noise multiplier: see per_client.py."""
        return np.broadcast_to(self.plan.noise_factors or 1.0, self.plan.clients)

    # The updates are private already, so the server only takes their mean.

    def contribute(
        self, updates: np.ndarray, state: PrivacyState, senders: Senders
    ) -> tuple[Contribution, np.ndarray]:
        total, norms = clipping.clipped_sum(updates, math.inf)
        return Contribution(total, votes=0), norms

    def no_contribution(self, size: int) -> Contribution:
        return Contribution(np.zeros(size, np.float32), votes=0)

    def draw_noise(self, key: int, round_: int, size: int, factor: float) -> None:
        return None

    def release(
        self, summed: Contribution, draws: Noise | None, state: PrivacyState, round_: int
    ) -> tuple[np.ndarray, PrivacyState]:
        mean = summed.total / np.float32(self.plan.cohort_sizes[round_])
        return mean, PrivacyState(clipping.planned_clip(self.plan, round_ + 1))

    def log_columns(self, survivors: int) -> dict[str, float]:
        return {}

    # What it is charged, and what the statement says.

    def ledger(self) -> Ledger:
        """An account for each client, with the steps that it really takes. Equal ones merge."""
        plan = self.plan
        local_steps = np.broadcast_to(plan.local_steps, plan.clients)
        steps = np.zeros((plan.clients, plan.rounds), int)
        for t in range(plan.rounds):
            cohort = samplers.draw_cohort(plan, plan.participation_seed, t)
            steps[cohort, t] = local_steps[cohort]
        sizes = np.broadcast_to(plan.client_sizes, plan.clients)
        _, levels = np.unique(self._factors, return_inverse=True)
        _, kept, account_of = np.unique(
            np.column_stack([sizes, levels, steps]), return_index=True, return_inverse=True, axis=0
        )
        joint = {tuple(sorted(account_of[list(each)].tolist())) for each in plan.overlaps or ()}
        return Ledger(
            rates=np.repeat(
                np.minimum(plan.batch_size / sizes[kept, None], 1), plan.rounds, axis=1
            ),
            steps=steps[kept],
            noise=np.array(plan.noise_multipliers),
            account_of=account_of,
            noise_factors=self._factors[kept] if plan.per_client_noise else None,
            joint=tuple(sorted(joint)),
        )

    def check(self) -> None:
        plan = self.plan
        if plan.sampler != "fixed":
            raise UsageError(
                f"{plan.unit.title()}-level plans have cohorts of a fixed size, not {plan.sampler} "
                "ones."
            )
        if plan.clip == "adaptive":
            raise UsageError(
                f"Adaptive clipping is not covered at {plan.unit} level. Give a clip norm."
            )
        if (plan.clients + len(plan.overlaps or ())) * plan.rounds > _MOST_LEDGER_ENTRIES:
            raise UsageError(f"clients times rounds may be {_MOST_LEDGER_ENTRIES:,} at most.")
        if plan.per_client_noise and plan.overlaps:
            raise UsageError(
                "per_client_noise does not cover a person who is with several clients, as one is "
                f"with the clients numbered {plan.overlaps[0]}. Leave per_client_noise out."
            )

    def describe(self, rounds: int) -> Description:
        plan = self.plan
        batches = np.minimum(plan.client_sizes, plan.batch_size or 0)  # a small client takes all
        return Description(
            protected="one example (one row)",
            adjacency="every client keeps its size, and one row gives no gradient (zero-out)",
            sampler=(
                f"Poisson batches of {span(batches)} {plan.unit}s on average, and "
                f"{span(plan.local_steps)} steps a round, on {span(plan.cohort_sizes[:rounds])} of "
                f"{plan.clients:,} clients. Each client has its own ledger, and ε is the largest. "
                "No credit is taken for sampling clients"
            ),
            trust="none in the server, since each client adds its own noise",
            not_covered=(
                "A person with several rows is protected less than this ε says.",
                "Client sizes, and who takes part when, are treated as public.",
            ),
        )

    @property
    def name(self) -> str:
        return self.plan.schedule_name + (", by client" if self.plan.per_client_noise else "")

    def total_noise(self) -> float:
        plan = self.plan
        sizes = np.broadcast_to(plan.client_sizes, plan.clients)
        # How much of a client's noise reaches the mean, when clients are weighted by size.
        gains = self._factors * sizes / sizes.mean() / np.minimum(sizes, plan.batch_size or sizes)
        rounds = np.sum(np.square(plan.noise_multipliers) / plan.cohort_sizes)
        return math.sqrt(rounds * np.mean(gains**2 * plan.local_steps))
