"""The specification: one client after another, for any model and algorithm."""

import numpy as np

from tffdp.algorithms import checks
from tffdp.algorithms.client import Client
from tffdp.algorithms.interface import ClientUpdate
from tffdp.algorithms.round import Job, State
from tffdp.backends.cohort import CohortSum, contribute, scales_and_weights
from tffdp.models.network import Network
from tffdp.training.experiment import Experiment


def supports(network: Network, experiment: Experiment) -> bool:
    return True


def sum_clients(job: Job, state: State, cohort: np.ndarray) -> CohortSum:
    summed = CohortSum.empty(job)
    for index, factors in zip(cohort, scales_and_weights(job, state, cohort), strict=True):
        summed.add(one_client(job, state, index, factors))
    return summed


def one_client(job: Job, state: State, index: int, factors: np.ndarray) -> CohortSum:
    client = Client(job, state, index)
    with np.errstate(all="ignore"):  # an update that overflows is caught by its norm
        update = job.algorithm.client_update(client, checks.read_only(state.weights))
        update = checks.client_result(job.algorithm, update, state.weights)
        return contribution_of(job, state, client, update, factors)


def contribution_of(
    job: Job, state: State, client: Client, update: ClientUpdate, factors: np.ndarray
) -> CohortSum:
    alone = np.array([client.index])
    summed = contribute(job, state, alone, update.delta[None], factors[None], [client.tally])
    if not summed.metrics.had_nonfinite_update:
        if job.algorithm.keeps_client_state:  # an empty state replaces the last one too
            summed.client_states = {client.index: update.state}
        summed.unclipped = dict(update.unclipped)
    return summed
