"""Local noise: each client clips and noises its own update, so the server need not be trusted.

This is the local model of Kasiviswanathan et al. 2011, "What Can We Learn Privately?", with a whole
client as the unit. The mean of m messages has √m times the noise that a trusted server would add.
"""

import dataclasses
import math

import numpy as np

from tffdp import seeds
from tffdp.errors import UsageError
from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.clipping import INITIAL_CLIP, Clipper
from tffdp.privacy.display import Description
from tffdp.privacy.noise import draws
from tffdp.privacy.noise.base import Noise, Senders

IS_SIMULATED = (
    "Whoever runs this simulation: one process plays the clients and the server, and draws all "
    "the clients' noise from one key."
)


class AtClients(Noise):
    """For a server that is not trusted. It sees who takes part, and all that has no noise."""

    default_sampler = "cyclic"
    default_clip = INITIAL_CLIP

    def check(self) -> None:
        plan, refused = self.plan, f"Trust {self.plan.trust} does not cover"
        if not plan.sampler_type.has_fixed_order:
            raise UsageError(
                f"{refused} sampler {plan.sampler}: the server sees who takes part, so sampling "
                "earns no credit. Leave sampler out."
            )
        if plan.clip == "adaptive":
            raise UsageError(
                f"{refused} adaptive clipping: the server would see each client's vote without "
                "noise. Give a clip norm."
            )


class Local(AtClients):
    name = "local"

    def encode(
        self, updates: np.ndarray, clipper: Clipper, clip: float, senders: Senders
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client sends its clipped update + N(0, (zS)²)."""
        total, norms = clipper.clipped_sum(updates, clip)
        if multiplier := self.plan.noise_multipliers[senders.round]:
            stream = seeds.Stream.CLIENT_NOISE
            for client in senders.clients:
                draw = draws.for_round(senders.key, stream, senders.round, len(total), client)
                total -= (multiplier * clip * draw).astype(np.float32)  # TFF's sign
        return total, norms

    def ledger(self, sampled: Ledger) -> Ledger:
        """Two clipped updates can be twice the clip apart, which halves the multiplier."""
        return dataclasses.replace(sampled, noise=sampled.noise / 2, is_replace_one=True)

    def describe(self, sampled: Description) -> Description:
        return sampled._replace(
            adjacency="the roster of clients stays the same, and one client's data is replaced by "
            "any other",
            trust="none in the server or in other clients. Each client clips its own update and "
            "adds the noise, so ε also covers every message that it sends",
            not_covered=(*sampled.not_covered, IS_SIMULATED),
        )

    def total(self) -> float:
        return super().total() * math.sqrt(self.plan.cohort_sizes[0])
