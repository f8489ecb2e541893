"""Users' own examples as arrays: in memory or in an .npz file."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tffdp.data import files, fitting, labels
from tffdp.data.columns import text_of
from tffdp.data.pool import Pool, check_client_names, check_size, is_image, numbered
from tffdp.errors import UsageError, listing
from tffdp.paths import typed_path

_FORMS = "Give (x, y), (x, y, client_ids), or a list or dict of each client's (x, y)"
_MOST_NPZ_BYTES = 8_000_000_000

_Part = tuple[np.ndarray, np.ndarray, np.ndarray]  # x, y, and ids that are blank without clients


def read(source: Any, *, test: Any = None, schema: Any = None, task: str | None = None) -> Pool:
    training, testing = _parts(source)
    if test is not None and testing:
        raise UsageError("test does not apply: the file has x_test and y_test. Leave it out.")
    parts = training + (testing if test is None else _parts(test)[0])
    kinds = sorted({f"x {x.dtype} {x.shape[1:]}, y {y.dtype} {y.shape[1:]}" for x, y, _ in parts})
    if len(kinds) > 1:
        raise UsageError(f"Inputs and labels must all be of one kind, not {listing(kinds)}.")
    check_size("The data", (sum(len(x) for x, _, _ in parts), *parts[0][0].shape[1:]))
    x, y, row_ids = map(np.concatenate, zip(*parts, strict=True))  # copies, safe from later edits
    count = sum(len(part[0]) for part in training)
    owners, ids = numbered(row_ids, sort=not isinstance(source, list | Mapping))
    return dataclasses.replace(
        labels.of_arrays(x, y, schema, task),
        is_test=np.arange(len(y)) >= count if len(y) > count else None,
        owners=owners if row_ids[0] else None,
        ids=ids,
        default_clients=min(100, max(1, count // 10)),
        is_users_own=True,
    )


def _parts(source: object) -> tuple[list[_Part], list[_Part]]:
    """The training parts of a source, and its test parts if it has any."""
    if isinstance(source, str | os.PathLike):
        return _npz(typed_path(source))
    if isinstance(source, tuple) and len(source) in (2, 3) and not isinstance(source[0], tuple):
        return [_checked("The data", *source)], []
    clients = dict(enumerate(source)) if isinstance(source, list) else source
    pairs = clients.values() if isinstance(clients, Mapping) else ()
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        kind = type(source).__name__
        raise UsageError(f"Cannot load this {kind}. {_FORMS}, and a test set apart as test=test.")
    check_client_names([str(client) for client in clients])
    parts = {str(id_): _checked(f"Client {id_!r}", *pair) for id_, pair in clients.items()}
    return [(x, y, blanks + id_) for id_, (x, y, blanks) in parts.items()], []


def _npz(path: Path) -> tuple[list[_Part], list[_Part]]:
    with files.reading(path, "an .npz of plain arrays", _MOST_NPZ_BYTES), np.load(path) as archive:
        size = sum(entry.file_size for entry in archive.zip.infolist())
        files.check_limit(path, "bytes when unpacked", size, _MOST_NPZ_BYTES)
        arrays = {name.lower().removesuffix("_train"): archive[name] for name in archive}
    if arrays.keys() - {"client_ids"} not in ({"x", "y"}, {"x", "y", "x_test", "y_test"}):
        needs = "It needs x and y, and may have client_ids, and x_test with y_test"
        raise UsageError(f"{path.name} holds {listing([*arrays]) or 'nothing'}. {needs}.")
    x, y, ids, *test = map(arrays.get, ("x", "y", "client_ids", "x_test", "y_test"))
    testing = [_checked(f"{path.name}'s test set", *test)] if "x_test" in arrays else []
    return [_checked(path.name, x, y, ids)], testing


def _checked(name: str, x: Any, y: Any, ids: Any = None) -> _Part:
    x, y = _dense(f"{name}: x", x), _dense(f"{name}: y", y)
    if not x.size or len(x) != len(y):
        raise UsageError(f"{name} has {len(x):,} inputs and {len(y):,} labels.")
    x = x if x.dtype == np.uint8 and is_image(x) else _as_float32(name, x)  # only pixels are scaled
    y = y.ravel() if y.size == len(y) else y
    is_number = y.dtype.kind in "biuf" and np.isfinite(y).all()
    y = y.astype(float if y.ndim == 1 else np.float32) if is_number else _texts(f"{name}: y", y)
    if ids is None:
        return x, y, np.full(len(y), "", object)
    ids = _dense(f"{name}: client_ids", ids)
    if ids.shape != (len(y),) or (ids.dtype.kind == "f" and (ids % 1 > 0).any()):
        raise UsageError(f"{name}: client_ids must be a text or a whole number a row, not weights.")
    return x, y, _texts(f"{name}: client_ids", ids)


def _dense(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asanyarray(values)
    except (TypeError, ValueError):  # rows of different lengths
        array = np.array(None)
    # NumPy sees a sparse matrix or a generator as one object.
    if not array.ndim or array.dtype.kind == "c" or np.ma.is_masked(array):
        raise UsageError(f"{name} must be a dense array, with no complex or masked values.")
    return array


def _as_float32(name: str, x: np.ndarray) -> np.ndarray:
    x = x[:, None] if x.ndim == 1 else x
    try:
        with np.errstate(over="ignore"):
            narrow = np.asarray(x.astype(str) if x.dtype.kind in "mM" else x, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{name}: x must be an array of numbers ({error}).") from None
    if not (is_finite := np.isfinite(narrow).reshape(len(x), -1).all(axis=1)).all():
        raise UsageError(f"{name}: row {is_finite.argmin()} of x holds NaN, infinity or over 3e38.")
    # From 2**24 on, float32 skips whole numbers.
    for place in np.flatnonzero(np.abs(narrow[0]) >= 2**24) if x.ndim == 2 else ():
        if origin := fitting.round_origin(x[:, place].astype(float)):
            raise UsageError(f"{name}: float32 would merge column {place} of x. Subtract {origin}.")
    return narrow


def _texts(name: str, values: np.ndarray) -> np.ndarray:
    texts = np.array(list(map(text_of, values.ravel())), object).reshape(values.shape)
    is_bad = ~np.isfinite(values) if values.dtype.kind == "f" else texts == ""
    if is_bad.any():
        raise UsageError(f"{name} is blank, NaN or infinite in row {np.argwhere(is_bad)[0, 0]}.")
    return texts
