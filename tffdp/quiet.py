"""Muting what TensorFlow prints whatever its log level."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def stderr_muted() -> Iterator[None]:
    original, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    os.close(nowhere)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def load_keras() -> Any:
    """Call it before any import that needs Keras: TensorFlow logs before it reads its level."""
    with stderr_muted():
        return importlib.import_module("keras")
