"""Finds published files: in $TFFDP_DATA, on this system, in the cache, or by download."""

import contextlib
import lzma
import os
import sqlite3
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from tffdp.errors import UsageError

# Where each folder's files are published.
URLS = {
    "acute_inflammations": "https://archive.ics.uci.edu/ml/machine-learning-databases/acute/",
    "cifar10": "https://www.cs.toronto.edu/~kriz/",
    "emnist": "https://storage.googleapis.com/tff-datasets-public/",
    "emnist-balanced": "https://biometrics.nist.gov/cs_links/EMNIST/",
    "fashion-mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "qmnist": "https://raw.githubusercontent.com/facebookresearch/qmnist/master/",
}
# Only sums that have been checked against the files. The rest are checked by their structure.
CHECKSUMS = {
    "mnist/train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "mnist/train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "mnist/t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "mnist/t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
    "qmnist/qmnist-train-labels-idx2-int.gz": "md5:0058f8dd561b90ffdd0f734c6a30e5e4",
}
SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's packages put theirs
_TIMEOUT_SECONDS = (3, 20)  # to connect, and between bytes


class DataUnavailable(UsageError):
    """A data set's file is not on this machine and could not be downloaded."""


def cache_folder() -> Path:
    return Path(os.environ.get("TFFDP_CACHE") or platformdirs.user_cache_dir("tffdp")).expanduser()


def find(folder: str, *names: str, also: Iterable[Path] = ()) -> Path | None:
    """The first file on this machine with one of the names. `also` is tried after $TFFDP_DATA."""

    def under(*roots: Path) -> Iterator[Path]:
        return (root / folder / name for root in roots for name in names)

    for paths in (under(*_data_folders()), also, under(SYSTEM_FOLDER, cache_folder())):
        for path in paths:
            if path.is_file():
                return path
    return None


def fetch(folder: str, name: str) -> Path:
    """The file, downloaded to the cache if it is nowhere else."""
    if path := find(folder, name):
        return path
    import pooch

    url = URLS[folder] + name
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)
    pooch.get_logger().setLevel("WARNING")  # it would advise users to pin a checksum
    try:
        # pooch writes under another name, and renames the file only when it is whole.
        checksum = CHECKSUMS.get(f"{folder}/{name}")
        return Path(pooch.retrieve(url, checksum, name, cache_folder() / folder, None, downloader))
    except (OSError, ValueError) as error:
        reason = "wrong checksum" if "hash" in str(error) else type(error).__name__
        places = " or ".join(str(root / folder) for root in (*_data_folders(), cache_folder()))
        raise DataUnavailable(
            f"{name} is not on this machine, and downloading it failed ({reason}). Get it from "
            f"{url} and put it in {places}. The data set 'digits' needs no download."
        ) from None


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns the many ways in which a damaged file fails into one message."""
    archive_errors = (lzma.LZMAError, zlib.error, tarfile.TarError, zipfile.BadZipFile)
    try:
        yield
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, sqlite3.Error, *archive_errors) as error:
        if isinstance(error, OSError) and error.errno:  # the system's fault, not the file's
            raise UsageError(f"Cannot load {path}: {error.strerror}.") from None
        raise UsageError(
            f"{path} is damaged, cut short or not {kind} ({error}). Delete or replace it."
        ) from None


def _data_folders() -> list[Path]:
    folder = os.environ.get("TFFDP_DATA")
    return [Path(folder).expanduser()] if folder else []
