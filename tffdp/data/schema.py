"""A schema: the bounds, categories and classes of a table, declared as public knowledge."""

import os
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from tffdp.data.columns import FAR_FROM_ZERO, Column, text_of
from tffdp.data.spreadsheet import column_key
from tffdp.errors import UsageError
from tffdp.paths import read_toml, typed_path

Entry = dict[str, float] | list[Any]  # {"low": 0, "high": 10}, or the categories
Schema = dict[str, Entry]  # as run.json holds it
MOST_TOKENS = 100_000


def parse(schema: object, label_column: str | None = None, task: str | None = None) -> Schema:
    """Checks a schema that is given as a dict, or as the path of a TOML file."""
    if isinstance(schema, str | os.PathLike):
        # TOML has no tuples. There, two numbers are bounds, unless they may be classes.
        classes = () if task == "regression" else ("label", column_key(label_column or "label"))
        schema = {
            name: tuple(entry) if _is_pair(entry) and column_key(name) not in classes else entry
            for name, entry in read_toml(typed_path(schema), 10_000_000).items()
        }
    if not isinstance(schema, Mapping) or not schema:
        raise UsageError("schema must be a dict or a TOML file that declares at least one column.")
    return {str(name): _entry(name, entry) for name, entry in schema.items()}


def _is_pair(entry: Any) -> bool:
    is_two = isinstance(entry, tuple | list) and len(entry) == 2
    return is_two and all(isinstance(each, Real) and type(each) is not bool for each in entry)


def _entry(name: str, entry: Any) -> Entry:
    if isinstance(entry, Mapping) and entry.keys() in ({"low", "high"}, {"categories"}):
        entry = entry["categories"] if len(entry) == 1 else (entry["low"], entry["high"])
    # Within these, float32 can square the scale.
    if isinstance(entry, tuple) and _is_pair(entry) and -1e18 <= entry[0] < entry[1] <= 1e18:
        return {"low": float(entry[0]), "high": float(entry[1])}
    if isinstance(entry, list | range) or getattr(entry, "ndim", 0) == 1:
        head = entry[: MOST_TOKENS + 1]
        values = [each.item() if isinstance(each, np.generic) else each for each in head]
        names = {_name(value) for value in values if isinstance(value, str | int | float)} - {""}
        if 0 < len(values) == len(names) <= MOST_TOKENS:
            return values
    raise UsageError(
        f"The schema cannot declare {name!r} as {entry!r:.80}. Give bounds as (low, high) or "
        "{low = 18, high = 90}, within ±1e18 and the low one first. Give categories as a list of "
        f"1 to {MOST_TOKENS:,} texts or numbers, all different and none blank."
    )


def _name(value: object) -> str:
    return text_of(int(value) if isinstance(value, float) and value.is_integer() else value)


def column_of(name: str, entry: Entry | None, missing: Any = None, fills: bool = False) -> Column:
    """The column as far as the user has declared it. Nothing of it comes from the data."""
    if not isinstance(entry, dict):
        categories = tuple(map(_name, entry)) if entry else None
        return Column(name, categories, is_declared=bool(entry), missing=missing)
    low, high = entry["low"], entry["high"]
    origin = low if min(abs(low), abs(high)) > FAR_FROM_ZERO * (high - low) else 0.0
    bounds, fill = (low - origin, high - origin), (low + high) / 2 - origin if fills else None
    return Column(name, is_declared=True, bounds=bounds, origin=origin, fill=fill, missing=missing)


def warn_of_clamping(name: str, numbers: np.ndarray, bounds: Any) -> None:
    if count := np.count_nonzero(numbers != numbers.clip(*bounds)):
        message = f"Values of {name!r} outside the schema's bounds are clamped, in {count:,} rows."
        warnings.warn(message, stacklevel=2)
