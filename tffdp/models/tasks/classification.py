"""Classification by cross-entropy. A prediction is a logit for each class."""

import math

import keras
import numpy as np
from keras import ops
from scipy import special

from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.models.frameworks import Tensor


class Classification:
    has_classes = True

    def output_size(self, data: FederatedData) -> int:
        return len(data.classes)

    def output_layers(self, data: FederatedData) -> list[keras.Layer]:
        return []

    def check_output(self, shape: tuple[int | None, ...], data: FederatedData) -> None:
        """A model may have outputs for classes that the data happens to lack."""
        classes, width = len(data.classes), shape[-1] or 0
        if len(shape) != 2 or (width < classes and (width, classes) != (1, 2)):
            hint = " To predict a number, load it with task='regression'." if width == 1 else ""
            raise UsageError(
                f"The model's output has shape {shape}, but {data.name} has {classes} "
                f"classes.{hint}"
            )

    def predictions(self, output: Tensor, gives_probabilities: bool) -> Tensor:
        if output.shape[-1] == 1:
            if hasattr(output, "_keras_logits"):  # a sigmoid rounds to 1, and then has no gradient
                output, gives_probabilities = ops.cast(output._keras_logits, "float32"), False
            other = 1 - output if gives_probabilities else ops.zeros_like(output)
            output = ops.concatenate([other, output], axis=-1)
        return ops.log(ops.maximum(output, 1e-30)) if gives_probabilities else output

    def losses(self, predictions: Tensor, labels: Tensor) -> Tensor:
        is_label = ops.equal(labels[..., None], np.arange(predictions.shape[-1], dtype=np.int32))
        return -ops.sum(ops.where(is_label, ops.log_softmax(predictions), 0.0), axis=-1)

    def is_counted(self, labels: Tensor) -> Tensor:
        return ops.ones_like(labels, "bool")

    def is_correct(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return ops.equal(ops.argmax(predictions, axis=-1), labels)

    def summary(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def scores(
        self, summaries: np.ndarray, labels: np.ndarray, data: FederatedData
    ) -> dict[str, float]:
        """Tables are often imbalanced, so they get three more scores beside the accuracy."""
        guesses = summaries.argmax(axis=1)
        is_correct = guesses == labels
        scores = {"acc": is_correct.mean()}
        if not data.is_image:
            recalls = [is_correct[labels == label].mean() for label in np.unique(labels)]
            scores["balanced_acc"] = np.mean(recalls)
            scores["roc_auc"] = _roc_auc(summaries, labels)
            scores["f1"] = _f1(guesses, labels, len(data.classes))
        return scores


def _roc_auc(logits: np.ndarray, labels: np.ndarray) -> float:
    """The mean over classes, each against the rest."""
    from sklearn.metrics import roc_auc_score  # it takes a second to load

    present = np.unique(labels)
    with np.errstate(all="ignore"):
        log_probabilities = special.log_softmax(logits.astype(float), axis=1)
    if len(present) < 2 or not np.isfinite(log_probabilities).all():
        return math.nan
    return float(np.mean([roc_auc_score(labels == c, log_probabilities[:, c]) for c in present]))


def _f1(guesses: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """As in scikit-learn: of two classes, the second's; of more, the mean over classes."""
    from sklearn.metrics import f1_score

    scored = [1] if classes == 2 else None
    return float(f1_score(labels, guesses, labels=scored, average="macro", zero_division=np.nan))
