"""DP-SGD's noise on each step of each client, for privacy at example and person level.

Abadi et al. 2016, "Deep Learning with Differential Privacy", Algorithm 1. Each client adds its own
noise and has its own account, so the guarantee also holds toward the server.
"""

import math

import numpy as np

from tffdp.errors import UsageError
from tffdp.privacy.clipping import Clipper
from tffdp.privacy.display import Description
from tffdp.privacy.noise.base import Noise, Senders, Step


class DpSgd(Noise):
    default_sampler = "fixed"
    default_clip = 1.0
    is_plain_sum = True

    def step(self, round_: int, client: int) -> Step:
        plan = self.plan
        assert plan.batch_size is not None
        clip, size = plan.clip_in(round_), min(plan.batch_size, int(plan.sizes[client]))
        multiplier = plan.noise_multipliers[round_] * float(plan.factors[client])
        return Step(clip, multiplier * clip if multiplier else 0.0, size)

    def encode(
        self, updates: np.ndarray, clipper: Clipper, clip: float, senders: Senders
    ) -> tuple[np.ndarray, np.ndarray]:
        """The updates are private already, so they are not clipped."""
        return clipper.clipped_sum(updates, math.inf)

    def check(self) -> None:
        if self.plan.clip == "adaptive":
            raise UsageError(
                f"Adaptive clipping is not covered at {self.plan.unit} level. Give a clip norm."
            )

    def describe(self, sampled: Description) -> Description:
        return sampled._replace(trust="none in the server, since each client adds its own noise")

    def total(self) -> float:
        plan, sizes = self.plan, self.plan.sizes
        # How much of a client's noise reaches the mean, when clients are weighted by size.
        gains = plan.factors * sizes / sizes.mean() / np.minimum(sizes, plan.batch_size or sizes)
        rounds = np.sum(np.square(plan.noise_multipliers) / plan.cohort_sizes)
        return math.sqrt(rounds * np.mean(gains**2 * plan.local_steps))

    @property
    def name(self) -> str:
        return super().name + (", by client" if self.plan.per_client_noise else "")
