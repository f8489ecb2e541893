"""Sweeps: a grid of `train` settings, times folds and seeds, on this machine or on Ray."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tffdp.errors import TrainingWarning
from tffdp.paths import check_writable, typed_path
from tffdp.runs.lookup import Place
from tffdp.tools.sweeps import cells
from tffdp.tools.sweeps.cells import Cell, Outcome
from tffdp.tools.sweeps.grid import expand, is_sweep_file, read_file
from tffdp.tools.sweeps.results import Sweep, first_few

__all__ = ["Sweep", "sweep"]


def sweep(
    data: Any = None,
    *,
    out: str | os.PathLike[str],
    grid: Mapping[str, Iterable[Any]] | None = None,
    cases: Iterable[Mapping[str, Any]] | None = None,
    seeds: Iterable[int] | None = None,
    folds: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **fixed: Any,
) -> Sweep:
    """Trains every combination of settings, for each fold and seed, into run folders under `out`.

    Called again, it does only what is missing. A cell that fails is reported, and the rest go on.

    Args:
        data: Anything that `train` takes, or a .toml file of these arguments. Arguments given here
            replace the file's. Leave it out if the grid or the cases set `data`.
        grid: The values of each setting to vary: `{"client_lr": [0.01, 0.1]}`.
        cases: Settings that vary together, each with an optional "name", crossed with the grid.
        seeds: Repeats each combination. With none, each runs once, with secret noise.
        folds: Cross-validates over this many folds.
        ray: The address of a Ray cluster to run on.
        overwrite: Starts afresh each cell whose folder holds another run, an unfinished one, or
            one whose code may have been edited.
        fixed: Any other keyword of `train`. A case may replace it. Unless one is named, the
            recipe is "thesis" in every cell.
    """
    request = read_file(data) if is_sweep_file(data) else {"data": data}
    given = {"grid": grid, "cases": cases, "seeds": seeds, "folds": folds, **fixed}
    expanded = expand(request | {name: value for name, value in given.items() if value is not None})
    if ray is not None:
        from tffdp.tools.sweeps import cluster  # Ray is optional

        ray = cluster.checked_address(ray)

    folder = typed_path(out)
    every, others = cells.adopt_earlier_runs(cells.cells_of(expanded, folder), folder)
    reloaded = cells.reloadable(every, overwrite)
    left = [cell for cell in every if cell not in reloaded]
    if reloaded:
        print(f"Reloaded {len(reloaded):,} of {len(every):,} cells from {folder}.", file=sys.stderr)
    _warn_of_possible_edits(reloaded.values())

    outcomes: dict[Cell, Outcome] = {}
    if left:
        for_gpu = cells.check_models(left)
        check_writable(folder)
        interval = 0.2 if sys.stderr.isatty() else 2
        with tqdm(
            desc=folder.name,
            total=len(every),
            initial=len(reloaded),
            unit="cell",
            mininterval=interval,
            disable=not progress,
        ) as bar:
            outcomes = _train(left, for_gpu, ray, overwrite, bar)
    _summarise_warnings(outcomes, folder)

    errors = {cell: outcome.error for cell, outcome in outcomes.items() if outcome.error}
    result = Sweep(folder, expanded, every, errors, others)
    for message in result._problems():
        warnings.warn(message, stacklevel=2)
    return result


def _warn_of_possible_edits(reloaded: Iterable[Place]) -> None:
    if doubtful := [place for place in reloaded if any(place.cautions)]:
        others = len(doubtful) - 1
        likewise = f" The same goes for {others:,} more of the cells." if others else ""
        warnings.warn(" ".join(doubtful[0].cautions) + likewise, stacklevel=3)


def _train(
    left: list[Cell], for_gpu: set[Cell], ray: str | None, overwrite: bool, bar: tqdm
) -> dict[Cell, Outcome]:
    if ray is None:
        finishing = (
            (cell, cells.train_cell(cell.data, cell.options, cell.path, overwrite)) for cell in left
        )
    else:
        from tffdp.tools.sweeps import cluster

        finishing = cluster.train_cells(ray, left, for_gpu, overwrite)

    outcomes = {}
    failed = 0
    shown: set[str] = set()
    with contextlib.closing(finishing):  # so that an interruption cancels the cells on workers
        for cell, outcome in finishing:
            outcomes[cell] = outcome
            for warning in outcome.warned:
                if not isinstance(warning, TrainingWarning) and str(warning) not in shown:
                    shown.add(str(warning))
                    warnings.warn(warning, stacklevel=3)
            if outcome.error:
                failed += 1
                bar.set_postfix(failed=failed, refresh=False)
            bar.update()
    return outcomes


def _summarise_warnings(outcomes: dict[Cell, Outcome], folder: Path) -> None:
    """Raises one TrainingWarning in place of those of all the cells."""
    messages: dict[str, str] = {}
    for cell, outcome in outcomes.items():
        for warning in outcome.warned:
            if isinstance(warning, TrainingWarning):
                messages.setdefault(cell.path.relative_to(folder).as_posix(), str(warning))
    if messages:
        names = list(messages)
        warnings.warn(
            f"{len(names):,} of the {len(outcomes):,} cells trained may have a poor model: "
            f"{first_few(names)}. In {names[0]}: {messages[names[0]]}",
            TrainingWarning,
            stacklevel=3,
        )
