"""Independent Gaussian noise: on the server's sum, on each client's update, or on each step."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from tffdp.privacy import clipping
from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.noise import draws
from tffdp.privacy.noise.base import Contribution, Noise, PrivacyState, Release, Senders, Step, Sum
from tffdp.seeds import Stream


class Central(Noise):
    """A trusted server adds the noise to the sum of the clipped updates.

    McMahan, Ramage, Talwar and Zhang 2018, "Learning Differentially Private Recurrent Language
    Models", Algorithm 1, with the fixed-denominator estimator f̃_f and every weight w_k = 1. Their S
    is the clip, their z the noise multiplier, and their qW the expected cohort. They clip after
    each local step; as in TFF, the update is clipped here once, when it is complete.
    """

    wording = "central"
    default_clip = "adaptive"
    is_at_server = True
    is_plain_sum = True

    def draw(self, key: int, round_: int, factor: float = 1.0) -> list[np.ndarray | None]:
        """For the sum, and for the votes on an adaptive clip. Each is None if it has no noise."""
        uses = {Stream.UPDATE_NOISE: self.clipper.size, Stream.COUNT_NOISE: 1}
        return [
            factor * draws.for_round(key, stream, round_, size) if scales[round_] else None
            for (stream, size), scales in zip(uses.items(), self._scales, strict=True)
        ]

    def decode(self, summed: Contribution, drawn: Any, state: PrivacyState, round_: int) -> Release:
        """(Σ Δ + N(0, (zS)²)) / qW. With a recurrence, the noise partly cancels earlier noise."""
        (total, votes, _), (clip, memory), (for_total, for_votes) = summed, state, drawn
        multiplier, count_noise = (each[round_] for each in self._scales)
        cohort = self.plan.cohort_sizes[round_]
        if multiplier and self.remembered_vectors:
            for_total, memory = draws.correlate(for_total, memory, self.recurrence, round_)
        if multiplier:  # the sign makes no difference to privacy. This one gives TFF's result
            total = total - (multiplier * clip * for_total).astype(np.float32)
        if self.plan.clip == "adaptive":
            noised_votes = votes + count_noise * for_votes[0] if count_noise else votes
            clip = clipping.adapted_clip(clip, noised_votes, cohort)
        return total / np.float32(cohort), PrivacyState(clip, memory)

    @functools.cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return clipping.update_noise(self.plan), clipping.count_noise(self.plan)


class Local(Noise):
    """Each client clips and noises its own update, so the server need not be trusted.

    This is the local model of Kasiviswanathan et al. 2011, "What Can We Learn Privately?", with a
    whole client as the unit. The mean of m messages has √m times a trusted server's noise.
    """

    wording = "local"
    only_sampler = "cyclic"  # the server sees who takes part, so sampling would earn no credit

    def encode(self, updates: np.ndarray, clip: float, senders: Senders) -> Sum:
        """Each client sends its clipped update + N(0, (zS)²)."""
        (total, norms), (key, t, clients) = self.clipper.clipped_sum(updates, clip), senders
        if multiplier := self.plan.noise_multipliers[t]:
            for client in clients:
                draw = draws.for_round(key, Stream.CLIENT_NOISE, t, len(total), client)
                total -= (multiplier * clip * draw).astype(np.float32)  # TFF's sign
        return total, norms

    def ledger(self, sampled: Ledger) -> Ledger:
        """Two clipped updates can be twice the clip apart, which halves the multiplier."""
        return dataclasses.replace(sampled, noise=sampled.noise / 2, is_replace_one=True)

    def total(self) -> float:
        return super().total() * math.sqrt(self.plan.cohort_sizes[0])


class DpSgd(Noise):
    """Each client noises each of its steps, so the guarantee also holds toward the server.

    Abadi et al. 2016, "Deep Learning with Differential Privacy", Algorithm 1.
    """

    wording = "dp_sgd"
    only_sampler = "fixed"
    default_clip = 1.0
    is_plain_sum = True

    def step(self, round_: int, client: int) -> Step:
        clip, size = self.plan.clip_in(round_), int(self.plan.batch_sizes[client])
        multiplier = self.plan.noise_multipliers[round_] * float(self.plan.factors[client])
        return Step(clip, multiplier * clip if multiplier else 0.0, size)

    def total(self) -> float:
        plan = self.plan
        # How much of a client's noise reaches the mean, when clients are weighted by size.
        gains = plan.factors * plan.sizes / plan.sizes.mean() / plan.batch_sizes
        rounds = np.sum(np.square(plan.noise_multipliers) / plan.cohort_sizes)
        return math.sqrt(rounds * np.mean(gains**2 * plan.local_steps))
