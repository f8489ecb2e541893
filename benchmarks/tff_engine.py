"""The tff engine's MLP round, beside the fast engine's and the peers'."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import peers, process, same_work
from benchmarks.report import Row, Table
from benchmarks.task import Task, Trace

_SAMPLERS = ("fixed", "poisson")
_TFF = "tff engine"
_FAST = "fast engine"


def compare(task: Task, against: Collection[str], scratch: Path) -> Table:
    """Raises `DifferentWork` if the times are not comparable."""
    probe = same_work.probe(task, scratch / "probe")
    timed = [replace(task, sampler=sampler) for sampler in _SAMPLERS]
    rows, reference = _time_engine(_FAST, "fast", timed, probe)

    tff_rows, update = _time_engine(_TFF, "tff", timed, probe)
    same_work.check_update(update, reference)
    rows += tff_rows

    for name in ("tff", "pfl"):
        if name in against:
            rows.append(_time_peer(name, task, probe, reference))

    means = {(row["contender"], row["cohorts"]): row["mean ms a round"] for row in rows}
    for row in rows:
        for engine in (_TFF, _FAST):
            row[f"x {engine}"] = row["mean ms a round"] / means[engine, row["cohorts"]]
    title = f"The tff engine: MLP 784-200-200-10, cohorts of {task.cohort}, adaptive clipping"
    note = (
        "Means leave out the first round, and include what TFF's worker spends on each new cohort "
        "size. CPU time and memory include the worker. A peer is shown in its fastest setting."
    )
    return Table(title, rows, (note,))


def _time_engine(
    title: str, engine: str, tasks: list[Task], probe: Task
) -> tuple[list[Row], np.ndarray]:
    """A row for each task, and the probe's update."""
    on_engine = [replace(each, mode=engine) for each in (*tasks, probe)]
    outcome = process.run(peers.python("tffdp"), "kit", on_engine)
    *traces, probed = outcome.traces
    rows = [_row(title, task, outcome, trace) for task, trace in zip(tasks, traces, strict=True)]
    return rows, probed.update


def _time_peer(name: str, task: Task, probe: Task, reference: np.ndarray) -> Row:
    peer, rows = peers.PEERS[name], []
    for setting, module in peer.modules.items():
        timed = replace(task, rounds=min(task.rounds, peer.most_rounds), setting=setting)
        outcome = process.run(peers.python(name), module, [timed, replace(probe, setting=setting)])
        trace, probed = outcome.traces
        same_work.check_counts(timed, trace)
        same_work.check_update(probed.update, reference)
        rows.append(_row(f"{peer.title}, {setting}", timed, outcome, trace))
    return min(rows, key=lambda row: row["mean ms a round"])


def _row(title: str, task: Task, outcome: process.Outcome, trace: Trace) -> Row:
    return {
        "contender": title,
        "cohorts": task.sampler,
        "rounds timed": len(trace.seconds),
        "mean ms a round": 1e3 * trace.seconds.mean(),
        "CPU ms": 1e3 * outcome.cpu_a_round(trace),
        "MB": outcome.memory(trace.stamps[0], trace.stamps[-1]) / 1e6,
    }
