"""Finds the tables of a source: text files, workbooks, Parquet files, folders and DataFrames."""

import collections
import dataclasses
import difflib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tffdp.data import files, spreadsheet
from tffdp.data.pool import check_client_names
from tffdp.data.spreadsheet import Sheet, column_key
from tffdp.errors import UsageError, listing
from tffdp.paths import typed_path

UNNAMED = "Unnamed: 0"  # pandas' name for a first column that has none


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, np.ndarray]  # of numbers, or of objects such as a file's text
    rows: Sequence[object]  # what messages call each row: a file's lines, or a DataFrame's index
    decimal_mark: str = "."
    categorical: frozenset[str] = frozenset()  # columns with pandas' dtype "category"
    client: str | None = None  # in a folder or a dict, each table is one

    def match(self, name: str) -> str | None:
        """The column with this name, or else the only one with another spelling of it."""
        if name in self.columns:
            return name
        alike = [column for column in self.columns if column_key(column) == column_key(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, advice: str = "", purpose: str = "") -> str:
        if column := self.match(name):
            return column
        names = list(self.columns)
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {close[0]!r}? " if close else advice
        shown = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        raise UsageError(
            f"{self.name} has no column {name!r}{purpose}. {hint}Its columns: {shown}."
        )


@dataclasses.dataclass(frozen=True)
class Reader:
    """What the user has said about the tables."""

    label: str
    not_inputs: Sequence[str] = ()
    encoding: str | None = None
    column_names: Sequence[str] | None = None

    def tables(self, source: object) -> list[Table]:
        if isinstance(source, Table):
            return [source]
        if isinstance(source, pd.DataFrame):
            return [self.from_frame("The DataFrame", source)]
        if isinstance(source, list | Mapping):
            return self._from_frames(
                dict(enumerate(source)) if isinstance(source, list) else source
            )
        if not isinstance(source, str | os.PathLike):
            raise UsageError("The test set of a table must be a DataFrame, a file or a folder.")
        path = typed_path(source)
        return self._from_folder(path) if path.is_dir() else self._from_file(path)

    def from_frame(self, name: str, frame: pd.DataFrame) -> Table:
        wanted = {column_key(column) for column in (self.label, *self.not_inputs)}
        levels = [level for level in frame.index.names if level and level not in frame.columns]
        if levels := [level for level in levels if column_key(str(level)) in wanted]:
            frame = frame.reset_index(levels)
        header = [str(column).strip() for column in frame.columns]
        series = [column for _, column in frame.items()]
        table = _table(name, header, [_cells_of(column) for column in series], frame.index)
        types = zip(table.columns, frame.dtypes, strict=True)
        categorical = frozenset(column for column, dtype in types if dtype == "category")
        return dataclasses.replace(table, categorical=categorical)

    def _from_frames(self, frames: Mapping[object, object]) -> list[Table]:
        check_client_names("The dict", [str(client) for client in frames])
        tables = []
        for client, frame in frames.items():
            if not isinstance(frame, pd.DataFrame):
                raise UsageError(f"Client {client!r} is not a DataFrame, as others are.")
            table = self.from_frame(f"The DataFrame of client {client!r}", frame)
            tables.append(dataclasses.replace(table, client=str(client)))
        return tables

    def _from_folder(self, folder: Path) -> list[Table]:
        paths = files.tables_in(folder)
        if not paths:
            raise UsageError(
                f"{folder} is a folder with no tables, no images in folders by class, and none of "
                "LEAF's JSON files."
            )
        with files.accessing(folder):
            size = sum(path.stat().st_size for path in paths if path.exists())
        files.check_bytes(folder, size, spreadsheet.TABLE.size)
        clients = [spreadsheet.inner_path(path).stem for path in paths]
        check_client_names(folder.name, clients)
        if others := sorted({path.name for path in {*files.visible_in(folder)} - {*paths}}):
            warnings.warn(
                f"Not read, since they are not tables: {listing(others)} in {folder.name}.",
                stacklevel=2,
            )
        return [
            dataclasses.replace(table, client=client)
            for path, client in zip(paths, clients, strict=True)
            for table in self._from_file(path)
        ]

    def _from_file(self, path: Path) -> list[Table]:
        hint = {column_key(name) for name in (self.label, *self.not_inputs)}
        if files.table_suffix(path) in files.PARQUET_SUFFIXES:
            return [self.from_frame(path.name, _read_parquet(path))]
        if files.table_suffix(path) not in files.WORKBOOK_SUFFIXES:
            encoding, header = self.encoding or "utf-8", self.column_names
            sheet = spreadsheet.read_sheet(path, header_hint=hint, encoding=encoding, header=header)
            return [self._from_sheet(sheet)]

        with files.reading(path, "an Excel workbook", spreadsheet.TABLE.size):
            sheets = spreadsheet.read_workbook(path, header_hint=hint, header=self.column_names)
        label = column_key(self.label)
        titles = [title for title in sheets if label in map(column_key, sheets[title].header)]
        titles = titles or list(sheets)[:1]  # whose lack of the label will be explained
        if others := [title for title in sheets if title not in titles]:
            warnings.warn(
                f"Sheets of {path.name} that are not read, since they have no column "
                f"{self.label!r}: {listing(others)}.",
                stacklevel=2,
            )
        if len(titles) == 1:
            return [self._from_sheet(sheets[titles[0]])]
        check_client_names(path.name, titles)
        warnings.warn(f"All these sheets of {path.name} are read: {listing(titles)}.", stacklevel=2)
        return [dataclasses.replace(self._from_sheet(sheets[t]), client=t) for t in titles]

    def _from_sheet(self, sheet: Sheet) -> Table:
        cells, header = sheet.cells.to_numpy(), sheet.header
        if self.column_names is None:
            self._check_header(sheet)
        elif len(cells) and [*map(column_key, cells[0])] == [*map(column_key, header)]:
            raise UsageError(f"{sheet.name} has a header. Leave out column_names.")
        if line := sheet.first_overlong_row():
            what = "the header" if self.column_names is None else "column_names"
            raise UsageError(
                f"{sheet.name}, row {line} has {sheet.lengths[line]} cells, but {what} has "
                f"{len(header)}. Name every column, and put quotation marks around a cell that "
                f"holds {sheet.separator!r}."
            )
        skipped = {column_key(name) for name in self.not_inputs}
        numeric = [place for place, name in enumerate(header) if column_key(name) not in skipped]
        used = [place for place, name in enumerate(header) if name or cells[:, place].any()]
        table = _table(sheet.name, [header[i] for i in used], [*cells.T[used]], sheet.cells.index)
        return dataclasses.replace(table, decimal_mark=spreadsheet.decimal_mark(sheet, numeric))

    def _check_header(self, sheet: Sheet) -> None:
        """Keeps the first rows of a file with no header from being lost."""
        if _header_is_a_row(sheet, self.label):
            raise UsageError(
                f"{sheet.name} seems to have no header: {', '.join(sheet.header)[:80]!r} looks "
                f"like a row of data. Name its {len(sheet.header)} columns with column_names."
            )
        if sheet.widest_title >= len(sheet.header):
            warnings.warn(
                f"{sheet.name} has whole rows above the header ({', '.join(sheet.header)[:80]}), "
                "which are not read. If that is not its header, give column_names.",
                stacklevel=2,
            )


def _header_is_a_row(sheet: Sheet, label: str) -> bool:
    """Whether the names look like the cells below them."""
    header, body = np.array(sheet.header, object), sheet.cells.to_numpy()[:100, : len(sheet.header)]
    labels = [place for place, name in enumerate(header) if column_key(name) == column_key(label)]
    recurs = (body == header).any(axis=0)
    if labels and not recurs[labels[0]] and not any(map(str.isdigit, header[labels[0]])):
        return False
    numbers = spreadsheet.to_numbers_by_either_mark(np.concatenate([header, body.ravel()]))
    named_by, below = numbers[: len(header)], numbers[len(header) :].reshape(body.shape)
    is_number, holds_numbers = ~np.isnan(named_by), 2 * np.isnan(below).sum(axis=0) < len(body)
    if not holds_numbers.any():
        return bool(recurs.all())
    steps = np.diff(named_by[header != ""])
    if len(steps) > 1 and (steps == 1).all():  # years, or pandas' default names
        return False
    return (
        is_number.any() and (is_number | recurs | np.isin(header, ["", "?"]))[holds_numbers].all()
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with files.reading(path, "a Parquet file", spreadsheet.TABLE.size), path.open("rb") as content:
        file = pyarrow.parquet.ParquetFile(content)
        cells = file.metadata.num_rows * file.metadata.num_columns
        spreadsheet.check_limit(path.name, "cells", cells, spreadsheet.TABLE.cells)
        return file.read(use_pandas_metadata=True).to_pandas()


def _cells_of(series: pd.Series) -> np.ndarray:
    if series.dtype.kind in "iuf" and isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    return series.to_numpy(object)


def _table(name: str, header: list[str], cells: list[np.ndarray], rows: pd.Index) -> Table:
    if not len(rows):
        raise UsageError(f"{name} has no rows under a header.")
    if header and not header[0]:
        header = [UNNAMED if UNNAMED not in header else f"{UNNAMED}.1", *header[1:]]
    for column, count in collections.Counter(header).items():
        if not column:
            raise UsageError(f"{name} has a column with cells but no name. Name or delete it.")
        if count > 1:
            raise UsageError(f"{name} has {count} columns named {column!r}. Rename them.")
    return Table(name, dict(zip(header, cells, strict=True)), rows)
