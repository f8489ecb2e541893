"""The special path for plain SGD on dense layers: the Gram form.

After steps with inputs A and scaled output gradients G, a layer's weights are W₀ + AᵀG, so
x·W = x·W₀ + (x·Aᵀ)·G. No client needs weights of its own while it trains, and many share each
large product with W₀. The norm takes no short cut: each update is formed, and then measured.
"""

import itertools

import numpy as np

from tffdp.training import lockstep
from tffdp.training.numpy_network import NumpyNetwork, loss_gradient, product
from tffdp.training.state import Job, State

MOST_ROWS = 512  # of a client in a round; beyond this, weights of its own cost less


def suits(job: Job) -> bool:
    return lockstep.suits(job) and isinstance(job.network, NumpyNetwork) and job.network.is_dense


def updates(job: Job, state: State, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each client: its update, and its tally."""
    assert isinstance(job.network, NumpyNetwork)
    rows, shares, ends = lockstep.side_by_side(job, state.round, clients)
    x, y = job.data.train.take(rows.ravel())
    x, y = job.network.prepare(x).reshape(*rows.shape, -1), y.reshape(rows.shape)
    rates = np.float32(-job.settings.client_lr) * shares[..., None]

    parts = job.network.split(state.weights)
    kernels, biases = parts[::2], parts[1::2]
    activations = [stage.activation for stage in job.network.stages]
    steps = [np.empty((*rows.shape, len(bias)), np.float32) for bias in biases]  # each layer's G
    inputs = [x, *map(np.empty_like, steps[:-1])]  # and its A
    first_output = product(x, kernels[0])  # at once, since x does not depend on the weights
    losses, hits = np.empty(rows.shape), np.empty(rows.shape)
    for start, end in itertools.pairwise([0, *ends]):
        past, now = slice(start), slice(start, end)
        for i, activation in enumerate(activations):
            a = inputs[i][:, now]
            z = (product(a, kernels[i]) if i else first_output[:, now]) + biases[i]
            if start:  # a bias is the weight of an input that is always 1
                z += (inputs[i][:, past] @ a.mT + 1).mT @ steps[i][:, past]
            if i + 1 < len(inputs):
                inputs[i + 1][:, now] = activation.apply(z)
        g, losses[:, now], hits[:, now] = loss_gradient(z, y[:, now])
        steps[-1][:, now] = g = g * rates[:, now]
        for i in range(len(kernels) - 1, 0, -1):
            below = product(g, kernels[i].T)
            if start:
                below += (steps[i][:, past] @ g.mT).mT @ inputs[i][:, past]
            below *= activations[i - 1].slope(inputs[i][:, now])
            steps[i - 1][:, now] = g = below
    formed = job.network.outer_products(inputs, steps, (len(clients),))
    return formed, lockstep.tallies(losses, hits, shares)
