"""Plain SGD on several clients at once. Few large NumPy calls keep both cores busy, where many
small ones would queue for the GIL.
"""

import itertools

import numpy as np

from tffdp.training import local
from tffdp.training.numpy_network import NumpyNetwork
from tffdp.training.state import Job, State


def suits(job: Job) -> bool:
    """Whether each client runs plain SGD, with no randomness but its batches."""
    settings = job.settings
    return (
        isinstance(job.network, NumpyNetwork)
        and not job.network.has_dropout
        and job.plan.unit == "client"
        and not (settings.client_momentum or settings.weight_decay)
        and not (settings.prox_mu or settings.uses_controls)
    )


def updates(job: Job, state: State, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row for each client: its update, and its tally."""
    network = job.network
    assert isinstance(network, NumpyNetwork)
    rows, shares, ends = side_by_side(job, state.round, clients)
    weights = np.tile(state.weights, (len(clients), 1))
    losses, hits = np.empty(rows.shape), np.empty(rows.shape)
    for now in itertools.starmap(slice, itertools.pairwise([0, *ends])):
        x, y = job.data.train.take(rows[:, now].ravel())
        rates = np.float32(-job.settings.client_lr) * shares[:, now].reshape(-1, 1)
        inputs, steps, *scores = network.backward(weights, network.prepare(x), y, None, rates)
        losses[:, now], hits[:, now] = (each.reshape(len(clients), -1) for each in scores)
        weights += network.outer_products(inputs, steps, (len(clients),))
    weights -= state.weights
    return weights, tallies(losses, hits, shares)


def tallies(losses: np.ndarray, hits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.stack([losses, hits, np.ones(shares.shape)]).sum(axis=2, where=shares > 0).T


def side_by_side(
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
