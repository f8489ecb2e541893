"""A contender's process: `python -m benchmarks.contenders MODULE FOLDER`."""

import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path

try:
    contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}")
    folder = Path(sys.argv[2])
    traces = [contender.run(task) for task in pickle.loads((folder / "tasks").read_bytes())]
    (folder / "traces").write_bytes(pickle.dumps(traces))
except Exception:
    traceback.print_exc()
    os._exit(1)
os._exit(0)  # an orderly exit can hang, on TFF's worker or on a crashed Flower's server thread
