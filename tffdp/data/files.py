"""Finds a data set's files, here or by download, and says why one cannot be read."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from tffdp.data import downloading
from tffdp.data.spreadsheet import inner_path
from tffdp.errors import UsageError
from tffdp.paths import typed_path

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"
# Where each folder's files are published.
URLS = {
    "acute_inflammations": f"{_UCI}acute/",
    "cifar10": "https://www.cs.toronto.edu/~kriz/",
    "emnist": "https://storage.googleapis.com/tff-datasets-public/",
    "emnist-balanced": "https://biometrics.nist.gov/cs_links/EMNIST/",
    "fashion-mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    "heart_disease": f"{_UCI}heart-disease/",
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "parkinsons": f"{_UCI}parkinsons/telemonitoring/",
    "qmnist": "https://raw.githubusercontent.com/facebookresearch/qmnist/master/",
    "shakespeare": "https://storage.googleapis.com/tff-datasets-public/",
}
SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's packages put theirs
_MAX_BYTES = 2_000_000_000


class DataUnavailable(UsageError):
    """A data set's file is not on this machine and could not be downloaded."""


def cache_folder() -> Path:
    return typed_path(os.environ.get("TFFDP_CACHE") or platformdirs.user_cache_dir("tffdp"))


def find(folder: str, *names: str, also: Iterable[Path] = ()) -> Path | None:
    """The first file on this machine with one of the names. `also` is tried after $TFFDP_DATA."""

    def under(*roots: Path) -> Iterator[Path]:
        return (root / folder / name for root in roots for name in names)

    for paths in (under(*_data_folders()), also, under(SYSTEM_FOLDER, cache_folder())):
        for path in paths:
            if os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a closed folder)
                # The first release could leave a sign-in page in the cache.
                is_stale = path.is_relative_to(cache_folder()) and downloading.is_web_page(path)
                return None if is_stale else path
    return None


def fetch(folder: str, name: str) -> Path:
    """The file, downloaded to the cache if it is nowhere else."""
    if path := find(folder, name):
        return path
    url, path = URLS[folder] + name, cache_folder() / folder / name
    try:
        downloading.download(url, path)
    except (downloading.Failed, OSError) as error:
        reason = f"{path.parent}: {error.strerror}" if isinstance(error, OSError) else error
        places = " or ".join(str(root / folder) for root in (*_data_folders(), cache_folder()))
        raise DataUnavailable(
            f"{name} is not on this machine, and downloading it failed ({reason}). Get it from "
            f"{url} and put it in {places}. The data set 'digits' needs no download."
        ) from None
    return path


def matching(folder: Path, pattern: str) -> list[Path]:
    """A sorted `glob` that does not take an unreadable folder for an empty one."""
    with accessing(folder):
        paths = folder.iterdir() if folder.is_dir() else ()
        return sorted(path for path in paths if path.match(pattern))


def visible_in(folder: Path) -> list[Path]:
    """Without hidden files, editors' lock files, and what Windows and macOS leave behind."""
    litter = ("Thumbs.db", "desktop.ini", "__MACOSX")
    return [path for path in matching(folder, "[!.~]*") if path.name not in litter]


def table_suffix(path: Path) -> str | None:
    """Such as ".csv", also for a.CSV.gz. None if the file is not a table."""
    suffix = inner_path(path).suffix.lower()
    if suffix in TEXT_SUFFIXES or path.suffix.lower() in (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES):
        return suffix
    return None


def tables_in(folder: Path) -> list[Path]:
    """A .txt is taken for a note, unless there are several and nothing else."""
    suffixes = {path: table_suffix(path) for path in visible_in(folder)}
    tables = [path for path in suffixes if suffixes[path] not in (None, ".txt")]
    notes = [path for path in suffixes if suffixes[path] == ".txt"]
    only_text = len(notes) == len(suffixes) > 1
    return notes if only_text else tables


def check_bytes(path: Path, count: int, most: int = _MAX_BYTES) -> None:
    if count > most:
        raise UsageError(f"{path} holds {count:,} bytes, and the limit is {most:,}.")


@contextlib.contextmanager
def accessing(path: Path) -> Iterator[None]:
    """Reports what the system refuses: a missing file, a permission, a full disk, more memory."""
    try:
        yield
    except MemoryError:
        raise UsageError(f"{path} needs more memory than there is, or is damaged.") from None
    except OSError as error:
        raise UsageError(f"Cannot load {path}: {error.strerror}.") from None


@contextlib.contextmanager
def reading(path: Path, kind: str, most_bytes: int = _MAX_BYTES) -> Iterator[None]:
    """Turns the many ways in which a damaged file fails into one message."""
    with accessing(path):
        check_bytes(path, path.stat().st_size, most_bytes)
        try:
            yield
        except Exception as error:  # zipfile and NumPy alone raise a dozen types on bad bytes
            if isinstance(error, UsageError | MemoryError) or getattr(error, "errno", None):
                raise
            raise UsageError(
                f"{path} is damaged, cut short or not {kind} ({error}). Delete or replace it."
            ) from None


def _data_folders() -> list[Path]:
    folder = os.environ.get("TFFDP_DATA")
    return [typed_path(folder)] if folder else []
