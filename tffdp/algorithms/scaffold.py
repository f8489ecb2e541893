"""SCAFFOLD: control variates correct each client's drift from the global direction.

Karimireddy et al. 2020, "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning",
Algorithm 1 with option II. The warm start is from Noble, Bellet and Dieuleveut 2022,
"Differentially Private Federated Learning on Heterogeneous Data". At example level the controls
follow from gradients that are already noised, so they cost no ε.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from tffdp.algorithms import fedavg
from tffdp.algorithms.interface import Algorithm, Arrays, ClientUpdate, Server
from tffdp.errors import UsageError

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client
    from tffdp.algorithms.settings import RoundSettings
    from tffdp.privacy.plan import Plan

_WARM_UP_PARTICIPATIONS = 4


def client_update(client: Client, global_weights: np.ndarray) -> ClientUpdate:
    settings = client.settings
    if _is_warming_up(client):  # all its gradients are taken at the global weights
        gradients = sum(client.gradient(global_weights) for _ in range(client.steps))
        gradients += client.steps * settings.weight_decay * global_weights
        return update_after(client, -settings.client_lr * gradients)
    drift = correction(client)
    return update_after(client, fedavg.local_sgd(client, global_weights, lambda weights: drift))


def correction(client: Client) -> np.ndarray:
    """c − cᵢ, which is added to each gradient."""
    zero = np.zeros(client.layout.size, np.float32)
    if _is_warming_up(client):
        return zero
    return client.server_state.get("control", zero) - client.state.get("control", zero)


def update_after(client: Client, delta: np.ndarray) -> ClientUpdate:
    """The next control cᵢ⁺ is the mean of the client's gradients, before their correction."""
    control = delta / (-client.steps * client.settings.client_lr) - correction(client)
    change = control - client.state.get("control", 0)
    return ClientUpdate(
        delta,
        state={"control": control},
        unclipped={"control_change": client.share_of_population * change},
    )


def _is_warming_up(client: Client) -> bool:
    return client.round < client.settings.warm_up_rounds(client.plan)


def server_update(server: Server, mean: np.ndarray, unclipped: Arrays) -> tuple[np.ndarray, Arrays]:
    zero = np.zeros_like(mean)
    control = server.state.get("control", zero) + unclipped.get("control_change", zero)
    if server.round < server.settings.warm_up_rounds(server.plan):
        return server.weights, {"control": control}
    weights, moments = fedavg.server_update(server, mean, {})
    return weights, {**moments, "control": control}


def warm_up_rounds(plan: Plan) -> int:
    return math.ceil(_WARM_UP_PARTICIPATIONS * plan.clients / plan.cohort_sizes[0])


def check(plan: Plan, settings: RoundSettings) -> None:
    if settings.client_momentum or not settings.client_lr:
        raise UsageError(
            "SCAFFOLD's controls assume plain SGD steps: it needs client_lr above 0 and no "
            "client_momentum."
        )


SCAFFOLD = Algorithm(
    client_update,
    server_update,
    keeps_client_state=True,
    sends_unclipped=True,
    defaults={"server_optimizer": "sgd"},
    check=check,
)
SCAFFOLD_WARM = dataclasses.replace(SCAFFOLD, warm_up_rounds=warm_up_rounds)
