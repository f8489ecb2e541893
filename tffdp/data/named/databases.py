"""TFF's sqlite databases: EMNIST by writer, and Shakespeare by role (McMahan et al. 2017)."""

import contextlib
import dataclasses
import lzma
import sqlite3
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tffdp.data import files
from tffdp.data.named.conversion import Batch, converted
from tffdp.data.named.downloads import cache_folder, check_labels, fetch, find, official
from tffdp.data.pool import CHARACTERS, DIGITS, Pool, check_size
from tffdp.errors import UsageError

_PACKED = (".lzma", ".xz")
DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", *_PACKED)
_MAX_BYTES = 20_000_000_000

# TFF's tokens, in its order.
_LETTERS = (
    "dhlptx@DHLPTX $(,048cgkoswCGKOSW[_#'/37;?bfjnrvzBFJNRVZ\"&*.26:\naeimquyAEIMQUY]!%)-159\r"
)
_VOCABULARY = ("<pad>", *_LETTERS, "<unknown>", "<start>", "<end>")
_UNKNOWN, _START, _END = range(len(_VOCABULARY))[-3:]
_TOKEN_OF_BYTE = bytes(_LETTERS.find(chr(byte)) + 1 or _UNKNOWN for byte in range(256))
_ROW = 81  # tokens, of which the first 80 are an input and the last 80 its labels


def emnist() -> Pool:
    return official(read_database(_file("emnist", "emnist_all")), "federated EMNIST", 382_705)


def femnist() -> Pool:
    pool = read_database(_file("emnist", "emnist_all"), only_digits=False)
    return official(pool, "FEMNIST", 749_068)


def shakespeare() -> Pool:
    pool = read_database(_file("shakespeare", "shakespeare"))
    return official(pool, "Shakespeare", 18_424, np.count_nonzero(pool.features == _START))


def read_database(path: Path, *, only_digits: bool = True) -> Pool:
    """Either kind of database. Its first records tell which, before all of it is unpacked."""
    with files.reading(path, "a TFF database of EMNIST or Shakespeare", _MAX_BYTES):
        with lzma.open(path) if path.suffix.lower() in _PACKED else path.open("rb") as file:
            start = file.read(2**20)
        if not start.startswith(b"SQLite format 3"):
            raise ValueError("it has no sqlite header")
        if b"\n\x08snippets" in start:
            pool = converted([path], _batches, path, "", _speeches)
            return dataclasses.replace(pool, classes=_VOCABULARY, task="next-token")
        prefix, classes = ("digits_only_", DIGITS) if only_digits else ("all_", CHARACTERS)
        pool = converted([path], _batches, path, prefix, _images)
    check_labels(path.name, pool.labels, len(classes))
    return dataclasses.replace(pool, classes=classes)


def _file(folder: str, stem: str) -> Path:
    packed = f"{stem}.sqlite.lzma"
    return find(folder, f"{stem}.sqlite", packed) or fetch(folder, packed)


def _batches(path: Path, prefix: str, decode: Callable[..., Batch]) -> Iterator[Batch]:
    splits, found = (f"{prefix}train", f"{prefix}test"), 0
    with _unpacked(path) as uri, contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        if database.execute("SELECT 1 FROM sqlite_master WHERE type = 'view'").fetchone():
            raise ValueError("it has a view, which might never end")
        count = "SELECT split_name, TOTAL(num_examples) FROM client_metadata GROUP BY 1"
        sizes = dict(database.execute(count))
        if not sizes.get(splits[0]):
            raise UsageError(f"{path.name} has no split {splits[0]!r}. Its splits: {list(sizes)}.")
        listed = int(sum(sizes.get(split, 0) for split in splits))
        check_size(path.name, [listed])
        # The + keeps sqlite off its index: one pass in file order is faster.
        rows = database.execute(
            "SELECT serialized_example_proto, client_id, split_name = ?2 FROM examples "
            "WHERE +split_name IN (?1, ?2) AND client_id NOT NULL ORDER BY rowid",
            splits,
        )
        with tqdm(desc=f"Converting {path.name}", total=listed, delay=2, leave=False) as bar:
            while batch := rows.fetchmany(500):
                yield decode(*zip(*batch, strict=True))
                found += len(batch)
                bar.update(len(batch))
    if found != listed:
        raise ValueError(f"it lists {listed:,} examples but holds {found:,} that have a client")


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[str]:
    """The address at which sqlite may read the database, but not write it."""
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        plain = Path(scratch, "unpacked") if path.suffix.lower() in _PACKED else path
        if plain != path:
            with lzma.open(path) as packed, plain.open("wb") as file:
                page, pages = struct.unpack_from(">16xH10xI", packed.peek())
                size = pages * (2**16 if page == 1 else page)
                files.check_limit(path, "bytes", size, _MAX_BYTES)
                while file.write(packed.read(2**20)):
                    files.check_limit(path, "bytes", file.tell(), size)
        yield f"{plain.resolve().as_uri()}?mode=ro"


def _images(records: Sequence[bytes], clients: Sequence[str], is_test: Sequence[bool]) -> Batch:
    examples = [_features(record) for record in records]
    if {(len(each[b"pixels"]), len(each[b"label"])) for each in examples} != {(4 * 784, 1)}:
        raise ValueError("a record does not have 784 pixels and a label from 0 to 61")
    pixels = np.frombuffer(b"".join(each[b"pixels"] for each in examples), "<f4")
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise ValueError("it has pixels outside 0 to 1")
    labels = np.array([each[b"label"][0] for each in examples])
    return 1 - pixels.reshape(-1, 28, 28), labels, clients, is_test  # TFF's background is 1


def _speeches(records: Sequence[bytes], roles: Sequence[str], is_test: Sequence[bool]) -> Batch:
    texts = [_features(record)[b"snippets"].translate(_TOKEN_OF_BYTE) for record in records]
    texts = [bytes([_START, *text, _END]) + bytes(-(len(text) + 2) % _ROW) for text in texts]
    tokens = np.frombuffer(b"".join(texts), np.uint8).reshape(-1, _ROW)
    of_rows = [np.repeat(each, [len(t) // _ROW for t in texts]) for each in (roles, is_test)]
    return tokens[:, :-1].astype(np.float32), tokens[:, 1:], *(each.tolist() for each in of_rows)


def _features(record: bytes) -> dict[bytes, bytes]:
    """The packed values of a `tf.train.Example`, by name. TensorFlow takes seconds to import."""
    features = {}
    for name, feature in map(_fields, _fields(*_fields(record))):
        (features[name],) = _fields(*_fields(feature))
    return features


def _fields(message: bytes) -> list[bytes]:
    """The fields of a protocol buffer. Each is a tag, a length in base 128, and that many bytes."""
    fields, at = [], 0
    while at < len(message):
        length = shift = 0
        while message[at := at + 1] >= 128:
            length, shift = length | (message[at] - 128) << shift, shift + 7
        length |= message[at] << shift
        fields.append(message[at + 1 : (at := at + 1 + length)])
    return fields


SETS: tuple = (emnist, femnist, shakespeare)
