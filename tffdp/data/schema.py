"""A schema: the bounds, categories and classes of a table, declared as public knowledge."""

import collections
import dataclasses
import functools
import math
import numbers
import os
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tffdp.data.pool import check_classes
from tffdp.data.spreadsheet import column_key, to_numbers_by_either_mark
from tffdp.errors import UsageError
from tffdp.paths import read_toml, typed_path

LARGEST = float(np.finfo(np.float32).max)
_MAX_BYTES = 10_000_000
_FORMS = "Give bounds as (low, high) or {low = 18, high = 90}, and categories as a list."


class Bounds(NamedTuple):
    low: float
    high: float

    def clamp(self, name: str, values: np.ndarray) -> np.ndarray:
        clamped = values.clip(self.low, self.high)
        if count := np.count_nonzero(np.isfinite(values) & (clamped != values)):
            warnings.warn(
                f"Values of {name!r} outside the schema's bounds, {self.low:g} to {self.high:g}, "
                f"are clamped: {count:,} of {len(values):,}.",
                stacklevel=2,
            )
        return clamped


@dataclasses.dataclass(frozen=True)
class Categories:
    """The values that a column may hold, in the order declared."""

    values: tuple[str | int | float | bool, ...]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(_text, self.values))

    def codes(self, cells: np.ndarray) -> np.ndarray:
        """Each cell's place among the categories, or -1. The cells 1, 1.0 and true all match 1."""
        texts, places = np.unique(np.array([_text(c) for c in cells], object), return_inverse=True)
        by_text = {name: code for code, name in enumerate(self.names)}
        by_number = {number: code for code, number in enumerate(_numbers(self.names))}
        pairs = zip(texts, _numbers(texts), strict=True)  # NaN matches nothing
        codes = [by_text.get(text, by_number.get(number, -1)) for text, number in pairs]
        return np.array(codes, np.int32)[places]


@dataclasses.dataclass(frozen=True)
class Schema:
    columns: dict[str, Bounds | Categories]
    label_keys: frozenset[str]  # the column keys that may stand for the label

    def to_json(self) -> dict[str, object]:
        """The schema in JSON's types, in a form that `parse` takes back."""
        return {
            name: entry._asdict() if isinstance(entry, Bounds) else list(entry.values)
            for name, entry in self.columns.items()
        }

    def only_label(self) -> Bounds | Categories:
        """The label's entry, for a source whose inputs have no names."""
        name, *others = self.columns
        if others or column_key(name) not in self.label_keys:
            raise UsageError(
                f"The schema names {', '.join(map(repr, self.columns))}, but this data has no "
                "named columns. It takes only {'label': [...]}. For bounds, give a DataFrame."
            )
        return self.columns[name]

    def only_classes(self) -> Categories:
        entry = self.only_label()
        if isinstance(entry, Bounds):
            raise UsageError("The schema gives bounds for the label. List its classes.")
        check_classes("The schema's label", len(entry.names))
        return entry

    def class_numbers(self, source_name: str, labels: np.ndarray) -> np.ndarray:
        """Each label's place among `only_classes`."""
        codes = self.only_classes().codes(labels)
        if (codes < 0).any():
            row = int(codes.argmin())
            raise UsageError(
                f"{source_name}, row {row}: the label {_text(labels[row])!r} is not among the "
                "schema's classes."
            )
        return codes


def parse(schema: object, label_column: str | None, task: str | None = None) -> Schema:
    """Checks a schema that is given as a dict, or as the path of a TOML file."""
    label_keys = frozenset({"label", column_key(label_column or "label")})
    if isinstance(schema, str | os.PathLike):
        schema = _read_toml(schema, frozenset() if task == "regression" else label_keys)
    if not isinstance(schema, Mapping) or not schema:
        raise UsageError(
            "schema must be the path of a TOML file, or a dict that declares at least one column, "
            "such as {'age': (18, 90), 'label': ['ill', 'well']}."
        )
    columns = {str(name): _entry(str(name), entry) for name, entry in schema.items()}
    return Schema(columns, label_keys)


def _read_toml(name: str | os.PathLike[str], label_keys: frozenset[str]) -> dict[str, object]:
    path = typed_path(name)
    entries = read_toml(path, _MAX_BYTES)
    if not entries:
        raise UsageError(f"The schema {path} declares no column. Add lines such as age = [18, 90].")
    # TOML has no tuples. There, two numbers are bounds, unless they may be classes.
    for column, entry in entries.items():
        is_pair = isinstance(entry, list) and len(entry) == 2 and all(map(_is_number, entry))
        if is_pair and column_key(column) not in label_keys:
            entries[column] = tuple(entry)
    return entries


def _entry(name: str, entry: object) -> Bounds | Categories:
    if isinstance(entry, Mapping) and entry.keys() == {"low", "high"}:
        entry = entry["low"], entry["high"]
    elif isinstance(entry, Mapping) and entry.keys() == {"categories"}:
        entry = entry["categories"]
    if isinstance(entry, tuple) and len(entry) == 2 and all(map(_is_number, entry)):
        return _bounds(name, *entry)
    if isinstance(entry, list | range) or (isinstance(entry, np.ndarray) and entry.ndim == 1):
        return _categories(name, list(entry))
    raise UsageError(f"The schema cannot declare {name!r} as {entry!r:.80}. {_FORMS}")


def _bounds(name: str, low: float, high: float) -> Bounds:
    # The model computes in float32, and squares the scale.
    if not (-1e18 <= low < high <= 1e18 and float(high) - float(low) >= 1e-18):
        raise UsageError(
            f"The schema's bounds for {name!r} are {low!r} and {high!r}. The low one comes first, "
            "and both must lie within ±1e18."
        )
    return Bounds(float(low), float(high))


def _categories(name: str, values: list[object]) -> Categories:
    plain = []
    for value in values:
        value = value.item() if isinstance(value, np.generic) else value
        is_missing = isinstance(value, float) and not math.isfinite(value)
        if not isinstance(value, str | int | float) or is_missing or not _text(value):
            raise UsageError(
                f"The schema lists {value!r:.80} for {name!r}. A category is a text or a number, "
                "and is not blank."
            )
        plain.append(value)
    if not plain:
        raise UsageError(f"The schema lists nothing for {name!r}.")
    categories = Categories(tuple(plain))
    ((commonest, count),) = collections.Counter(categories.names).most_common(1)
    if count > 1:
        raise UsageError(f"The schema lists {commonest!r} for {name!r} {count} times.")
    return categories


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _text(value: object) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value).strip())


def _numbers(texts: Iterable[str]) -> np.ndarray:
    cells = [{"false": "0", "true": "1"}.get(text.lower(), text) for text in texts]
    values = to_numbers_by_either_mark(np.array(cells, object))
    return np.where(np.abs(values) < 2**53, values, np.nan)  # longer codes would round together
