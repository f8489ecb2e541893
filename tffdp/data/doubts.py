"""Warnings about columns that can be read, but are probably not what the user meant."""

import re
import warnings
from collections.abc import Sequence

import numpy as np

from tffdp.data.spreadsheet import column_key
from tffdp.data.table_files import Table
from tffdp.errors import listing

_ID_NAME = re.compile(
    r"(.*_)?(id|uuid|guid|mrn|ssn)|id_.*|.*#|index|idx|level_\d|unnamed:.*"
    r"|(row|record|case|patient|subject|user|customer|client|person)_?(id|no\.?|nr|num|number)?"
)
_DATE_NAME = re.compile(r"(.*_)?(date|datetime|timestamp)(_.*)?")
_DATE = re.compile(
    r"\d{4}[-/]\d\d?(\D|$)|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?:\d\d"
    r"|(\d\d?\.?[ -]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[ -]?\d",
    re.IGNORECASE,
)
_LEADING_ZERO = re.compile(r"0\d+")
_SUMMARIES = ("total", "totals", "grand_total", "sum", "mean", "average")
_GAP_CODES = (-9, -99, -999, -9999)
_MANY_CATEGORIES = 100
_ROWS_FOR_A_PATTERN = 10
_WAYS_OUT = "Leave it out with drop_columns, or declare it in schema if it is meant as an input."


def of_numbers(name: str, numbers: np.ndarray, cells: np.ndarray) -> None:
    """`numbers` are the column's good values, and `cells` what they were read from."""
    is_whole = not (numbers % 1).any()
    if is_whole and len(numbers) >= _ROWS_FOR_A_PATTERN and counts_rows(numbers):
        _warn_of_input(name, "row numbers")
    elif is_whole and _ID_NAME.fullmatch(_words(name)):
        _warn_of_input(name, "ids")
    elif _DATE_NAME.fullmatch(_words(name)):
        _warn_of_input(name, "dates")
    elif is_whole and any(_LEADING_ZERO.fullmatch(str(cell)) for cell in cells[:1000]):
        _warn_of_input(name, "codes rather than quantities, since some begin with 0")
    least = numbers.min()
    if least in _GAP_CODES and (numbers[numbers > least] >= 0).all():
        warnings.warn(
            f"The only negative value of {name!r} is {least:g}, which is read as a number. If it "
            f"marks a gap, give missing=['{least:g}'].",
            stacklevel=2,
        )


def of_categories(name: str, categories: Sequence[str]) -> None:
    each = f"Each of its {len(categories):,} values becomes an input of its own. "
    if 2 * sum(bool(_DATE.match(text)) for text in categories) > len(categories):
        _warn_of_input(name, "dates or times", f"{each}You could turn them into numbers. ")
    elif len(categories) > _MANY_CATEGORIES or _ID_NAME.fullmatch(_words(name)):
        _warn_of_input(name, "ids", each)
    of_spellings(name, categories)


def of_spellings(column: str, names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        other = seen.setdefault(column_key(name).rstrip(".,;\0"), name)
        if other != name and len(name) > 1:  # single letters differ by case on purpose
            warnings.warn(
                f"In {column!r}, {other!r} and {name!r} count as different.", stacklevel=2
            )


def of_codings(column: str, values_by_table: dict[str, set[object]]) -> None:
    """Warns of a table that seems to have other words for the same things, as M and F for male."""
    varied = {table: values for table, values in values_by_table.items() if len(values) > 1}
    if len(varied) < 2:
        return
    first, *others = varied
    shared = set(varied[first])
    for _ in range(2):  # a second pass finds the tables that are linked through another
        shared.update(*(varied[table] for table in others if varied[table] & shared))
    if apart := next((table for table in others if not varied[table] & shared), None):
        ours, theirs = (listing(sorted(varied[table], key=str)) for table in (first, apart))
        warnings.warn(
            f"In {column!r}, {first} has {ours}, and {apart} has {theirs}. They all count as "
            "different. If they mean the same, spell them alike.",
            stacklevel=2,
        )


def of_last_row(table: Table) -> None:
    """A row of totals may have no bad cell, as when its title stands among the clients."""
    for cells in table.columns.values():
        if column_key(str(cells[-1])) in _SUMMARIES and cells[-1] not in map(str, cells[:-1]):
            warnings.warn(
                f"The last row of {table.name} holds {cells[-1]!r}, and is read as an example. If "
                "it sums up the others, delete it.",
                stacklevel=2,
            )


def counts_rows(numbers: np.ndarray) -> bool:
    """Whether whole numbers count the rows, in order or shuffled."""
    distinct = np.unique(numbers)
    is_shuffled = len(distinct) == len(numbers) == distinct[-1] - distinct[0] + 1
    return bool(is_shuffled or np.count_nonzero(np.diff(numbers) == 1) > 0.95 * len(numbers))


def _words(name: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def _warn_of_input(name: str, content: str, more: str = "") -> None:
    warnings.warn(f"The input {name!r} seems to hold {content}. {more}{_WAYS_OUT}", stacklevel=3)
