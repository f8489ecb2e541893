"""DP-SGD's noise on each step of each client, for privacy at example and person level.

Abadi et al. 2016, "Deep Learning with Differential Privacy", Algorithm 1. Each client adds its own
noise and has its own account, so the guarantee also holds toward the server.
"""

import math

import numpy as np

from tffdp.privacy.noise.base import Noise, Step


class DpSgd(Noise):
    wording = "dp_sgd"
    only_sampler = "fixed"
    default_clip = 1.0
    is_plain_sum = True

    def step(self, round_: int, client: int) -> Step:
        plan = self.plan
        clip, size = plan.clip_in(round_), int(plan.batch_sizes[client])
        multiplier = plan.noise_multipliers[round_] * float(plan.factors[client])
        return Step(clip, multiplier * clip if multiplier else 0.0, size)

    def total(self) -> float:
        plan, sizes = self.plan, self.plan.sizes
        # How much of a client's noise reaches the mean, when clients are weighted by size.
        gains = plan.factors * sizes / sizes.mean() / plan.batch_sizes
        rounds = np.sum(np.square(plan.noise_multipliers) / plan.cohort_sizes)
        return math.sqrt(rounds * np.mean(gains**2 * plan.local_steps))
