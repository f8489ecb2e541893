"""Each hand-written NumPy path beside the compiled backend. It must be 1.5 times as fast."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import scale, speed
from benchmarks.report import Row, Table
from benchmarks.task import Task

_TURNS = 5


def compare(mnist: Path, quick: bool) -> Table:
    mlp = speed.WORKLOADS["mlp"].task
    cases = {
        "MLP, client level": (mlp, {}),
        "MLP, 2 local epochs": (mlp, {"local_epochs": 2}),
        "MLP, client momentum": (mlp, {"client_momentum": 0.9}),
        "logistic regression, small clients": (scale.SMALL_CLIENTS, {}),
        "cnn-small, client level": (speed.WORKLOADS["cnn-small"].task, {}),
        "mlp-512, example level, batch 32": (speed.WORKLOADS["example-32"].task, {}),
        "cnn, example level, batch 128": (speed.WORKLOADS["example-cnn"].task, {}),
    }
    rows = []
    for name, (task, options) in cases.items():
        task = dataclasses.replace(speed.shrunk(task) if quick else task, data=mnist)
        rows += [{"work": name} | row for row in _rows(task, options, 1 if quick else _TURNS)]
    note = "The clients' part of a round: the median of turns in one process."
    return Table("NumPy paths beside the compiled backend", rows, (note,))


def _rows(task: Task, options: dict[str, float], turns: int) -> Iterator[Row]:
    from benchmarks.contenders import kit  # it loads TensorFlow
    from tffdp.backends import compiled, stacked
    from tffdp.models.network import Network
    from tffdp.training.experiment import Experiment
    from tffdp.training.loop import Loop

    keywords = kit.options_of(task) | options | {"model": kit.model_of(task), "seed": 0}
    experiment = Experiment.of(kit.data_of(task), None, keywords)
    chosen = Loop(experiment, 0).job
    network = Network(chosen.network.model, chosen.network.objective, "cpu")
    other = dataclasses.replace(chosen, backend=compiled.sum_clients, network=network)
    state = chosen.first_state()

    def seconds(job: object) -> float:
        started = time.monotonic()
        job.backend(job, state, job.cohort(0))
        return time.monotonic() - started

    times = [[seconds(job) for job in (chosen, other)] for _ in range(1 + turns)]
    own, theirs = 1e3 * np.median(times[1:], axis=0)
    path = "stacked" if chosen.backend is stacked.sum_clients else "numpy"
    yield {"path": path, "ms": own, "compiled, ms": theirs, "times as fast": theirs / own}
