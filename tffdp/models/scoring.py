"""Scoring a model, and the diagnostics of a round."""

import functools
import math

import numpy as np
from keras import ops

from tffdp import threads
from tffdp.algorithms.round import Job, Metrics
from tffdp.data import Clients, FederatedData
from tffdp.models.network import Network

_BATCH = 512


def score(
    network: Network, weights: np.ndarray, clients: Clients, data: FederatedData
) -> dict[str, float]:
    """The task's scores over all the rows of these clients, which are one part of `data`."""
    objective = network.objective
    if not len(clients.rows):
        return {"acc": math.nan, "loss": math.nan}

    def evaluate(rows: np.ndarray) -> list[np.ndarray]:
        x, y = clients.take(rows)
        with np.errstate(all="ignore"):
            return [y, *network.evaluate(weights, network.prepare(x), y)]

    tasks = [functools.partial(evaluate, rows) for rows in _batches(clients.rows)]
    labels, summaries, losses = [], [], []
    for y, output, predictions, its_losses, is_counted in threads.in_order(tasks, width=len(tasks)):
        labels.append(y)
        summaries.append(objective.task.summary(predictions))
        losses.append(its_losses[is_counted])
        for metric in objective.metrics:
            metric(*(ops.convert_to_tensor(a[is_counted]) for a in (y, output, predictions)))

    scores = objective.task.scores(np.concatenate(summaries), np.concatenate(labels), data)
    counted = np.concatenate(losses)
    mean_loss = counted.mean(dtype=float) if len(counted) else math.nan
    scores |= {"loss": mean_loss} | {each.name: each.take_result() for each in objective.metrics}
    return {name: float(value) for name, value in scores.items()}


def of_updates(job: Job, metrics: Metrics, seconds: float) -> dict[str, float]:
    """Diagnostics of the round's raw updates."""
    size = job.network.layout.size
    vectors_each_way = 2 if job.algorithm.traits.sends_unclipped else 1
    figures = {
        "cohort": metrics.cohort,
        "seconds": seconds,
        "bytes": 2 * vectors_each_way * metrics.cohort * job.network.initial_weights.nbytes,
    }
    if metrics.raw_norms:
        norms = np.array(metrics.raw_norms)
        scale = float(np.mean(np.square(metrics.raw_total / len(norms))))
        figures["update_scale"] = scale
        figures["update_variance"] = max(np.mean(norms**2) / size - scale, 0)
        figures["largest_update"] = norms.max()
        if job.plan.unit == "client":
            figures["share_clipped"] = metrics.clipped / metrics.cohort
    return figures


def of_all_clients(job: Job, weights: np.ndarray) -> dict[str, float]:
    """Diagnostics of all the training data: its loss, and mean‖∇Fᵢ‖² − ‖mean ∇Fᵢ‖²."""
    clients, network = job.data.train, job.network
    mean, mean_square = np.zeros(len(weights)), 0.0
    for client, size in enumerate(clients.sizes):
        gradient = np.zeros(len(weights))
        for x, y in map(clients.take, _batches(clients.rows_of(client))):
            gradient += network.gradient(weights, network.prepare(x), y, None)[0] * (len(y) / size)
        mean += gradient / len(clients)
        mean_square += float(gradient @ gradient) / len(clients)
    loss = score(network, weights, clients, job.data)["loss"]
    return {"full_train_loss": loss, "gradient_dissimilarity": mean_square - float(mean @ mean)}


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)]
