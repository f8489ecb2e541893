"""Finds the separator, the header and the decimal mark of a table, as people really save it."""

import collections
import csv
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tffdp.data.files import check_limit, inner_path, reading, unpacking  # noqa: F401 TRANSITIONAL
from tffdp.errors import UsageError

MOST_BYTES, MOST_CELLS = 500_000_000, 50_000_000
_SEPARATORS = "\t;|,"  # the comma loses ties, since it may be a decimal mark
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 100, 130_000  # under the csv module's limit for one cell
# For each decimal mark: what may group the thousands, a number's form, and the way to plain text.
_THOUSANDS = {".": ",'’ \xa0\u202f", ",": ".'’ \xa0\u202f"}
_FORM = r"[-+−]?([1-9]\d?\d?([{1}])\d\d\d(\2\d\d\d)*|\d+)([{0}]\d*)?([eE][-+]?\d+)?"
_NUMBER = {mark: re.compile(_FORM.format(mark, _THOUSANDS[mark])) for mark in ".,"}
_PLAIN = {mark: str.maketrans(f"{mark}−", ".-", _THOUSANDS[mark]) for mark in ".,"}
_TWO_WAYS = re.compile(r"[-+−]?[1-9]\d?\d?[.,]\d\d\d")


class Sheet(NamedTuple):
    name: str  # for messages
    header: list[str]
    cells: Any  # a DataFrame of stripped text, by line of the file and by place
    lengths: Any  # a Series of how many cells each row has in the file
    separator: str = ","
    ends_with_newline: bool = True

    def settled(self, places: Iterable[int], *, declared: Iterable[int] = ()) -> Any:
        """These columns, in which other cells have settled what those such as 1,234 mean.

        In a declared column no other row may change a number, so such a cell is a decimal or is
        refused.
        """
        cells = self.cells[list(places)]
        texts = cells.to_numpy().ravel()
        # Where commas separate the cells, 1.234 is a decimal.
        suspects = [text for text in texts if "," in text] if self.separator == "," else texts
        if not (unclear := set(filter(_TWO_WAYS.fullmatch, suspects))):
            return cells
        by_point = set(filter(_NUMBER["."].fullmatch, texts))
        by_comma = set(filter(_NUMBER[","].fullmatch, suspects))
        is_point = any("." in text or "," in text for text in by_point - by_comma)
        mark = "." if is_point else ","
        refused = unclear
        if is_point != bool(by_comma - by_point):
            refused = {text for text in unclear if mark not in text}
            refused &= set(cells[list(declared)].to_numpy().ravel())
        if refused:
            line = cells.isin(refused).any(axis="columns").idxmax()
            raise UsageError(
                f"{self.name}, line {line}: {min(refused & {*cells.loc[line]})!r} may have a "
                "decimal mark or a thousands separator. Save the file as CSV with decimal points."
            )
        return cells.map(lambda text: text.translate(_PLAIN[mark]) if text in unclear else text)


def to_numbers(cells: Iterable[str]) -> np.ndarray:
    """Reads each cell by itself, as 0.5, 0,5 or 1.234,5. Other text, and 1,234, gives NaN."""
    return np.array(list(map(functools.cache(_number), cells)), float)


def _number(text: str) -> float:
    if "_" in text or ("," in text and _TWO_WAYS.fullmatch(text)):  # Python reads 1_0 as ten
        return np.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        marks = (mark for mark in ".," if _NUMBER[mark].fullmatch(text))
        return next((float(text.translate(_PLAIN[mark])) for mark in marks), np.nan)


def column_key(name: str) -> str:
    """One spelling for the ways of typing a name: "Val Acc" and "val-acc" give "val_acc"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def read_sheet(
    path: Path, *, hints: Collection[str] = (), name: str | None = None, **options: Any
) -> Sheet:
    """Reads delimited text. The options are `encoding`, and `header` if the file has none.

    The csv module splits the rows, since pandas cannot say on which line a row stands.
    """
    name, encoding = name or path.name, options.get("encoding") or "utf-8"
    with reading(path, "a table", MOST_BYTES), unpacking(path) as file:
        content = file.read(MOST_BYTES + 1)
    check_limit(name, "bytes or more when unpacked", len(content), MOST_BYTES)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
        # Zeros amid a file may have replaced whole rows. At its end, they are a line cut short.
        if "\0" in text.rstrip("\0"):
            raise UnicodeError
    except (UnicodeError, LookupError):
        way = ', or give encoding="cp1252" or "utf-16"' if "encoding" in options else ""
        message = f'{name} is damaged, or is not {encoding.upper()} text. Save it as "CSV UTF-8"'
        raise UsageError(f"{message}{way}.") from None
    text = unicodedata.normalize("NFC", text)  # an accent can be stored in two ways
    separator = _separator(text[:_SAMPLE_CHARACTERS], hints)
    check_limit(name, "lines", text.count("\n"), 10_000_000)
    check_limit(name, "cells", text.count(separator) + text.count("\n"), MOST_CELLS)
    sheet = sheet_of(name, _rows(name, text, separator), hints, options.get("header"))
    return sheet._replace(separator=separator, ends_with_newline=text.endswith("\n"))


def _separator(sample: str, hints: Collection[str]) -> str:
    """The one that shows a header, and by which most rows agree on their width."""

    def fit(separator: str) -> tuple[bool, int]:
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        rows = [row for row in itertools.islice(filter(None, reader), _SAMPLE_ROWS) if len(row) > 1]
        agreeing = max(collections.Counter(map(len, rows)).values(), default=0)
        return any(_hits(row, hints) for row in rows), agreeing

    return max((each for each in _SEPARATORS if each in sample), key=fit, default=" ")


def _rows(name: str, text: str, separator: str) -> dict[int, list[str]]:
    """The rows that are not empty, by their first line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for row in reader:
            # A quote left open takes in the rest of the file, and its rows would vanish.
            if row and row[-1].count("\n") > 1 and text.endswith(row[-1]):
                raise csv.Error("a quotation mark is never closed")
            if any(cells := [cell.strip() for cell in row]):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{name}, line {line}: {error}.") from None
    return rows


def _hits(row: list[str], hints: Collection[str]) -> int:
    return len({column_key(cell) for cell in row if not cell.isdigit()}.intersection(hints))


def sheet_of(
    name: str, rows: dict[int, list[str]], hints: Collection[str], header: Sequence[str] | None
) -> Sheet:
    """The rows under the header: the first wide row of those with the most `hints`."""
    import pandas as pd  # here, so that `import tffdp` stays quick

    if not rows:
        raise UsageError(f"{name} is empty.")
    longest, top = max(map(len, rows.values())), 0
    check_limit(name, "columns", longest, 100_000)
    check_limit(name, "cells", longest * len(rows), MOST_CELLS)
    if not header:
        filled = {line: sum(map(bool, rows[line])) for line in itertools.islice(rows, _SAMPLE_ROWS)}
        half = max(filled.values()) / 2
        top = max(filled, key=lambda line: (_hits(rows[line], hints), filled[line] > half))
        header = rows[top]
    elif len(header) > longest:
        raise UsageError(f"column_names has {len(header)} names, but {name} has {longest} columns.")
    lines = [line for line in rows if line > top]
    names, *body = (row + [""] * (longest - len(row)) for row in [[*header], *map(rows.get, lines)])
    cells = pd.DataFrame(body, lines, range(longest), dtype=object)
    # Only the first column, in which pandas and R write the rows' names, may lack a name.
    stray = cells[[place for place in range(1, longest) if not names[place]]].ne("").any(axis=1)
    if stray.any():
        raise UsageError(
            f"{name}, line {stray.idxmax()} has a cell in a column with no name. Put quotation "
            "marks around a cell that holds the separator, or else name every column."
        )
    used = [place for place in range(longest) if names[place] or cells[place].any()]
    lengths = pd.Series([len(rows[line]) - used[0] for line in lines], lines)
    cells = cells[used].set_axis(range(len(used)), axis="columns")
    return Sheet(name, [names[place] for place in used], cells, lengths)
