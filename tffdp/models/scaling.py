"""The fixed layers around a model, which scale its inputs and a regression's target.

They are part of the model, so training, scores, `predict` and model.keras all go through them.
"""

import contextlib
import math
from collections.abc import Iterator

import keras
import numpy as np
from keras import layers

from tffdp.data import FederatedData

TO_BYTES = "tffdp_pixels_to_255"  # the name of the layer that undoes the data's division by 255
_TAKE_CODES = (layers.Embedding, layers.IntegerLookup, layers.CategoryEncoding, layers.Hashing)
_TAKE_RAW_VALUES = (layers.Rescaling, layers.Normalization, layers.Discretization, *_TAKE_CODES)


def shape_after(data: FederatedData) -> tuple[int, ...]:
    """The shape of an input after the layers `before` a model."""
    if (fitted := data.preprocessing) is None:
        return data.shape
    return (math.prod(data.shape) if fitted.components is None else fitted.components.shape[1],)


def before(own: keras.Model | None, data: FederatedData) -> list[keras.Layer]:
    """The data's standardisation and PCA. A user's model that prepares its inputs gets them raw."""
    fitted, first = data.preprocessing, own and _own_preparation(own, data)
    stack = [layers.Flatten()] if fitted else []
    if first and not (fitted and fitted.components is not None):
        if data.train.features.dtype == np.uint8 and _expects_bytes(first):
            return [layers.Rescaling(255, name=TO_BYTES), *stack]
        origins = [column.origin for column in data.columns for _ in range(column.width)]
        return [layers.Rescaling(1, origins), *stack] if any(origins) else stack
    if fitted:
        mean, scale = fitted.mean, fitted.scale
        # Normalization divides by no less than 1e-7, and squares the scale in float32.
        unit = np.where((scale < 1e-6) | (scale > 1e18), 1 / scale, 1)
        stack += [layers.Rescaling(unit.tolist())] if (unit != 1).any() else []
        mean, variance = (mean * unit).tolist(), np.square(scale * unit).tolist()
        stack.append(layers.Normalization(mean=mean, variance=variance))
        if fitted.components is not None:
            stack.append(layers.Dense(fitted.components.shape[1], use_bias=False, trainable=False))
            stack[-1].build((None, len(mean)))
            stack[-1].set_weights([fitted.components])
    return stack


def after(data: FederatedData) -> list[keras.Layer]:
    """A regression learns its target less a centre, over a scale. This undoes that."""
    if data.target_scaling is None:
        return []
    centre, scale = map(float, data.target_scaling)
    return [layers.Rescaling(scale, offset=centre)]


def _own_preparation(model: keras.Model, data: FederatedData) -> keras.Layer | None:
    """The layer for raw values that comes before any weight or, in a table's model, takes codes."""
    has_weights = False
    for layer in _in_order(model):
        if isinstance(layer, _TAKE_CODES if has_weights else _TAKE_RAW_VALUES):
            return layer if data.preprocessing or not has_weights else None
        has_weights |= bool(layer._trainable_variables or layer._non_trainable_variables)
    return None


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, *(each for inner in layer._layers for each in _in_order(inner))]


def _expects_bytes(layer: keras.Layer) -> bool:
    """Whether it is written for pixels up to 255. One that is for pixels up to 1 gets those."""
    if isinstance(layer, layers.Rescaling):
        return np.max(np.abs(layer.scale)) < 0.1
    return not isinstance(layer, layers.Normalization) or np.max(layer.variance) > 1


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """For the kit's own layers: under the user's mixed precision, a raw value could overflow."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
