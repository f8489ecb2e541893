"""Finds a data set's files, and says why one cannot be read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tffdp.data.spreadsheet import inner_path
from tffdp.errors import UsageError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")

_MAX_BYTES = 2_000_000_000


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
