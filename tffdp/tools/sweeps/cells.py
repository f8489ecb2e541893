"""Checking a sweep's cells, finding the runs that they already have, and training one."""

import collections
import operator
import warnings
from pathlib import Path

import numpy as np

from tffdp import declarations
from tffdp.data import DataOptions, FederatedData, load
from tffdp.errors import TrainingWarning, UsageError, first_line
from tffdp.quiet import load_keras
from tffdp.runs import folder
from tffdp.runs.run import RECORD, Run, load_run
from tffdp.tools.sweeps.grid import Cell, Keywords
from tffdp.training.experiment import Experiment
from tffdp.training.train import earlier_run, run_experiment

Loaded = dict[str, FederatedData]
Outcome = tuple[str | None, dict[str, type[Warning]]]  # any error, and the warnings

_DATA_OPTIONS = [name for name in declarations.names(DataOptions) if name != "unit"]
# Equal for a cell and its run. This spares comparing each cell with each run.
_LIKENESS = operator.itemgetter("seed", "client_lr", "server_lr")


def check(cells: list[Cell], out: Path, *, overwrite: bool, resume: bool) -> list[Cell]:
    """Gives each cell its experiment, and returns those that have no finished run.

    Without `overwrite`, it refuses a folder that holds another run. Nothing is trained.
    """
    loaded: Loaded = {}
    unclaimed, left = collections.defaultdict(list), []
    for other in other_runs(cells, out):
        unclaimed[repr(_LIKENESS(other.record))].append(other)
    for cell in cells:
        try:
            data, rest = load_once(cell.keywords, loaded)
            cell.experiment = experiment = Experiment.of(data, rest.pop("plan", None), rest)
        except UsageError as error:
            raise type(error)(f"In {cell.row['name']}: {error}") from None
        # A new axis renames old cells. They keep their folders, or they would spend their ε again.
        # But with the user's own code, a new name may well stand for an edit.
        if not (experiment.has_own_code or (cell.path / RECORD).exists()):
            alike = unclaimed[repr(_LIKENESS(experiment.identity))]
            if same := [run for run in alike if not experiment.differences_from(run)]:
                cell.path = alike.pop(alike.index(same[0])).path
        try:
            run = earlier_run(experiment, cell.path, resume=resume)
        except UsageError:
            if not overwrite:
                raise
            run = None
        if run and run.record["stop_reason"]:
            folder.forget_secrets(cell.path)  # a crash at the very end may leave the key
        else:
            left.append(cell)
    return left


def load_once(keywords: Keywords, loaded: Loaded) -> tuple[FederatedData, Keywords]:
    """The data that the keywords ask for, and those of them that are left for `train`."""
    rest = {name: value for name, value in keywords.items() if value is not None}
    if (source := rest.pop("data", None)) is None:
        raise UsageError('A sweep needs data, as in data = "digits".')
    if isinstance(source, FederatedData):
        return source, rest
    options = {name: rest.pop(name) for name in _DATA_OPTIONS if name in rest}
    options["unit"] = rest.get("unit", getattr(rest.get("plan"), "unit", "client"))
    key = repr([(k, v if np.isscalar(v) else id(v)) for k, v in [("", source), *options.items()]])
    if key not in loaded:
        loaded[key] = load(source, **options)
    return loaded[key], rest


def other_runs(cells: list[Cell], out: Path) -> list[Run]:
    """The runs under `out` that are no cell's. A hidden folder is on its way from Ray."""
    paths = sorted({file.parent for file in out.rglob(RECORD)} - {cell.path for cell in cells})
    return [load_run(path) for path in paths if not path.name.startswith(".")]


def check_models(cells: list[Cell]) -> dict[Cell, bool]:
    """Builds each distinct model, which is the check that needs Keras. Says if a GPU would help."""
    load_keras()
    from tffdp.backends.devices import gains_by_gpu
    from tffdp.models.building import build

    keys = {c: (id(c.experiment.settings.model), id(c.experiment.data.test)) for c in cells}
    distinct = {key: cell.experiment for cell, key in keys.items()}
    gains = {k: gains_by_gpu(build(e.settings.model, e.data, 0)) for k, e in distinct.items()}
    return {cell: gains[key] for cell, key in keys.items()}


def train(experiment: Experiment, path: Path, overwrite: bool) -> Outcome:
    """An error is returned and not raised, so that it stops no other cell."""
    error = None
    with warnings.catch_warnings(record=True, action="always", category=TrainingWarning) as caught:
        try:  # `check` has refused whatever may not be resumed
            run_experiment(experiment, path, resume=not overwrite, overwrite=overwrite)
        except Exception as failure:
            error = f"{type(failure).__name__}: {first_line(failure)}"
    return error, {str(each.message): each.category for each in caught}
