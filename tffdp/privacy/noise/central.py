"""Gaussian noise on the sum of clipped updates, added by a trusted server.

McMahan, Ramage, Talwar and Zhang 2018, "Learning Differentially Private Recurrent Language
Models", Algorithm 1, with the fixed-denominator estimator f̃_f and every weight w_k = 1. Their S is
the clip, their z the noise multiplier, and their qW the expected cohort. They clip after each local
step; as in TFF, the update is clipped here once, when it is complete.
"""

import functools
from typing import Any

import numpy as np

from tffdp import seeds
from tffdp.privacy import clipping
from tffdp.privacy.noise import draws
from tffdp.privacy.noise.base import Contribution, Noise, PrivacyState, Release


class Central(Noise):
    wording = "central"
    default_clip = "adaptive"
    is_at_server = True
    is_plain_sum = True

    def draw(self, key: int, round_: int, factor: float) -> np.ndarray | None:
        if not self.plan.noise_multiplier:
            return None
        return factor * draws.for_round(key, seeds.Stream.UPDATE_NOISE, round_, self.clipper.size)

    def decode(self, summed: Contribution, drawn: Any, state: PrivacyState, round_: int) -> Release:
        """(Σ Δ + N(0, (zS)²)) / qW. With a recurrence, the noise partly cancels earlier noise."""
        if drawn is not None:
            if self.recurrence and self.recurrence.slots:
                drawn, memory = draws.correlate(drawn, state.past_noise, self.recurrence, round_)
                state = state._replace(past_noise=memory)
            noise = (self._multipliers[round_] * state.clip * drawn).astype(np.float32)
            # The sign makes no difference to privacy. With this one, a seed gives TFF's result.
            summed = summed._replace(total=summed.total - noise)
        return super().decode(summed, drawn, state, round_)

    @functools.cached_property
    def _multipliers(self) -> np.ndarray:
        return clipping.update_noise(self.plan)
