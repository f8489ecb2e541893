"""Paths that users give, and writing files safely on any file system."""

import contextlib
import errno
import hashlib
import os
import tempfile
import tomllib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from tffdp.errors import UsageError

WRITTEN = ".tffdp-files"  # in a folder of results: the digest and name of each file that is ours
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


def check_free(folder: Path, names: Iterable[str]) -> None:
    """Refuses to go on if a file of one of these names is not the one that the kit left there."""
    known = _listed(folder)
    for name in names:
        file = folder / name
        is_ours = file.is_file() and _entry(name, file.read_bytes()) in known
        if file.is_symlink() or (file.exists() and not is_ours):
            raise UsageError(
                f"{file} was not written by tffdp, or has been changed since, so it is not "
                "replaced. Move it, or choose another folder."
            )


def save_files(folder: Path, files: Mapping[str, bytes | str]) -> list[Path]:
    """Writes results, and replaces only earlier ones. Nothing is written if a name is taken."""
    contents = {name: c.encode() if isinstance(c, str) else c for name, c in files.items()}
    try:
        check_free(folder, contents)
        folder.mkdir(parents=True, exist_ok=True)
        claim(folder, contents)  # first, so that a crash leaves no file that is not listed
        for name, content in contents.items():
            write_whole(folder / name, content)
    except OSError as error:
        raise UsageError(f"Cannot save to {folder}: {error}.") from error
    return [folder / name for name in contents]


def claim(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Lists files of these names and contents as the kit's."""
    entries = _listed(folder) | {_entry(name, content) for name, content in contents.items()}
    write_whole(folder / WRITTEN, "".join(f"{entry}\n" for entry in sorted(entries)).encode())


def _listed(folder: Path) -> set[str]:
    file = folder / WRITTEN
    return set(file.read_text("utf-8").splitlines()) if file.is_file() else set()


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:16]} {name}"


def write_whole(path: Path, content: bytes, *, is_secret: bool = False) -> None:
    """Leaves the old content or the new, wherever the process dies.

    A secret's old content is moved aside and erased, so call `restore` before reading it.
    """
    partial = partial_path(path)
    try:
        partial.unlink(missing_ok=True)  # it may be a link
        partial.touch(0o600 if is_secret else 0o666, exist_ok=False)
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
    if not path.is_symlink() and path.stat().st_nlink == 1:  # a backup may share its content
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
