"""A sweep's cells, one run each: their data, their folders and their training."""

import contextlib
import dataclasses
import json
import numbers
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tffdp import declarations
from tffdp.data import DataOptions, FederatedData, load
from tffdp.data.loading import FIRST_SPLIT_CONDITION
from tffdp.errors import TrainingWarning, UsageError
from tffdp.runs import first_release, folder, lookup
from tffdp.runs.lookup import Matcher, Place
from tffdp.runs.run import RECORD, Record, Run, load_run
from tffdp.tools.sweeps.grid import Grid, Point
from tffdp.tools.sweeps.tuning import Charge
from tffdp.training.experiment import Request
from tffdp.training.settings import Settings
from tffdp.training.train import train

_DATA_OPTIONS = [name for name in declarations.names(DataOptions) if name != "unit"]
_CLIENT_OPTIONS = ("clients", "partition", "client_column", "person_column")


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    point: Point
    fold: int | None
    path: Path
    data: FederatedData
    options: dict[str, Any]  # for `train`
    matcher: Matcher
    charge: Charge

    def place(self) -> Place:
        """The cell's folder, with its run if it has one. Another run there is refused."""
        return lookup.in_folder(self.matcher, self.path)

    @property
    def settings(self) -> Settings:
        return self.matcher.new[0].settings

    @property
    def record(self) -> Record:
        """What its run.json will say, less the results."""
        return self.matcher.new[1].record


class Outcome(NamedTuple):
    """How the training of one cell went."""

    error: str | None
    warned: tuple[Warning, ...] = ()


def cells_of(grid: Grid, out: Path) -> list[Cell]:
    """Every cell, with its settings checked and its data loaded. Nothing is trained yet."""
    datasets = _Datasets()
    cells: list[Cell] = []
    for point in grid.points:
        with _naming(point):
            for fold in range(grid.folds) if grid.folds else [None]:
                settings = grid.fixed | point.varied | {"folds": grid.folds, "fold": fold}
                path = out / point.name / ("" if fold is None else f"fold{fold}")
                data, options = datasets.load(settings)
                # Left to itself, `train` might choose another recipe for some of the cells.
                options.setdefault("recipe", "thesis")
                cells += _over_seeds(point, fold, path, data, options, grid.seeds)
    return cells


def _over_seeds(
    point: Point,
    fold: int | None,
    path: Path,
    data: FederatedData,
    options: dict[str, Any],
    seeds: list[int] | None,
) -> Iterator[Cell]:
    each_seed: list[int | None] = [*seeds] if seeds else [options.get("seed")]
    for seed in each_seed:
        seeded = options | {"seed": seed}
        keywords = {name: value for name, value in seeded.items() if name != "plan"}
        matcher = Matcher(Request.of(data, options.get("plan"), keywords))
        experiment, identity = matcher.new
        plan, settings = experiment.plan, experiment.settings
        rounds, conditions = settings.last_round(plan)[0], experiment.data.conditions
        population = _population(identity.record, conditions)
        charge = Charge(plan, rounds, population, seed, bool(settings.react), conditions)
        place = path / f"seed{seed}" if seeds else path
        yield Cell(point, fold, place, data, seeded, matcher, charge)


def adopt_earlier_runs(cells: list[Cell], out: Path) -> tuple[list[Cell], list[Run]]:
    """The cells, and the other runs under `out`.

    A new axis or a renamed case gives an old cell a new name. It keeps the folder that it has,
    since running it again would spend its ε again.
    """
    taken = {cell.path for cell in cells}
    found = (file.parent for file in sorted(out.rglob(RECORD)) if file.parent not in taken)
    others: dict[str, list[Run]] = {}
    older: list[Run] = []  # their digests may be those of the first release's split
    for path in found:
        if not any(part.startswith(".") for part in path.relative_to(out).parts):
            run = load_run(path)
            others.setdefault(_fingerprint(run.record), []).append(run)
            if first_release.wrote(run.record) or FIRST_SPLIT_CONDITION in run.conditions:
                older.append(run)

    def adopted(cell: Cell) -> Cell:
        if (cell.path / RECORD).exists():
            return cell
        if same := others.get(_fingerprint(cell.record)):
            return dataclasses.replace(cell, path=same.pop().path)
        for run in older:
            unclaimed = others[_fingerprint(run.record)]
            if run.record.get("seed") != cell.charge.seed or run not in unclaimed:
                continue
            place = cell.matcher.match(run.path)
            if place and not place.unverified_code:  # a new name may well stand for an edit
                unclaimed.remove(run)
                return dataclasses.replace(cell, path=run.path)
        return cell

    placed = [adopted(cell) for cell in cells]
    return placed, [run for runs in others.values() for run in runs]


def reloadable(cells: list[Cell], overwrite: bool) -> dict[Cell, Place]:
    """The finished cells. A folder that holds another run is refused, without `overwrite`.

    With it, a cell whose code may have been edited is trained again too.
    """
    found = {}
    for cell in cells:
        try:
            place = cell.place()
        except UsageError:
            if not overwrite:
                raise
            continue
        if place.finished_run and not (overwrite and any(place.cautions)):
            folder.remove(cell.path, folder.FOR_RESUMING)  # a crash at the very end leaves the key
            found[cell] = place
    return found


def check_models(cells: list[Cell]) -> set[Cell]:
    """Builds each distinct model on each data set, which is the check that needs Keras.

    Returns the cells that would use a GPU if they had one.
    """
    from tffdp.backends.devices import gains_by_gpu
    from tffdp.models import building

    alike: dict[object, list[Cell]] = {}
    for cell in cells:
        alike.setdefault((cell.record["model"], id(cell.data)), []).append(cell)
    for_gpu = set()
    for first, *others in alike.values():
        with _naming(first.point):
            model = building.build(first.settings.model, first.data, 0)
        for cell in first, *others:
            device = cell.settings.device
            if device == "gpu" or (device == "auto" and gains_by_gpu(model, cell.matcher.new[0])):
                for_gpu.add(cell)
    return for_gpu


def train_cell(
    data: FederatedData, options: dict[str, Any], path: Path, overwrite: bool
) -> Outcome:
    """Trains into `path`. An error is returned and not raised, so that it stops no other cell."""
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrainingWarning)
        try:
            train(data, out=path, overwrite=overwrite, progress=False, **options)
        except Exception as failure:
            error = describe_error(failure)
    return Outcome(
        error, tuple(each.message for each in caught if isinstance(each.message, Warning))
    )


def describe_error(error: Exception) -> str:
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:500]


def charge_of(run: Run, settings: Settings | None = None) -> Charge:
    """The charge of a stored run. Without its settings, that is every round that it might do."""
    plan, record = run.plan, run.record
    rounds = settings.last_round(plan)[0] if settings else record.get("stop_after") or plan.rounds
    population = _population(record, run.conditions)
    reacts = bool(record["react"])
    return Charge(plan, rounds, population, record.get("seed"), reacts, run.conditions)


def _population(record: Record, conditions: Sequence[str]) -> str:
    """Equal for runs that protect the same units.

    An example or a person is the same under any partition, but another one makes other clients.
    """
    options = record["data_options"]
    if record["unit"] == "example":
        return json.dumps([record["data"]])
    if record["unit"] == "person":
        return json.dumps([record["data"], options.get("person_column")])
    names = list(_CLIENT_OPTIONS)
    is_first_split = False
    if "partition" in options:
        names += ["split_seed", "test_fraction"]
        is_first_split = FIRST_SPLIT_CONDITION in conditions
    if "examples_per_client" in options:  # which rows are repeated depends on the hold-out
        names += ["examples_per_client", "val_fraction", "folds", "fold"]
    return json.dumps([record["data"], is_first_split, *map(options.get, names)])


def _fingerprint(record: Record) -> str:
    return json.dumps([record.get(name) for name in ("experiment", "seed", "initial_weights")])


@contextlib.contextmanager
def _naming(point: Point) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise type(error)(f"In {point.name}: {error}") from None


class _Datasets:
    """Loads each of a sweep's data sets once, and keeps one copy of their examples."""

    def __init__(self) -> None:
        self._loaded: dict[object, FederatedData] = {}

    def load(self, settings: dict[str, Any]) -> tuple[FederatedData, dict[str, Any]]:
        """The data that `settings` ask for, and the settings that are left for `train`."""
        rest = {name: value for name, value in settings.items() if value is not None}
        source = rest.pop("data", None)
        if source is None:
            raise UsageError('A sweep needs data, as in data = "digits".')
        if isinstance(source, FederatedData):
            if "folds" in rest:
                raise UsageError(
                    "Loaded data is already split. For folds, give its source instead."
                )
            source._notice_edits()
            return source, rest
        options = {name: rest.pop(name) for name in _DATA_OPTIONS if name in rest}
        options["unit"] = rest.get("unit", getattr(rest.get("plan"), "unit", "client"))
        key = (_cache_key(source), *((name, _cache_key(value)) for name, value in options.items()))
        if key not in self._loaded:
            self._loaded[key] = self._sharing_features(load(source, **options))
        return self._loaded[key], rest

    def _sharing_features(self, data: FederatedData) -> FederatedData:
        """Folds and partitions of one source differ only in row numbers."""
        for other in self._loaded.values():
            theirs, ours = other.train.features, data.train.features
            if theirs.dtype == ours.dtype and np.array_equal(theirs, ours):
                return with_features(data, theirs)
        return data


def with_features(data: FederatedData, features: np.ndarray) -> FederatedData:
    """The same split over another array, in place of the one that its parts share."""
    parts: dict[str, Any] = {
        name: dataclasses.replace(part, features=features)
        for name in ("train", "validation", "test")
        if (part := getattr(data, name)).features is data.train.features
    }
    return dataclasses.replace(data, **parts)


def _cache_key(value: object) -> object:
    return repr(value) if isinstance(value, str | os.PathLike | numbers.Real) else id(value)
