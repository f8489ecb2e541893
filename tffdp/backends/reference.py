"""The specification, for any job: a client takes one step after another, on a core of its own."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tffdp import threads
from tffdp.algorithms import states
from tffdp.algorithms.client import Client, LocalSgd, Work
from tffdp.algorithms.round import Job, State
from tffdp.algorithms.sgd import StepRule
from tffdp.algorithms.sums import CohortSum, Metrics
from tffdp.backends.numpy_network import NumpyNetwork
from tffdp.errors import UsageError
from tffdp.models.layout import Tally
from tffdp.privacy.clipping import norms_of
from tffdp.privacy.mechanism import Senders

_MOST_STATE_BYTES = 4 * 2**30  # of all clients together


def local_sgd(work: Work, rule: StepRule, start: np.ndarray) -> np.ndarray:
    """Δ = θ − θ⁰ after a step on each of the client's batches."""
    weights, velocity = [start.copy()], [0.0]
    for rows in work.batches:
        gradient = work.gradient(*rule.point([start], weights), rows)
        weights, velocity = rule.step([start], weights, velocity, [gradient], [rule.drift])
    return np.subtract(weights[0], start, out=weights[0])


def sum_clients(
    job: Job, state: State, cohort: np.ndarray, local_sgd: LocalSgd = local_sgd
) -> CohortSum:
    factors = job.factors(state.round, cohort)
    tasks = [
        functools.partial(one_client, job, state, cohort[place], factors[place], local_sgd)
        for place in largest_first(job, cohort)
    ]
    is_light = isinstance(job.network, NumpyNetwork) and job.network.is_light
    return sum_of(job, state, tasks, parallel=not is_light)


def largest_first(job: Job, cohort: np.ndarray) -> np.ndarray:
    """Places in the cohort, in an order in which no long task starts last."""
    return np.argsort(-job.sizes[cohort], kind="stable")


def sum_of(job: Job, state: State, tasks: Sequence[Callable], *, parallel: bool) -> CohortSum:
    # The planned cohort sets the threads, and not the real one: they affect a product's rounding.
    planned = job.plan.cohort_sizes[state.round]
    # A user's code may not be safe to call from two threads.
    parallel &= not (job.settings.transform_update or job.algorithm.traits.is_own_code)
    return CohortSum.of(threads.in_order(tasks, width=planned, parallel=parallel))


@np.errstate(all="ignore")  # an update that overflows is caught by its norm
def one_client(
    job: Job, state: State, index: int, factors: np.ndarray, local_sgd: LocalSgd
) -> CohortSum:
    """Runs the algorithm's step, in which `client.train` is this `local_sgd`."""
    work, traits = job.work(state.round, index), job.algorithm.traits
    client = Client(work, state, local_sgd)
    if traits.is_standard:  # the same, with three copies of the weights less
        delta = local_sgd(work, job.algorithm.step_rule(client), state.weights)
    else:
        update = job.algorithm.client_update(client)
        delta = job.network.layout.join_checked("What client_update returns", update)
    kept = states.packed(client.state)
    if sum(array.nbytes for array in kept.values()) * job.plan.clients > _MOST_STATE_BYTES:
        raise UsageError("The clients' states would take over 4 GiB together. Keep less in them.")
    if client.unclipped and not traits.sends_unclipped:
        raise UsageError("The algorithm fills client.unclipped, but lacks sends_unclipped.")
    if kept and not traits.keeps_client_state:
        raise UsageError("The algorithm fills client.state, but lacks keeps_client_state.")
    summed = contribute(job, state, np.array([index]), delta[None], factors[None], [work.tally])
    if not summed.metrics.had_nonfinite_update:
        summed.unclipped = client.unclipped
        if traits.keeps_client_state:  # an empty state replaces the last one too
            summed.client_states = {work.index: kept}
    return summed


def contribute(
    job: Job,
    state: State,
    clients: np.ndarray,
    deltas: np.ndarray,
    factors: np.ndarray,
    tallies: Sequence[Tally],
) -> CohortSum:
    """The arrays have a row for each client. The mechanism acts last, so nothing undoes it."""
    updates, layout = _times(deltas, factors[:, :1]), job.network.layout
    if transform := job.settings.transform_update:
        results = (transform(layout.split(update.copy())) for update in updates)
        updates = np.stack([layout.join_checked("transform_update's result", r) for r in results])
    updates, senders = _times(updates, factors[:, 1:]), Senders(job.key, state.round, clients)
    contribution, norms = job.mechanism.contribute(updates, state.privacy, senders)

    is_finite = np.isfinite(norms)
    metrics = Metrics(Tally(*np.array(tallies)[is_finite].sum(axis=0)), not is_finite.all())
    if job.settings.diagnostics:
        metrics.cohort = len(deltas)
        metrics.clipped = int(np.sum(norms[is_finite] > state.privacy.clip))
        metrics.raw_total = deltas[is_finite].sum(axis=0, dtype=float)
        metrics.raw_norms = norms_of(deltas[is_finite]).tolist()
    return CohortSum(contribution, metrics)


def _times(updates: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return updates if (factors == 1).all() else updates * factors  # usually, it saves a copy
