"""FedProx: each client also minimises (μ/2)·‖w − w⁰‖², which keeps it near the global weights.

Li et al. 2020, "Federated Optimization in Heterogeneous Networks", Algorithm 2.
"""

from typing import TYPE_CHECKING

from tffdp.algorithms.algorithm import STANDARD, Algorithm
from tffdp.algorithms.client import StepRule
from tffdp.algorithms.views import Client
from tffdp.errors import UsageError

if TYPE_CHECKING:
    from tffdp.algorithms.settings import RoundSettings


class FedProx(Algorithm):
    traits = STANDARD._replace(own_settings=("prox_mu",), defaults={"prox_mu": 0.01})

    def step_rule(self, client: Client) -> StepRule:
        """The proximal term's gradient, μ·(w − w⁰), is added to each batch's."""
        return super().step_rule(client)._replace(pull=client.settings.prox_mu)

    def check_settings(self, settings: "RoundSettings") -> None:
        if settings.client_lr * settings.prox_mu >= 1:
            raise UsageError("FedProx needs client_lr times prox_mu below 1, or it overshoots.")
