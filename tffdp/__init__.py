"""Differentially private federated learning on TensorFlow Federated.

>>> data = tffdp.load("digits")
>>> plan = tffdp.calibrate(data, epsilon=3, rounds=100, schedule="cosine")
>>> run = tffdp.train(data, plan, out="runs/cosine")
>>> tffdp.compare("runs").plot()
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tffdp.algorithms import Algorithm
from tffdp.data import DataUnavailable, FederatedData, load
from tffdp.errors import TrainingWarning, UsageError
from tffdp.privacy.calibration import calibrate
from tffdp.privacy.plan import Plan
from tffdp.privacy.samplers import cohorts
from tffdp.privacy.schedules import SCHEDULES as _SCHEDULES
from tffdp.runs.log import CsvLogger
from tffdp.runs.run import Run, load_run
from tffdp.training.train import train

if TYPE_CHECKING:
    from tffdp.analysis import Comparison, compare
    from tffdp.tff_engine.adapters import tff_datasets, tff_model  # noqa: F401
    from tffdp.tff_engine.aggregator import aggregator  # noqa: F401
    from tffdp.tff_engine.fed_avg import tff_fed_avg  # noqa: F401
    from tffdp.tff_runtime.worker import stop_tff_worker, tff  # noqa: F401
    from tffdp.tools.attack import attack
    from tffdp.tools.auditing import Audit, audit
    from tffdp.tools.explanations import Explanation, explain
    from tffdp.tools.reports import Report, report
    from tffdp.tools.studies import reproduce
    from tffdp.tools.sweeps import Sweep, sweep

# TensorFlow, JAX and gRPC read these when they load, which is later.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# So that a run takes only the GPU memory that it needs, and none if it stays on the CPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__version__ = "0.1.0"
SCHEDULES = tuple(_SCHEDULES)

# The names that need TFF are not in __all__, so that `import *` works without it.
__all__ = [
    "SCHEDULES",
    "Algorithm",
    "Audit",
    "Comparison",
    "CsvLogger",
    "DataUnavailable",
    "Explanation",
    "FederatedData",
    "Plan",
    "Report",
    "Run",
    "Sweep",
    "TrainingWarning",
    "UsageError",
    "attack",
    "audit",
    "calibrate",
    "cohorts",
    "compare",
    "explain",
    "load",
    "load_run",
    "report",
    "reproduce",
    "sweep",
    "train",
]

# Imported on first use, since matplotlib takes a second to load and TFF takes fifteen.
_LAZY = {
    "Comparison": "analysis",
    "compare": "analysis",
    "attack": "tools.attack",
    "Audit": "tools.auditing",
    "audit": "tools.auditing",
    "Explanation": "tools.explanations",
    "explain": "tools.explanations",
    "Report": "tools.reports",
    "report": "tools.reports",
    "reproduce": "tools.studies",
    "Sweep": "tools.sweeps",
    "sweep": "tools.sweeps",
    "aggregator": "tff_engine.aggregator",
    "stop_tff_worker": "tff_runtime.worker",
    "tff": "tff_runtime.worker",
    "tff_datasets": "tff_engine.adapters",
    "tff_fed_avg": "tff_engine.fed_avg",
    "tff_model": "tff_engine.adapters",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tffdp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tffdp.{_LAZY[name]}"), name)
