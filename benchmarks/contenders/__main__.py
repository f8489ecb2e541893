"""A contender's process: `python -m benchmarks.contenders MODULE FOLDER`."""

import importlib
import pickle
import sys
from pathlib import Path

contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}")
folder = Path(sys.argv[2])
traces = [contender.run(task) for task in pickle.loads((folder / "tasks").read_bytes())]
(folder / "traces").write_bytes(pickle.dumps(traces))
