"""Finds the tables of a source: text files, workbooks, Parquet files, folders and DataFrames."""

import os
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tffdp.data import files
from tffdp.data.columns import text_of
from tffdp.data.options import DataOptions
from tffdp.data.pool import check_client_names
from tffdp.data.spreadsheet import MOST_BYTES, MOST_CELLS, column_key, read_sheet, sheet_of
from tffdp.errors import UsageError, listing
from tffdp.paths import typed_path


class Table(NamedTuple):
    name: str
    frame: Any  # a DataFrame. That of a file is indexed by line
    client: str = ""  # in a folder, a workbook or a dict, each table is one


def tables_of(source: object, options: DataOptions) -> list[Table]:
    if options.only_digits is not None:
        raise UsageError("only_digits does not apply to a table. Leave it out.")
    if (options.encoding or options.column_names) and not isinstance(source, str | os.PathLike):
        raise UsageError("encoding and column_names apply only to files. Leave them out.")
    if isinstance(source, list | Mapping):
        frames = source.items() if isinstance(source, Mapping) else list(enumerate(source))
        check_client_names([str(client) for client, _ in frames])
        return [Table(f"Client {client!r}", frame, str(client)) for client, frame in frames]
    if not isinstance(source, str | os.PathLike):
        return [Table("The DataFrame", source)]
    path, size = typed_path(source), 0
    for file in (paths := files.tables_in(path)) or [path]:  # before any is read
        size += _unpacked_size(file)
        files.check_limit(path.name, "bytes or more when unpacked", size, MOST_BYTES)
    if not paths:
        return _from_file(path, options)
    clients = {file: files.inner_path(file).stem for file in paths}
    check_client_names([*clients.values()])
    if others := [file.name for file in files.visible_in(path) if file not in clients]:
        warnings.warn(f"Not read, since they are not tables: {listing(others)}.", stacklevel=2)
    return [t._replace(client=clients[file]) for file in paths for t in _from_file(file, options)]


def _unpacked_size(path: Path) -> int:
    with files.reading(path, "a table", MOST_BYTES):
        if path.is_dir() or files.suffix_of(path) in files.PARQUET:
            parts = _parquet(path).get_fragments()
            return sum(group.total_byte_size for part in parts for group in part.row_groups)
        if files.suffix_of(path) in files.WORKBOOKS:
            with zipfile.ZipFile(path) as archive:
                return sum(entry.file_size for entry in archive.infolist())
        if path == files.inner_path(path):
            return path.stat().st_size
        with files.unpacking(path) as file:
            return file.seek(MOST_BYTES + 1)  # it stops at the end, and takes no memory


def _from_file(path: Path, options: DataOptions) -> list[Table]:
    if path.is_dir() or files.suffix_of(path) in files.PARQUET:
        return [Table(path.name, _read_parquet(path))]
    not_inputs = {*map(column_key, [*options.id_columns, *(options.drop_columns or ())])}
    label = column_key(options.label)
    hints, header = {label, *not_inputs}, options.column_names
    if files.suffix_of(path) not in files.WORKBOOKS:
        sheet = read_sheet(path, hints=hints, header=header, encoding=options.encoding)
        keys = {place: column_key(name) for place, name in enumerate(sheet.header)}
        places = [place for place in keys if keys[place] not in not_inputs]  # ids are text
        declared = {*map(column_key, options.schema or ())}
        settled = sheet.settled(places, declared=[i for i in places if keys[i] in declared])
        cells = sheet.cells.drop(columns=places).join(settled)[[*keys]]
        return [Table(path.name, cells.set_axis(sheet.header, axis="columns"))]
    book = _read_workbook(path) or {"": {}}
    titles = [title for title in book if header or _mentions(book[title], label)] or [*book][:1]
    if others := [title for title in book if title not in titles]:
        warnings.warn(f"Sheets not read, for lack of the label: {listing(others)}.", stacklevel=2)
    check_client_names(titles)
    tables = []
    for title in titles:
        sheet = sheet_of(f"{path.name}, sheet {title!r}", book[title], hints, header)
        frame = sheet.cells.set_axis(sheet.header, axis="columns")
        tables.append(Table(sheet.name, frame, title if len(titles) > 1 else ""))
    return tables


def _mentions(rows: dict[int, list[str]], key: str) -> bool:
    return any(key in map(column_key, row) for row in list(rows.values())[:100])


def _read_workbook(path: Path) -> dict[str, dict[int, list[str]]]:
    """The rows of each sheet that is not empty. A formula gives its saved value."""
    import openpyxl

    book: dict[str, dict[int, list[str]]] = {}
    quiet, cells = warnings.catch_warnings(action="ignore"), 0  # of styles that openpyxl lacks
    with files.reading(path, "an Excel workbook"), path.open("rb") as file, quiet:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs record too few rows
            for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                cells += len(values) or 1
                files.check_limit(path.name, "cells or more", cells, MOST_CELLS)
                if any(row := list(map(text_of, values))):
                    book.setdefault(sheet.title, {})[line] = row
    return book


def _parquet(path: Path) -> Any:
    """A file, or a folder such as `partition_cols` writes."""
    import pyarrow.dataset

    return pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")


def _read_parquet(path: Path) -> Any:
    """Measures it in small batches first, since a repeated value takes no room in the file."""
    with files.reading(path, "a Parquet file"):
        dataset, size, cells = _parquet(path), 0, 0
        for batch in dataset.to_batches(batch_size=4096, batch_readahead=0, use_threads=False):
            size, cells = size + batch.nbytes, cells + batch.num_rows * batch.num_columns
            files.check_limit(path.name, "cells or more", cells, MOST_CELLS)
            files.check_limit(path.name, "bytes or more when unpacked", size, MOST_BYTES)
        return dataset.to_table().to_pandas()
