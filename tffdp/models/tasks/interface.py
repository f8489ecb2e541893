"""What a task does. Methods on tensors use `keras.ops`, so that they run in every framework."""

from typing import Protocol

import keras
import numpy as np

from tffdp.data import FederatedData
from tffdp.models.frameworks import Tensor


class Task(Protocol):
    has_classes: bool  # if so, a prediction is a logit for each, and there is an accuracy

    def output_size(self, data: FederatedData) -> int:
        """The width of a named model's last layer."""

    def output_layers(self, data: FederatedData) -> list[keras.Layer]:
        """Fixed layers that follow any model."""

    def check_output(self, shape: tuple[int | None, ...], data: FederatedData) -> None:
        """Refuses a model whose output cannot be for this data."""

    def predictions(self, output: Tensor, gives_probabilities: bool) -> Tensor:
        """A model's output in the one form that the methods below take."""

    def losses(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """The usual loss of each label."""

    def is_counted(self, labels: Tensor) -> Tensor:
        """Which labels count in a loss or a score."""

    def is_correct(self, predictions: Tensor, labels: Tensor) -> Tensor: ...

    def summary(self, predictions: np.ndarray) -> np.ndarray:
        """What `scores` needs of a batch's predictions."""

    def scores(
        self, summaries: np.ndarray, labels: np.ndarray, data: FederatedData
    ) -> dict[str, float]:
        """The metrics other than the loss, by their columns' names without a prefix."""
