"""Regression by squared error.

A model learns the target less its centre, over its scale. One fixed layer after it undoes that, so
predictions, losses and scores are all in the target's own units.
"""

import math

import keras
import numpy as np
from keras import ops

from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.models.frameworks import Tensor


class Regression:
    has_classes = False

    def output_size(self, data: FederatedData) -> int:
        return 1

    def output_layers(self, data: FederatedData) -> list[keras.Layer]:
        assert data.target_scaling is not None
        centre, scale = map(float, data.target_scaling)
        return [keras.layers.Rescaling(scale, offset=centre, dtype="float32")]

    def check_output(self, shape: tuple[int | None, ...], data: FederatedData) -> None:
        if shape[1:] not in ((), (1,)):
            raise UsageError(
                f"The model's output has shape {shape}, but {data.name} is for regression, which "
                "needs one number. For classes, load it with task='classification'."
            )

    def predictions(self, output: Tensor, gives_probabilities: bool) -> Tensor:
        return ops.reshape(output, [-1])

    def losses(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return ops.square(predictions - labels)

    def is_counted(self, labels: Tensor) -> Tensor:
        return ops.ones_like(labels, "bool")

    def is_correct(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return ops.zeros_like(labels, "bool")

    def summary(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def scores(
        self, summaries: np.ndarray, labels: np.ndarray, data: FederatedData
    ) -> dict[str, float]:
        errors = summaries.astype(float) - labels
        mean_square, variance = np.mean(errors**2), np.var(labels, dtype=float)
        return {
            "rmse": math.sqrt(mean_square),
            "mae": np.mean(np.abs(errors)),
            "r2": 1 - mean_square / variance if variance else math.nan,
        }
