"""The reference's work for each client, spread over the cores."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tffdp import threads
from tffdp.algorithms.round import Job, State
from tffdp.backends import numpy_network, reference
from tffdp.backends.cohort import CohortSum, scales_and_weights
from tffdp.models.network import Network
from tffdp.training.experiment import Experiment

_LEAST_WEIGHTS_FOR_THREADS = 20_000  # of a dense model in NumPy: with fewer, its steps only queue
_MOST_WEIGHTS_OF_A_SMALL_CNN = 50_000


def supports_in_numpy(network: Network, experiment: Experiment) -> bool:
    """Its convolutions beat TensorFlow's in small models, and under DP-SGD in any."""
    objective = network.objective
    is_cross_entropy = objective.loss is None and objective.class_weights is None
    if not (experiment.data.task == "classification" and is_cross_entropy):
        return False
    is_small = network.layout.size <= _MOST_WEIGHTS_OF_A_SMALL_CNN
    return numpy_network.stages_of(network.model) is not None and (
        experiment.plan.unit == "example" or is_small or numpy_network.is_dense(network.model)
    )


def sum_clients(job: Job, state: State, cohort: np.ndarray) -> CohortSum:
    network = job.network
    is_dense = isinstance(network, numpy_network.NumpyNetwork) and network.is_dense
    is_light = is_dense and network.layout.size < _LEAST_WEIGHTS_FOR_THREADS
    return sum_each(job, state, cohort, reference.one_client, parallel=not is_light)


def sum_each(
    job: Job,
    state: State,
    cohort: np.ndarray,
    one_client: Callable[[Job, State, int, np.ndarray], CohortSum],
    *,
    parallel: bool = True,
) -> CohortSum:
    factors = scales_and_weights(job, state, cohort)
    tasks = [
        functools.partial(one_client, job, state, cohort[place], factors[place])
        for place in largest_first(job, cohort)
    ]
    return sum_of(job, state, tasks, parallel=parallel)


def largest_first(job: Job, cohort: np.ndarray) -> np.ndarray:
    """Places in the cohort, in an order in which no long task starts last."""
    return np.argsort(-job.sizes[cohort], kind="stable")


def sum_of(
    job: Job, state: State, tasks: Sequence[Callable[[], CohortSum]], *, parallel: bool = True
) -> CohortSum:
    # The planned cohort sets the threads, and not the real one: they affect a product's rounding.
    planned = job.plan.cohort_sizes[state.round]
    # A user's function may not be safe to call from two threads.
    parallel &= job.settings.transform_update is None and isinstance(job.settings.algorithm, str)
    summed = CohortSum.empty(job)
    for part in threads.in_order(tasks, width=planned, parallel=parallel):
        summed.add(part)
    return summed
