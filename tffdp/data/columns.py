"""Types a table's columns, finds their bad cells, and encodes them as labels and inputs.

A cell of a column that the schema declares is read by itself, whatever the other rows hold.
"""

import dataclasses
import functools
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tffdp.data import doubts, spreadsheet, targets
from tffdp.data.pool import (
    CATEGORIES_CONDITION,
    FAR_FROM_ZERO,
    FILL_CONDITION,
    TYPES_CONDITION,
    Column,
    check_classes,
    check_size,
    loses_digits,
)
from tffdp.data.schema import LARGEST, Bounds, Categories
from tffdp.data.table_files import Table
from tffdp.errors import UsageError, listing

_MAX_CATEGORIES = 1000
_GAPS = {"", "?", "na", "n/a", "#n/a", "nan", "null"}
_GAPS_AMONG_NUMBERS = _GAPS | {"none", "-", "–", "."}  # elsewhere, these may be categories
_LOOKS_NUMERIC = re.compile(r"[-+(]?[$€£]?\s?[-+]?[\d.,'\s]*\d\s?[-%$€£)]?")


class Cells:
    """One column's cells, from all the tables in turn."""

    def __init__(self, name: str, tables: Sequence[Table], missing: Sequence[str] | None) -> None:
        self.name, self.tables, self.missing = name, tables, missing
        self.sizes = [len(table.rows) for table in tables]
        self.parts = [
            table.columns[own] if (own := table.match(name)) else np.full(len(table.rows), "")
            for table in tables  # a test table may lack the columns of ids
        ]
        self.are_numbers = all(part.dtype.kind in "iuf" for part in self.parts)

    @functools.cached_property
    def texts(self) -> np.ndarray:
        """The cells as text, in which 01 and 1 differ, but two ways of storing an accent do not."""
        texts = np.array([text.strip() for part in self.parts for text in map(str, part)], object)
        if not "".join(texts).isascii():
            texts = np.array([unicodedata.normalize("NFC", text) for text in texts], object)
        texts[np.concatenate([pd.isna(part) for part in self.parts])] = ""
        return texts

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Each cell by its own file's decimal mark. NaN where it is not a number, or is a gap."""
        if self.are_numbers:
            numbers = np.concatenate(self.parts).astype(float)
        else:
            marks = np.repeat([table.decimal_mark for table in self.tables], self.sizes)
            numbers = np.empty(len(marks))
            for mark in {table.decimal_mark for table in self.tables}:
                numbers[marks == mark] = spreadsheet.to_numbers(self.texts[marks == mark], mark)
        return np.where(self.gaps, np.nan, numbers) if self.missing else numbers

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """The cells that are blank or hold a gap marker. The marker -9 also finds -9.0."""
        places, texts = pd.factorize(self.texts)
        if self.missing is None:
            return np.array([text.lower() in _GAPS for text in texts])[places]
        codes = spreadsheet.to_numbers_by_either_mark(np.array(self.missing, object))
        is_code = np.isin(spreadsheet.to_numbers_by_either_mark(texts), codes)
        return (is_code | np.isin(texts, ["", *self.missing]))[places]

    def by_table(self, values: np.ndarray) -> dict[str, np.ndarray]:
        names = (table.name for table in self.tables)
        return dict(zip(names, np.split(values, np.cumsum(self.sizes)[:-1]), strict=True))

    def place(self, row: int) -> str:
        """Where a cell is, for a message."""
        index = int(np.searchsorted(np.cumsum(self.sizes), row, side="right"))
        table = self.tables[index]
        return (
            f"{table.name}, row {table.rows[row - sum(self.sizes[:index])]}, column {self.name!r}"
        )


@dataclasses.dataclass(frozen=True)
class Field:
    """A whole column, typed."""

    cells: Cells
    values: np.ndarray  # floats, text, or places among the declared categories
    bad: np.ndarray
    declared: Bounds | Categories | None = None

    @property
    def name(self) -> str:
        return self.cells.name

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    def fault(self, row: int) -> str:
        """Says where a bad cell is, what is wrong with it, and how to have it read otherwise."""
        text, declared = self.cells.texts[row], self.declared
        if not text:
            return f"{self.cells.place(row)}: the cell is blank"
        if self.cells.missing is not None and self.cells.gaps[row]:
            fault = "marks a gap"
        elif isinstance(declared, Categories):
            fault = "is not among the values that the schema lists"
            if len(declared.values) == 2 and not any(isinstance(v, str) for v in declared.values):
                fault += " (bounds are written as a tuple, or with the keys low and high)"
        elif not self.is_numeric:
            fault = "marks a gap (if it is a value, give missing=[], or list the real markers)"
        elif declared or text.lower() in _GAPS_AMONG_NUMBERS:
            fault = "is not a number"
        else:
            fault = "is not a number (if the column holds categories, list them in schema)"
        return f"{self.cells.place(row)}: {text[:40]!r} {fault}"


def read(cells: Cells, declared: Bounds | Categories | None) -> Field:
    if isinstance(declared, Bounds):
        numbers = _numbers_by_themselves(cells)
        return Field(cells, declared.clamp(cells.name, numbers), ~np.isfinite(numbers), declared)
    if isinstance(declared, Categories):
        codes = declared.codes(cells.texts)
        if cells.missing:
            codes[cells.gaps] = -1
        return Field(cells, codes, codes < 0, declared)
    is_categorical = any(table.match(cells.name) in table.categorical for table in cells.tables)
    if not is_categorical and _are_mostly_numbers(cells):
        return Field(cells, cells.numbers, ~(np.abs(cells.numbers) <= LARGEST))
    return Field(cells, cells.texts, cells.gaps)


def _are_mostly_numbers(cells: Cells) -> bool:
    """Half the filled cells are enough: one typo must not turn numbers into categories."""
    is_unread = np.isnan(cells.numbers)
    if not is_unread.any():
        return True
    places, unread = pd.factorize(cells.texts[is_unread & ~cells.gaps])
    is_filled = np.array([text.lower() not in _GAPS_AMONG_NUMBERS for text in unread], bool)
    is_word = np.zeros(len(is_unread), bool)
    looks_numeric = np.array([bool(_LOOKS_NUMERIC.fullmatch(text)) for text in unread], bool)
    is_word[is_unread & ~cells.gaps] = (is_filled & ~looks_numeric)[places]
    _check_kinds(cells, is_word)
    filled = np.count_nonzero(np.abs(cells.numbers) <= LARGEST) + is_filled[places].sum()
    return bool(2 * is_word.sum() <= filled)


def _check_kinds(cells: Cells, is_word: np.ndarray) -> None:
    """Refuses a column that is coded as 0 and 1 in one table, and as no and yes in another."""
    words, numbers = cells.by_table(is_word), cells.by_table(~np.isnan(cells.numbers))
    only_words = [name for name in words if words[name].sum() > 1 and not numbers[name].any()]
    only_numbers = [name for name in words if numbers[name].sum() > 1 and not words[name].any()]
    if only_words and only_numbers:
        word = cells.by_table(cells.texts)[only_words[0]][words[only_words[0]]][0]
        raise UsageError(
            f"The column {cells.name!r} holds numbers in {only_numbers[0]}, but words such as "
            f"{word[:40]!r} in {only_words[0]}. Code it in one way, or list its values in schema."
        )


def _numbers_by_themselves(cells: Cells) -> np.ndarray:
    """Another row must not decide whether 1,234 is a decimal: here it is one, or is refused."""
    if cells.are_numbers:
        return cells.numbers
    numbers = np.where(cells.gaps, np.nan, spreadsheet.to_numbers_by_either_mark(cells.texts))
    differs = ~np.isnan(cells.numbers) & (cells.numbers != numbers)
    if differs.any():
        row = int(differs.argmax())
        raise UsageError(
            f"{cells.place(row)}: only other rows tell that {cells.texts[row]!r} has a thousands "
            "separator. With a schema, write numbers without one."
        )
    return numbers


def conditions(inputs: Sequence[Field], found: Sequence[Column], keep: np.ndarray) -> list[str]:
    """What was read from the input columns that the schema leaves out."""
    undeclared = [field for field in inputs if not field.declared]
    taken = [TYPES_CONDITION] if undeclared else []
    if not all(field.is_numeric for field in undeclared):
        taken.append(CATEGORIES_CONDITION)
    if any(field.bad[keep].any() for field in undeclared):
        taken.append(FILL_CONDITION)
    if any(column.origin and not column.is_declared for column in found):
        taken.append("the origins that large numbers are counted from")
    return taken


def as_labels(
    field: Field, keep: np.ndarray, task: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The kept rows' class numbers and the classes, or a regression's labels and no classes."""
    name, values = f"the label column {field.name!r}", field.values[keep]
    if task == "next-token":
        raise UsageError("A table has one label a row. For next-token, give arrays of tokens.")
    if targets.choose_task(name, values, task, field.declared) == "regression":
        return targets.quantities(name, values), ()
    if isinstance(field.declared, Categories):
        return values, field.declared.names
    classes, labels = np.unique(values, return_inverse=True)
    if _looks_like_ids(classes, labels):
        advice = targets.REGRESSION_HINT if field.is_numeric else "Is it the right column?"
        raise UsageError(
            f"The label column {field.name!r} has {len(classes):,} different values in "
            f"{len(labels):,} rows, too many for classes. {advice}"
        )
    if field.is_numeric and task is None:
        targets.warn_of_quantity(name, values)
    check_classes(f"The label column {field.name!r}", len(classes))
    names = tuple(str(int(name)) if field.is_numeric else name for name in classes)
    doubts.of_spellings(field.name, names)
    _compare_tables(field)
    return labels.astype(np.int32), names


def as_inputs(
    table: str, inputs: Sequence[Field], keep: np.ndarray
) -> tuple[np.ndarray, tuple[Column, ...]]:
    """The kept rows' features: numbers as they are, and an indicator for each category."""
    values, found = zip(*(_as_input(field, keep) for field in inputs), strict=True)
    check_size(table, (len(values[0]), sum(column.width for column in found)))
    return features_of(values, found), found


def features_of(all_values: Sequence[np.ndarray], columns: Sequence[Column]) -> np.ndarray:
    """From each column's numbers, or numbers of categories, to the model's inputs."""
    features = np.zeros((len(all_values[0]), sum(column.width for column in columns)), np.float32)
    start = 0
    for values, column in zip(all_values, columns, strict=True):
        if column.categories:
            rows = np.flatnonzero(values >= 0)
            features[rows, start + values[rows]] = 1
        else:
            features[:, start] = values
        start += column.width
    return features


def values_for(column: Column, cells: Cells) -> np.ndarray:
    """New cells of a column that a model was trained on, as `features_of` takes them."""
    if column.categories:
        codes = Categories(tuple(column.categories)).codes(cells.texts)
        if unknown := sorted(set(cells.texts[codes < 0])):
            warnings.warn(
                f"In {column.name!r}, the model knows nothing of {listing(unknown)}. These cells "
                f"count as none of its categories, {listing(column.categories)}.",
                stacklevel=2,
            )
        return codes
    numbers = cells.numbers - column.origin
    if (bad := ~(np.abs(numbers) <= LARGEST)).any():
        raise UsageError(f"{Field(cells, numbers, bad).fault(int(bad.argmax()))}.")
    return numbers.clip(*column.bounds) if column.bounds else numbers


def _as_input(field: Field, keep: np.ndarray) -> tuple[np.ndarray, Column]:
    """The kept rows' numbers or category numbers, with bad cells filled. -1 is no category."""
    values, bad, declared = field.values[keep], field.bad[keep], field.declared
    if isinstance(declared, Bounds):
        low, high = declared
        origin = low if min(abs(low), abs(high)) > FAR_FROM_ZERO * (high - low) else 0.0
        bounds = Bounds(low - origin, high - origin)
        column = Column(field.name, is_declared=True, bounds=bounds, origin=origin)
        return np.where(bad, np.mean(declared), values) - origin, column
    if isinstance(declared, Categories):
        if len(declared.names) > _MAX_CATEGORIES:
            raise UsageError(
                f"The schema lists {len(declared.names):,} categories for {field.name!r}, and the "
                f"limit is {_MAX_CATEGORIES:,}."
            )
        return values, Column(field.name, declared.names, is_declared=True)

    if bad.all():
        raise UsageError(f"The column {field.name!r} has no usable cell in the rows that are left.")
    good = values[~bad]
    if field.is_numeric:
        doubts.of_numbers(field.name, good, field.cells.parts[0])
        origin = _round_origin(good) if loses_digits(good) else 0.0
        return np.where(bad, np.median(good), values) - origin, Column(field.name, origin=origin)
    good_codes, categories = pd.factorize(good, sort=True)
    if len(categories) > _MAX_CATEGORIES or _looks_like_ids(categories, good_codes):
        raise UsageError(
            f"The column {field.name!r} has {len(categories):,} different texts in "
            f"{len(values):,} rows, such as {categories[0][:40]!r}: ids, dates or free text rather "
            "than categories. Leave it out with drop_columns, or turn it into numbers."
        )
    doubts.of_categories(field.name, tuple(categories))
    _compare_tables(field)
    codes = np.full(len(values), np.bincount(good_codes).argmax())
    codes[~bad] = good_codes
    return codes, Column(field.name, tuple(categories))


def _round_origin(numbers: np.ndarray) -> float:
    step = 10.0 ** math.ceil(math.log10(np.ptp(numbers)))
    return math.floor(numbers.min() / step) * step


def _compare_tables(field: Field) -> None:
    if not field.is_numeric:
        parts = field.cells.by_table(np.where(field.bad, "", field.values))
        doubts.of_codings(field.name, {table: set(part) - {""} for table, part in parts.items()})


def _looks_like_ids(distinct: np.ndarray, values: np.ndarray) -> bool:
    return len(distinct) > max(10, len(values) / 2)
