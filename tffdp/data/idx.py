"""MNIST and its relatives, which are published as gzipped idx files."""

import contextlib
import dataclasses
import gzip
import math
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from tffdp.data import files
from tffdp.data.pool import CHARACTERS, DIGITS, Pool, check_labels, check_size
from tffdp.errors import UsageError

_EMNIST_WRITERS = 3383  # the same population gives the same cohort, noise and ε
_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_TYPES: dict[int, np.dtype] = {0x08: np.dtype("u1"), 0x0C: np.dtype(">i4")}


def mnist() -> Pool:
    return _pool("mnist", ("train", "t10k"), DIGITS).expecting("MNIST", train=60_000, test=10_000)


def mnist_writers() -> Pool:
    """MNIST by writer, as QMNIST traced them. No writer of a test digit is among the clients."""
    pool = mnist()
    assert pool.is_test is not None
    traced = _array("qmnist", "qmnist-train-labels-idx2-int.gz", (8,))
    if not np.array_equal(traced[:, 0], pool.labels[~pool.is_test]):
        raise UsageError("The QMNIST labels do not match the MNIST files. Replace both.")
    writers, owners = np.unique(traced[:, 2], return_inverse=True)
    owners = np.concatenate([owners, np.full(pool.is_test.sum(), -1)])
    return dataclasses.replace(pool, owners=owners, ids=[f"{writer:04}" for writer in writers])


def fashion_mnist() -> Pool:
    pool = _pool("fashion-mnist", ("train", "t10k"), tuple(_CLOTHES.split(",")))
    return pool.expecting("Fashion-MNIST", train=60_000, test=10_000)


def emnist_balanced() -> Pool:
    classes = (*CHARACTERS[:36], *"abdefghnqrt")  # other small letters count as their capitals
    pool = _pool("emnist-balanced", ("emnist-balanced-train", "emnist-balanced-test"), classes)
    upright = np.ascontiguousarray(pool.features.transpose(0, 2, 1))  # NIST stores them transposed
    pool = dataclasses.replace(pool, features=upright)
    return pool.expecting("EMNIST-Balanced", train=112_800, test=18_800)


def _pool(folder: str, parts: tuple[str, str], classes: tuple[str, ...]) -> Pool:
    images = [_array(folder, f"{part}-images-idx3-ubyte.gz", (28, 28)) for part in parts]
    labels = [_array(folder, f"{part}-labels-idx1-ubyte.gz", ()) for part in parts]
    sizes = [len(part) for part in labels]
    if sizes != [len(part) for part in images]:
        raise UsageError(f"The {folder} files differ in their numbers of images and labels.")
    check_labels(folder, np.concatenate(labels), len(classes))
    return Pool(
        np.concatenate(images),
        np.concatenate(labels),
        classes,
        is_test=np.repeat([False, True], sizes),
        default_clients=_EMNIST_WRITERS,
    )


def _array(folder: str, name: str, item_shape: tuple[int, ...]) -> np.ndarray:
    with _open(folder, name) as packed, gzip.open(packed) as file:
        zeros, code, rank = np.frombuffer(file.read(4), ">u2,u1,u1", count=1)[0]
        shape = np.frombuffer(file.read(4 * int(rank)), ">u4").tolist()
        if zeros or code not in _TYPES or not shape or tuple(shape[1:]) != item_shape:
            raise ValueError("wrong header")
        check_size(name, math.prod(shape))
        # Asking for one byte more makes gzip reach the end, where it checks its sum.
        content = file.read(math.prod(shape) * _TYPES[code].itemsize + 1)
        return np.frombuffer(content, _TYPES[code]).reshape(shape)


@contextlib.contextmanager
def _open(folder: str, name: str) -> Iterator[IO[bytes]]:
    if folder == "emnist-balanced" and not files.find(folder, name):
        path = files.fetch(folder, "gzip.zip")  # NIST publishes all its splits in one archive
        with files.reading(path, "NIST's EMNIST archive"), zipfile.ZipFile(path) as archive:
            if f"gzip/{name}" not in archive.namelist():
                raise ValueError(f"it lacks {name}")
            yield archive.open(f"gzip/{name}")
    else:
        path = files.fetch(folder, name)
        with files.reading(path, "a gzipped idx file"), path.open("rb") as file:
            yield file
