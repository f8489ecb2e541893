"""From raw inputs to what a trained model takes, by the description that its run holds."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tffdp.data import tables
from tffdp.data.columns import Column, as_texts, cells_of
from tffdp.data.dataset import AS_GIVEN, INK_AT_ONE
from tffdp.errors import UsageError, listing


def encode(inputs: Any, description: Mapping[str, Any]) -> np.ndarray:
    """What `Clients.take` would give for these inputs. See `FederatedData.describe`."""
    columns = {fields["name"]: Column(**fields) for fields in description["columns"]}
    if columns and isinstance(inputs, pd.Series | dict):
        if any(np.ndim(cell) for _, cell in inputs.items()):
            raise UsageError("A dict or a Series stands for one row. Give several as a DataFrame.")
        inputs = pd.DataFrame([inputs])
    if columns and isinstance(inputs, pd.DataFrame):
        return _of_table(inputs, columns)
    try:
        x = np.asarray(inputs)
    except ValueError:
        raise UsageError("The inputs differ in shape.") from None
    if columns and (x.shape[-1:] == (len(columns),) or x.ndim == len(columns) == 1):
        return _of_table(pd.DataFrame(x.reshape(-1, len(columns)), columns=[*columns]), columns)
    # One input is a batch of one, and an axis of length 1, as for grey, may come or go.
    shape, tokens = tuple(description["input_shape"]), len(description["classes"])
    wanted, *found = ([n for n in each if n != 1] for each in (shape, x.shape, x.shape[1:]))
    if x.dtype.kind not in "biuf" or not x.size or wanted not in found:
        forms = f"{'a DataFrame, or ' * bool(columns)}numbers of shape {shape}"
        raise UsageError(f"This model takes {forms}, not {x.dtype} of shape {x.shape}.")
    if not np.isfinite(x).all():
        raise UsageError("The inputs hold a NaN or an infinity.")
    if description["task"] == "next-token" and not np.isin(x, range(tokens)).all():
        raise UsageError(f"Tokens are whole numbers from 0 to {tokens - 1:,}.")
    x = _of_pixels(x, description["pixels"]) if description["pixels"] else x
    return x.reshape(-1, *shape).astype(np.float32)


def _of_table(frame: pd.DataFrame, columns: dict[str, Column]) -> np.ndarray:
    """Columns that the model does not take are ignored."""
    frame, parts = tables.aligned(tables.Table("The DataFrame", frame), columns), []
    tables.require("The DataFrame", frame, columns, "The model needs it.")
    for name, column in columns.items():
        parts.append(column.inputs(cells := cells_of(frame[name])))
        is_bad = ~parts[-1].any(axis=1) if column.categories else np.isnan(parts[-1][:, 0])
        if texts := listing(sorted(set(as_texts(cells[is_bad])))):
            if not column.categories:
                raise UsageError(f"In {name!r}, the model needs numbers, not {texts}.")
            warnings.warn(f"In {name!r}, the model knows nothing of {texts}.", stacklevel=2)
    return np.hstack(parts, dtype=np.float32)


def _of_pixels(x: np.ndarray, convention: str) -> np.ndarray:
    if convention == AS_GIVEN and x.dtype == np.uint8:
        raise UsageError("The model was trained on floats, not uint8. Give floats on that scale.")
    x = x / np.float32(255) if x.dtype == np.uint8 else x
    if convention != AS_GIVEN and not 0 <= x.min() <= x.max() <= 1:
        raise UsageError("Pixels must be uint8, or from 0 to 1. Try inputs.astype('uint8').")
    if convention == INK_AT_ONE and np.median(x) > 0.9:
        warnings.warn("The model knows white ink on black: invert these images.", stacklevel=2)
    return x
