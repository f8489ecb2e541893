"""A mechanism is a sampler, a clipper and a noise. It works on plain arrays."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tffdp import seeds
from tffdp.errors import UsageError
from tffdp.privacy import clipping
from tffdp.privacy.noise import central, correlated, distributed, dp_sgd, draws, local
from tffdp.privacy.noise.base import Contribution, Noise, PrivacyState, Senders

if TYPE_CHECKING:
    from tffdp.privacy.plan import Plan, PrivacyOptions


class Kind(NamedTuple):
    """What a value of `mechanism=` stands for. The plan's `sampler` gives the third part."""

    grouping: clipping.Grouping | None = None  # by default, a vector is clipped as a whole
    noise: type[Noise] | None = None  # a trusted server's. By default, that of the unit and trust
    runs_on_tff: bool = False  # only if tff_engine has a computation of its own for both parts


MECHANISMS = {
    "independent": Kind(runs_on_tff=True),
    "tree": Kind(noise=correlated.Tree, runs_on_tff=True),
    "toeplitz": Kind(noise=correlated.Toeplitz, runs_on_tff=True),
}
TRUSTS: dict[str, type[Noise]] = {
    "central": central.Central,
    "distributed": distributed.Distributed,
    "local": local.Local,
}


def noise_type(options: PrivacyOptions) -> type[Noise]:
    own, by_trust = MECHANISMS[options.mechanism].noise, TRUSTS[options.trust]
    if options.is_dp_sgd and not by_trust.is_at_server:
        raise UsageError(
            f"Trust {options.trust} is for unit client. With unit {options.unit} each client adds "
            "all its own noise already, and the server is not trusted. Leave trust out."
        )
    if own and (options.is_dp_sgd or not by_trust.is_at_server):
        raise UsageError(
            f"Mechanism {options.mechanism} is covered only at client level and with trust "
            "central, since a trusted server adds its noise. Leave mechanism out."
        )
    return own or (dp_sgd.DpSgd if options.is_dp_sgd else by_trust)


class Mechanism:
    """The parts that a plan names, for a model whose weight arrays have these shapes.

    A round is `contribute` for each few clients, and then `release` on their sum. What the parts
    declare can be read without any shapes.
    """

    def __init__(self, plan: Plan, shapes: clipping.Shapes = ()) -> None:
        kind = MECHANISMS[plan.mechanism]
        self.plan, self.runs_on_tff = plan, kind.runs_on_tff and not plan.is_dp_sgd
        self.sampler = plan.sampler_type(plan)
        self.clipper = clipping.Clipper(shapes, kind.grouping)
        self.noise = plan.noise_type(plan)

    def start(self) -> PrivacyState:
        return PrivacyState(self.plan.clip_in(0))

    def contribute(
        self, updates: np.ndarray, state: PrivacyState, senders: Senders
    ) -> tuple[Contribution, np.ndarray]:
        """What these updates, a row for each client, add to the sum; and their norms."""
        total, norms = self.noise.encode(updates, self.clipper, state.clip, senders)
        votes = clipping.votes(self.plan, norms, state.clip)
        return Contribution(total, votes, len(updates)), norms

    def draw(self, key: int, round_: int, factor: float = 1.0) -> tuple[Any, float]:
        """The server's random numbers for the sum and for the votes, with the noise times `factor`.

        They do not depend on the clients, so they can be drawn while those train.
        """
        (for_votes,) = draws.for_round(key, seeds.Stream.COUNT_NOISE, round_, 1)
        return self.noise.draw(key, round_, self.clipper.size, factor), factor * for_votes

    def release(
        self, summed: Contribution, drawn: tuple[Any, float], state: PrivacyState, round_: int
    ) -> tuple[np.ndarray | None, PrivacyState]:
        """The mean update that the server may use, if any, and the next state."""
        plan, (for_sum, for_votes) = self.plan, drawn
        cohort = plan.cohort_sizes[round_]  # an IndexError past the plan's end
        if np.isscalar(summed.total):  # nobody came
            summed = summed._replace(total=np.zeros(self.clipper.size, np.float32))
        mean, state = self.noise.decode(summed, for_sum, state, round_)
        clip = plan.clip_in(round_ + 1)
        if plan.clip == "adaptive":
            votes = summed.votes + self._count_noise[round_] * for_votes
            clip = clipping.adapted_clip(state.clip, votes, cohort)
        return mean, state._replace(clip=clip)

    @functools.cached_property
    def _count_noise(self) -> np.ndarray:
        return clipping.count_noise(self.plan)
