"""Seeded results of the first release, for every algorithm, mechanism, unit and backend.

tests/stored/seeded.json is never regenerated. To add a case, run this file with the release that
first had it: it records only the cases that are missing.
"""

import json
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import tffdp

STORED = Path(__file__).parent / "stored" / "seeded.json"
SHARED = {"clients": 60, "partition": "dirichlet:1", "noise": 0.5, "cohort": 8, "rounds": 3}
SHARED |= {"model": "hidden", "batch_size": 8, "client_lr": 0.2, "seed": 3, "progress": False}
SHARED |= {"recipe": "thesis"}
EXAMPLE = {"unit": "example", "clients": 6, "cohort": 4, "local_steps": 3, "batch_size": 16}
PLAIN = {"noise": 0, "clip": "none"}


def unusual():
    """A model that only TensorFlow can run, with a random layer and a penalty."""
    layers = keras.layers
    hidden = [layers.Dense(12, "gelu", kernel_regularizer="l2"), layers.LayerNormalization()]
    last = [layers.Dropout(0.2), layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input((64,)), *hidden, *last])


CASES = {
    "fedavg": {},
    "thesis": {"model": "thesis", "client_lr": 0.01},
    "fixed clip, schedule": {"clip": [0.1, 0.2, 0.3], "schedule": "cosine"},
    "fixed cohorts": {"sampler": "fixed", "server_optimizer": "adam"},
    "cyclic": {"sampler": "cyclic", "server_decay": 1, "average_last": 0.5},
    "tree": {"mechanism": "tree", "rounds": 5},
    "toeplitz": {"mechanism": "toeplitz", "bands": 3, "rounds": 5, "clip": 0.2},
    "plateau": {"react": "plateau", "eval_every": 1, "rounds": 4},
    "many local steps": {"local_epochs": 25, "client_lr": 0.01, "cohort": 4},
    "client momentum": {"client_momentum": 0.5, "weight_decay": 0.01},
    "by size": {**PLAIN, "weighting": "size", "diagnostics": True},
    "fedprox": {"algorithm": "fedprox", "prox_mu": 1},
    "fednova": {"algorithm": "fednova", "diagnostics": True},
    "fednova, by size": {**PLAIN, "algorithm": "fednova", "weighting": "size"},
    "scaffold": {**PLAIN, "algorithm": "scaffold", "cohort": 30, "diagnostics": True},
    "centralised": {"algorithm": "centralised", "noise": None, "cohort": None, "batch_size": 64},
    "best": {"recipe": "best", "model": None, "batch_size": None, "client_lr": None},
    "best, deeper": {"recipe": "best", "batch_size": None, "client_lr": None},
    "pca": {"pca": 12, "standardize": True},
    "convolutions": {"model": "cnn-small"},
    "convolutions, dropout": {"model": "cnn", "rounds": 2},
    "own model": {"model": unusual},
    "transform_update": {"transform_update": lambda update: [np.tanh(u) for u in update]},
    "server_step": {"server_step": lambda w, u, t: [a + b / t for a, b in zip(w, u, strict=True)]},
    "example": {**EXAMPLE, "schedule": "linear_decreasing"},
    "example, best": {**EXAMPLE, "recipe": "best", "model": None, "client_lr": None},
    "example, fedprox": {**EXAMPLE, "algorithm": "fedprox", "weighting": "uniform"},
    "example, fednova": {**EXAMPLE, "algorithm": "fednova", "local_steps": None, "batch_size": 99},
    "example, scaffold": {**EXAMPLE, "algorithm": "scaffold", "server_optimizer": "adam"},
    "example, scaffold-warm": {**EXAMPLE, "algorithm": "scaffold-warm", "rounds": 8},
    "example, centralised": {**EXAMPLE, "algorithm": "centralised", "cohort": None},
    "example, dropout": {**EXAMPLE, "model": "mlp-512", "client_lr": 0.05, "rounds": 2},
    "example, convolutions": {**EXAMPLE, "model": "cnn-small"},
    "example, own model": {**EXAMPLE, "model": unusual},
    "tff": {"engine": "tff", "cohort": 4, "client_momentum": 0.5},
    "tff, toeplitz": {"engine": "tff", "mechanism": "toeplitz", "cohort": 4, "model": unusual},
}


def result_of(case, root):
    with warnings.catch_warnings(action="ignore"):
        run = tffdp.train("digits", root=root, **SHARED | CASES[case])
    variables = keras.saving.load_model(run.model_path).trainable_variables
    flat = [variable.numpy().ravel() for variable in variables]
    sample = np.concatenate([each[np.linspace(0, len(each) - 1, 6, dtype=int)] for each in flat])
    row = run.metrics.iloc[-1].drop("nonprivate_seconds", errors="ignore").dropna()
    return {
        "weights": [float(f"{value:.7g}") for value in sample],
        "last row": {name: float(f"{value:.7g}") for name, value in row.items() if value < np.inf},
    }


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_the_released_one(case, tmp_path):
    found, stored = result_of(case, tmp_path), json.loads(STORED.read_text())[case]
    if case == "convolutions, dropout":  # Keras draws its masks, where that release had NumPy do it
        assert found["weights"] == pytest.approx(stored["weights"], abs=0.01)
        return
    assert found["weights"] == pytest.approx(stored["weights"], abs=2e-5)
    assert found["last row"] == pytest.approx(stored["last row"], rel=2e-4)


if __name__ == "__main__":
    results = json.loads(STORED.read_text()) if STORED.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        results |= {case: result_of(case, folder) for case in CASES if case not in results}
    lines = (f" {json.dumps(case)}: {json.dumps(result)}" for case, result in results.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
