"""Everything that needs TensorFlow Federated. This file, its allow-list, does not load it.

TFF has its own implementation of each part. So a new algorithm, mechanism, task or setting is
refused here until it has one, rather than trained as something else.
"""

from typing import NoReturn

from tffdp.algorithms.settings import ClientSettings, RoundSettings, ServerSettings
from tffdp.errors import UsageError
from tffdp.privacy.mechanisms import mechanism_of
from tffdp.privacy.mechanisms.correlated import Toeplitz, Tree
from tffdp.privacy.mechanisms.distributed import Distributed
from tffdp.privacy.mechanisms.gaussian import Gaussian
from tffdp.privacy.mechanisms.local import Local
from tffdp.privacy.plan import Plan

_MECHANISMS = (Gaussian, Tree, Toeplitz, Local, Distributed)
_MOST_CLIENT_NUMBER = 2**24  # it reaches the aggregator as a float32
_TASKS = ("classification", "regression", "next-token")
_SETTINGS = {
    *("batch_size", "local_epochs", "local_steps", "client_lr", "client_momentum", "weight_decay"),
    *("prox_mu", "effective_steps", "weighting"),
    *("server_optimizer", "server_lr", "server_momentum", "server_decay"),
}

_NO_COMPUTATION = "the kit has no TFF computation for it"
_IS_PYTHON = "it is Python code, and TFF's worker runs only TensorFlow graphs"
_WHY_NOT_SETTING = {
    "transform_update": _IS_PYTHON,
    "server_step": _IS_PYTHON,
    "diagnostics": "they read each raw update, and only the aggregate leaves TFF's worker",
}


def check_supported(plan: Plan, settings: RoundSettings, task: str, device: str) -> None:
    """Refuses, by name and with the reason, whatever the engine is not known to honour."""
    check_plan(plan)
    if task not in _TASKS:
        _refuse(f"task {task}", _NO_COMPUTATION)
    if plan.trust != "central" and plan.clients > _MOST_CLIENT_NUMBER:
        _refuse(f"trust {plan.trust}", "with so many clients, some would share their noise")
    algorithm, name = settings.traits, f"algorithm {settings.algorithm_name}"
    if not isinstance(settings.algorithm, str):
        _refuse(name, _IS_PYTHON)
    if device == "gpu":
        _refuse("device gpu", "TFF's worker is built for the CPU alone")
    if algorithm.keeps_client_state:
        _refuse(name, "TFF's clients keep no state between rounds")
    if not algorithm.is_standard or algorithm.pools_clients:
        _refuse(name, _NO_COMPUTATION)
    for setting in sorted(settings.changed(ClientSettings, ServerSettings) - _SETTINGS):
        _refuse(setting, _WHY_NOT_SETTING.get(setting, _NO_COMPUTATION))


def check_plan(plan: Plan) -> None:
    if plan.unit != "client":
        _refuse(f"unit {plan.unit}", "TFF's private aggregator gives only client-level privacy")
    mechanism = mechanism_of(plan)
    if type(mechanism) not in _MECHANISMS:  # a subclass may add other noise
        _refuse(f"mechanism {plan.mechanism}", _NO_COMPUTATION)


def _refuse(name: str, reason: str) -> NoReturn:
    raise UsageError(f"The tff engine does not support {name}: {reason}. Use engine fast.")
