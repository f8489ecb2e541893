"""What the labels mean: classes, a quantity to predict, or the next tokens."""

from collections.abc import Iterable

import numpy as np

from tffdp.data.columns import LARGEST
from tffdp.data.fitting import round_origin
from tffdp.data.pool import CLASSES_CONDITION, MAX_CLASSES, Pool
from tffdp.data.schema import MOST_TOKENS, Entry, Schema, column_of
from tffdp.errors import UsageError

_MOST_PLAIN_CLASSES = 20  # more numbers than this may be measurements
_TOKENS = 'For next-token, give arrays x and y of one shape, (rows, length), and task="next-token".'


def labelled(x: np.ndarray, y: np.ndarray, entry: Entry | None, task: str | None) -> Pool:
    """Examples with one label each, a text or a number. `entry` is the label's in the schema."""
    task, is_text = task or _implied_task(y, entry), y.dtype == object
    if entry and isinstance(entry, dict) != (task == "regression"):
        raise UsageError('The schema must list the classes, or give bounds for task="regression".')
    if task == "regression":
        if is_text or np.abs(y).max() > LARGEST or round_origin(y):
            raise UsageError(
                f"Regression needs numbers that float32 tells apart, not {y[0]!s:.40}."
            )
        bounds = (entry["low"], entry["high"]) if isinstance(entry, dict) else None
        return Pool(x, y.astype(np.float32), (), task, label_bounds=bounds)
    if not (entry or is_text) and (y % 1).any():
        raise UsageError(f'The label {y[y % 1 > 0][0]:g} is no class. Give task="regression".')
    column = column_of("label", entry or sorted(set(y.tolist())))
    if not 2 <= column.width <= MAX_CLASSES:
        raise UsageError(f"There must be 2 to {MAX_CLASSES:,} classes, not {column.width:,}.")
    classes, places = column.categories or (), column.values(y)
    if np.isnan(places).any():
        raise UsageError(f"The label {y[np.isnan(places)][0]} is not among the schema's classes.")
    # Single letters differ by case on purpose.
    if not entry and (pair := first_alike(name for name in classes if len(name) > 1)):
        raise UsageError(f"The labels {pair} look alike. Correct one, or list both in schema.")
    return Pool(x, places.astype(np.int32), classes, conditions=(CLASSES_CONDITION,) * (not entry))


def _implied_task(y: np.ndarray, entry: Entry | None) -> str:
    """The task, where the schema or the labels leave no doubt."""
    if isinstance(entry, list) or y.dtype == object:
        return "classification"
    if entry:  # the labels 0 and 1 under the bounds (0, 1) were meant as classes
        return "classification" if np.isin(y, [*entry.values()]).all() else "regression"
    fractional, distinct = np.sum(y % 1 > 0), len(np.unique(y))
    if fractional < 0.05 * len(y) and (fractional or distinct > _MOST_PLAIN_CLASSES):
        facts = f"{distinct:,} different numbers, with a fraction in {fractional:,} rows"
        raise UsageError(f'The labels are {facts}. Give task="regression" or "classification".')
    return "regression" if fractional else "classification"


def first_alike(names: Iterable[str]) -> str | None:
    """For a message, two names that differ only in case, spacing, a full stop or a final .0."""
    seen: dict[str, str] = {}
    for name in names:
        key = "".join(name.casefold().split()).removesuffix(".0").rstrip(".")
        if seen.setdefault(key, name) != name:
            return f"{seen[key]!r} and {name!r}"
    return None


def of_arrays(x: np.ndarray, y: np.ndarray, schema: Schema | None, task: str | None) -> Pool:
    """Here labels may also be one-hot or rows of tokens, and class numbers count from 0."""
    if schema and [name.lower() for name in schema] != ["label"]:
        raise UsageError("This data has no named columns, so its schema takes only 'label'.")
    entry = next(iter(schema.values())) if schema else None
    if task == "next-token":
        return _tokens(x, y, entry)
    if y.ndim > 1:  # the number of classes is then part of the data's public shape
        classes = column_of("label", entry or [*range(y.shape[1])]).categories or ()
        if y.shape[1:] != (len(classes),) or not is_one_hot(y) or task == "regression":
            raise UsageError(f"y must be one label a row, or one-hot over the classes. {_TOKENS}")
        return Pool(x, y.argmax(axis=1).astype(np.int32), classes)
    if y.dtype == object or entry or task == "regression" or y.min() < 0 or (y % 1).any():
        return labelled(x, y, entry, task)
    # Many classes, as in CIFAR-100, are numbered without gaps and have several examples each.
    count, distinct = int(y.max()) + 1, len(np.unique(y))
    if not task and (count > 1.1 * distinct or len(y) < 5 * distinct):
        _implied_task(y, None)
    if distinct < 2 or count > MAX_CLASSES:
        raise UsageError(
            f'Labels must be 2 classes or more, under {MAX_CLASSES:,}, or task="regression".'
        )
    classes = tuple(map(str, range(count)))
    return Pool(x, y.astype(np.int32), classes, conditions=(CLASSES_CONDITION,))


def is_one_hot(y: np.ndarray) -> bool:
    return bool(np.all((y == 1).sum(axis=-1) == 1) and np.all((y == 0) | (y == 1)))


def _tokens(x: np.ndarray, y: np.ndarray, entry: Entry | None) -> Pool:
    """Rows of token numbers, with 0 as padding. A schema's label lists the vocabulary."""
    if x.ndim != 2 or y.shape != x.shape or y.dtype == object or not y.any():
        raise UsageError(f"{_TOKENS} Not every label may be 0, which is padding.")
    size = min(int(max(x.max(), y.max())) + 1, MOST_TOKENS)
    names = column_of("label", entry or [*range(size)]).categories or ()
    if any(np.any((each < 0) | (each >= len(names)) | (each % 1 > 0)) for each in (x, y)):
        raise UsageError(
            f"Tokens must be whole numbers under {len(names):,}, the vocabulary's size."
        )
    conditions = () if entry else ("the size of the vocabulary",)
    return Pool(x, y.astype(np.int32), names, "next-token", conditions=conditions)
