"""Federated averaging: SGD on each client, and a step along the mean update on the server.

McMahan, Moore, Ramage, Hampson and Agüera y Arcas 2017, "Communication-Efficient Learning of Deep
Networks from Decentralized Data"; UserUpdateFedAvg in McMahan et al. 2018, Algorithm 1. The
server's optimizers are from Reddi et al. 2021, "Adaptive Federated Optimization", as TFF has them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tffdp.algorithms.interface import Algorithm, Arrays, ClientUpdate, Server

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client

ADAM_DECAY = 0.999
ADAM_EPSILON = 1e-7


def client_update(client: Client, global_weights: np.ndarray) -> ClientUpdate:
    return ClientUpdate(local_sgd(client, global_weights))


def local_sgd(
    client: Client,
    global_weights: np.ndarray,
    correction: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """Δ = θ − θ⁰ after the client's steps. `correction(θ)` is added to each gradient."""
    settings = client.settings
    weights = global_weights.copy()
    velocity: np.ndarray | float = 0.0
    for _ in range(client.steps):
        gradient = client.gradient(weights)
        if settings.weight_decay:
            gradient += settings.weight_decay * weights
        if correction:
            gradient += correction(weights)
        if settings.client_momentum:
            velocity = settings.client_momentum * velocity + gradient
            gradient = velocity.copy()
        gradient *= settings.client_lr
        weights -= gradient
    return np.subtract(weights, global_weights, out=weights)  # in place, to save a copy


def server_update(server: Server, mean: np.ndarray, unclipped: Arrays) -> tuple[np.ndarray, Arrays]:
    """θ + Δ in McMahan et al., which is the optimizer sgd at a rate of 1."""
    settings, weights, layout = server.settings, server.weights, server.layout
    if settings.server_step:  # a user's function, which counts rounds from 1 as the log does
        parts = settings.server_step(
            layout.split(weights.copy()), layout.split(mean), server.round + 1
        )
        return layout.join_checked("What server_step returns", parts), {}

    rate, momentum = settings.server_rate(server.plan, server.round), settings.server_momentum
    if settings.server_optimizer == "adam":
        first = momentum * server.state.get("momentum", 0) + (1 - momentum) * mean
        second = ADAM_DECAY * server.state.get("second_moment", 0) + (1 - ADAM_DECAY) * mean**2
        steps = server.round + 1 - settings.warm_up_rounds(server.plan)
        rate *= math.sqrt(1 - ADAM_DECAY**steps) / (1 - momentum**steps)
        step = rate * first / (np.sqrt(second) + ADAM_EPSILON)
        return weights + step, {"momentum": first, "second_moment": second}
    if momentum:
        velocity = momentum * server.state.get("momentum", 0) + mean
        return weights + rate * velocity, {"momentum": velocity}
    return weights + rate * mean, {}


FEDAVG = Algorithm(client_update, server_update)
# The baseline without federation: one client holds all the data.
CENTRALISED = Algorithm(client_update, server_update, pools_clients=True)
