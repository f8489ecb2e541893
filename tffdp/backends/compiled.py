"""A client's local training as one TensorFlow graph, with a client on each core.

It is in graph mode and not XLA, whose convolutions are many times as slow on a CPU. The graph takes
batches of any size, so nothing is padded. Batches and noise are the reference's own draws.
"""

import functools
from collections.abc import Iterator

import numpy as np
from keras import ops

from tffdp import seeds
from tffdp.algorithms import scaffold
from tffdp.algorithms.client import Client
from tffdp.algorithms.round import Job, State
from tffdp.backends import local_sgd, reference, threaded
from tffdp.backends.cohort import CohortSum
from tffdp.backends.local_sgd import Rule
from tffdp.models.frameworks import Tensor, Tensors, framework
from tffdp.models.layout import Tally
from tffdp.models.network import Network, example_seeds, join_tensors, layer_seed
from tffdp.privacy import clipping, noise
from tffdp.privacy.mechanisms.dp_sgd import DpSgd
from tffdp.training.experiment import Experiment

_MOST_FLOATS_A_CALL = 2**24  # of inputs and noise. Longer training goes on in another call


def supports(network: Network, experiment: Experiment) -> bool:
    return framework().has_dynamic_shapes and local_sgd.supports(experiment)


def sum_clients(job: Job, state: State, cohort: np.ndarray) -> CohortSum:
    with framework().on(job.network.device):
        start = ops.convert_to_tensor(state.weights)  # one copy serves every client
    return threaded.sum_each(job, state, cohort, functools.partial(one_client, start))


def one_client(start: Tensor, job: Job, state: State, index: int, factors: np.ndarray) -> CohortSum:
    client, rule = Client(job, state, index), Rule.of(job, state.round)
    train = job.network.compiled(_train, rule)
    fixed = {
        "start": start,
        "rates": local_sgd.rates(job.settings),
        "correction": scaffold.correction(client) if rule.is_scaffold else None,
    }
    weights = start
    velocity = np.zeros_like(state.weights) if rule.has_momentum else None
    for batches in _stretches(job, client, rule):
        x, y = job.data.train.take(np.concatenate(batches))
        bounds = np.cumsum([0, *map(len, batches)], dtype=np.int32)
        if rule.is_dp_sgd:
            draws = _draws_for_dp_sgd(job, client, batches)
        else:
            random = client.random(seeds.Stream.LAYERS)
            draws = {"seeds": np.array([layer_seed(random) for _ in batches])}
        weights, velocity, sums = train(
            weights=weights, velocity=velocity, x=x, y=y, bounds=bounds, **fixed, **draws
        )
        client.tally = client.tally.plus(Tally(*np.asarray(sums).tolist()))
    with np.errstate(all="ignore"):  # an update that overflows is caught by its norm
        update = local_sgd.client_update(job, client, np.asarray(weights) - state.weights)
        return reference.contribution_of(job, state, client, update, factors)


def _stretches(job: Job, client: Client, rule: Rule) -> Iterator[list[np.ndarray]]:
    """The client's batches, as many at a time as one call takes."""
    floats = min(job.settings.batch_size, client.size) * int(np.prod(job.data.shape))
    floats += job.network.layout.size if rule.is_dp_sgd else 0
    steps, batches = max(_MOST_FLOATS_A_CALL // floats, 1), list(client.batches)
    return (batches[start : start + steps] for start in range(0, len(batches), steps))


def _draws_for_dp_sgd(job: Job, client: Client, batches: list[np.ndarray]) -> dict[str, Tensor]:
    assert isinstance(job.mechanism, DpSgd)
    added = np.zeros((len(batches), job.network.layout.size), np.float32)
    if standard_deviation := job.mechanism.step_noise(client.round, client.index):
        for row in added:
            random = client.random(seeds.Stream.GRADIENT_NOISE)
            noise.add_to_gradient(row, standard_deviation, random)
    random = client.random(seeds.Stream.LAYERS)
    return {
        "seeds": np.concatenate([example_seeds(random, len(batch)) for batch in batches]),
        "added_noise": added,
        "clip": np.float32(clipping.planned_clip(job.plan, client.round)),
        "expected_size": np.float32(min(job.settings.batch_size, client.size)),
    }


def _train(
    network: Network,
    rule: Rule,
    *,
    start: Tensor,
    weights: Tensor,
    rates: Tensor,
    x: Tensor,
    y: Tensor,
    bounds: Tensor,
    seeds: Tensor,
    velocity: Tensor | None = None,
    correction: Tensor | None = None,
    added_noise: Tensor | None = None,
    clip: Tensor | None = None,
    expected_size: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Step s trains on the rows of x and y from `bounds[s]` up to `bounds[s + 1]`."""
    start_parts = network.split(start)
    corrections = [] if correction is None else network.split(correction)

    def add_clipped(at: Tensors, end: Tensor, first: Tensor, total: Tensors, sums: Tensor) -> tuple:
        rows = slice(first, ops.minimum(first + network.examples_at_once, end))
        is_real = ops.ones_like(seeds[rows], "bool")
        clipped, more = network.clipped_sum(at, x[rows], y[rows], seeds[rows], is_real, clip)
        return rows.stop, [a + b for a, b in zip(total, clipped, strict=True)], sums + more

    def gradient(s: Tensor, at: Tensors) -> tuple[Tensors, Tensor]:
        first, end = bounds[s], bounds[s + 1]
        if added_noise is None:
            return network.batch_gradient(at, x[first:end], y[first:end], seeds[s])
        _, total, sums = ops.while_loop(
            lambda first, *_: first < end,
            functools.partial(add_clipped, at, end),
            (first, network.split(added_noise[s]), ops.zeros(3)),
        )
        return [each / expected_size for each in total], sums

    def step(s: Tensor, carried: tuple[Tensors, Tensors, Tensor]) -> tuple:
        weights, velocity, sums = carried
        gradients, more = gradient(s, start_parts if rule.stays_at_start else weights)
        moved = local_sgd.step(rule, rates, start_parts, weights, velocity, gradients, corrections)
        return *moved, sums + more

    velocities = [] if velocity is None else network.split(velocity)
    carried = (network.split(weights), velocities, ops.zeros(3))
    parts, velocities, sums = ops.fori_loop(0, ops.shape(bounds)[0] - 1, step, carried)
    return join_tensors(parts), join_tensors(velocities) if velocities else None, sums
