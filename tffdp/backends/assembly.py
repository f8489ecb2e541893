"""From a model, its data and a plan to the job that trains it."""

import types

import keras

from tffdp import backends
from tffdp.algorithms import own
from tffdp.algorithms.round import Job
from tffdp.algorithms.settings import RoundSettings
from tffdp.backends import devices
from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.models import frozen
from tffdp.models.network import Network
from tffdp.models.tasks.objective import Objective
from tffdp.privacy.mechanisms import mechanism_of
from tffdp.privacy.plan import Plan

_MOST_NOISE_BYTES = 2**30  # TFF's messages hold 2 GiB at most


def job_for(
    model: keras.Model,
    objective: Objective,
    data: FederatedData,
    plan: Plan,
    settings: RoundSettings,
    key: int,
    device: str,
    *,
    is_named: bool,
) -> Job:
    """`device` is cpu, gpu or auto. `is_named` says that the model is one of the kit's."""
    device = devices.choose(model, device)
    in_16_bits = is_named and isinstance(settings.algorithm, str)  # a user's own reads the features
    trained, data = frozen.computed_once(
        model, data, device, is_ours=is_named, in_16_bits=in_16_bits
    )
    network = Network(trained, objective, device)
    backend = backends.fastest(
        network, types.SimpleNamespace(data=data, plan=plan, settings=settings)
    )
    if backend.network is not Network:
        network = backend.network(trained, objective, device)
    if is_named and objective.loss is None:
        network.share_programs()
    algorithm, mechanism = settings.implementation, mechanism_of(plan)

    weight_bytes = network.initial_weights.nbytes
    keeps_weights = algorithm.keeps_client_state and isinstance(settings.algorithm, str)
    if keeps_weights and plan.clients * weight_bytes > own.MOST_STATE_BYTES:
        raise UsageError(
            f"Algorithm {settings.algorithm} keeps a copy of the weights for each client, which "
            "here is over 4 GiB. Use fewer clients or a smaller model."
        )
    if mechanism.remembered_vectors * weight_bytes > _MOST_NOISE_BYTES:
        raise UsageError(
            "Correlated noise keeps a copy of the weights for each band or level, which here is "
            "over 1 GiB. Use fewer bands or a smaller model."
        )
    return Job(data, plan, settings, network, algorithm, mechanism, backend, key)
