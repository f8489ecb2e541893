"""The server in one round, and its optimizers.

They are from Reddi et al. 2021, "Adaptive Federated Optimization", as TFF has them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from tffdp.algorithms import states

if TYPE_CHECKING:
    from tffdp.algorithms.client import Weights
    from tffdp.algorithms.round import Job, State

ADAM_DECAY = 0.999
ADAM_EPSILON = 1e-7
_MOMENTS = {"momentum", "second_moment"}


class Server:
    """What `server_update` sees. `round`, `weights` and `state` are like a client's.

    `unclipped` holds the sums of the clients' arrays of that name.
    """

    def __init__(self, job: Job, state: State, unclipped: states.Arrays) -> None:
        self.round, self.plan, self.settings = state.round + 1, job.plan, job.settings
        self.layout, self.unclipped = job.network.layout, unclipped
        self.weights = self.layout.split(state.weights.copy())
        self.state = states.unpacked(state.server, states.ON_SERVER)
        self._moments = {name: state.server[name] for name in _MOMENTS & state.server.keys()}

    def step(self, mean: Weights) -> Weights:
        """θ + Δ in McMahan et al. 2018, which is the optimizer sgd at a rate of 1."""
        if own_step := self.settings.server_step:
            return own_step(self.weights, mean, self.round)
        weights = self.layout.join_checked("server.weights", self.weights)
        weights += self._move(self.layout.join_checked("The mean", mean))
        return self.layout.split(weights)

    def _move(self, mean: np.ndarray) -> np.ndarray:
        settings, moments = self.settings, self._moments
        rate, momentum = settings.server_rate(self.plan, self.round - 1), settings.server_momentum
        if settings.server_optimizer == "adam":
            first = momentum * moments.get("momentum", 0) + (1 - momentum) * mean
            second = ADAM_DECAY * moments.get("second_moment", 0) + (1 - ADAM_DECAY) * mean**2
            moments |= {"momentum": first, "second_moment": second}
            steps = self.round - settings.warm_up_rounds(self.plan)
            rate *= math.sqrt(1 - ADAM_DECAY**steps) / (1 - momentum**steps)
            return rate * first / (np.sqrt(second) + ADAM_EPSILON)
        if momentum:
            moments["momentum"] = mean = momentum * moments.get("momentum", 0) + mean
        return rate * mean

    def kept(self) -> states.Arrays:
        """What it carries to the next round."""
        return self._moments | states.packed(self.state, states.ON_SERVER)
