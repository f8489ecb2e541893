"""Local noise: each client clips and noises its own update, so the server need not be trusted.

This is the local model of Kasiviswanathan et al. 2011, "What Can We Learn Privately?", with a whole
client as the unit. The mean of m messages has √m times the noise that a trusted server would add.
"""

import dataclasses
import math

import numpy as np

from tffdp import seeds
from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.noise import draws
from tffdp.privacy.noise.base import Noise, Senders, Sum


class Local(Noise):
    wording = "local"
    only_sampler = "cyclic"  # the server sees who takes part, so sampling would earn no credit

    def encode(self, updates: np.ndarray, clip: float, senders: Senders) -> Sum:
        """Each client sends its clipped update + N(0, (zS)²)."""
        total, norms = self.clipper.clipped_sum(updates, clip)
        key, t, clients = senders
        if multiplier := self.plan.noise_multipliers[t]:
            for client in clients:
                draw = draws.for_round(key, seeds.Stream.CLIENT_NOISE, t, len(total), client)
                total -= (multiplier * clip * draw).astype(np.float32)  # TFF's sign
        return total, norms

    def ledger(self, sampled: Ledger) -> Ledger:
        """Two clipped updates can be twice the clip apart, which halves the multiplier."""
        return dataclasses.replace(sampled, noise=sampled.noise / 2, is_replace_one=True)

    def total(self) -> float:
        return super().total() * math.sqrt(self.plan.cohort_sizes[0])
