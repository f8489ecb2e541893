"""Finding out what a user's model does, by calling it on made-up inputs. No real row is read."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.models.frameworks import Tensor
from tffdp.models.tasks.interface import Task


def made_up_inputs(shape: Sequence[int], rows: int, seed: int = 0) -> np.ndarray:
    """Numbers from 0.5 to 2. As tokens they are 0 and 1, which any vocabulary has."""
    inputs = np.random.default_rng(seed).uniform(0.5, 2, (rows, *shape)).astype(np.float32)
    inputs.reshape(rows, -1)[:, 0] = 1  # so that no sequence is all padding
    return inputs


def made_up_labels(data: FederatedData, rows: int) -> np.ndarray:
    none = data.train.take(np.arange(0))[1]
    return np.ones((rows, *none.shape[1:]), none.dtype)


def made_up_weights(model: keras.Model, spread: float) -> list[Tensor]:
    random = np.random.default_rng(0)
    weights = [random.normal(0, spread, each.shape) for each in model.trainable_variables]
    return [ops.convert_to_tensor(np.float32(each)) for each in weights]


class Sample(NamedTuple):
    """A batch on which to try a loss or a metric."""

    labels: Tensor
    output: Tensor
    predictions: Tensor
    is_probabilities: bool

    @classmethod
    def of(
        cls, model: keras.Model, data: FederatedData, task: Task, is_probabilities: bool
    ) -> "Sample":
        # With as many rows as outputs, labels of the wrong form would pass by broadcasting.
        rows = 4 if model.output_shape[-1] == 3 else 3
        with keras.StatelessScope():
            output = ops.cast(model(made_up_inputs(data.shape, rows)), "float32")
        labels = ops.convert_to_tensor(made_up_labels(data, rows))
        return cls(labels, output, task.predictions(output, is_probabilities), is_probabilities)


def gives_probabilities(model: keras.Model) -> bool:
    """Logits leave [0, 1] under some weights. A softmax sums to 1, and a sigmoid of 0 is 1/2."""
    inputs = ops.convert_to_tensor(made_up_inputs(model.input_shape[1:], 8))
    others = [each.value for each in model.non_trainable_variables]

    def output(weights: list[Tensor]) -> np.ndarray:
        found = model.stateless_call(weights, others, inputs)[0]
        return ops.convert_to_numpy(ops.cast(found, "float32"))

    at_zero, small, large = (made_up_weights(model, spread) for spread in (0, 0.1, 3))
    outputs = [output(each) for each in (at_zero, small, large, [-each for each in large])]
    rows = np.concatenate(outputs).reshape(-1, outputs[0].shape[-1])
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not len(rows):
        raise UsageError("The model's output is not finite, for any weights that were tried.")
    if rows.min() < 0 or rows.max() > 1.01:
        return False
    is_softmax = np.allclose(rows.sum(axis=1), 1, atol=0.02)  # loose enough for 16-bit numbers
    if not (is_softmax or (outputs[0] == 0.5).all()):
        warnings.warn(
            "The model's outputs stay between 0 and 1, but come from neither a softmax nor a plain "
            "sigmoid. They are taken as probabilities. If they are logits, end the model with a "
            "Dense layer that has no activation.",
            stacklevel=2,
        )
    return True
