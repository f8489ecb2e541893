"""Plain SGD of dense layers on a stack of clients, in NumPy. Few large calls beat many small ones.

A client's update must be the same, bit for bit, whoever shares its stack, since local training can
amplify one last digit into a whole update. So a client's padding follows from its own size, a stack
holds only clients whose steps then have the same shapes, and every product is a separate one for
each client.
"""

import collections
import functools
import itertools
import math
from typing import NamedTuple

import keras
import numpy as np

from tffdp.algorithms import fedavg
from tffdp.algorithms.client import Client, step_count
from tffdp.algorithms.round import Job, State
from tffdp.algorithms.settings import ClientSettings
from tffdp.backends import compiled, numpy_network, reference, threaded
from tffdp.backends.cohort import CohortSum, contribute, scales_and_weights
from tffdp.backends.numpy_network import NumpyNetwork, loss_gradient
from tffdp.models.building import layers_in_line
from tffdp.models.frameworks import framework
from tffdp.models.layout import Tally
from tffdp.models.network import Network
from tffdp.privacy.mechanisms import mechanism_of
from tffdp.privacy.mechanisms.gaussian import Gaussian
from tffdp.training.experiment import Experiment

_SETTINGS = {"batch_size", "local_epochs", "local_steps", "client_lr", "effective_steps"}
_MOST_LATER_ROWS = 192  # after a client's first step; beyond this, weights of its own cost less
# Stacks are large enough to spread the cost of a call, and small enough for the cache.
_MOST_ROWS_OF_A_STACK = 1000
_MOST_FLOATS = 2**21
_PADDED_TO = 8  # rows. Clients of nearly one size then share a stack


class Stack(NamedTuple):
    """Clients' batches side by side. The arrays have a row for each client."""

    rows: np.ndarray  # of the data. A batch is padded with its own
    shares: np.ndarray  # of each row in its batch's mean: 0 for padding
    steps: list[slice]  # the columns of each step


def supports(network: Network, experiment: Experiment) -> bool:
    """FedAvg's own local steps on ordinary gradients, with no randomness but the batches."""
    settings = experiment.settings
    return (
        settings.implementation.client_update is fedavg.client_update
        and type(mechanism_of(experiment.plan)).gradient is Gaussian.gradient
        and settings.changed(ClientSettings) <= _SETTINGS
        and threaded.supports_in_numpy(network, experiment)
        and numpy_network.is_dense(network.model)
        and not any(type(layer) is keras.layers.Dropout for layer in layers_in_line(network.model))
    )


def sum_clients(job: Job, state: State, cohort: np.ndarray) -> CohortSum:
    factors = scales_and_weights(job, state, cohort)
    alone = reference.one_client
    if framework().has_dynamic_shapes:
        alone = functools.partial(compiled.one_client, state.weights)
    alike, tasks = collections.defaultdict(list), []
    for place in threaded.largest_first(job, cohort):
        if widths := _widths(job, cohort[place]):
            alike[widths].append(place)
        else:
            tasks.append(functools.partial(alone, job, state, cohort[place], factors[place]))
    most_clients = _MOST_FLOATS // job.network.layout.size
    for widths, places in alike.items():
        clients = max(min(_MOST_ROWS_OF_A_STACK // sum(widths), most_clients), 1)
        for some in np.array_split(places, math.ceil(len(places) / clients)):
            tasks.append(functools.partial(_train, job, state, cohort[some], factors[some], widths))
    return threaded.sum_of(job, state, tasks)


def _widths(job: Job, client: int) -> tuple[int, ...] | None:
    """The rows in each of a client's steps, padding included, or None if they are too many."""
    batch_size, steps = job.settings.batch_size, step_count(job, client)
    full_batches, rest = divmod(int(job.data.train.sizes[client]), batch_size)
    epoch = [batch_size] * min(full_batches, steps)
    if rest:
        epoch.append(min(math.ceil(rest / _PADDED_TO) * _PADDED_TO, batch_size))
    widths = tuple(itertools.islice(itertools.cycle(epoch), steps))
    return widths if sum(widths[1:]) <= _MOST_LATER_ROWS else None


def _train(
    job: Job, state: State, clients: np.ndarray, factors: np.ndarray, widths: tuple[int, ...]
) -> CohortSum:
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    steps = [slice(start, end) for start, end in bounds]
    rows = np.empty((len(clients), sum(widths)), int)
    shares = np.zeros(rows.shape, np.float32)
    for i, client in enumerate(clients):
        for step, batch in zip(steps, Client(job, state, client).batches, strict=True):
            real = slice(step.start, step.start + len(batch))
            rows[i, step] = batch[0]
            rows[i, real], shares[i, real] = batch, 1 / len(batch)
    with np.errstate(all="ignore"):  # an update that overflows is caught by its norm
        deltas, losses, hits = _in_gram_form(job, state.weights, Stack(rows, shares, steps))
        sums = (each.sum(axis=1, where=shares > 0) for each in (losses, hits, np.ones(rows.shape)))
        return contribute(job, state, clients, deltas, factors, list(map(Tally, *sums)))


def _in_gram_form(job: Job, global_weights: np.ndarray, stack: Stack) -> tuple[np.ndarray, ...]:
    """Each client's update, and each row's loss and whether it was classified correctly.

    No client needs weights of its own. After steps with inputs A and scaled output gradients G, a
    layer's weights are W₀ + AᵀG, so x·W = x·W₀ + (x·Aᵀ)·G. The norm takes no short cut: each
    update is formed, and then measured.
    """
    network, rows = _network(job), stack.rows
    x, y = job.data.train.take(rows.ravel())
    x, y = network.prepare(x, len(rows)).reshape(*rows.shape, -1), y.reshape(rows.shape)
    parts = network.layout.split(global_weights)
    kernels, biases = parts[::2], parts[1::2]
    # Small products are twice as fast with no transposed operand.
    transposed = [kernel.T.copy() for kernel in kernels[1:]]
    activations = [stage.activation for stage in network.stages]

    errors = [np.empty((*rows.shape, len(bias)), np.float32) for bias in biases]  # each layer's G
    inputs = [x, *map(np.empty_like, errors[:-1])]  # and its A
    first_product = x @ kernels[0]  # at once, since x does not depend on the weights
    losses, hits = np.empty(rows.shape), np.empty(rows.shape)
    for now in stack.steps:
        past = slice(now.start)
        for i, activation in enumerate(activations):
            a = inputs[i][:, now]
            z = (a @ kernels[i] if i else first_product[:, now]) + biases[i]
            if now.start:  # a bias is the weight of an input that is always 1
                z += (inputs[i][:, past] @ a.mT.copy() + 1).mT @ errors[i][:, past]
            if i + 1 < len(inputs):
                inputs[i + 1][:, now] = activation.apply(z)

        g, losses[:, now], hits[:, now] = loss_gradient(z, y[:, now])
        g *= -job.settings.client_lr * stack.shares[:, now, None]
        errors[-1][:, now] = g
        for i in range(len(kernels) - 1, 0, -1):
            below = g @ transposed[i - 1]
            if now.start:
                below += (errors[i][:, past] @ g.mT.copy()).mT @ inputs[i][:, past]
            g = below * activations[i - 1].slope(inputs[i][:, now])
            errors[i - 1][:, now] = g
    return network.outer_products(inputs, errors, (len(rows),)), losses, hits


def _network(job: Job) -> NumpyNetwork:
    assert isinstance(job.network, NumpyNetwork)
    return job.network
