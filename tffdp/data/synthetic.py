"""Synthetic(α, β) of Noble, Bellet and Dieuleveut 2022 (arXiv:2111.09278)."""

import numpy as np

from tffdp.data.pool import DIGITS, Pool
from tffdp.errors import UsageError, real_number

_CLIENTS, _RECORDS, _TRAINING_RECORDS, _FEATURES = 100, 5000, 4000, 40
_LABEL_NOISE = 0.05


def parse(parameters: str) -> tuple[float, float]:
    try:
        alpha, beta = map(float, parameters.split(","))
    except ValueError:
        raise UsageError("Write synthetic:ALPHA,BETA, such as synthetic:1,1.") from None
    return real_number("ALPHA", alpha, zero=True), real_number("BETA", beta, zero=True)


def generate(alpha: float, beta: float) -> Pool:
    """α is the extra variance between clients' true models, β that between their inputs."""
    rng = np.random.default_rng(0)
    spread = np.arange(1, _FEATURES + 1) ** -0.6
    features = np.empty((_CLIENTS, _RECORDS, _FEATURES), np.float32)
    labels = np.empty((_CLIENTS, _RECORDS), np.int32)
    for client in range(_CLIENTS):
        weights = rng.normal(0, np.sqrt(1 + alpha), (_FEATURES, len(DIGITS)))
        bias = rng.normal(0, np.sqrt(1 + alpha), len(DIGITS))
        centre = rng.normal(0, np.sqrt(1 + beta), _FEATURES)
        inputs = centre + spread * rng.standard_normal((_RECORDS, _FEATURES))
        labels[client] = np.argmax(inputs @ weights + bias, axis=1)
        features[client] = inputs / np.linalg.norm(inputs, axis=1, keepdims=True)
    redrawn = rng.random(labels.shape) < _LABEL_NOISE
    labels[redrawn] = rng.integers(len(DIGITS), size=np.count_nonzero(redrawn))
    return Pool(
        features.reshape(-1, _FEATURES),
        labels.ravel(),
        DIGITS,
        is_test=np.tile(np.arange(_RECORDS) >= _TRAINING_RECORDS, _CLIENTS),
        owners=np.repeat(np.arange(_CLIENTS), _RECORDS),
        ids=[str(client) for client in range(_CLIENTS)],
    )
