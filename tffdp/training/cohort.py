"""The clients' side of a round on the fast engine: their updates, clipped and summed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from tffdp.privacy.mechanism import clip_factors
from tffdp.training import local, workers
from tffdp.training.dense import MOST_GRAM_ROWS, DenseNetwork
from tffdp.training.network import Tally, norm_of
from tffdp.training.server import from_hook
from tffdp.training.state import Job, State

_ROWS_A_GROUP = 1000  # large enough for fast products, small enough for the cache
_LEAST_WEIGHTS_FOR_THREADS = 20_000  # below this, threads only queue for the GIL
_NOMINAL_CLIENT_SIZE = 100


@dataclasses.dataclass
class Part:
    """What some of a round's clients add up to."""

    total: np.ndarray  # of their updates, clipped and weighted
    norms: np.ndarray  # of each update before clipping
    tally: Tally
    raw_updates: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


def parts(job: Job, state: State, cohort: np.ndarray) -> Iterator[Part]:
    """The cohort's work, a piece at a time, so that memory does not grow with the cohort."""
    sizes = job.data.train.sizes[cohort]
    shares = np.ones(len(cohort))
    if job.settings.weighting == "size" and len(cohort):
        shares = sizes / sizes.sum() * job.plan.cohort_sizes[state.round]
    gains = _fednova_gains(job, cohort, shares)
    tasks: list[Callable[[], Part]] = []
    group: list[int] = []
    gram = _suits_gram_form(job)
    # Largest first: clients of like size share a group, and no long task starts last.
    for i in np.argsort(-sizes, kind="stable"):
        client = int(cohort[i])
        rows = local.step_count(job, client) * min(job.settings.batch_size, sizes[i])
        if not gram or rows > MOST_GRAM_ROWS:
            tasks.append(functools.partial(_one_client, job, state, client, gains[i], shares[i]))
            continue
        if not group:
            group_size = max(_ROWS_A_GROUP // rows, 1)
            tasks.append(functools.partial(_gram_group, job, state, group))
        group.append(client)
        if len(group) == group_size:
            group = []
    is_heavy = len(state.weights) >= _LEAST_WEIGHTS_FOR_THREADS
    is_heavy = is_heavy or gram or not isinstance(job.network, DenseNetwork)
    # A user's function may not be safe to call from two threads.
    return workers.in_order(tasks, parallel=is_heavy and not job.settings.transform_update)


def _one_client(job: Job, state: State, client: int, gain: float, share: float) -> Part:
    raw, tally = local.update(job, state, client)
    update = raw * np.float32(gain)
    if transform := job.settings.transform_update:
        update = from_hook("transform_update", transform(job.network.split(update)), job.network)
    norm = norm_of(update)
    if not np.isfinite(norm):
        return Part(np.zeros_like(update), np.array([norm]), Tally())
    # At example level the gradients were clipped and noised, and the update needs neither.
    clip = state.clip if job.plan.unit == "client" else math.inf
    update *= clip_factors(norm, clip) * np.float32(share)
    return Part(update, np.array([norm]), tally, {client: raw})


def _gram_group(job: Job, state: State, clients: list[int]) -> Part:
    assert isinstance(job.network, DenseNetwork)
    batches = [list(local.batches(job, state.round, client)) for client in clients]
    widths = [
        max(len(each[step]) for each in batches if step < len(each))
        for step in range(max(map(len, batches)))
    ]
    ends = np.cumsum(widths).tolist()
    # Padding repeats a row of the client's own, so that no client's data can affect another's.
    rows = np.repeat([[each[0][0]] for each in batches], ends[-1], axis=1)
    rates = np.full(rows.shape, np.nan, np.float32)
    for i, each in enumerate(batches):
        for start, batch in zip([0, *ends], each, strict=False):
            rows[i, start : start + len(batch)] = batch
            rates[i, start : start + len(batch)] = job.settings.client_lr / len(batch)
    x, y = job.data.train.take(rows.ravel())
    x, y = job.network.prepare(x).reshape(*rows.shape, -1), y.reshape(rows.shape)
    total, norms, tallies = job.network.clipped_update_sum(
        state.weights, x, y, rates, ends, state.clip
    )
    return Part(total, norms, Tally(*tallies[np.isfinite(norms)].sum(axis=0)))


def _suits_gram_form(job: Job) -> bool:
    """Whether each client runs plain SGD on dense layers, and nobody needs its own update."""
    settings = job.settings
    return (
        isinstance(job.network, DenseNetwork)
        and not job.network.has_dropout
        and (job.plan.unit, settings.algorithm, settings.weighting)
        == ("client", "fedavg", "uniform")
        and not (settings.client_momentum or settings.weight_decay)
        and not (settings.transform_update or settings.diagnostics)
    )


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
