"""Muting what TensorFlow prints whatever its log level."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def stderr_muted() -> Iterator[None]:
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@functools.cache
def load_keras() -> None:
    """Call it before any import that needs Keras: TensorFlow logs before it reads its level."""
    with stderr_muted():
        importlib.import_module("keras")
