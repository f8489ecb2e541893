"""CIFAR-10, in its binary format: a label byte, then the red, green and blue planes."""

import dataclasses
import tarfile
from pathlib import Path

import numpy as np

from tffdp.data import files
from tffdp.data.pool import Pool, check_labels, check_size

_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_RECORD = np.dtype([("label", "u1"), ("planes", "u1", (3, 32, 32))])
_KIND = "in CIFAR-10's binary format"


def cifar10() -> Pool:
    found = [files.find("cifar10", name, f"cifar-10-batches-bin/{name}") for name in _BATCHES]
    if all(found):
        batches = [_from_file(path) for path in found if path]
    else:
        batches = _from_archive(files.fetch("cifar10", "cifar-10-binary.tar.gz"))
    is_test = np.repeat([False] * 5 + [True], [len(batch) for batch in batches])
    pool = dataclasses.replace(_pool("cifar10", np.concatenate(batches)), is_test=is_test)
    return pool.expecting("CIFAR-10", train=50_000, test=10_000)


def read_sample(path: Path) -> Pool:
    records = _from_file(path)
    return _pool(path.name, records).noting(
        f"This is a sample of {len(records):,} images in CIFAR-10's format, not CIFAR-10."
    )


def _from_file(path: Path) -> np.ndarray:
    with files.reading(path, _KIND):
        check_size(path.name, path.stat().st_size)
        return _records(path.read_bytes())


def _from_archive(path: Path) -> list[np.ndarray]:
    batches = {}
    with files.reading(path, _KIND), tarfile.open(path, "r|gz") as archive:
        for member in archive:
            check_size(path.name, member.offset_data + member.size)
            name = Path(member.name).name
            if name in _BATCHES and member.isfile() and (file := archive.extractfile(member)):
                batches[name] = _records(file.read())
        if len(batches) < len(_BATCHES):
            raise ValueError(f"it has {len(batches)} of the six batches")
    return [batches[name] for name in _BATCHES]


def _records(content: bytes) -> np.ndarray:
    if not content or len(content) % _RECORD.itemsize:
        raise ValueError(f"it does not consist of {_RECORD.itemsize}-byte records")
    return np.frombuffer(content, _RECORD)


def _pool(name: str, records: np.ndarray) -> Pool:
    check_labels(name, records["label"], len(_CLASSES))
    images = np.ascontiguousarray(records["planes"].transpose(0, 2, 3, 1))
    return Pool(images, records["label"].copy(), _CLASSES, default_clients=100)
