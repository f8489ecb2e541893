"""From raw inputs to what a trained model takes, by the description that its run holds."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tffdp.data.columns import Column, as_texts
from tffdp.data.dataset import AS_GIVEN, INK_AT_ONE
from tffdp.data.spreadsheet import column_key
from tffdp.data.table_files import from_frame
from tffdp.data.tables import spelt_as
from tffdp.errors import UsageError, listing


def encode(inputs: Any, description: Mapping[str, Any]) -> np.ndarray:
    """What `Clients.take` would give for these inputs. See `FederatedData.describe`."""
    columns = [Column(**fields) for fields in description["columns"]]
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
        names = [column.name for column in columns]
        return _of_table(pd.DataFrame(x.reshape(-1, len(names)), columns=names), columns)
    # One input is a batch of one, and an axis of length 1, as for grey, may come or go.
    shape = tuple(description["input_shape"])
    wanted, *found = ([n for n in each if n != 1] for each in (shape, x.shape, x.shape[1:]))
    if x.dtype.kind not in "biuf" or not x.size or wanted not in found or not np.isfinite(x).all():
        raise UsageError(
            f"This model takes {'a DataFrame, or ' * bool(columns)}one or more arrays of finite "
            f"numbers of shape {shape}, not {x.dtype} of shape {x.shape}, NaN or infinity."
        )
    tokens = len(description["classes"])
    if description["task"] == "next-token" and not np.isin(x, range(tokens)).all():
        raise UsageError(f"Tokens are whole numbers from 0 to {tokens - 1:,}.")
    x = _of_pixels(x, description["pixels"]) if description["pixels"] else x
    return x.reshape(-1, *shape).astype(np.float32)


def _of_table(frame: pd.DataFrame, columns: list[Column]) -> np.ndarray:
    """Columns that the model does not take are ignored."""
    names = [column.name for column in columns]
    table = from_frame("The DataFrame", frame, set(map(column_key, names)))
    cells = dict(zip(spelt_as(names, table.columns), table.columns.values(), strict=True))
    if absent := [name for name in names if name not in cells]:
        raise UsageError(f"The DataFrame has no column {listing(absent)}, which the model needs.")
    parts = [column.inputs(cells[column.name]) for column in columns]
    for column, part in zip(columns, parts, strict=True):
        is_bad = ~part.any(axis=1) if column.categories else np.isnan(part[:, 0])
        if texts := sorted(set(as_texts(cells[column.name][is_bad]))):
            message = f"In {column.name!r}, the model cannot read {listing(texts)}"
            if not column.categories:
                raise UsageError(f"{message}, first in row {table.rows[is_bad.argmax()]}.")
            warnings.warn(f"{message}, so they count as none of its categories.", stacklevel=2)
    return np.hstack(parts, dtype=np.float32)


def _of_pixels(x: np.ndarray, convention: str) -> np.ndarray:
    if convention == AS_GIVEN and x.dtype == np.uint8:
        raise UsageError("The model was trained on floats, not uint8. Give floats on that scale.")
    x = x / np.float32(255) if x.dtype == np.uint8 else x
    if convention != AS_GIVEN and not 0 <= x.min() <= x.max() <= 1:
        raise UsageError("Pixels must be uint8, or from 0 to 1. Try inputs.astype('uint8').")
    if convention == INK_AT_ONE and np.median(x) > 0.9:
        message = "These images seem dark on white, but the model was trained on white ink on black"
        warnings.warn(f"{message}. Give 255 - inputs, or 1 - inputs.", stacklevel=2)
    return x
