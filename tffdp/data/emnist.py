"""Federated EMNIST, in the sqlite format that TFF publishes it in."""

import contextlib
import dataclasses
import lzma
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tffdp.data import cache, files
from tffdp.data.pool import CHARACTERS, DIGITS, Pool, check_labels
from tffdp.errors import UsageError

MAX_UNPACKED_BYTES = 20_000_000_000
_FILE = "emnist_all.sqlite"
_KIND = "a TFF EMNIST database"


def digits_by_writer() -> Pool:
    return read(_locate()).expecting("federated EMNIST", train=341_873, test=40_832)


def characters_by_writer() -> Pool:
    return read(_locate(), only_digits=False).expecting("FEMNIST", train=671_585, test=77_483)


def read(path: Path, *, only_digits: bool = True) -> Pool:
    prefix, classes = ("digits_only", DIGITS) if only_digits else ("all", CHARACTERS)
    pool = cache.converted([path], prefix, lambda scratch: _batches(path, prefix, scratch))
    check_labels(path.name, pool.labels, len(classes))
    return dataclasses.replace(pool, classes=classes)


def _locate() -> Path:
    found = files.find("emnist", _FILE, f"{_FILE}.lzma", also=_tffs_copy())
    return found or files.fetch("emnist", f"{_FILE}.lzma")


def _tffs_copy() -> Iterator[Path]:
    """TFF's own download, if it is whole: TFF leaves an interrupted one under the final name."""
    path = Path.home() / ".tff" / _FILE
    if not path.is_file():
        return
    try:
        with _connect(path) as database:  # sqlite compares the file's size with its header
            database.execute("SELECT 1 FROM client_metadata")
    except sqlite3.Error:
        warnings.warn(f"Ignoring {path}: it is damaged or cut short.", stacklevel=2)
    else:
        yield path


def _connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))


def _batches(path: Path, prefix: str, scratch: Path) -> Iterator[cache.Batch]:
    from tffdp.data.tf_example import parse_image

    train, test = f"{prefix}_train", f"{prefix}_test"
    with files.reading(path, _KIND), _connect(_unpacked(path, scratch)) as database:
        sizes = dict(
            database.execute("SELECT split_name, SUM(num_examples) FROM client_metadata GROUP BY 1")
        )
        if not sizes.get(train):
            raise UsageError(f"{path.name} has no split {train!r}. Its splits: {list(sizes)}.")
        expected, found = sizes[train] + sizes.get(test, 0), 0
        # The + keeps sqlite off its index: one pass in file order is faster.
        cursor = database.execute(
            "SELECT serialized_example_proto, client_id, split_name = ?2 FROM examples "
            "WHERE +split_name IN (?1, ?2) ORDER BY rowid",
            (train, test),
        )
        with tqdm(desc=f"Converting {path.name}", total=expected, delay=2, leave=False) as bar:
            while rows := cursor.fetchmany(500):
                records, ids, is_test = zip(*rows, strict=True)
                images, labels = map(np.array, zip(*map(parse_image, records), strict=True))
                if not (images.min() >= 0 and images.max() <= 1):
                    raise ValueError("it has pixels outside 0 to 1")
                yield cache.Batch(1 - images, labels, ids, list(map(bool, is_test)))  # ink = 1
                found += len(rows)
                bar.update(len(rows))
        if found != expected:
            raise ValueError(f"it lists {expected:,} examples but holds {found:,}")


def _unpacked(path: Path, scratch: Path) -> Path:
    if path.suffix.lower() not in (".lzma", ".xz"):
        return path
    target = scratch / _FILE
    bar = tqdm(desc=f"Unpacking {path.name}", unit="B", unit_scale=True, delay=2, leave=False)
    with bar, lzma.open(path) as packed, target.open("wb") as file:
        while chunk := packed.read(1 << 20):
            if not file.tell() and not chunk.startswith(b"SQLite format 3"):
                raise ValueError("it holds no sqlite file")
            bar.update(file.write(chunk))
            if file.tell() > MAX_UNPACKED_BYTES:
                limit = f"{MAX_UNPACKED_BYTES / 1e9:g} GB"
                raise UsageError(f"{path.name} unpacks to more than the limit of {limit}.")
    return target
