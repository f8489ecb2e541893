"""Scoring a model, and the diagnostics of a round."""

import functools
import math

import numpy as np
from scipy import special

from tffdp.data import Clients
from tffdp.training import workers
from tffdp.training.network import Network
from tffdp.training.state import Job, Report, State

_BATCH = 512


def score(
    network: Network, weights: np.ndarray, clients: Clients, *, table: bool = False
) -> dict[str, float]:
    """Accuracy and loss over all the clients' rows; for a table, balanced accuracy and ROC-AUC."""
    if not len(clients.rows):
        return {"acc": math.nan, "loss": math.nan}

    def logits_of(rows: np.ndarray) -> np.ndarray:
        return network.logits(weights, network.prepare(clients.take(rows)[0]))

    tasks = [functools.partial(logits_of, rows) for rows in _batches(clients.rows)]
    logits = list(workers.in_order(tasks, parallel=True))
    with np.errstate(all="ignore"):
        log_chances = special.log_softmax(np.concatenate(logits).astype(float), axis=1)
    labels = np.asarray(clients.labels)[clients.rows]
    is_right = log_chances.argmax(axis=1) == labels
    scores = {"acc": is_right.mean(), "loss": -log_chances[np.arange(len(labels)), labels].mean()}
    if table:
        from sklearn.metrics import roc_auc_score

        present = np.unique(labels)
        scores["balanced_acc"] = np.mean([is_right[labels == c].mean() for c in present])
        scores["roc_auc"] = math.nan
        if len(present) > 1 and np.isfinite(log_chances).all():
            areas = [roc_auc_score(labels == c, log_chances[:, c]) for c in present]
            scores["roc_auc"] = np.mean(areas)
    return {name: float(value) for name, value in scores.items()}


def diagnostics(
    job: Job, before: State, after: State, report: Report, seconds: float, *, is_evaluated: bool
) -> dict[str, float]:
    """Figures from raw updates and data, named so that nobody takes them for private."""
    assert report.raw is not None
    raw = report.raw
    size = len(before.weights)
    figures = {
        "cohort": raw.cohort,
        "seconds": seconds,
        "bytes": (4 if job.settings.uses_controls else 2) * raw.cohort * 4 * size,
    }
    if raw.norms:
        norms = np.array(raw.norms)
        scale = float(np.mean(np.square(raw.total / len(norms))))
        figures["update_scale"] = scale
        figures["update_variance"] = max(np.mean(norms**2) / size - scale, 0)
        figures["largest_update"] = norms.max()
        if job.plan.unit == "client":
            figures["share_clipped"] = raw.clipped / raw.cohort
    if is_evaluated:
        figures |= _over_all_clients(job, after.model_weights)
    return {f"nonprivate_{name}": value for name, value in figures.items()}


def _over_all_clients(job: Job, weights: np.ndarray) -> dict[str, float]:
    """The loss on all training data, and mean‖∇Fᵢ‖² − ‖mean ∇Fᵢ‖²."""
    clients, network = job.data.train, job.network
    mean, mean_square = np.zeros(len(weights)), 0.0
    for client, size in enumerate(clients.sizes):
        gradient = np.zeros(len(weights))
        for x, y in map(clients.take, _batches(clients.rows_of(client))):
            gradient += network.gradient(weights, network.prepare(x), y, None)[0] * (len(y) / size)
        mean += gradient / len(clients)
        mean_square += float(gradient @ gradient) / len(clients)
    loss = score(network, weights, clients)["loss"]
    return {"full_train_loss": loss, "gradient_dissimilarity": mean_square - float(mean @ mean)}


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)]
