"""The reference's work for each client, spread over the cores."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tffdp import threads
from tffdp.algorithms.client import LocalSgd
from tffdp.algorithms.round import Job, State
from tffdp.algorithms.sums import CohortSum
from tffdp.backends import reference
from tffdp.backends.numpy_network import NumpyNetwork

_LEAST_WEIGHTS_FOR_THREADS = 20_000  # of a dense model in NumPy: with fewer, its steps only queue

supports = reference.supports


def sum_clients(
    job: Job, state: State, cohort: np.ndarray, local_sgd: LocalSgd = reference.local_sgd
) -> CohortSum:
    factors = job.factors(state.round, cohort)
    tasks = [
        functools.partial(reference.one_client, job, state, cohort[at], factors[at], local_sgd)
        for at in largest_first(job, cohort)
    ]
    is_dense = isinstance(job.network, NumpyNetwork) and job.network.is_dense
    is_light = is_dense and len(state.weights) < _LEAST_WEIGHTS_FOR_THREADS
    return sum_of(job, state, tasks, parallel=not is_light)


def largest_first(job: Job, cohort: np.ndarray) -> np.ndarray:
    """Places in the cohort, in an order in which no long task starts last."""
    return np.argsort(-job.sizes[cohort], kind="stable")


def sum_of(
    job: Job, state: State, tasks: Sequence[Callable[[], CohortSum]], *, parallel: bool = True
) -> CohortSum:
    # The planned cohort sets the threads, and not the real one: they affect a product's rounding.
    planned = job.plan.cohort_sizes[state.round]
    # A user's code may not be safe to call from two threads.
    parallel &= not (job.settings.transform_update or job.algorithm.traits.is_own_code)
    return CohortSum.of(threads.in_order(tasks, width=planned, parallel=parallel))
