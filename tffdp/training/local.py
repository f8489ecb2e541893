"""One client's work in a round: its batches, and SGD or DP-SGD on them."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from tffdp import seeds
from tffdp.privacy.plan import poisson_sample
from tffdp.training.network import Tally
from tffdp.training.noise import add_gradient_noise
from tffdp.training.settings import Settings
from tffdp.training.state import Job, State


def step_count(job: Job, client: int) -> int:
    if job.plan.unit == "example":
        steps = job.plan.local_steps
        return steps[client] if isinstance(steps, tuple) else steps
    settings = job.settings
    batches = math.ceil(job.data.train.sizes[client] / settings.batch_size)
    return settings.local_steps or settings.local_epochs * batches


def shuffled_batches(
    rows: np.ndarray, steps: int, batch_size: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Batches of `rows`, shuffled anew in each epoch. An epoch's last batch may be short."""
    while steps > 0 and len(rows):
        order = random.permutation(rows)
        for start in range(0, len(rows), batch_size)[:steps]:
            steps -= 1
            yield order[start : start + batch_size]


def batches(job: Job, round_: int, client: int) -> Iterator[np.ndarray]:
    """The rows of each of the client's steps."""
    rows, steps = job.data.train.rows_of(client), step_count(job, client)
    size = job.settings.batch_size
    if len(rows) <= size:  # nothing to draw
        return itertools.repeat(rows, steps)
    random = seeds.generator(job.key, seeds.Stream.BATCHES, round_, client)
    if job.plan.unit == "client":
        return shuffled_batches(rows, steps, size, random)
    return (rows[poisson_sample(random, len(rows), size)] for _ in range(steps))


def update(job: Job, state: State, client: int) -> tuple[np.ndarray, Tally]:
    """The client's local weights less the global ones."""
    settings = job.settings
    # While SCAFFOLD warms up, every gradient is taken at the global weights.
    is_frozen = state.round < settings.warm_rounds(job.plan)
    correction = None
    if settings.uses_controls and not is_frozen:
        correction = state.recall("control") - state.recall(f"control_{client}")
    weights = state.weights.copy()
    at = state.weights if is_frozen else weights
    velocity = np.zeros_like(weights) if settings.client_momentum else None
    tally = Tally()
    for gradient, batch_tally in _gradients(job, state, client, at):
        if settings.weight_decay:
            gradient += np.float32(settings.weight_decay) * at
        if settings.prox_mu:
            gradient += np.float32(settings.prox_mu) * (weights - state.weights)
        if correction is not None:
            gradient += correction
        if velocity is not None:
            velocity *= settings.client_momentum
            velocity += gradient
        step = gradient if velocity is None else velocity
        weights -= np.multiply(step, np.float32(settings.client_lr), out=gradient)
        tally = tally.plus(batch_tally)
    weights -= state.weights
    return weights, tally


def _gradients(
    job: Job, state: State, client: int, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, Tally]]:
    """A fresh gradient for each step, at `weights`, which the caller changes in place."""
    network, plan = job.network, job.plan
    layers = seeds.generator(job.key, seeds.Stream.LAYERS, state.round, client)
    noise = seeds.generator(job.key, seeds.Stream.GRADIENT_NOISE, state.round, client)
    for rows in batches(job, state.round, client):
        x, y = job.data.train.take(rows)
        x = network.prepare(x)
        if plan.unit == "client":
            yield network.gradient(weights, x, y, layers)
            continue
        total, tally = network.clipped_gradient_sum(weights, x, y, layers, state.clip)
        if multiplier := plan.noise_multipliers[state.round]:
            add_gradient_noise(total, multiplier * state.clip, noise)
        # The divisor is the expected size: the real one would tell who is in the batch.
        total /= np.float32(min(job.settings.batch_size, job.data.train.sizes[client]))
        yield total, tally


def step_weight(settings: Settings, steps: int) -> float:
    """FedNova's a: how many gradients an update of so many steps adds up (Wang et al. 2020)."""
    momentum = settings.client_momentum
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
