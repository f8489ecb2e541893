"""The built-in algorithms' local steps on tensors, for the backends that trace them.

This is `fedavg.local_sgd` again, with the corrections of FedProx and SCAFFOLD.
"""

from typing import NamedTuple

import numpy as np

from tffdp.algorithms import fedavg, fedprox, scaffold
from tffdp.algorithms.client import Client
from tffdp.algorithms.interface import ClientUpdate
from tffdp.algorithms.round import Job
from tffdp.algorithms.settings import ClientSettings
from tffdp.models.frameworks import Tensor, Tensors
from tffdp.privacy.mechanisms import mechanism_of
from tffdp.privacy.mechanisms.dp_sgd import DpSgd
from tffdp.privacy.mechanisms.gaussian import Gaussian
from tffdp.training.experiment import Experiment

_CLIENT_UPDATES = (fedavg.client_update, fedprox.client_update, scaffold.client_update)
_GRADIENTS = (Gaussian.gradient, DpSgd.gradient)
_SETTINGS = {
    *("batch_size", "local_epochs", "local_steps", "effective_steps"),
    *("client_lr", "client_momentum", "weight_decay", "prox_mu"),
}


def supports(experiment: Experiment) -> bool:
    settings = experiment.settings
    return (
        settings.implementation.client_update in _CLIENT_UPDATES
        and type(mechanism_of(experiment.plan)).gradient in _GRADIENTS
        and settings.changed(ClientSettings) <= _SETTINGS
    )


class Rule(NamedTuple):
    """Which terms a step has. Their values are arguments, so that a sweep compiles once."""

    is_dp_sgd: bool
    has_momentum: bool
    has_decay: bool
    has_proximal_term: bool
    is_scaffold: bool
    stays_at_start: bool  # while SCAFFOLD warms up

    @classmethod
    def of(cls, job: Job, round_: int) -> "Rule":
        settings = job.settings
        return cls(
            is_dp_sgd=type(job.mechanism).gradient is DpSgd.gradient,
            has_momentum=bool(settings.client_momentum),
            has_decay=bool(settings.weight_decay),
            has_proximal_term=job.algorithm.client_update is fedprox.client_update,
            is_scaffold=_is_scaffold(job),
            stays_at_start=round_ < settings.warm_up_rounds(job.plan),
        )


def rates(settings: ClientSettings) -> np.ndarray:
    values = (settings.client_lr, settings.client_momentum, settings.weight_decay, settings.prox_mu)
    return np.array(values, np.float32)


def client_update(job: Job, client: Client, delta: np.ndarray) -> ClientUpdate:
    return scaffold.update_after(client, delta) if _is_scaffold(job) else ClientUpdate(delta)


def _is_scaffold(job: Job) -> bool:
    return job.algorithm.client_update is scaffold.client_update


def step(
    rule: Rule,
    rates: Tensor,
    start: Tensors,
    weights: Tensors,
    velocity: Tensors,
    gradients: Tensors,
    correction: Tensors,
) -> tuple[Tensors, Tensors]:
    """The next weights and velocity. The velocity and the correction may be empty lists."""
    client_lr, momentum, weight_decay, prox_mu = (rates[i] for i in range(4))
    next_weights, next_velocity = [], []
    for i, gradient in enumerate(gradients):
        if rule.has_decay:
            gradient = gradient + weight_decay * (start if rule.stays_at_start else weights)[i]
        if rule.has_proximal_term:
            gradient = gradient + prox_mu * (weights[i] - start[i])
        if correction:
            gradient = gradient + correction[i]
        if rule.has_momentum:
            gradient = momentum * velocity[i] + gradient
            next_velocity.append(gradient)
        next_weights.append(weights[i] - client_lr * gradient)
    return next_weights, next_velocity
