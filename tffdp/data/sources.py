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


def resolve(source: object) -> tuple[str, Reader]:
    """The source's name, which holds no folder, and its reader."""
    if isinstance(source, str):
        if found := named.reader(source):
            return found
        if not (os.path.lexists(source) or set(source) & set("./\\")):
            one_of("data set", source, named.NAMES)
    if isinstance(source, str | os.PathLike):
        path = typed_path(source)
        name = Path(os.path.normpath(path.absolute())).name
        # Results on a user's file must not pass for published ones.
        name = f"local-{name}" if named.is_named(name.lower()) else name
        return name, functools.partial(_reader_of(path), path)
    if type(source).__module__.startswith("datasets."):
        raise UsageError("Give a Hugging Face data set as a DataFrame, from its to_pandas().")
    parts = source.values() if isinstance(source, Mapping) else source
    parts = parts if isinstance(source, list | Mapping) else [source]
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas and any(isinstance(part, pandas.DataFrame) for part in parts):
        return "dataframe", functools.partial(_table_reader(), source)
    if any(map(tensorflow_data.is_tensorflow_data, parts)):
        return "client-data", functools.partial(tensorflow_data.read, source)
    return "arrays", functools.partial(arrays.read, source)


def _reader_of(path: Path) -> Reader:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a closed folder)
        raise UsageError(f"There is no file or folder {path}.")
    if files.suffix_of(path) in files.TABLES or files.tables_in(path) or files.is_partitioned(path):
        return _table_reader()
    if images.are_in(path):
        return images.read
    if named.leaf_shards_in(path):
        return named.read_leaf
    readers: dict[str, Reader] = {".npz": arrays.read, ".bin": named.read_cifar_sample}
    readers |= dict.fromkeys(named.DATABASE_SUFFIXES, named.read_database)
    if path.is_dir() or path.suffix.lower() not in readers:
        kinds = (
            f"a folder of tables, images or LEAF's JSON, or {', '.join([*files.TABLES, *readers])}"
        )
        raise UsageError(f"Cannot tell how to read {path.name}. Give {kinds}.")
    return readers[path.suffix.lower()]


def _table_reader() -> Reader:
    from tffdp.data import tables  # pandas takes a third of a second to load

    return tables.read
