"""FedProx: each client also minimises (μ/2)·‖w − w⁰‖², which keeps it near the global weights.

Li et al. 2020, "Federated Optimization in Heterogeneous Networks", Algorithm 2.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tffdp.algorithms import fedavg
from tffdp.algorithms.interface import Algorithm, ClientUpdate
from tffdp.errors import UsageError

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client
    from tffdp.algorithms.settings import RoundSettings
    from tffdp.privacy.plan import Plan


def client_update(client: Client, global_weights: np.ndarray) -> ClientUpdate:
    def proximal_gradient(weights: np.ndarray) -> np.ndarray:
        return client.settings.prox_mu * (weights - global_weights)

    return ClientUpdate(fedavg.local_sgd(client, global_weights, proximal_gradient))


def check(plan: Plan, settings: RoundSettings) -> None:
    if settings.client_lr * settings.prox_mu >= 1:
        raise UsageError("FedProx needs client_lr times prox_mu below 1, or its pull overshoots.")


FEDPROX = Algorithm(
    client_update,
    fedavg.server_update,
    own_settings=("prox_mu",),
    defaults={"prox_mu": 0.01},
    check=check,
)
