"""What stands in front of the trained model in model.keras, so that it takes raw inputs.

It repeats `data.inputs.encode` in built-in layers and operations, so the file needs no tffdp.
"""

from collections.abc import Sequence

import keras
import numpy as np
from keras import Input, KerasTensor, ops

from tffdp.data import FederatedData
from tffdp.data.pool import Column
from tffdp.models.scaling import TO_BYTES

_MOST_INPUTS = 256  # Keras takes a millisecond to make and save an input, and another to load it


def taking_raw_inputs(model: keras.Model, data: FederatedData) -> keras.Model:
    # Only TensorFlow has tensors of text and of float64. Elsewhere, categories come as indicators.
    is_tensorflow, columns = keras.backend.backend() == "tensorflow", data.columns
    if model.layers[0].name == TO_BYTES:
        inputs = Input(data.shape)
        x = keras.layers.Rescaling(1 / 255)(inputs)
    elif is_tensorflow and any(column.categories for column in columns):
        inputs, x = _with_text(columns)
        return _with_names(inputs, model(x))
    elif any(column.origin or column.bounds or column.fill is not None for column in columns):
        inputs = Input(data.shape, dtype="float64" if is_tensorflow else "float32")
        plain = [Column(c.name) if c.categories else c for c in columns for _ in range(c.width)]
        x = _numbers(inputs, plain)
    else:
        return model
    return keras.Model(inputs, model(x))


def _with_text(columns: Sequence[Column]) -> tuple[dict[str, KerasTensor], KerasTensor]:
    """An input for each column or, in a wide table, one for all numbers and one for all text."""
    numeric, text = ([c for c in columns if bool(c.categories) == kind] for kind in (False, True))
    if len(columns) > _MOST_INPUTS:
        numbers, texts = Input([len(numeric)], dtype="float64"), Input([len(text)], dtype="string")
        inputs, cells = {"numbers": numbers, "text": texts}, [texts[:, i] for i in range(len(text))]
    else:
        inputs = {c.name: Input((), dtype="string" if c.categories else "float64") for c in columns}
        numbers = ops.stack([inputs[c.name] for c in numeric], axis=1) if numeric else None
        cells = [inputs[column.name] for column in text]
    parts = [_numbers(numbers, numeric)] if numeric else []
    parts += map(_indicators, cells, text)
    is_text = [bool(column.categories) for column in columns for _ in range(column.width)]
    in_tables_order = np.argsort(np.argsort(is_text, kind="stable"))
    return inputs, ops.take(ops.concatenate(parts, axis=1), in_tables_order, axis=1)


def _with_names(inputs: dict[str, KerasTensor], output: KerasTensor) -> keras.Model:
    """Keras wants each key to be its input's name, with no slash, and unlike any other name."""
    for operation in keras.Model(list(inputs.values()), output).operations:
        operation.name = f"tffdp_{operation.name}"  # a column may well be called cast or stack
    named = {}
    for name, tensor in inputs.items():
        key = name.replace("/", "_")
        while key in named or (key != name and key in inputs):
            key += "_"
        tensor.name = tensor._keras_history.operation.name = key
        named[key] = tensor
    return keras.Model(named, output)


def _numbers(x: KerasTensor, columns: Sequence[Column]) -> KerasTensor:
    largest = float(np.finfo(np.float32).max)
    low, high = np.array([c.bounds or (-largest, largest) for c in columns], np.float32).T
    fills = np.array([np.nan if c.fill is None else c.fill for c in columns], np.float32)
    is_gap = ops.logical_not(ops.isfinite(x))
    for number in sorted({number for column in columns for number in column.gap_numbers}):
        in_column = [number if number in column.gap_numbers else np.nan for column in columns]
        is_gap = ops.logical_or(is_gap, ops.equal(x, np.array(in_column)))
    x = ops.cast(x - np.array([column.origin for column in columns], float), "float32")
    return ops.where(is_gap, fills, ops.minimum(ops.maximum(x, low), high))


def _indicators(cells: KerasTensor, column: Column) -> KerasTensor:
    """The place -1, of a category that is not known, gives all zeros."""
    gaps = () if column.fill is None else ("", *(column.missing or ()))
    known = {category: place for place, category in enumerate(column.categories or ())}
    places = dict.fromkeys(gaps, column.fill) | known
    unknown = "?" * (max(map(len, places)) + 1)  # Keras's own token, [UNK], could be a category
    found = keras.layers.StringLookup(vocabulary=list(places), oov_token=unknown)(cells)
    return ops.one_hot(ops.take(np.array([-1, *places.values()], np.int32), found), column.width)
