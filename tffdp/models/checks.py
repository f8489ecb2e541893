"""Refusing, with the cause, a model that would not be trained as its author means."""

import re

import keras
import numpy as np
from keras import layers

from tffdp.data import FederatedData
from tffdp.errors import UsageError

_REFUSED_IF_TRAINED = {
    layers.BatchNormalization: "its statistics mix examples and would never be updated",
    layers.SpectralNormalization: "it rescales its kernel in place, which training here undoes",
}


def before_fitting(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        raise UsageError(
            "model must be a name, a Keras 3 model (from `import keras`, not tf_keras) or a "
            f"function that returns one, not {type(model).__name__}."
        )
    inputs, outputs = (getattr(model, name, None) or [] for name in ("inputs", "outputs"))
    if len(inputs) > 1 or len(outputs) > 1:
        raise UsageError(
            f"The model has {len(inputs)} inputs and {len(outputs)} outputs, and tffdp takes one "
            "of each. Give it a single input, and slice that inside the model."
        )
    for method in ("train_step", "compute_loss"):
        if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
            raise UsageError(
                f"The model has its own {method}, which tffdp would never call. Give the loss as "
                "loss=, add a penalty with add_loss, or write the step as a tffdp.Algorithm."
            )
    try:
        model.get_config()
    except NotImplementedError as error:
        named = re.search(r"Object (\w+)", str(error))  # the model, or one of its layers
        raise UsageError(
            f"Keras could not save your {named[1] if named else 'model'} after the run, since it "
            "does not know the constructor's arguments. Give it a get_config that returns them."
        ) from error


def after_fitting(model: keras.Model) -> None:
    if keras.tree.is_nested(model._functional.output):
        raise UsageError("The model's output must be one tensor, and not a dict or a list.")
    if not model.trainable_variables:
        raise UsageError("The model has no trainable weights.")
    for variable in model.trainable_variables:
        if variable.dtype != "float32" or variable.constraint:
            raise UsageError(f"{variable.path} must be float32, and have no constraint.")
    for layer in model._flatten_layers():
        for kind, why in _REFUSED_IF_TRAINED.items():
            if isinstance(layer, kind) and layer.trainable:
                raise UsageError(
                    f"The layer {layer.name} is a trainable {kind.__name__}: {why}. Use "
                    "LayerNormalization or GroupNormalization, or set its trainable to False."
                )
        if getattr(layer, "stateful", False):
            raise UsageError(
                f"The layer {layer.name} is stateful: it would carry one client's examples into "
                "another's update. Give it stateful=False."
            )


def codes_fit(in_line: list[keras.Layer], data: FederatedData) -> None:
    """For an Embedding, TensorFlow would fail in mid-run, and JAX would use another row."""
    first = next((e for e in in_line if not isinstance(e, layers.Flatten | layers.Reshape)), None)
    if not isinstance(first, layers.Embedding):
        return
    codes, last = np.asarray(data.train.features), first.input_dim - 1
    if data.preprocessing and data.preprocessing.components is not None:
        raise UsageError(f"The layer {first.name} needs codes, and pca would mix them.")
    if codes.dtype == np.uint8 or codes.min() < 0 or codes.max() > last or (codes % 1).any():
        raise UsageError(
            f"The layer {first.name} takes whole numbers from 0 to {last:,}, and the inputs of "
            f"{data.name} are not all such. Mend them, or raise its input_dim."
        )
