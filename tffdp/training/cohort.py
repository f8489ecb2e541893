"""The clients' side of a round on the fast engine: their updates, clipped and summed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from tffdp.privacy.mechanism import clip_factors
from tffdp.training import gram, local, lockstep, workers
from tffdp.training.network import Tally, squared_norms
from tffdp.training.numpy_network import NumpyNetwork
from tffdp.training.server import from_hook
from tffdp.training.state import Job, State

# Groups are large enough for fast products, and small enough for the cache.
_MOST_ROWS_A_GROUP = 1000
_MOST_ROWS_A_STEP = 80
_MOST_FLOATS_A_GROUP = 2**21
_LEAST_WEIGHTS_FOR_THREADS = 20_000  # below this, steps are so short that threads only queue
_NOMINAL_CLIENT_SIZE = 100


# Gives a row for each client: its update, and its tally.
Method = Callable[[Job, State, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Part:
    """What a group of a round's clients did."""

    clients: np.ndarray
    raw_updates: np.ndarray  # a row for each client
    norms: np.ndarray  # of what was then clipped
    total: np.ndarray  # clipped, weighted and summed
    tally: Tally


def parts(job: Job, state: State, cohort: np.ndarray) -> Iterator[Part]:
    """The cohort's work, a group at a time, so that memory does not grow with the cohort."""
    sizes = job.data.train.sizes[cohort]
    shares = np.ones(len(cohort))
    if job.settings.weighting == "size" and len(cohort):
        shares = sizes / sizes.sum() * job.plan.cohort_sizes[state.round]
    gains = _fednova_gains(job, cohort, shares)

    def work(group: np.ndarray, method: Method) -> Part:
        clients = cohort[group]
        raw, tallies = method(job, state, clients)
        updates = raw * np.float32(gains[group, None]) if (gains[group] != 1).any() else raw
        norms, total = _clipped_sum(job, state, updates, shares[group])
        return Part(clients, raw, norms, total, Tally(*tallies[np.isfinite(norms)].sum(axis=0)))

    tasks = [functools.partial(work, *each) for each in _groups(job, cohort)]
    is_light = isinstance(job.network, NumpyNetwork) and job.network.is_dense
    is_light = is_light and not gram.suits(job) and job.network.size < _LEAST_WEIGHTS_FOR_THREADS
    # A user's function may not be safe to call from two threads.
    return workers.in_order(tasks, parallel=not (is_light or job.settings.transform_update))


def _clipped_sum(
    job: Job, state: State, updates: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The updates' norms, and their weighted sum after clipping. Every update passes here."""
    if transform := job.settings.transform_update:
        changed = (transform(job.network.split(update.copy())) for update in updates)
        updates = np.stack([from_hook("transform_update", each, job.network) for each in changed])
    norms = norms_of(updates)
    if not np.isfinite(norms).all():
        updates = np.where(np.isfinite(norms)[:, None], updates, 0)
    # At example level the gradients were clipped and noised, and the update needs neither.
    clip = state.clip if job.plan.unit == "client" else math.inf
    return norms, (clip_factors(norms, clip) * np.float32(shares)) @ updates


def norms_of(rows: np.ndarray) -> np.ndarray:
    """Each row's norm: infinite, as in TFF, where its square overflows float32."""
    return np.sqrt(squared_norms(rows).astype(np.float32))


def _groups(job: Job, cohort: np.ndarray) -> Iterator[tuple[np.ndarray, Method]]:
    """Positions in the cohort that run together, and how."""
    network, sizes = job.network, job.data.train.sizes[cohort]
    # Largest first: clients of like size share a group, and no long task starts last.
    waiting = np.argsort(-sizes, kind="stable")
    while len(waiting):
        batch = min(job.settings.batch_size, sizes[waiting[0]])
        rows = batch * local.step_count(job, cohort[waiting[0]])
        method: Method = _step_by_step
        room = 1
        if gram.suits(job) and rows <= gram.MOST_ROWS:
            method, room = gram.updates, _MOST_ROWS_A_GROUP // rows
        elif lockstep.suits(job) and isinstance(network, NumpyNetwork):
            method = lockstep.updates
            room = min(network.examples_at_once, _MOST_ROWS_A_STEP) // batch
        room = max(min(room, _MOST_FLOATS_A_GROUP // network.size), 1)
        group, waiting = np.split(waiting, [room])
        yield group, method


def _step_by_step(job: Job, state: State, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (client,) = clients
    update, tally = local.update(job, state, client)
    return update[None], np.array([tally])


def _fednova_gains(job: Job, cohort: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """What FedNova multiplies each update by: the effective steps over the client's own."""
    settings = job.settings
    if settings.algorithm != "fednova" or not len(cohort):
        return np.ones(len(cohort))
    own = np.array([local.step_weight(settings, local.step_count(job, i)) for i in cohort])
    if settings.effective_steps is not None:
        return settings.effective_steps / own
    if job.plan.unit == "example" or job.plan.clip == "none":
        return np.average(own, weights=shares) / own
    # The cohort's sizes are private here, so a public stand-in gives the effective steps.
    nominal = settings.local_epochs * math.ceil(_NOMINAL_CLIENT_SIZE / settings.batch_size)
    return local.step_weight(settings, settings.local_steps or nominal) / own
