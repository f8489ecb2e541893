"""Users' own examples as arrays: in memory or in an .npz file."""

import dataclasses
import math
import os
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tffdp.data import files, targets
from tffdp.data.pool import (
    CLASSES_CONDITION,
    MAX_CLASSES,
    Pool,
    check_classes,
    check_client_names,
    check_size,
    is_image,
    loses_digits,
    numbered,
)
from tffdp.data.schema import Bounds, Schema
from tffdp.errors import UsageError, listing
from tffdp.paths import typed_path

_FORMS = "(x, y), (x, y, client_ids), or a list or dict of each client's (x, y)"
TOKENS_HINT = 'For rows of token numbers, give task="next-token".'
_NPZ_KEYS = ("x", "y", "client_ids", "x_test", "y_test")
_MAX_TOKENS = 100_000
_MAX_NPZ_BYTES = 8_000_000_000


class _Part(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    ids: list[str] | None


def read(
    source: object, *, test: object = None, schema: Schema | None = None, task: str | None = None
) -> Pool:
    train_parts, test_parts = _parts(source)
    if test is not None:
        if test_parts:
            raise UsageError("test does not apply: the file has x_test and y_test. Leave it out.")
        test_parts, _ = _parts(test)
    pool = _pool(train_parts, test_parts, schema, task)
    return dataclasses.replace(pool, ids_follow_rows=not isinstance(source, list | Mapping))


def is_one_hot(labels: np.ndarray) -> np.ndarray:
    return ((labels == 1).sum(axis=-1) == 1) & ((labels == 0) | (labels == 1)).all(axis=-1)


def _parts(source: object) -> tuple[list[_Part], list[_Part]]:
    """The training parts of a source, and its test parts if it has any."""
    if isinstance(source, str | os.PathLike):
        return _npz(typed_path(source))
    if isinstance(source, tuple) and len(source) in (2, 3):
        if isinstance(source[0], tuple):
            raise UsageError("Give a training and a test set apart: load(train, test=test).")
        return [_checked("The data", *source)], []
    clients = dict(enumerate(source)) if isinstance(source, list) else source
    if not isinstance(clients, Mapping) or not clients:
        raise UsageError(f"Cannot load this {type(source).__name__}. Give arrays as {_FORMS}.")
    check_client_names("The dict", [str(client) for client in clients])
    parts = []
    for client, pair in clients.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"Client {client!r} is not an (x, y) pair. Give arrays as {_FORMS}.")
        part = _checked(f"Client {client!r}", *pair)
        parts.append(part._replace(ids=[str(client)] * len(part.y)))
    return parts, []


def _npz(path: Path) -> tuple[list[_Part], list[_Part]]:
    with files.reading(path, "an .npz of arrays", _MAX_NPZ_BYTES), zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        files.check_bytes(path, sum(entry.file_size for entry in entries), _MAX_NPZ_BYTES)
        names = [entry.filename.removesuffix(".npy") for entry in entries]
        keys = [name.lower().removesuffix("_train") for name in names]
        wanted = {"x", "y", *{"client_ids"}.intersection(keys)}
        if sorted(keys) not in (sorted(wanted), sorted({*wanted, "x_test", "y_test"})):
            raise UsageError(
                f"{path.name} holds {', '.join(names)[:200] or 'nothing'}. It needs x and y, and "
                "may have client_ids, and x_test with y_test."
            )
        arrays = {k: _npy(path, archive, entry) for k, entry in zip(keys, entries, strict=True)}
    x, y, ids, x_test, y_test = map(arrays.get, _NPZ_KEYS)
    test_parts = [] if x_test is None else [_checked(f"{path.name}'s test set", x_test, y_test)]
    return [_checked(path.name, x, y, ids)], test_parts


def _npy(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """Checks the header first, since NumPy takes whatever memory it asks for."""
    with archive.open(entry) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise UsageError(
                f"{path.name}: {entry.filename} holds pickled objects, which are never loaded. "
                "Save it with astype(float) or astype(str)."
            )
        check_size(path.name, shape)
        if math.prod(shape) * dtype.itemsize != entry.file_size - file.tell():
            raise ValueError(f"{entry.filename} is not of the size that its header gives")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _checked(name: str, x: Any, y: Any, ids: Any = None) -> _Part:
    x, y = _dense(f"{name}: x", x), _dense(f"{name}: y", y)
    if not x.size:
        raise UsageError(f"{name} has no examples.")
    if len(x) != len(y):
        raise UsageError(f"{name} has {len(x):,} inputs but {len(y):,} labels.")
    check_size(name, x.shape)
    if not (x.dtype == np.uint8 and is_image(x)):  # only pixels are scaled by 1/255
        try:
            if x.dtype.kind in "mM":
                raise TypeError("it holds times")
            with np.errstate(over="ignore"):
                _warn_of_lost_digits(name, x)
                x = x.astype(np.float32, copy=False)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{name}: x must be a dense array of numbers ({error}).") from None
    finite = np.isfinite(x).all(axis=tuple(range(1, x.ndim)))
    if not finite.all():
        raise UsageError(f"{name}: row {finite.argmin()} of x holds NaN, infinity or over 3e38.")
    if ids is not None:
        if (shape := _dense(f"{name}: client_ids", ids).shape) != (len(x),):
            raise UsageError(f"{name} has {len(x):,} rows but client ids of shape {shape}.")
        ids = _texts(f"{name}: client_ids", ids)
    if y.size == len(y):
        y = y.ravel()
    if y.dtype.kind not in "biuf":
        y = np.array(_texts(f"{name}: y", y.ravel())).reshape(y.shape)
    elif not (finite := np.isfinite(y).reshape(len(y), -1).all(axis=1)).all():
        raise UsageError(f"{name}: row {finite.argmin()} of y holds NaN or infinity.")
    return _Part(name, x[:, None] if x.ndim == 1 else x, y, ids)


def _warn_of_lost_digits(name: str, x: np.ndarray) -> None:
    if x.ndim > 2 or x.dtype.kind not in "iuf" or x.dtype == np.float32:
        return
    table = x.reshape(len(x), -1)
    large = np.flatnonzero(np.abs(table[0]) >= 2**24)  # from where float32 skips whole numbers
    if merged := [int(place) for place in large if loses_digits(table[:, place])]:
        warnings.warn(
            f"{name}: float32 cannot tell apart the values in these columns of x: "
            f"{listing(merged)}. Subtract a round number from them.",
            stacklevel=2,
        )


def _dense(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asanyarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be a dense array ({error}).") from None
    if not array.ndim:  # as NumPy sees a sparse matrix or a generator
        raise UsageError(f"{name} must be a dense array, not one {type(values).__name__}.")
    if array.dtype.kind == "c" or np.ma.is_masked(array):
        raise UsageError(f"{name} must hold no complex or masked values.")
    return array


def _texts(name: str, values: Any) -> list[str]:
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]
    for row, (value, text) in enumerate(zip(values, texts, strict=True)):
        if not text or (text in ("None", "nan", "NaT", "<NA>") and not isinstance(value, str)):
            raise UsageError(f"{name} is blank in row {row}.")
    return texts


def _pool(
    train_parts: list[_Part], test_parts: list[_Part], schema: Schema | None, task: str | None
) -> Pool:
    parts = train_parts + test_parts
    kinds = sorted({f"{part.x.dtype} {part.x.shape[1:]}" for part in parts})
    if len(kinds) > 1:
        raise UsageError(f"Inputs must all be of one kind, not {kinds[0]} and {kinds[1]}.")
    if len({part.y.dtype.kind == "U" for part in parts}) > 1:
        raise UsageError("Labels must be all text or all numbers.")
    check_size("The data", (sum(len(part.y) for part in parts), *parts[0].x.shape[1:]))
    name = parts[0].name if len(train_parts) == 1 else "The data"
    labelled = _labelled(name, parts, schema, task)
    count = sum(len(part.y) for part in train_parts)
    row_ids = (id_ for part in parts for id_ in part.ids or [""] * len(part.y))
    owners, ids = numbered(row_ids) if train_parts[0].ids else (None, [])
    if owners is not None and "" in ids:
        owners[owners == ids.index("")] = -1
    return dataclasses.replace(
        labelled,
        is_test=np.arange(len(labelled.labels)) >= count if test_parts else None,
        owners=owners,
        ids=ids,
        default_clients=min(100, max(1, count // 10)),
        pixels_as_given=True,
    )


def _labelled(name: str, parts: list[_Part], schema: Schema | None, task: str | None) -> Pool:
    """The examples, with the task and the classes that their labels stand for."""
    x = np.concatenate([part.x for part in parts])  # a copy: the caller's may change later
    if task == "next-token":
        return _tokens(x, parts, schema)
    if any(part.y.ndim > 1 for part in parts):
        return _one_hot(name, x, parts, schema, task)
    y = np.concatenate([part.y for part in parts])
    declared = schema.only_label() if schema else None
    if targets.choose_task("y", y, task, declared) == "regression":
        bounds = declared if isinstance(declared, Bounds) else None
        y = targets.quantities("y", y)
        y = bounds.clamp("y", y) if bounds else y
        return Pool(x, y, (), task="regression", label_bounds=bounds)
    if schema:
        labels = np.concatenate([schema.class_numbers(part.name, part.y) for part in parts])
        return Pool(x, labels, schema.only_classes().names)
    labels, classes = _find_classes(name, y, task)
    return Pool(x, labels.astype(np.int32), classes, conditions=(CLASSES_CONDITION,))


def _tokens(x: np.ndarray, parts: list[_Part], schema: Schema | None) -> Pool:
    """Rows of token numbers, with 0 as padding. A schema's label names the vocabulary."""
    vocabulary = schema.only_label() if schema else None
    if isinstance(vocabulary, Bounds):
        raise UsageError("List the vocabulary in the schema, as in {'label': range(90)}.")
    size = len(vocabulary.names) if vocabulary else _MAX_TOKENS
    for part in parts:
        if part.x.ndim != 2 or part.y.shape != part.x.shape or part.y.dtype.kind == "U":
            raise UsageError(
                f"{part.name}: for next-token, x and y must be token numbers of one shape, (rows, "
                f"length), not {part.x.shape} and {part.y.shape}. With one label a row, the task "
                "is classification."
            )
        for tokens in (part.x, part.y):
            if len(wrong := tokens[(tokens < 0) | (tokens >= size) | (tokens % 1 != 0)]):
                raise UsageError(
                    f"{part.name} has the token {wrong[0]:g}. Tokens are whole numbers from 0, "
                    f"which is padding, to {size - 1:,}."
                )
    y = np.concatenate([part.y for part in parts]).astype(np.int32)
    if not y.any():
        raise UsageError("Every label is 0, which stands for padding.")
    if vocabulary:
        return Pool(x, y, vocabulary.names, task="next-token")
    classes = tuple(map(str, range(int(max(x.max(), y.max())) + 1)))
    return Pool(x, y, classes, task="next-token", conditions=("the size of the vocabulary",))


def _one_hot(
    name: str, x: np.ndarray, parts: list[_Part], schema: Schema | None, task: str | None
) -> Pool:
    """A class for each column of the labels. Their number is part of the data's public shape."""
    for part in parts:
        if part.y.ndim > 1 and task == "regression":
            raise UsageError(f"{part.name}: regression takes one label a row, not {part.y.shape}.")
        if part.y.ndim > 2 or (part.y.ndim == 2 and not is_one_hot(part.y).all()):
            raise UsageError(
                f"{part.name}: y, of shape {part.y.shape}, must hold one label a row, or be "
                f"one-hot: a single 1 among zeros in each row. {TOKENS_HINT}"
            )
    if len({part.y.shape[1:] for part in parts}) > 1:
        raise UsageError("Labels must be all one-hot, and of one width, or else none of them.")
    width = parts[0].y.shape[1]
    check_classes(name, width)
    classes = schema.only_classes().names if schema else tuple(map(str, range(width)))
    if len(classes) != width:
        raise UsageError(
            f"{name} has one-hot labels of {width:,} classes; the schema lists {len(classes):,}."
        )
    labels = np.concatenate([part.y.argmax(axis=1) for part in parts])
    return Pool(x, labels.astype(np.int32), classes)


def _find_classes(name: str, y: np.ndarray, task: str | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's class number, and the classes. Labels from 0 up are their own class numbers."""
    distinct, places = np.unique(y, return_inverse=True)
    if y.dtype.kind != "U" and max(len(distinct), distinct[-1] + 1) > MAX_CLASSES:
        raise UsageError(
            f"{name} has labels from {distinct[0]:g} to {distinct[-1]:g}, and there are at most "
            f"{MAX_CLASSES:,} classes. {targets.REGRESSION_HINT}"
        )
    check_classes(name, len(distinct))
    if y.dtype.kind == "U":
        return places, tuple(distinct.tolist())
    has_warned = task is None and targets.warn_of_quantity("y", y.astype(float))
    if distinct[0] < 0:
        return places, tuple(str(int(label)) for label in distinct)
    count = int(distinct[-1]) + 1
    if (empty := np.setdiff1d(np.arange(count), distinct)).size and not has_warned:
        warnings.warn(
            f"Labels count from 0, so there are {count:,} classes, and these have no example: "
            f"{listing(empty.tolist())}. To leave them out, list the others in "
            "schema={'label': [...]}.",
            stacklevel=2,
        )
    return y, tuple(map(str, range(count)))
