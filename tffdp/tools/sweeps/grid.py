"""Expands a sweep's arguments to cells: one for each combination of settings, fold and seed."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tffdp.algorithms import Algorithm
from tffdp.errors import UsageError, one_of, whole_number
from tffdp.training.experiment import KEYWORDS, Experiment

Keywords = dict[str, Any]

SETTINGS = ("data", "plan", *KEYWORDS)
_MAX_CELLS = 10_000
_MAX_NAME_BYTES = 200
_NAMELESS = "<lambda>"


@dataclasses.dataclass(eq=False)
class Cell:
    row: Keywords  # as a table shows it: the combination's name, its case and what varies
    varied: Keywords  # what the grid and the case set
    keywords: Keywords  # of `train`
    path: Path
    experiment: Experiment = dataclasses.field(init=False)  # once it has been checked


def expand(request: Keywords, out: Path) -> tuple[list[Cell], list[str]]:
    """The cells, and the axes: "case" if there are cases, and the keys of the grid."""
    fixed = {k: v for k, v in _table(request, "grid", "cases", "seeds").items() if v is not None}
    grid, cases, seeds = fixed.pop("grid", {}), fixed.pop("cases", None), fixed.pop("seeds", None)
    axes = {key: _list(key, values) for key, values in _table(grid).items()}
    bases = [{}] if cases is None else [_table(case, "name") for case in _list("cases", cases)]
    folds = range(whole_number("folds", fixed["folds"], least=2)) if "folds" in fixed else None
    repeats = {k: _list(k, v) for k, v in {"fold": folds, "seed": seeds}.items() if v is not None}
    in_cases = [key for base in bases for key in base if key != "name"]
    if {*axes, *in_cases} & {"seed", "fold", "folds"} or "fold" in fixed:
        raise UsageError("Give seeds = [0, 1] or folds = 5 with the fixed settings, and no fold.")
    if twice := {*axes, *repeats} & {*fixed, *in_cases}:
        raise UsageError(f"{min(twice)} is both varied and fixed, or set by a case. Keep one.")
    if (count := math.prod(map(len, [bases, *axes.values(), *repeats.values()]))) > _MAX_CELLS:
        raise UsageError(f"This sweep has {count:,} cells, and the limit is {_MAX_CELLS:,}.")

    cells = {}
    for base, chosen, repeat in itertools.product(bases, crossed(axes), crossed(repeats)):
        own = {key: base[key] for key in base if key != "name"}
        case = {"case": str(base.get("name") or _describe(own) or "base")} if cases else {}
        # A name comes from the cell's own values, so that adding other cells cannot change it.
        name = ",".join(filter(None, [*case.values(), _describe(chosen, bare=not case)]))
        name = re.sub(r"[^\w.,=+-]+", "-", name).strip("-.") or "base"
        name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        path = out.joinpath(name, *(f"{key}{number}" for key, number in repeat.items()))
        if str(path).casefold() in cells:  # some file systems ignore case
            raise UsageError(f"Two cells would share {path}. Drop one, or name them as cases.")
        keywords = fixed | own | chosen | repeat
        row = {"name": name} | case | {k: _shown(k, keywords.get(k)) for k in (*in_cases, *axes)}
        cells[str(path).casefold()] = Cell(row, own | chosen, keywords, path)
    return list(cells.values()), [*case, *axes]


def crossed(lists: Mapping[str, list[Any]]) -> list[Keywords]:
    """Every combination of a value from each list."""
    return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]


def as_text(value: Any) -> str:
    """A setting's value in few characters, the same for 1 and 1.0."""
    if value is None or value != value:  # a table holds None as NaN
        return "default"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _table(settings: object, *other_keys: str) -> Keywords:
    if not isinstance(settings, Mapping):
        raise UsageError(f"The grid and each case must be a table (a dict), not {settings!r}.")
    return {one_of("setting", key, (*other_keys, *SETTINGS)): settings[key] for key in settings}


def _list(name: str, values: object) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        first = itertools.islice(values, _MAX_CELLS + 1)
        if listed := [each.item() if isinstance(each, np.generic) else each for each in first]:
            return listed
    where = "In a file, fixed settings go above [grid], and each case starts with [[cases]]."
    raise UsageError(f"{name} must be a list of one or more values, not {values!r}. {where}")


def _describe(settings: Keywords, *, bare: bool = True) -> str:
    """As "clip=1,rounds=5". A lone text needs no key, if `bare` allows that."""
    parts = []
    for key, value in sorted(settings.items()):
        shown = _shown(key, value)
        if _NAMELESS in str(shown):
            raise UsageError(f"This {key} has no name for a folder. Put it in a case with a name.")
        shown = Path(shown).name if key in ("data", "test") and shown else shown  # data may move
        is_lone_text = len(settings) == 1 and isinstance(shown, str) and not isinstance(value, dict)
        parts.append(shown if bare and is_lone_text else f"{key}={as_text(shown)}")
    return ",".join(parts)


def _shown(key: str, value: Any) -> Any:
    """A number or a text for any value. Code goes by its name, and the numbers that it holds."""
    if value is None or np.isscalar(value) or isinstance(value, Path):
        return str(value) if isinstance(value, Path) else value
    if isinstance(value, Mapping):
        return "+".join(f"{k}:{as_text(_shown(key, value[k]))}" for k in sorted(value, key=str))
    if isinstance(value, list | tuple) and key not in ("data", "test"):
        return "+".join(as_text(_shown(key, each)) for each in value) or "none"
    if isinstance(value, Algorithm):
        value = functools.partial(type(value), **vars(value))
    if isinstance(value, functools.partial):
        plain = [f"{k}={as_text(v)}" for k, v in value.keywords.items() if np.isscalar(v)]
        return f"{_shown(key, value.func)}({','.join(plain)})".removesuffix("()")
    # Keras numbers its objects as it makes them: auc_1 is auc, but a model's name says nothing.
    name = getattr(value, "name", _NAMELESS) if key in ("loss", "metrics") else _NAMELESS
    return getattr(value, "__name__", re.sub(r"_\d+$", "", name))
