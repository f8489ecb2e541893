"""Converts a file that is slow to read, once, to arrays that are mapped into memory."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from tffdp.data.named.downloads import cache_folder
from tffdp.data.pool import Pool, check_size
from tffdp.errors import UsageError

# Some examples: float32 features, labels, each one's client, and whether each is for testing.
Batch = tuple[np.ndarray, np.ndarray, Sequence[str], Sequence[bool]]
Read = Callable[..., Iterable[Batch]]


def converted(sources: Sequence[Path], read: Read, *arguments: object) -> Pool:
    """The examples of `read(*arguments)`, from the cache if `sources` are unchanged.

    The pool's classes are left for the caller to name.
    """
    import joblib  # here, so that `import tffdp` stays quick

    stamp = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    try:
        memory = joblib.Memory(cache_folder() / "arrays", mmap_mode="r", verbose=0)
        pool = memory.cache(_gathered)(read, arguments, stamp)
    except (OSError, KeyError) as error:  # joblib's KeyError: the result could not be stored
        raise UsageError(
            f"Cannot write to {cache_folder()}: {error}. Set TFFDP_CACHE to a folder with room."
        ) from None
    return dataclasses.replace(pool, labels=np.array(pool.labels), owners=np.array(pool.owners))


def _gathered(read: Read, arguments: tuple, stamp: object) -> Pool:
    """Features go through a file, since they may not fit in memory. `stamp` is the cache's key."""
    labels, clients, is_test, inexact = [], list[str](), list[bool](), {}
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for x, y, its_clients, its_tests in read(*arguments):
            if x.ndim == 3:  # images are kept as bytes, unless that changes one
                levels = x * np.float32(255)
                pixels = np.rint(levels).clip(0, 255).astype(np.uint8)
                changed = np.abs(levels - pixels).max(axis=(1, 2)) > 1e-4  # float32's rounding
                inexact |= {len(clients) + row: x[row] for row in np.flatnonzero(changed)}
                x = pixels
            file.write(x.tobytes())
            labels.append(y.astype(np.int32))
            clients += its_clients
            is_test += its_tests
            check_size("The source", shape := (len(clients), *x.shape[1:]))
        features: np.ndarray = np.memmap(file, x.dtype, "r", shape=shape)
    if inexact:  # the other images keep the very values that their bytes stand for
        features = features / np.float32(255)
        features[list(inexact)] = list(inexact.values())
    ids, owners = np.unique(clients, return_inverse=True)
    held = np.array(is_test, bool) if any(is_test) else None
    return Pool(features, np.concatenate(labels), (), is_test=held, owners=owners, ids=ids.tolist())
