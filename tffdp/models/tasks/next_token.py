"""Next-token prediction: a classification at each place of a sequence, leaving out the padding."""

import math

import numpy as np
from keras import ops

from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.models.frameworks import Tensor
from tffdp.models.tasks.classification import Classification

PADDING = 0


class NextToken(Classification):
    def check_output(self, shape: tuple[int | None, ...], data: FederatedData) -> None:
        wanted = (None, *data.shape, len(data.classes))
        if len(shape) != 3 or shape[1] != wanted[1] or (shape[2] or 0) < len(data.classes):
            raise UsageError(
                f"The model's output has shape {shape}, but {data.name} needs {wanted}: a score "
                "for each token at each place. A recurrent layer needs return_sequences=True."
            )

    def is_counted(self, labels: Tensor) -> Tensor:
        return ops.not_equal(labels, PADDING)

    def summary(self, predictions: np.ndarray) -> np.ndarray:
        return predictions.argmax(axis=-1)

    def scores(
        self, summaries: np.ndarray, labels: np.ndarray, data: FederatedData
    ) -> dict[str, float]:
        is_correct = (summaries == labels)[labels != PADDING]
        return {"acc": is_correct.mean() if len(is_correct) else math.nan}
