"""The hardware, and the rate that its large matrix products reach."""

import importlib.metadata
import platform
import re
import timeit
from pathlib import Path

import numpy as np
import psutil

from benchmarks.task import CORES

_SIDE = 2048


def matmul_rate(repeats: int) -> float:
    """Float32 operations a second on all cores, at best."""
    square = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32)
    return 2 * _SIDE**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=repeats))


def describe(rate: float) -> dict[str, object]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": name[1] if name else platform.machine(),
        "cores": CORES,
        "memory, GiB": round(psutil.virtual_memory().total / 2**30),
        "large matmul, GFLOP/s": rate / 1e9,
        "load at start": psutil.getloadavg()[0],
        "Python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("tensorflow", "numpy")},
    }
