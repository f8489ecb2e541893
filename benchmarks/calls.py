"""Prints, as JSON, the milliseconds that some whole calls take: the work around the rounds.

It uses only public names, so that `regressions` can run it on any checkout's tffdp.
"""

import json
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import tffdp

_ROWS, _COLUMNS = 50_000, 20


def calls(folder: Path) -> dict[str, Callable[[], object]]:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(_ROWS, _COLUMNS)).round(3)).add_prefix("x")
    table["ward"] = random.choice(["north", "south", "east"], _ROWS)
    table["site"], table["label"] = random.integers(500, size=_ROWS), table.x0 > 0
    table.to_csv(folder / "table.csv", index=False)

    small = {"recipe": "thesis", "model": "linear", "cohort": 50, "noise": 1, "progress": False}
    grid = {"grid": {"client_lr": [0.01, 0.03, 0.1, 0.3, 1]}, "seeds": [0, 1], "rounds": 10}
    best = {"recipe": "best", "epsilon": 3, "seed": 0, "root": folder, "progress": False}
    plan = {"epsilon": 3, "cohort": 95, "schedule": "cosine"}

    def sweep() -> object:
        return tffdp.sweep("digits", out=folder / "sweep", **grid, **small)

    # Imports and the conversion of the data happen once, and are not timed.
    tffdp.load("mnist-writers")
    tffdp.compare(tffdp.train("digits", rounds=5, root=folder, **small)).save(folder / "first")
    return {
        "calibrate 1,000 rounds, rdp": lambda: tffdp.calibrate(3045, rounds=1000, **plan),
        "calibrate 100 rounds, pld": lambda: tffdp.calibrate(
            3045, rounds=100, accountant="pld", **plan
        ),
        "load a CSV file of 50,000 rows": lambda: tffdp.load(
            folder / "table.csv", client_column="site"
        ),
        "load mnist-writers": lambda: tffdp.load("mnist-writers"),
        "best on digits": lambda: tffdp.train("digits", **best),
        "best on mnist-writers": lambda: tffdp.train("mnist-writers", **best),
        "a sweep of 10 cells": sweep,
        "that sweep again": sweep,
        "compare it, and save the plots": lambda: tffdp.compare(folder / "sweep").save(
            folder / "plots"
        ),
    }


def milliseconds(call: Callable[[], object]) -> float:
    started = time.monotonic()
    call()
    return 1e3 * (time.monotonic() - started)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({name: milliseconds(call) for name, call in calls(Path(scratch)).items()}))
