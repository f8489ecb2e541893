"""The special path for plain SGD on dense layers: the Gram form.

After steps with inputs A and scaled output gradients G, a layer's weights are W₀ + AᵀG, so
x·W = x·W₀ + (x·Aᵀ)·G. No client needs weights of its own while it trains, and many share each
large product with W₀. The norm takes no short cut: each update is formed, and then measured.
"""

import itertools

import numpy as np

from tffdp.training import local
from tffdp.training.numpy_network import NumpyNetwork, loss_gradient, product
from tffdp.training.state import Job, State

MOST_ROWS = 512  # of a client in a round; beyond this, weights of its own cost less


def suits(job: Job) -> bool:
    """Whether each client runs plain SGD on nothing but dense layers."""
    network, settings = job.network, job.settings
    return (
        isinstance(network, NumpyNetwork)
        and not network.has_convolutions
        and all(stage.then == [stage.activation] for stage in network.stages)
        and job.plan.unit == "client"
        and not (settings.client_momentum or settings.weight_decay)
        and not (settings.prox_mu or settings.uses_controls)
    )


def updates(job: Job, state: State, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each client: its update, and its tally."""
    assert isinstance(job.network, NumpyNetwork)
    rows, shares, ends = _side_by_side(job, state.round, clients)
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
    tallies = np.stack([losses, hits, np.ones(rows.shape)]).sum(axis=2, where=shares > 0).T
    return job.network.outer_products(inputs, steps), tallies


def _side_by_side(
    job: Job, round_: int, clients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Each client's rows in order, each row's share of its batch, and where each step ends."""
    batches = [list(local.batches(job, round_, client)) for client in clients]
    steps = itertools.zip_longest(*batches, fillvalue=())
    ends = list(itertools.accumulate(max(map(len, step)) for step in steps))
    # Padding has no share, and repeats a row of the client's own: nobody else's can affect it.
    rows = np.repeat([[each[0][0]] for each in batches], ends[-1], axis=1)
    shares = np.zeros(rows.shape, np.float32)
    for i, each in enumerate(batches):
        for start, batch in zip([0, *ends], each, strict=False):
            rows[i, start : start + len(batch)] = batch
            shares[i, start : start + len(batch)] = 1 / len(batch)
    return rows, shares, ends
