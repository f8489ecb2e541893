"""`Run.predict`: from raw inputs to class names or values."""

import warnings

import numpy as np
import pandas as pd

from tffdp.data import is_named
from tffdp.data.inputs import encode
from tffdp.data.pool import Column
from tffdp.errors import UsageError
from tffdp.runs import own_data
from tffdp.runs.run import Record, Run, with_model

_BATCH = 512


def predict(run: Run, inputs: object, source: object = None) -> np.ndarray:
    run, data = with_model(run), None
    described = run.record
    if "input_shape" not in described:
        if source is None and not is_named(described["data"]):
            raise UsageError(
                f"{run.path} is from an earlier tffdp, which did not record its classes and "
                "columns. Give the data that it was trained on: run.predict(inputs, data=...)."
            )
        data = own_data.data_of(run, source)
        described = own_data.describe(data)
    x = _as_inputs(inputs, described)

    from tffdp.models.saved import Saved  # Keras takes seconds to load

    is_named = not str(run.record.get("model")).startswith("custom")
    model = Saved(run.model_path, described["task"], is_named=is_named)
    found = model.predict(x, len(described["classes"]))
    return np.array(described["classes"])[found] if described["classes"] else found


def _as_inputs(inputs: object, described: Record) -> np.ndarray:
    """What `Clients.take` would give for these inputs."""
    columns = [Column(**fields) for fields in described["columns"]]
    if columns and isinstance(inputs, pd.Series | dict):
        if any(np.ndim(cell) for _, cell in inputs.items()):
            raise UsageError("A dict or a Series stands for one row. Give several as a DataFrame.")
        inputs = pd.DataFrame([inputs])
    if columns and isinstance(inputs, pd.DataFrame):
        return encode(inputs, described)
    try:
        x = np.asarray(inputs)
    except ValueError:
        raise UsageError("The inputs differ in shape.") from None
    if columns and x.ndim == 1:  # one row, or the cells of the only column
        x = x[:, None] if len(columns) == 1 else x[None]
    if columns and x.ndim == 2 and x.shape[1] == len(columns):
        return encode(x, described)
    if x.dtype.kind not in "biuf":
        wanted = "a DataFrame" if columns else "an array of numbers"
        raise UsageError(f"This model takes {wanted}, not {inputs!r:.60}.")

    x = _as_batch(x, tuple(described["input_shape"]))
    if not np.isfinite(x).all():
        raise UsageError("The inputs hold a NaN or an infinity.")
    if described["pixels"]:
        return _as_pixels(x, described["pixels"])
    if described["task"] == "next-token" and not np.isin(x, range(len(described["classes"]))).all():
        raise UsageError(f"Tokens are whole numbers from 0 to {len(described['classes']) - 1:,}.")
    return x.astype(np.float32)


def _as_batch(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """One input is a batch of one, and an axis of length 1, as for grey, may come or go."""

    def without_ones(lengths: tuple[int, ...]) -> list[int]:
        return [length for length in lengths if length != 1]

    if not x.size or without_ones(shape) not in (without_ones(x.shape[1:]), without_ones(x.shape)):
        raise UsageError(
            f"The inputs have shape {x.shape}, but this model takes one or more of shape {shape}."
        )
    return x.reshape(-1, *shape)


def _as_pixels(x: np.ndarray, convention: str) -> np.ndarray:
    if x.dtype == np.uint8:
        x = x / np.float32(255)
    if convention != own_data.AS_GIVEN and not 0 <= x.min() <= x.max() <= 1:
        raise UsageError(
            f"Pixels must be uint8, or else from 0 to 1. These are {x.dtype}, from {x.min():g} to "
            f"{x.max():g}. If they run to 255, give them as inputs.astype('uint8')."
        )
    if convention == own_data.INK_AT_ONE and np.median(x) > 0.9:
        warnings.warn(
            "These images seem to be dark on white, but the model was trained on white ink on "
            "black. Give 255 - inputs, or 1 - inputs.",
            stacklevel=5,
        )
    return x.astype(np.float32)
