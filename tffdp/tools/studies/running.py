"""What the studies share to get their data and to run their sweeps."""

import contextlib
import dataclasses
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tffdp
from tffdp.analysis.tables import as_csv
from tffdp.data.sources import DATABASE_SUFFIXES
from tffdp.tools.sweeps import Sweep, cells, grid
from tffdp.tools.sweeps.cells import Cell

Keywords = dict[str, Any]  # of `sweep`, or of `train` for one of its cases
Source = str | Path

NO_PRIVACY: Keywords = {"noise": 0, "clip": "none"}
_RUNS_FILE = "runs.csv"
_LONG_SCALES = ("main", "paper")
_AFFECT_SPEED = ("model", "unit", "engine", "batch_size", "client_momentum", "weight_decay")
_TRIAL_SIZES = (1, 3, 10, 30)  # the most clients in a timed round, and the most steps of each
_MIN_TRIAL_SECONDS = 0.5


def first_available(*sources: Source | None) -> Source | None:
    """The first source that is on this machine or can be downloaded."""
    for source in filter(None, sources):
        with contextlib.suppress(tffdp.DataUnavailable):
            tffdp.load(source)
            return source
    return None


def is_tff_database(source: Source) -> bool:
    return Path(source).suffix.lower() in DATABASE_SUFFIXES


def merge_clients(
    data: tffdp.FederatedData, groups: Sequence[Sequence[int]]
) -> tffdp.FederatedData:
    """Makes one training client of each group of clients. Clients in no group are left out."""
    rows = [np.concatenate([data.train.rows_of(client) for client in group]) for group in groups]
    train = dataclasses.replace(
        data.train,
        rows=np.concatenate(rows),
        offsets=np.cumsum([0, *map(len, rows)]),
        ids=tuple(f"group{index}" for index in range(len(groups))),
    )
    return dataclasses.replace(data, train=train, options={**data.options, "groups": len(groups)})


def run_all(out: Path, requests: Mapping[str, Keywords], scale: str) -> dict[str, Sweep]:
    """Checks every sweep, and then runs each into the folder under `out` that its key names."""
    check_all(out, requests, scale)
    return {name: run_one(out / name, request) for name, request in requests.items()}


def check_all(
    out: Path, requests: Mapping[str, Keywords], scale: str, *, drafts: Container[str] = ()
) -> None:
    """Refuses bad settings and folders that hold other runs. At a long scale, estimates the time.

    `drafts` names the requests whose learning rates are still to be tuned. Their folders cannot be
    compared with them yet.
    """
    left = []
    for name, request in requests.items():
        every = cells.cells_of(grid.expand(request), out / name)
        if name not in drafts:
            finished = cells.reloadable(every, overwrite=False)
            left += [cell for cell in every if cell not in finished]
        elif not (out / name / _RUNS_FILE).exists():
            left += every
    if left and scale in _LONG_SCALES:
        print(
            f"{len(left):,} runs are left: about {_in_words(_estimate_seconds(left))} of training "
            "on this machine, plus evaluation. You can interrupt them, and resume later with the "
            "same command.",
            file=sys.stderr,
            flush=True,
        )


def run_one(folder: Path, request: Keywords) -> Sweep:
    """Runs a sweep, and lists its runs in runs.csv, each with its ε."""
    with warnings.catch_warnings():  # δ is the paper's, and each run's statement has this warning
        warnings.filterwarnings("ignore", "δ = .* is not well below")
        warnings.filterwarnings("ignore", ".* to notice every edit")  # the code is the study's
        sweep = without_failures(tffdp.sweep(**request, out=folder))
    (sweep.path / _RUNS_FILE).write_text(as_csv(sweep.runs), encoding="utf-8")
    return sweep


def without_failures(sweep: Sweep) -> Sweep:
    """Raises if a cell failed, since a study reports on all of its runs or on none."""
    for name, error in sweep.failures.items():
        raise tffdp.UsageError(f"The run {sweep.path / name} failed: {error}")
    return sweep


def _estimate_seconds(left: Sequence[Cell]) -> float:
    """Times a few local steps of each kind, and multiplies by the steps that the cells take."""
    seconds_per_step: dict[object, float] = {}
    total = 0.0
    for cell in left:
        plan, record = cell.charge.plan, cell.record
        data = cell.data.pooled() if record["algorithm"] == "centralised" else cell.data
        batches = np.ceil(data.train.sizes / record["batch_size"])
        steps = np.mean(
            plan.local_steps or record["local_steps"] or record["local_epochs"] * batches
        )

        options = {name: record[name] for name in _AFFECT_SPEED}
        kind = (*options.values(), data.shape, record["data_options"].get("pca"))
        if kind not in seconds_per_step:
            seconds_per_step[kind] = _time_step(
                data, plan.cohort_sizes[0], math.ceil(steps), options
            )
        total += (
            seconds_per_step[kind] * float(steps) * sum(plan.cohort_sizes[: cell.charge.rounds])
        )
    return total


def _time_step(data: tffdp.FederatedData, cohort: int, steps: int, options: Keywords) -> float:
    """The seconds of one local step, from ever larger rounds until one is long enough to time."""
    for size in _TRIAL_SIZES:
        work = {"cohort": min(size, cohort), "local_steps": min(size, steps)}
        seconds = _time_second_round(data, options | work)
        if seconds > _MIN_TRIAL_SECONDS:
            break
    return seconds / math.prod(work.values())


class _TrialOver(Exception):
    """Ends a timed run before it scores or saves anything."""


def _time_second_round(data: tffdp.FederatedData, options: Keywords) -> float:
    """The first round would also include the time to start up."""
    ends = []

    def note_time(round_number: int, model: object) -> None:
        ends.append(time.perf_counter())
        if round_number == 2:
            raise _TrialOver

    options = options | {"noise": 1, "clip": 1, "sampler": "fixed", "rounds": 3, "eval_every": 3}
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(_TrialOver),
    ):
        tffdp.train(data, out=folder, callback=note_time, progress=False, **options)
    return ends[1] - ends[0]


def _in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return "a minute"
