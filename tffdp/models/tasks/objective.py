"""What a run minimises: its task's loss or the user's own, and the weights of the classes."""

import dataclasses
from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops

from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.models.frameworks import Tensor
from tffdp.models.tasks import keras_functions, task_of
from tffdp.models.tasks.interface import Task
from tffdp.models.tasks.keras_functions import KerasFunction
from tffdp.models.tasks.probing import Sample, gives_probabilities


@dataclasses.dataclass(frozen=True)
class Objective:
    task: Task
    gives_probabilities: bool = False  # of the model's output, which otherwise is logits
    loss: KerasFunction | None = None  # None is the task's own
    loss_unit: float = 1.0  # training divides by it, so that one rate suits targets of any scale
    class_weights: tuple[float, ...] | None = None
    metrics: tuple[KerasFunction, ...] = ()

    def predictions(self, output: Tensor) -> Tensor:
        return self.task.predictions(output, self.gives_probabilities)

    def losses(self, output: Tensor, labels: Tensor) -> Tensor:
        """A loss for each label. One that mixes a batch's examples is repeated for each of them."""
        predictions = self.predictions(output)
        if self.loss is None:
            return self.task.losses(predictions, labels)
        losses = ops.cast(self.loss(labels, output, predictions), "float32")
        while len(losses.shape) > len(labels.shape):
            losses = ops.mean(losses, axis=-1)
        while len(losses.shape) < len(labels.shape):
            losses = losses[..., None]
        return losses + ops.zeros_like(labels, "float32")

    def of_batch(
        self,
        output: Tensor,
        labels: Tensor,
        is_real: Tensor | None = None,
        *,
        is_weighted: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The mean loss, to be minimised, and the three sums of a `Tally`.

        Rows that are not real are padding. They are left out by selection, since 0 × inf is NaN.
        """
        is_counted = self.task.is_counted(labels)
        if is_real is not None:
            by_row = ops.reshape(is_real, [-1] + [1] * (len(labels.shape) - 1))
            is_counted = ops.logical_and(is_counted, by_row)
        losses = ops.where(is_counted, self.losses(output, labels), 0.0)
        hits = ops.logical_and(is_counted, self.task.is_correct(self.predictions(output), labels))
        loss, correct, count = (ops.sum(ops.cast(a, "float32")) for a in (losses, hits, is_counted))
        weighted = loss
        if self.class_weights and is_weighted:
            weighted = ops.sum(losses * ops.take(np.array(self.class_weights, np.float32), labels))
        mean = weighted / ops.maximum(count, 1.0) / self.loss_unit
        return mean, ops.stack([loss, correct, count])

    def example_weights(self, labels: Tensor) -> Tensor:
        """Factors for gradients that are already clipped. None is over 1, so the clip holds."""
        if not self.class_weights:
            return 1.0
        return ops.take(np.array(self.class_weights, np.float32) / max(self.class_weights), labels)


def objective_of(
    model: keras.Model,
    data: FederatedData,
    *,
    is_named: bool,
    loss: object = None,
    metrics: Sequence[object] | None = None,
    class_weight: Mapping | None = None,
) -> Objective:
    """For a model from `building.build`. A loss or metric that cannot work is refused here."""
    task = task_of(data)
    is_probabilities = task.has_classes and not is_named and gives_probabilities(model)
    class_weights = _class_weights(class_weight, data)
    objective = Objective(task, is_probabilities, class_weights=class_weights)
    own_model = next(layer for layer in model.layers if layer.trainable_variables)
    loss = keras_functions.chosen_loss(loss, own_model, data)
    if loss is not None or metrics:
        sample = Sample.of(model, data, task, is_probabilities)
        objective = dataclasses.replace(
            objective,
            loss=keras_functions.as_loss(loss, task, sample),
            metrics=keras_functions.as_metrics(metrics or (), task, sample),
        )
        if is_named and task.has_classes and objective.loss and objective.loss.is_users:
            keras_functions.check_takes_logits(objective.loss, sample)
    return dataclasses.replace(objective, loss_unit=_loss_unit(objective, data))


def _loss_unit(objective: Objective, data: FederatedData) -> float:
    """What it costs to miss the target by its scale. For squared error, that is the square."""
    if data.target_scaling is None:
        return 1.0
    centre, scale = data.target_scaling
    if objective.loss is None:
        return float(scale) ** 2
    labels = ops.convert_to_tensor(np.array([centre + scale], np.float32))
    miss, hit = (
        float(objective.losses(ops.full((1, 1), guess, "float32"), labels)[0])
        for guess in (centre, centre + scale)
    )
    return miss - hit if 0 < miss - hit < np.inf else 1.0


def _class_weights(
    given: Mapping[int | str, float] | None, data: FederatedData
) -> tuple[float, ...] | None:
    """Keys are the classes' names or, if some are not, their numbers. Other classes weigh 1."""
    if not given:
        return None
    if data.task != "classification":
        raise UsageError(f"class_weight is for classification, and {data.name} is for {data.task}.")
    for keys in (data.classes, [str(number) for number in range(len(data.classes))]):
        if set(given) <= set(keys):
            weights = tuple(given.get(key, 1.0) for key in keys)
            if not max(weights):
                raise UsageError("class_weight gives every class a weight of 0.")
            return weights
    raise UsageError(
        f"class_weight has the keys {', '.join(map(str, given))}, but the classes of {data.name} "
        f"are {', '.join(data.classes[:20])}. Give their names, or their numbers from 0."
    )
