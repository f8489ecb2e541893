"""The one encoder of a table's cells, and fitting a column that no schema declares.

A column's cells are an array of numbers, or an array of stripped texts. `Column` applies a
description and reads each cell by itself; only `typed` and `fitted` look across rows.
"""

import collections
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from tffdp.data.spreadsheet import to_numbers
from tffdp.errors import UsageError

LARGEST = float(np.finfo(np.float32).max)
FAR_FROM_ZERO = 10_000  # times a column's range: float32 then has three digits left for it
MOST_CATEGORIES = 1000
_GAPS = ("", "?", "na", "n/a", "#n/a", "nan", "null")
_GAPS_AMONG_NUMBERS = ("none", "-", "–", ".")  # elsewhere, these may be categories
_LOOKS_NUMERIC = re.compile(r"[-+(]?[$€£]?\s?[-+]?[\d.,'\s]*\d\s?[-%$€£)]?")

Markers = Sequence[str] | None  # the cells that mark a gap; None for the usual ones


@dataclasses.dataclass(frozen=True)
class Column:
    """A table's input column: one number, or one indicator for each of its categories."""

    name: str
    categories: tuple[str, ...] | None = None
    # The rest stays out of the repr, which the data's fingerprint hashes.
    is_declared: bool = dataclasses.field(default=False, repr=False)
    bounds: tuple[float, float] | None = dataclasses.field(default=None, repr=False)
    # Taken off each number, the bounds and the fill, where float32 would merge the numbers.
    origin: float = dataclasses.field(default=0.0, repr=False)
    # The number that stands for a bad cell, or the place of the category that stands for a gap.
    fill: float | None = dataclasses.field(default=None, repr=False)
    missing: Markers = dataclasses.field(default=None, repr=False)

    def __str__(self) -> str:
        less = f" (less {self.origin:.15g})" if self.origin else ""
        return f"{self.name} ({self.width} categories)" if self.categories else self.name + less

    @property
    def width(self) -> int:
        return len(self.categories) if self.categories else 1

    @property
    def gap_numbers(self) -> list[float]:
        return [number for number in to_numbers(self.missing or ()) if not np.isnan(number)]

    def values(self, cells: np.ndarray) -> np.ndarray:
        """In float64, the numbers or the categories' places. NaN marks a bad cell."""
        if self.categories:
            return _places(as_texts(cells), self.categories)
        numbers = (self.numbers(cells) - self.origin).clip(*self.bounds or (-np.inf, np.inf))
        return np.where(np.abs(numbers) <= LARGEST, numbers, np.nan)

    def numbers(self, cells: np.ndarray) -> np.ndarray:
        numbers = to_numbers(cells) if cells.dtype == object else cells.astype(float)
        return np.where(np.isfinite(numbers) & ~np.isin(numbers, self.gap_numbers), numbers, np.nan)

    def gaps(self, texts: np.ndarray) -> np.ndarray:
        """The cells that are blank or hold a marker. The marker -9 also finds -9.0."""
        if self.missing is None:
            return np.array([text.lower() in _GAPS for text in texts], bool)
        return np.isin(texts, ["", *self.missing]) | np.isin(to_numbers(texts), self.gap_numbers)

    def inputs(self, cells: np.ndarray) -> np.ndarray:
        """A row of `width` inputs for each cell. An unknown category sets no indicator."""
        values = self.values(cells)
        if self.fill is not None:
            values[self.gaps(as_texts(cells)) if self.categories else np.isnan(values)] = self.fill
        return values[:, None] == np.arange(self.width) if self.categories else values[:, None]


def text_of(cell: object) -> str:
    """The cell as text, in which 01 and 1 differ, but two ways of storing an accent do not."""
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    is_blank = not isinstance(cell, str) and text in ("None", "nan", "NaT", "<NA>")
    return "" if is_blank else unicodedata.normalize("NFC", text.strip())


def as_texts(cells: np.ndarray) -> np.ndarray:
    return cells if cells.dtype == object else np.array(list(map(text_of, cells)), object)


def _places(texts: np.ndarray, categories: Sequence[str]) -> np.ndarray:
    """A cell matches a category by its text or else by its number, as 1.0 and true match 1."""

    def keys(text: str) -> Iterable[object]:
        number = to_numbers([{"false": "0", "true": "1"}.get(text.lower(), text)])[0]
        return (text, number) if abs(number) < 2**53 else (text,)  # longer ones would round

    def place(text: str) -> float:
        return next((known[key] for key in keys(text) if key in known), np.nan)

    known = {key: place for place, name in enumerate(categories) for key in keys(name)}
    return np.array(list(map(functools.cache(place), texts)), float)


def typed(column: Column, cells: np.ndarray) -> np.ndarray:
    """Numbers if half the filled cells look like them: one typo must not make categories."""
    numbers = column.values(cells)
    if cells.dtype != object:
        return numbers
    unread = cells[np.isnan(numbers)]
    unread = [
        text for text in unread[~column.gaps(unread)] if text.lower() not in _GAPS_AMONG_NUMBERS
    ]
    words = len(unread) - sum(map(bool, map(_LOOKS_NUMERIC.fullmatch, unread)))
    return numbers if 2 * words <= len(unread) + np.isfinite(numbers).sum() else cells


def fitted(column: Column, good_cells: np.ndarray, *, fills: bool) -> Column:
    """The column with the categories or the origin, and the fill, that these cells give."""
    if good_cells.dtype != object:
        origin = round_origin(good_cells)
        fill = float(np.median(good_cells)) - origin if fills else None
        return dataclasses.replace(column, origin=origin, fill=fill)
    counts = collections.Counter(good_cells)
    names = tuple(sorted(counts))
    if len(names) > min(MOST_CATEGORIES, max(10, len(good_cells) / 2)):
        raise UsageError(
            f"The column {column.name!r} has {len(names):,} different texts, such as "
            f"{names[0][:40]!r}: ids, dates or free text rather than categories. Leave it out with "
            "drop_columns, or turn it into numbers."
        )
    commonest = names.index(max(names, key=counts.__getitem__))
    return dataclasses.replace(column, categories=names, fill=commonest if fills else None)


def round_origin(numbers: np.ndarray) -> float:
    """0, unless the numbers lie so far from it that float32 merges them, as it does Unix times."""
    least, most = float(numbers.min()), float(numbers.max())
    is_far = min(abs(least), abs(most)) > FAR_FROM_ZERO * (most - least)
    if not is_far or len(np.unique(numbers.astype(np.float32))) == len(np.unique(numbers)):
        return 0.0
    step = 10.0 ** math.ceil(math.log10(most - least))
    return math.floor(least / step) * step
