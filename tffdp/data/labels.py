"""What the labels mean: classes, a quantity to predict, or the next tokens."""

from collections.abc import Iterable

import numpy as np

from tffdp.data.columns import LARGEST, round_origin
from tffdp.data.pool import CLASSES_CONDITION, MAX_CLASSES, Pool
from tffdp.data.schema import MOST_TOKENS, Entry, Schema, declared
from tffdp.data.spreadsheet import column_key
from tffdp.errors import UsageError

_MOST_PLAIN_CLASSES = 20  # more numbers than this may be measurements


def labelled(x: np.ndarray, y: np.ndarray, entry: Entry | None, task: str | None) -> Pool:
    """The examples, whose labels are texts or float64. `entry` is the label's in the schema."""
    task = task or _implied_task(y, entry)
    if entry and isinstance(entry, dict) != (task == "regression"):
        raise UsageError('The schema must list the classes, or give bounds for task="regression".')
    if task == "regression":
        if y.dtype == object or np.abs(y).max() > LARGEST or round_origin(y):
            raise UsageError(
                f"Regression needs numbers that float32 can hold and tell apart, not {y[0]!s:.40}."
                " Scale them, or subtract a round number."
            )
        bounds = (entry["low"], entry["high"]) if isinstance(entry, dict) else None
        return Pool(x, y.astype(np.float32), (), task, label_bounds=bounds)
    if entry:
        column = declared("label", entry)
        classes, places = column.categories or (), column.values(y)
        if (is_unknown := np.isnan(places)).any():
            raise UsageError(f"The label {y[is_unknown][0]} is not among the schema's classes.")
    elif y.dtype == object:
        distinct, places = np.unique(y.astype(str), return_inverse=True)
        classes = tuple(distinct.tolist())
        # Single letters differ by case on purpose.
        if pair := first_alike(name for name in classes if len(name) > 1):
            raise UsageError(
                f"The labels {pair} would be two classes. Correct one, or list both in schema."
            )
    elif (y % 1).any():
        raise UsageError(f'The label {y[y % 1 > 0][0]:g} is no class. Give task="regression".')
    else:
        distinct, places = np.unique(y, return_inverse=True)
        classes = tuple(str(int(label)) for label in distinct)
    _check_classes(len(classes))
    if not entry and len(classes) > max(10, len(y) / 2):
        raise UsageError(
            f"{len(classes):,} different labels in {len(y):,} rows are too many for classes."
        )
    return Pool(
        x, places.astype(np.int32), classes, conditions=() if entry else (CLASSES_CONDITION,)
    )


def _implied_task(y: np.ndarray, entry: Entry | None) -> str:
    """The task, where the schema or the labels leave no doubt."""
    if isinstance(entry, list) or y.dtype == object:
        return "classification"
    if isinstance(entry, dict):  # the labels 0 and 1 under the bounds (0, 1) were meant as classes
        return "classification" if np.isin(y, [*entry.values()]).all() else "regression"
    fractional, distinct = np.mean(y % 1 > 0), len(np.unique(y))
    if fractional < 0.05 and (fractional or distinct > _MOST_PLAIN_CLASSES):
        raise UsageError(
            f"The labels are {distinct:,} different numbers from {y.min():g} to {y.max():g}, "
            f'{1 - fractional:.1%} of them whole. Give task="regression" or task="classification".'
        )
    return "regression" if fractional else "classification"


def _check_classes(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise UsageError(f"The labels must be of 2 to {MAX_CLASSES:,} classes, not {count:,}.")


def first_alike(names: Iterable[str]) -> str | None:
    """For a message, two names that differ only in case, spacing, a full stop or a final .0."""
    seen: dict[str, str] = {}
    for name in names:
        key = column_key("".join(name.split())).removesuffix(".0").rstrip(".")
        if seen.setdefault(key, name) != name:
            return f"{seen[key]!r} and {name!r}"
    return None


def of_arrays(x: np.ndarray, y: np.ndarray, schema: Schema | None, task: str | None) -> Pool:
    """Here labels may also be one-hot or rows of tokens, and class numbers count from 0."""
    entries = {column_key(name): entry for name, entry in (schema or {}).items()}
    entry = entries.pop("label", None)
    if entries:
        raise UsageError("This data has no named columns, so its schema takes only 'label'.")
    y = y if y.dtype == object or y.ndim > 1 else y.astype(float)
    if task == "next-token":
        return _tokens(x, y, entry)
    if y.ndim > 1:  # the number of classes is then part of the data's public shape
        classes = declared("label", entry or [*range(y.shape[1])]).categories or ()
        if y.ndim > 2 or not is_one_hot(y) or len(classes) != y.shape[1] or task == "regression":
            raise UsageError(
                f"y, of shape {y.shape}, must hold one label a row, or be one-hot with a column "
                'for each class. For rows of token numbers, give task="next-token".'
            )
        return Pool(x, y.argmax(axis=1).astype(np.int32), classes)
    if entry or task == "regression" or y.dtype == object or (y % 1).any() or y.min() < 0:
        return labelled(x, y, entry, task)
    count, distinct = int(y.max()) + 1, len(np.unique(y))
    # Many classes, as in CIFAR-100, are numbered without gaps and have several examples each.
    if not task and (count > 1.1 * distinct or len(y) < 5 * distinct):
        _implied_task(y, None)
    _check_classes(count if distinct > 1 else 1)
    classes = tuple(map(str, range(count)))
    return Pool(x, y.astype(np.int32), classes, conditions=(CLASSES_CONDITION,))


def is_one_hot(y: np.ndarray) -> bool:
    return bool(np.all((y == 1).sum(axis=-1) == 1) and np.all((y == 0) | (y == 1)))


def _tokens(x: np.ndarray, y: np.ndarray, entry: Entry | None) -> Pool:
    """Rows of token numbers, with 0 as padding. A schema's label lists the vocabulary."""
    vocabulary = (declared("label", entry).categories or ()) if entry else None
    size = MOST_TOKENS if vocabulary is None else len(vocabulary)
    is_shaped = x.ndim == 2 and y.shape == x.shape and y.dtype != object and y.any()
    if not is_shaped or any(
        ((each < 0) | (each >= size) | (each % 1 > 0)).any() for each in (x, y)
    ):
        raise UsageError(
            "For next-token, x and y must be of one shape, (rows, length), and hold whole numbers "
            f"from 0, which is padding, to under the size of the vocabulary, {size:,}."
        )
    conditions = () if vocabulary else ("the size of the vocabulary",)
    vocabulary = vocabulary or tuple(map(str, range(int(max(x.max(), y.max())) + 1)))
    return Pool(x, y.astype(np.int32), vocabulary, "next-token", conditions=conditions)
