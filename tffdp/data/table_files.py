"""Finds the tables of a source: text files, workbooks, Parquet files, folders and DataFrames."""

import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tffdp.data import files
from tffdp.data.columns import text_of
from tffdp.data.options import DataOptions
from tffdp.data.pool import check_client_names
from tffdp.data.spreadsheet import MOST_BYTES, MOST_CELLS, Sheet, column_key, read_sheet, sheet_of
from tffdp.errors import UsageError, listing
from tffdp.paths import typed_path

UNNAMED = "Unnamed: 0"  # pandas' name for a first column that has none


class Table(NamedTuple):
    name: str
    columns: dict[str, np.ndarray]  # of numbers, or of texts
    rows: Sequence[object]  # what messages call each row: a file's lines, or a DataFrame's index
    categorical: Sequence[str] = ()  # the columns with pandas' dtype "category"
    client: str = ""  # in a folder, a workbook or a dict, each table is one


def tables_of(source: object, options: DataOptions) -> list[Table]:
    if isinstance(source, str | os.PathLike):
        return _from_path(typed_path(source), options)
    if options.encoding or options.column_names:
        raise UsageError("encoding and column_names are for files. Leave them out.")
    if not isinstance(source, list | Mapping):
        return [from_frame("The DataFrame", source, _named_in(options))]
    frames = list(source.items() if isinstance(source, Mapping) else enumerate(source))
    check_client_names([str(client) for client, _ in frames])
    return [
        from_frame(f"Client {client!r}", frame, _named_in(options))._replace(client=str(client))
        for client, frame in frames
    ]


def _named_in(options: DataOptions) -> set[str]:
    """The keys of the columns that the user has named. They show where the header is."""
    return {column_key(name) for name in (options.label_column or "label", *options.not_inputs)}


def from_frame(name: str, frame: object, wanted: set[str]) -> Table:
    """The levels of the index become columns if they are `wanted`."""
    if not isinstance(frame, pd.DataFrame):
        raise UsageError(f"{name} is a {type(frame).__name__}, where a DataFrame is needed.")
    levels = [level for level in frame.index.names if level and level not in frame.columns]
    if levels := [level for level in levels if column_key(str(level)) in wanted]:
        frame = frame.reset_index(levels)
    header = [text_of(column) or UNNAMED for column in frame.columns]
    categorical = [header[place] for place, kind in enumerate(frame.dtypes) if kind == "category"]
    cells = [_cells_of(series) for _, series in frame.items()]
    return _table(name, header, cells, frame.index)._replace(categorical=categorical)


def _cells_of(series: pd.Series) -> np.ndarray:
    is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf"
    return series.to_numpy() if is_plain else np.array([*map(text_of, series.tolist())], object)


def _table(name: str, header: list[str], cells: list[np.ndarray], rows: Any) -> Table:
    if not len(rows):
        raise UsageError(f"{name} has no rows under a header.")
    if (repeats := pd.Index(header).duplicated()).any():
        raise UsageError(f"{name} has two columns named {header[repeats.argmax()]!r}. Rename one.")
    return Table(name, dict(zip(header, cells, strict=True)), rows)


def _from_path(path: Path, options: DataOptions) -> list[Table]:
    if not path.is_dir() or files.is_partitioned(path):
        return _from_file(path, options)
    paths, size = files.tables_in(path), 0
    for each in paths:  # before any is read
        size += _unpacked_size(each)
        files.check_limit(path.name, "bytes or more when unpacked", size, MOST_BYTES)
    clients = [files.inner_path(each).stem for each in paths]
    check_client_names(clients)
    if others := sorted(each.name for each in {*files.visible_in(path)} - {*paths}):
        warnings.warn(f"Not read, since they are not tables: {listing(others)}.", stacklevel=2)
    pairs = zip(paths, clients, strict=True)
    return [
        table._replace(client=id_) for each, id_ in pairs for table in _from_file(each, options)
    ]


def _unpacked_size(path: Path) -> int:
    with files.reading(path, "a table", MOST_BYTES):
        if files.suffix_of(path) in files.PARQUET_SUFFIXES:
            parts = _parquet(path).get_fragments()
            return sum(group.total_byte_size for part in parts for group in part.row_groups)
        if files.suffix_of(path) in files.WORKBOOK_SUFFIXES:
            with zipfile.ZipFile(path) as archive:
                return sum(entry.file_size for entry in archive.infolist())
        with files.unpacking(path) as file:  # seeking takes no memory
            return (
                path.stat().st_size if path == files.inner_path(path) else file.seek(MOST_BYTES + 1)
            )


def _from_file(path: Path, options: DataOptions) -> list[Table]:
    hints, header, suffix = _named_in(options), options.column_names, files.suffix_of(path)
    if suffix in files.TEXT_SUFFIXES and not path.is_dir():
        sheet = read_sheet(path, hints=hints, header=header, encoding=options.encoding)
        # Ids are text, and must not be rewritten as numbers.
        keys, declared = [*map(column_key, sheet.header)], {*map(column_key, options.schema or ())}
        skipped = set(map(column_key, options.not_inputs))
        places = [place for place, key in enumerate(keys) if key not in skipped]
        settled = sheet.settled(places, declared=[i for i in places if keys[i] in declared])
        return [_from_sheet(sheet, dict(settled.items()), options)]
    files.check_limit(path.name, "bytes when unpacked", _unpacked_size(path), MOST_BYTES)
    if suffix not in files.WORKBOOK_SUFFIXES:
        return [from_frame(path.name, _read_parquet(path), hints)]
    sheets = _read_workbook(path)
    label = column_key(options.label_column or "label")
    titles = [t for t, rows in sheets.items() if header or _mentions(rows, label)] or [*sheets][:1]
    if others := [title for title in sheets if title not in titles]:
        warnings.warn(f"Sheets not read, for lack of the label: {listing(others)}.", stacklevel=2)
    check_client_names(titles)
    found = [sheet_of(f"{path.name}, sheet {t!r}", sheets[t], hints, header) for t in titles]
    clients = titles if len(titles) > 1 else [""]
    pairs = zip(found or [sheet_of(path.name, {}, (), None)], clients, strict=True)
    return [_from_sheet(sheet, {}, options)._replace(client=client) for sheet, client in pairs]


def _mentions(rows: dict[int, list[str]], key: str) -> bool:
    return any(key in map(column_key, row) for row in list(rows.values())[:100])


def _from_sheet(sheet: Sheet, settled: Mapping[int, pd.Series], options: DataOptions) -> Table:
    """Also keeps a first row from being lost as a header, or a header from being a row."""
    keys, first_rows = [*map(column_key, sheet.header)], sheet.cells.head(100).to_numpy()
    if options.column_names and len(first_rows) and keys == [*map(column_key, first_rows[0])]:
        raise UsageError(f"{sheet.name} has a header. Leave out column_names.")
    places = [place for place, name in enumerate(sheet.header) if name or sheet.cells[place].any()]
    cells = [settled.get(place, sheet.cells[place]).to_numpy() for place in places]
    return _table(
        sheet.name, [sheet.header[i] or UNNAMED for i in places], cells, sheet.cells.index
    )


def _read_workbook(path: Path) -> dict[str, dict[int, list[str]]]:
    """The rows of each sheet that is not empty. A formula gives its saved value."""
    import openpyxl

    sheets: dict[str, dict[int, list[str]]] = {}
    quiet, cells = warnings.catch_warnings(action="ignore"), 0  # of styles that openpyxl lacks
    with files.reading(path, "an Excel workbook"), path.open("rb") as file, quiet:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs record too few rows
            for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                cells += len(values) or 1
                files.check_limit(path.name, "cells or more", cells, MOST_CELLS)
                if any(row := list(map(text_of, values))):
                    sheets.setdefault(sheet.title, {})[line] = row
    return sheets


def _parquet(path: Path) -> Any:
    import pyarrow.dataset

    return pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")


def _read_parquet(path: Path) -> pd.DataFrame:
    """In small batches, since a repeated value takes no room in the file."""
    import pyarrow

    with files.reading(path, "a Parquet file"):
        dataset, batches, size = _parquet(path), [], 0
        cells = dataset.count_rows() * len(dataset.schema)
        files.check_limit(path.name, "cells", cells, MOST_CELLS)
        for batch in dataset.to_batches(batch_size=4096, batch_readahead=0, use_threads=False):
            batches.append(batch)
            size += batch.nbytes
            files.check_limit(path.name, "bytes or more when unpacked", size, MOST_BYTES)
        return pyarrow.Table.from_batches(batches, dataset.schema).to_pandas()
