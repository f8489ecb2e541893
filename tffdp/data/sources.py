"""Tells what kind of source `load` was given, and finds its name and its reader."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from tffdp.data import arrays, files, images, named, tensorflow_data
from tffdp.data.pool import Pool
from tffdp.errors import UsageError, one_of
from tffdp.paths import typed_path

# A reader's keyword parameters are the options of `load` that apply to its source.
Reader = Callable[..., Pool]

NAMES = named.NAMES

_TABLE_SUFFIXES = (*files.TEXT_SUFFIXES, *files.WORKBOOK_SUFFIXES, *files.PARQUET_SUFFIXES)
DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", ".lzma", ".xz")
_SUFFIXES = (*_TABLE_SUFFIXES, ".npz", *DATABASE_SUFFIXES, ".bin")


def resolve(source: object) -> tuple[str, Reader]:
    """The source's name, which holds no folder, and its reader."""
    if isinstance(source, str):
        if found := named.reader(source):
            return found
        if not (os.path.lexists(source) or set(source) & set("./\\")):
            one_of("data set", source, NAMES)
    if isinstance(source, str | os.PathLike):
        path = typed_path(source)
        name = Path(os.path.normpath(path.absolute())).name
        if is_named(name.lower()):  # results on a user's file must not pass for published ones
            name = f"local-{name}"
        return name, functools.partial(_reader_of(path), path)
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    values = [*source.values()] if isinstance(source, Mapping) else source
    parts = values if isinstance(values, list) else [source]
    if pandas is not None and any(isinstance(part, pandas.DataFrame) for part in parts):
        return "dataframe", functools.partial(_table_reader(), source)
    if tensorflow_data.is_tensorflow_data(source):
        return "client-data", functools.partial(tensorflow_data.read, source)
    return "arrays", functools.partial(arrays.read, source)


def _reader_of(path: Path) -> Reader:
    with files.accessing(path):
        if not path.exists():
            raise UsageError(f"There is no file or folder {path}.")
    if path.is_dir():
        if files.tables_in(path):
            return _table_reader()
        if images.are_in(path):
            return images.read
        return named.read_leaf if named.leaf_shards_in(path) else _table_reader()
    suffix = path.suffix.lower()
    if files.table_suffix(path):
        return _table_reader()
    if suffix in DATABASE_SUFFIXES:
        return named.read_database
    if suffix == ".npz":
        return arrays.read
    if suffix == ".bin":
        return named.read_cifar_sample
    raise UsageError(
        f"Cannot tell how to read {path.name}. Give a folder, or a file that ends in one of "
        f"{', '.join(_SUFFIXES)}. Save another workbook as .xlsx, and unpack an archive."
    )


def _table_reader() -> Reader:
    from tffdp.data import tables  # pandas takes a third of a second to load

    return tables.read


def is_named(name: str) -> bool:
    """Whether `load` finds this data by its name alone."""
    return named.is_named(name)


def was_named_at_first(name: str) -> bool:
    return is_named(name) and name not in ("heart-disease", "parkinsons", "shakespeare")
