"""Paths that users give, and writing files safely on any file system."""

import contextlib
import errno
import os
import tempfile
import tomllib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from tffdp.errors import UsageError

# How network drives say that they lack locks, or cannot be made to write at once.
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def typed_path(text: str | os.PathLike[str]) -> Path:
    """With ~ for the home folder."""
    if not isinstance(text, str | os.PathLike):
        raise UsageError(f"A path is needed here, not {text!r}.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on ~name.csv)


def read_toml(path: Path, most_bytes: int) -> dict[str, Any]:
    try:
        if path.stat().st_size > most_bytes:
            raise UsageError(f"{path} is over {most_bytes:,} bytes, the limit for such a file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f'{path} is not valid TOML: {error}. Write text in "straight quotes", numbers as 0.1, '
            "lists as [1, 2] and switches as true or false."
        ) from None


def check_writable(folder: Path) -> None:
    """Makes the folder, and finds out before any long work whether it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None


@contextlib.contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """Makes the folder, and explains a failure to write results in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot save to {folder}: {error}.") from error


@contextlib.contextmanager
def file_lock(file: Path, timeout: float = -1) -> Iterator[None]:
    """Holds a lock between processes. Where the file system has no locks, it warns and goes on."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(file, timeout=timeout))
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
                raise
            warnings.warn(
                f"The file system of {file.parent} has no locks. See to it yourself that only one "
                "process writes there.",
                stacklevel=1,
            )
        yield


def write_whole(path: Path, content: bytes, *, is_secret: bool = False) -> None:
    """Leaves the old content or the new, wherever the process dies.

    A secret's old content is moved aside and erased, so call `restore` before reading it.
    """
    partial = partial_path(path)
    try:
        partial.touch(0o600 if is_secret else 0o666)
        with partial.open("wb") as file:
            file.write(content)
            _flush(file)
        if is_secret and path.exists():
            _erase(_old_path(path))
            path.replace(_old_path(path))
        partial.replace(path)
    finally:
        _erase(partial)
    if is_secret:
        _erase(_old_path(path))


def restore(path: Path) -> None:
    """Puts a secret's old content back, if the process died between the old and the new."""
    if _old_path(path).exists() and not path.exists():
        _old_path(path).replace(path)


def delete(path: Path, *, is_secret: bool = False) -> None:
    """Deletes a file if it is there, and whatever `write_whole` has left of it."""
    _erase(partial_path(path))
    if is_secret:
        _erase(_old_path(path))
        _erase(path)
    elif path.exists():  # on a read-only disk, even unlinking what is not there fails
        path.unlink()


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _old_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _erase(path: Path) -> None:
    """Empties a file before deleting it, since Google Drive keeps deleted files in its bin."""
    if not path.exists():
        return
    if not path.is_symlink():  # what a link points to is not ours
        with path.open("wb") as file:
            _flush(file)
    path.unlink()


def _flush(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
