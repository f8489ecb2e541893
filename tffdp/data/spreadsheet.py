"""Reads delimited text and workbooks as people and their spreadsheets save it.

pandas is imported where it is used, so that `import tffdp` stays quick.
"""

from __future__ import annotations

import bz2
import collections
import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import lzma
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from tffdp.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = "\t;|,"  # the comma loses ties, since it may be a decimal mark
_MAY_USE_SPACES = (".data", ".dat", ".txt")
_BETWEEN_WORDS = re.compile(r"[\s_-]+")
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 130_000  # under the csv module's limit for one cell
_THOUSANDS = {".": ",'’ \xa0\u202f", ",": ".'’ \xa0\u202f"}  # for each decimal mark
_NUMBER = {
    mark: re.compile(
        rf"""[-+−]? (?: inf(?:inity)?
        | [1-9]\d?\d? ([{thousands}]) \d\d\d (?:\1\d\d\d)* (?:[{mark}]\d*)?
        | (?: \d+ (?:[{mark}]\d*)? | [{mark}]\d+ ) (?:e[-+−]?\d+)? )""",
        re.VERBOSE | re.IGNORECASE,
    )
    for mark, thousands in _THOUSANDS.items()
}


@dataclasses.dataclass(frozen=True)
class Limits:
    size: int  # in bytes
    lines: int
    columns: int
    cells: int


TABLE = Limits(size=500_000_000, lines=10_000_000, columns=100_000, cells=50_000_000)


@dataclasses.dataclass(frozen=True)
class Sheet:
    name: str  # the file's, for messages
    header: list[str]
    cells: pd.DataFrame  # stripped text, by line of the file and by place; short rows end in ""
    lengths: pd.Series  # how many cells each row has in the file
    separator: str
    ends_with_newline: bool
    widest_title: int = 0  # the most cells in a row above the header

    def first_overlong_row(self) -> int | None:
        """The line of the first row that has text beyond the header's last cell."""
        is_overlong = (self.cells.to_numpy()[:, len(self.header) :] != "").any(axis=1)
        return self.cells.index[is_overlong.argmax()] if is_overlong.any() else None


def read_sheet(
    path: Path,
    *,
    header_hint: Collection[str] = (),
    limits: Limits = TABLE,
    encoding: str | None = None,
    header: Sequence[str] | None = None,
) -> Sheet:
    """Reads a table, skipping titles above its header, empty rows and empty last columns.

    Any of the column keys in `header_hint` marks the header row. With `header`, the file has none.
    With `encoding`, a refusal mentions the option of that name.
    """

    def fit(separator: str) -> tuple[bool, int]:
        """Whether a header shows, and how many rows agree on their width."""
        sample = io.StringIO(text[:_SAMPLE_CHARACTERS])
        reader = filter(None, csv.reader(sample, delimiter=separator, skipinitialspace=True))
        split = [row for row in itertools.islice(reader, _SAMPLE_ROWS) if len(row) > 1]
        shows_header = not header and any(_hits(row, header_hint) for row in split)
        return shows_header, max(collections.Counter(map(len, split)).values(), default=0)

    text = _read_text(path, limits.size, encoding)
    check_limit(path.name, "lines", text.count("\n"), limits.lines)
    candidates = [each for each in _SEPARATORS if each in text[:_SAMPLE_CHARACTERS]] or [","]
    if inner_path(path).suffix.lower() in _MAY_USE_SPACES and candidates[0] not in text:
        candidates = [" "]
    separator = max(candidates, key=fit) if len(candidates) > 1 else candidates[0]
    check_limit(path.name, "cells", text.count(separator) + text.count("\n"), limits.cells)
    rows = _rows(path, text, separator)
    if not rows:
        raise UsageError(f"{path.name} is empty.")
    sheet = _sheet(path.name, rows, header_hint, header, limits)
    return dataclasses.replace(sheet, separator=separator, ends_with_newline=text.endswith("\n"))


def read_workbook(
    path: Path, *, header_hint: Collection[str], header: Sequence[str] | None = None
) -> dict[str, Sheet]:
    """The sheets of an .xlsx that are not empty, by title. A formula gives its saved value."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    check_limit(path.name, "bytes when unpacked", size, TABLE.size)
    sheets, cells = {}, 0
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of lost styles
        for worksheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            worksheet.reset_dimensions()  # some programs record too few rows
            rows = {}
            for line, values in enumerate(worksheet.iter_rows(values_only=True), start=1):
                cells += len(values) or 1
                check_limit(path.name, "cells or more", cells, TABLE.cells)
                if any(row := [_cell_text(value) for value in values]):
                    rows[line] = row
            if rows:
                name = f"{path.name}, sheet {worksheet.title!r}"
                sheets[worksheet.title] = _sheet(name, rows, header_hint, header, TABLE)
    if not sheets:
        raise UsageError(f"{path.name} is empty.")
    return sheets


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        text = str(int(value) if value.is_integer() else value)
        return text + "0" * bool(_NUMBER[","].fullmatch(text) and "." in text)  # 1.234 is no 1234
    return "" if value is None else str(value).strip()


def _hits(row: list[str], header_hint: Collection[str]) -> int:
    names = (cell for cell in row if not cell.lstrip("-").replace(".", "", 1).isdigit())
    return len({column_key(name) for name in names}.intersection(header_hint))


def _sheet(
    name: str,
    rows: dict[int, list[str]],
    header_hint: Collection[str],
    header: Sequence[str] | None,
    limits: Limits,
) -> Sheet:
    import pandas as pd

    header_line, widest_title = 0, 0
    if header:
        rows = {header_line: list(header)} | rows
    else:
        # The first of the best: a title is narrow, and a cell further down may match a hint too.
        filled = {line: sum(map(bool, rows[line])) for line in itertools.islice(rows, _SAMPLE_ROWS)}
        widest = max(filled.values())
        header_line = max(
            filled, key=lambda line: (_hits(rows[line], header_hint), 2 * filled[line] > widest)
        )
        widest_title = max((filled[line] for line in filled if line < header_line), default=0)
        rows = {line: row for line, row in rows.items() if line >= header_line}

    lines, lengths = np.array(list(rows)), np.array(list(map(len, rows.values())))
    longest = int(lengths.max())
    check_limit(name, "columns", longest, limits.columns)
    check_limit(name, "cells", longest * (len(rows) - 1), limits.cells)
    cells = np.array([row + [""] * (longest - len(row)) for row in rows.values()], object)
    width = np.flatnonzero((cells != "").any(axis=0))[-1] + 1
    body = pd.DataFrame(cells[1:, :width], lines[1:], dtype=object)
    row_lengths = pd.Series(lengths[1:], body.index)
    return Sheet(name, rows[header_line][:width], body, row_lengths, ",", True, widest_title)


def decimal_mark(sheet: Sheet, columns: Sequence[int]) -> str:
    """The mark, "." or ",", of the numbers in these columns.

    Cells such as 1,234 can be read both ways, so other cells must settle it.
    """
    import pandas as pd

    texts = sheet.cells.to_numpy()[:, list(columns)].ravel()
    whole_text = "".join(texts)
    # Commas between cells imply decimal points, unless a quoted cell says otherwise.
    if "," not in whole_text and (sheet.separator == "," or "." not in whole_text):
        return "."
    for mark, other in (".,", ",."):  # the usual case, and far faster: one cell settles it
        settling = (_NUMBER[mark].fullmatch(t) and not _NUMBER[other].fullmatch(t) for t in texts)
        if other not in whole_text and any(settling):
            return mark
    cells = pd.Series(texts, sheet.cells.index.repeat(len(columns)), dtype=object)
    cells = cells[cells.str.contains("[.,]")]
    by_point, by_comma = (cells.str.fullmatch(_NUMBER[mark]).to_numpy(bool) for mark in ".,")
    if sheet.separator == ",":
        by_comma = by_comma & cells.str.contains(",").to_numpy(bool)
    points, commas = cells[by_point & ~by_comma], cells[by_comma & ~by_point]
    ambiguous = cells[by_point & by_comma]

    def first(found: pd.Series) -> str:
        return f"{found.iloc[0]!r} on line {found.index[0]}"

    if len(ambiguous) and len(commas) and len(points):
        raise UsageError(
            f"{sheet.name} mixes decimal commas ({first(commas)}) with decimal points "
            f"({first(points)}). Use one of them throughout."
        )
    if len(ambiguous) and commas.empty and points.empty:
        raise UsageError(
            f"{sheet.name}: {first(ambiguous)} may have a decimal mark or a thousands separator, "
            "and no other cell says which. Save the file with commas between cells, decimal "
            "points and no thousands separators."
        )
    return "," if len(commas) > len(points) else "."


def to_numbers(cells: pd.Series | np.ndarray, mark: str) -> np.ndarray:
    """Reads "1,234.5" if the decimal mark is ".", or else "1.234,5". Other text gives NaN."""
    texts = np.asarray(cells, object)
    whole_text = "".join(texts)
    if "_" not in whole_text and (mark == "." or "." not in whole_text):  # Python reads 1_0 as ten
        with contextlib.suppress(ValueError):  # the usual case, and far faster
            return np.array([float(text.replace(mark, ".") or "nan") for text in texts])
    # pandas' own `thousands=` would read 1,5 as 15.
    plain = str.maketrans(f"{mark}−", ".-", _THOUSANDS[mark])
    numbers = {t: float(t.translate(plain)) for t in set(texts) if _NUMBER[mark].fullmatch(t)}
    return np.array([numbers.get(text, np.nan) for text in texts])


def to_numbers_by_either_mark(cells: pd.Series | np.ndarray) -> np.ndarray:
    """Reads each cell by itself. 1,234 and 1.234 are both taken for decimals."""
    by_point, by_comma = to_numbers(cells, "."), to_numbers(cells, ",")
    return np.where(np.isnan(by_point) | (np.abs(by_comma) < np.abs(by_point)), by_comma, by_point)


def column_key(name: str) -> str:
    """One spelling for the ways of typing a name: "Val Acc" and "val-acc" give "val_acc"."""
    return _BETWEEN_WORDS.sub("_", unicodedata.normalize("NFKC", name).strip().casefold())


def inner_path(path: Path) -> Path:
    """A compressed file's path without that suffix: a.csv for a.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise UsageError(f"{path.name} holds {len(names):,} files, not one. Unpack it.")
        return archive.open(names[0])


_OPENERS: dict[str, Callable[[Path], IO[bytes] | io.BufferedIOBase]] = {
    ".gz": gzip.GzipFile,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zip": _open_zip,
}


def _read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        check_limit(path.name, "bytes", path.stat().st_size, most_bytes)
        if path == inner_path(path):
            return path.read_bytes()
        with _OPENERS[path.suffix.lower()](path) as file:
            content = file.read(most_bytes + 1)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None
    check_limit(path.name, "bytes or more when unpacked", len(content), most_bytes)
    return content


def _read_text(path: Path, most_bytes: int, encoding: str | None) -> str:
    advice = 'Save it as "CSV UTF-8"'
    if encoding:
        advice += ', or name its encoding, as in encoding="cp1252" or "utf-16"'
    try:
        content = io.BytesIO(_read_bytes(path, most_bytes))
        text = io.TextIOWrapper(content, encoding or "utf-8").read().removeprefix("\ufeff")
    except UnicodeError:
        raise UsageError(
            f"{path.name} is not {(encoding or 'utf-8').upper()} text. {advice}."
        ) from None
    # Zeros amid a file may have replaced whole rows. At its end, they are a line cut short.
    if (place := text.rstrip("\0").find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise UsageError(
            f"{path.name}, line {line} has a NUL byte: it is damaged, or in another encoding. "
            f"{advice}."
        )
    return text


def _rows(path: Path, text: str, separator: str) -> dict[int, list[str]]:
    """The rows that are not empty, by their first line.

    `pd.read_csv` cannot tell that line. Told to keep empty rows, so that they can be counted, its
    C parser fails or hangs on some sound files (pandas 2.2).
    """
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for raw in reader:
            # A quote left open takes in the rest of the file, and its rows would vanish.
            if raw and raw[-1].count("\n") > 1 and text.endswith(raw[-1]):
                raise csv.Error("a quotation mark is never closed")
            cells = [cell.strip() for cell in raw]
            if any(cells):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path.name}, line {line}: {error}.") from None
    return rows


def check_limit(name: str, what: str, count: int, most: int) -> None:
    if count > most:
        raise UsageError(f"{name} has {count:,} {what}, and the limit is {most:,}.")
