"""The ways to run a cohort's clients. Each gives the reference's result, to rounding."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tffdp.algorithms.round import Job, State
from tffdp.backends import compiled, grouped, reference, stacked, threaded
from tffdp.backends.cohort import CohortSum
from tffdp.backends.numpy_network import NumpyNetwork
from tffdp.models.network import Network
from tffdp.training.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class Backend:
    supports: Callable[[Network, Experiment], bool]  # an allow-list
    sum_clients: Callable[[Job, State, np.ndarray], CohortSum]
    network: type[Network] = Network


BACKENDS = {
    "stacked": Backend(stacked.supports, stacked.sum_clients, NumpyNetwork),
    "numpy": Backend(threaded.supports_in_numpy, threaded.sum_clients, NumpyNetwork),
    "compiled": Backend(compiled.supports, compiled.sum_clients),
    "grouped": Backend(grouped.supports, grouped.sum_clients),
    "threaded": Backend(reference.supports, threaded.sum_clients),
    "reference": Backend(reference.supports, reference.sum_clients),
}
_FASTEST_FIRST_ON_A_GPU = ("grouped", "compiled", "threaded")  # on a CPU, the table's own order


def fastest(network: Network, experiment: Experiment) -> Backend:
    names = _FASTEST_FIRST_ON_A_GPU if network.device == "gpu" else BACKENDS
    return next(BACKENDS[name] for name in names if BACKENDS[name].supports(network, experiment))


def name_of(backend: Backend) -> str:
    return next(name for name, each in BACKENDS.items() if each is backend)
