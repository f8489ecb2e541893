"""Each timed workload on this checkout and on another, in turns, to see what a change has cost."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import inputs, peers, process, scale, speed, startup
from benchmarks.report import Row, Table
from benchmarks.task import Task

_TURNS = 3
_MOST_ROUNDS = 6
_NOTE = (
    "The median of the turns, and their range. A row is marked if every turn of this checkout "
    "was worse than every turn of the other. With three turns, chance does that to one row in 20."
)


def compare(mnist: Path, other: Path, quick: bool) -> Table:
    tasks = _tasks(mnist)
    if quick:
        tasks = {name: replace(speed.shrunk(task), cohort=2) for name, task in tasks.items()}
    before, after = [], []
    for turn in range(1 if quick else _TURNS):
        order = [(other.resolve(), before), (process.ROOT, after)]
        for checkout, turns in reversed(order) if turn % 2 else order:  # against a steady drift
            turns.append(_figures(checkout, tasks))
    rows = [
        _row(name, [turn[name] for turn in before], [turn[name] for turn in after])
        for name in before[0]
    ]
    return Table("Beside another checkout", rows, (_NOTE,))


def _tasks(mnist: Path) -> dict[str, Task]:
    tasks = {
        name: replace(each.task, data=inputs.for_model(each.task.model, mnist))
        for name, each in speed.WORKLOADS.items()
    }
    tasks["lstm"] = replace(tasks["lstm"], cohort=2)  # a client takes about a second
    writers = inputs.writers(mnist.with_name("regression-writers"))
    tasks["writers"] = replace(tasks["mlp"], data=writers, sampler="poisson")
    tasks["population"] = replace(scale.SMALL_CLIENTS, data=mnist)
    tasks["tff-engine"] = replace(tasks["mlp"], mode="tff")
    return {name: replace(t, rounds=min(t.rounds, _MOST_ROUNDS)) for name, t in tasks.items()}


def _figures(checkout: Path, tasks: dict[str, Task]) -> dict[str, float]:
    figures = {}
    for engine in ("fast", "tff"):  # a process each, so that each has its own peak of memory
        own = {name: task for name, task in tasks.items() if (task.mode or "fast") == engine}
        outcome = process.run(peers.python("tffdp"), "kit", [*own.values()], checkout)
        for name, trace in zip(own, outcome.traces, strict=True):
            figures[f"{name}, ms a round"] = 1e3 * np.median(trace.seconds)
        figures[f"{engine} engine, peak MB"] = outcome.peak_memory() / 1e6
    figures["start-up, ms"] = 1e3 * startup.seconds_to_first_row(checkout)
    return figures | {f"{name}, ms": time for name, time in _whole_calls(checkout).items()}


def _whole_calls(checkout: Path) -> dict[str, float]:
    command = [sys.executable, "-P", Path(__file__).with_name("calls.py")]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise process.ContenderFailed(f"calls.py failed on {checkout}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _row(name: str, before: Sequence[float], after: Sequence[float]) -> Row:
    def spread(values: Sequence[float]) -> str:
        return f"{np.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"

    row = {"figure": name, "other": spread(before), "this": spread(after)}
    row["this / other"] = np.median(after) / np.median(before)
    return row | {"worse": "yes" if min(after) > max(before) else ""}
