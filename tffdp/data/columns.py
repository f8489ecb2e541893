"""The one encoder of a table's cells, for training and for predicting alike.

A column's cells are an array of numbers, or of stripped texts. Each cell is read by itself,
whatever the other rows hold.
"""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from tffdp.data.spreadsheet import to_numbers

LARGEST = float(np.finfo(np.float32).max)
FAR_FROM_ZERO = 10_000  # times a column's range: float32 then has three digits left for it
_GAPS = ("", "?", "na", "n/a", "#n/a", "nan", "null")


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
    # The cells that mark a gap, or None for the usual ones.
    missing: Sequence[str] | None = dataclasses.field(default=None, repr=False)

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
            return _places(cells, self.categories)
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


def cells_of(series: Any) -> np.ndarray:
    """From a column of a DataFrame."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf":
        return series.to_numpy()
    return np.array(list(map(text_of, series.to_numpy(object))), object)


def _places(cells: np.ndarray, categories: Sequence[str]) -> np.ndarray:
    """A cell matches a category by its text or else by its number, as 1.0 and true match 1."""

    def keys(text: str) -> tuple:
        number = to_numbers([{"false": "0", "true": "1"}.get(text.lower(), text)])[0]
        return (text, number) if abs(number) < 2**53 else (text,)  # longer ones would round

    def place(cell: object) -> float:
        return next((known[key] for key in keys(text_of(cell)) if key in known), np.nan)

    known = {key: place for place, name in enumerate(categories) for key in keys(name)}
    return np.array(list(map(functools.cache(place), cells.tolist())), float)
