"""What the labels mean: classes, a quantity to predict, or the next tokens."""

from typing import Any

import numpy as np

from tffdp.data import fitting, schema
from tffdp.data.pool import MAX_CLASSES, Pool, first_alike
from tffdp.errors import UsageError

_TOKENS = 'For rows of tokens, x and y have one shape, (rows, length), and task="next-token".'


def labelled(x: np.ndarray, y: np.ndarray, entry: Any, task: Any, from_zero: bool = False) -> Pool:
    """Examples with one label each, a text or a number. `entry` is the label's in the schema.

    With `from_zero`, labels that can be class numbers are, so 1 to 10 make 11 classes.
    """
    is_number = y.dtype != object
    task = task or ("classification" if isinstance(entry, list) or not is_number else None)
    task = task or _implied_task(y, entry, from_zero)
    if entry and isinstance(entry, dict) != (task == "regression"):
        raise UsageError('The schema must list the classes, or give bounds for task="regression".')
    if task == "regression":
        if not is_number or np.abs(y).max() > schema.LARGEST or fitting.round_origin(y):
            raise UsageError(f"Regression needs numbers that float32 tells apart, not {y[0]}.")
        bounds = entry and (entry["low"], entry["high"])
        return Pool(x, y.astype(np.float32), (), task, label_bounds=bounds)
    if is_number and not entry and (y % 1).any():
        raise UsageError(f'The label {y[y % 1 > 0][0]:g} is no class. Give task="regression".')
    values = entry or (np.unique(y).tolist() if is_number else sorted(set(y)))
    if is_number and not entry and from_zero and len(values) > 1 and values[0] >= 0:
        values = range(int(values[-1]) + 1)
    if not 2 <= len(values[: MAX_CLASSES + 1]) <= MAX_CLASSES:
        raise UsageError(f'There must be 2 to {MAX_CLASSES:,} classes, or else task="regression".')
    column = schema.column_of("label", values)
    classes, places = column.categories or (), column.places(y)
    if places.min() < 0:
        raise UsageError(f"The label {y[places.argmin()]} is not among the schema's classes.")
    # Single letters differ by case on purpose.
    if not entry and (pair := first_alike(name for name in classes if len(name) > 1)):
        raise UsageError(f"The labels {pair} look alike. Correct one, or list both in schema.")
    return Pool(x, places, classes, conditions=() if entry else ("the list of classes",))


def _implied_task(y: np.ndarray, bounds: dict | None, from_zero: bool) -> str:
    """The task, where the schema or the numbers leave no doubt."""
    if bounds:  # the labels 0 and 1 under the bounds (0, 1) were meant as classes
        return "classification" if np.isin(y, [*bounds.values()]).all() else "regression"
    fractional, distinct = np.sum(y % 1 > 0), len(np.unique(y))
    # Many classes, as in CIFAR-100, are numbered without gaps and have several examples each.
    are_numbered = from_zero and 0 <= y.min() < y.max() < 1.1 * distinct and len(y) >= 5 * distinct
    if fractional < 0.05 * len(y) and (fractional or (distinct > 20 and not are_numbered)):
        facts = f"{distinct:,} different numbers, with a fraction in {fractional:,} rows"
        raise UsageError(f'The labels are {facts}. Give task="regression" or "classification".')
    return "regression" if fractional else "classification"


def of_arrays(x: np.ndarray, y: np.ndarray, declared: schema.Schema | None, task: Any) -> Pool:
    """Here labels may also be one-hot, or rows of token numbers with 0 as padding."""
    if declared and [*declared] != ["label"]:
        raise UsageError("This data has no named columns, so its schema takes only 'label'.")
    entry = declared["label"] if declared else None
    if task == "next-token":
        if x.ndim != 2 or y.shape != x.shape or y.dtype == object or not y.any():
            raise UsageError(f"{_TOKENS} Not every label may be 0, which is padding.")
        size = min(int(max(x.max(), y.max())) + 1, schema.MOST_TOKENS)
        names = schema.column_of("label", entry or range(size)).categories or ()
        if any(np.any((each < 0) | (each >= len(names)) | (each % 1 > 0)) for each in (x, y)):
            raise UsageError(f"Tokens must be whole numbers from 0 to {len(names) - 1:,}.")
        conditions = () if entry else ("the size of the vocabulary",)
        return Pool(x, y.astype(np.int32), names, task, conditions=conditions)
    if y.ndim == 1:
        return labelled(x, y, entry, task, from_zero=True)
    # The number of classes is part of the data's public shape.
    classes = schema.column_of("label", entry or range(y.shape[1])).categories or ()
    if y.shape[1:] != (len(classes),) or not is_one_hot(y):
        raise UsageError(f"y must be one label a row, or one-hot over the classes. {_TOKENS}")
    return Pool(x, y.argmax(axis=1).astype(np.int32), classes)


def is_one_hot(y: np.ndarray) -> bool:
    return bool(np.all((y == 1).sum(axis=-1) == 1) and np.all((y == 0) | (y == 1)))
