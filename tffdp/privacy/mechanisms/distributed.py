"""Distributed noise: each client adds a share, and the server sees only the sum of their messages.

Agarwal, Kairouz and Liu 2021, "The Skellam Mechanism for Differentially Private Federated
Learning". A secure sum adds integers modulo 2^bits, so an update is first rotated, scaled and
rounded, as in Kairouz, Liu and Steinke 2021, "The Distributed Discrete Gaussian Mechanism for
Federated Learning with Secure Aggregation". The sum is simulated: nothing is encrypted.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from tffdp import seeds
from tffdp.errors import UsageError
from tffdp.privacy import clipping, noise
from tffdp.privacy.accounting.events import Skellam
from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.mechanisms.gaussian import Gaussian
from tffdp.privacy.mechanisms.interface import (
    Contribution,
    Description,
    Noise,
    PrivacyState,
    Senders,
)
from tffdp.privacy.mechanisms.local import IS_SIMULATED, check_for_untrusted_server

if TYPE_CHECKING:
    from tffdp.privacy.plan import Plan

DEFAULT_BITS = 16
DEFAULT_DIMENSION = 2**18  # of a plan that is made with no model at hand
_STANDARD_DEVIATIONS = 4  # k: a coordinate of the sum wraps around only beyond so many
_MOST_INTEGER = 2.0**19  # for the clip and the noise. Beyond it, Poisson samplers lose precision
_HADAMARD_BLOCK = 32


class Distributed(Gaussian):
    default_sampler = "cyclic"
    default_clip = clipping.INITIAL_CLIP

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.bits = plan.bits or DEFAULT_BITS
        self.dimension = padded(plan.dimension or DEFAULT_DIMENSION)  # d

    # The parameters. Lengths are in steps of the integer grid.

    @property
    def min_survivors(self) -> int:
        return self.plan.min_survivors or self.plan.cohort_sizes[0]

    @functools.cached_property
    def scaled_clip(self) -> float:
        """sc: as long as it can be while the whole cohort's sum, noise and all, fits the bits."""
        n, z, k = self.plan.cohort_sizes[0], self.plan.noise_multiplier, _STANDARD_DEVIATIONS
        variance = n**2 / self.dimension + n * z**2 / self.min_survivors  # in clips, at worst
        fitting = math.sqrt((4**self.bits - n * k**2) / variance) / (2 * k)
        return min(fitting, _MOST_INTEGER / max(z, 1))

    @functools.cached_property
    def skellam(self) -> Skellam:
        """What a sum of the fewest survivors is charged. More survivors only add more noise."""
        sc, d = self.scaled_clip, self.dimension
        # Kairouz et al. 2021, Proposition 22, with β = e^-½.
        l2 = min(sc + math.sqrt(d), math.sqrt(sc**2 + d / 4 + sc + math.sqrt(d) / 2))
        return Skellam(l2, l2 * min(math.sqrt(d), l2), (sc * self.plan.noise_multiplier) ** 2)

    @property
    def share_variance(self) -> float:
        return self.skellam.variance / self.min_survivors

    # A round.

    def contribute(
        self, updates: np.ndarray, state: PrivacyState, senders: Senders
    ) -> tuple[Contribution, np.ndarray]:
        """The sum of the clients' messages. One that is not finite is zero, with its noise."""
        norms = clipping.norms_of(updates)
        signs = _signs(senders.key, senders.round, updates.shape[1])
        total = np.zeros(self.dimension, np.int64)
        for update, norm, client in zip(updates, norms, senders.clients, strict=True):
            random = seeds.generator(senders.key, seeds.Stream.CLIENT_NOISE, senders.round, client)
            if np.isfinite(norm):
                total += self._on_the_grid(update * signs, state.clip, random)
            if self.share_variance:
                total += noise.skellam(self.share_variance, self.dimension, random)
        return Contribution(total & (2**self.bits - 1), votes=0, survivors=len(updates)), norms

    def no_contribution(self, size: int) -> Contribution:
        return Contribution(np.zeros(self.dimension, np.int64), votes=0)

    def _on_the_grid(
        self, update: np.ndarray, clip: float, random: np.random.Generator
    ) -> np.ndarray:
        """Rotates, clips and scales. Then rounds at random, until the norm is within Δ₂."""
        x = hadamard(np.concatenate([update, np.zeros(self.dimension - len(update), np.float32)]))
        x = x.astype(float)
        x *= self.scaled_clip / max(math.sqrt(x @ x), clip)
        while True:  # a try succeeds with probability 1 − β at least
            rounded = np.floor(x + random.random(self.dimension))
            if rounded @ rounded <= self.skellam.l2**2:
                return rounded.astype(np.int64)

    def draw_noise(self, key: int, round_: int, size: int, factor: float) -> Noise:
        """The server draws no noise. These are the rotation's signs, which are no secret."""
        return Noise(_signs(key, round_, size), on_votes=0)

    def release(
        self, summed: Contribution, draws: Noise | None, state: PrivacyState, round_: int
    ) -> tuple[np.ndarray | None, PrivacyState]:
        assert draws is not None
        cohort, signs = self.plan.cohort_sizes[round_], draws.on_total
        next_state = PrivacyState(clipping.planned_clip(self.plan, round_ + 1))
        if summed.survivors < self.min_survivors:  # the sum has less noise than is charged
            return None, next_state
        half = 2 ** (self.bits - 1)
        centred = (summed.total + half) % (2 * half) - half
        total = hadamard(centred.astype(np.float32))[: len(signs)] * signs
        return total * np.float32(state.clip / self.scaled_clip / cohort), next_state

    def log_columns(self, survivors: int) -> dict[str, float]:
        return {
            "bits_sent": self.bits * self.dimension,
            "survivors": survivors,
            "released": int(survivors >= self.min_survivors),
        }

    # What it is charged, and what the statement says.

    def ledger(self) -> Ledger:
        """A step for each participation, whether or not its round releases anything."""
        ledger, skellam = super().ledger(), self.skellam
        multipliers = ledger.noise * self.scaled_clip / skellam.l2
        return Ledger(ledger.rates, ledger.steps, multipliers, skellam=skellam)

    def check(self) -> None:
        plan, cohort = self.plan, self.plan.cohort_sizes[0]
        check_for_untrusted_server(plan)
        if plan.accountant != "rdp":
            raise UsageError(
                f"The {plan.accountant} accountant does not cover the Skellam noise of trust "
                "distributed. Use rdp."
            )
        if plan.clip == "none":
            raise UsageError("Trust distributed scales updates by their clip. Give a clip norm.")
        if self.min_survivors > cohort:
            raise UsageError(f"min_survivors may be the cohort, {cohort:,}, at most.")
        if cohort >= 2**self.bits:
            raise UsageError(f"A sum of {cohort:,} clients needs more than {self.bits} bits.")

    def describe(self, rounds: int) -> Description:
        described = super().describe(rounds)
        growth = self.skellam.l2 / self.scaled_clip
        return described._replace(
            adjacency="the roster of clients stays the same, and one client sends a zero update, "
            "but still its share of the noise (zero-out)",
            noise="Skellam",
            accountant="RDP, by the bound of Agarwal, Kairouz and Liu 2021. It counts the "
            f"rounding, after which an update is at most {growth:.4g} clips long",
            trust="the server sees only the sum of the clients' messages, modulo "
            f"2^{self.bits}. A client sends {self.bits * self.dimension:,} bits a round. The noise "
            f"multiplier is that of a sum of {self.min_survivors:,} clients. A round with fewer "
            "releases nothing, and is still charged",
            not_covered=(
                f"Other clients that cheat: it is assumed that at least {self.min_survivors:,} of "
                "the clients in each sum add their share of the noise, and keep it secret.",
                "The other clients of the same sum: each knows its own share, so toward it there "
                "is one share less of noise, and ε is larger.",
                "The secure sum is simulated. Nothing is encrypted, and the bits that a real "
                "protocol adds are not counted.",
                *described.not_covered,
                IS_SIMULATED,
            ),
        )

    @property
    def name(self) -> str:
        return f"distributed, {self.bits} bits, dimension {self.dimension:,}"

    def total_noise(self) -> float:
        cohort = self.plan.cohort_sizes[0]
        rounding = 1 / 6  # the variance that it adds to a coordinate, on average
        variance = cohort * (self.share_variance + rounding) / self.scaled_clip**2
        return math.sqrt(self.plan.rounds * variance) / cohort


def padded(weights: int) -> int:
    """The next power of two."""
    return 1 << (weights - 1).bit_length()


def fitted_to(plan: Plan, weights: int) -> Plan:
    """The plan for a model of this size: with the least padding that does not raise its ε."""
    dimension, most = padded(weights), Distributed(plan).dimension
    if dimension > most:
        raise UsageError(
            f"This plan's ε counts the rounding of {most:,} weights, and the model has "
            f"{weights:,}. Make the plan with dimension={weights}."
        )
    while (fitted := dataclasses.replace(plan, dimension=dimension)).epsilon() > plan.epsilon():
        dimension *= 2
    return fitted


def hadamard(x: np.ndarray) -> np.ndarray:
    """The Walsh-Hadamard transform, which keeps norms and is its own inverse.

    Its matrix is a Kronecker product of small ones, so each factor acts on one axis in turn.
    """
    left = size = len(x)
    while left > 1:
        block = min(left, _HADAMARD_BLOCK)
        x, left = x.reshape(block, -1).T @ _hadamard_matrix(block), left // block
    return x.reshape(size)


@functools.cache
def _hadamard_matrix(size: int) -> np.ndarray:
    return (linalg.hadamard(size) / math.sqrt(size)).astype(np.float32)


@functools.lru_cache(maxsize=1)  # every client of a round needs the same
def _signs(key: int, round_: int, size: int) -> np.ndarray:
    """With random signs, the transform spreads any update evenly over the coordinates."""
    random = seeds.generator(key, seeds.Stream.ROTATION, round_)
    return random.choice(np.array([-1, 1], np.float32), size)
