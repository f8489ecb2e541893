"""Reads a sweep's description, and expands it to named points: one for each set of settings."""

import dataclasses
import functools
import hashlib
import itertools
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tffdp.algorithms import Algorithm
from tffdp.errors import UsageError, one_of, whole_number
from tffdp.paths import read_toml, typed_path
from tffdp.training.experiment import KEYWORDS

MAX_CELLS = 10_000
_MAX_FILE_BYTES = 1_000_000
_MAX_NAME_BYTES = 120
_SETTINGS = ("data", "plan", *KEYWORDS)
_NAMELESS = "custom"
_OWN_KEYS = ("grid", "cases", "seeds", "folds")
_CANNOT_VARY = {
    **dict.fromkeys(["seed", "seeds"], "List the seeds as seeds = [0, 1, 2]"),
    **dict.fromkeys(["fold", "folds"], "Ask for cross-validation as folds = 5"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    name: str
    case: str | None
    varied: dict[str, Any]  # what the grid and the case set


@dataclasses.dataclass(frozen=True)
class Grid:
    points: list[Point]
    axes: list[str]  # the keys of `grid`, after "case" if there are cases
    fixed: dict[str, Any]
    seeds: list[int] | None
    folds: int | None

    def columns(self, point: Point) -> dict[str, Any]:
        """The settings that vary in the sweep, with the values that `point` gives them."""
        settings = self.fixed | point.varied
        case = {"case": point.case} if "case" in self.axes else {}
        return case | {name: _table_value(name, settings.get(name)) for name in self._varied}

    @functools.cached_property
    def _varied(self) -> list[str]:
        return list(dict.fromkeys(name for point in self.points for name in point.varied))


def is_sweep_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".toml"


def read_file(source: str | os.PathLike[str]) -> dict[str, Any]:
    return read_toml(typed_path(source), _MAX_FILE_BYTES)


def expand(request: Mapping[str, Any]) -> Grid:
    """Checks the structure of `sweep`'s arguments. Each setting's value is checked later."""
    fixed = _checked_names(request, (*_OWN_KEYS, *_SETTINGS))
    fixed = {name: value for name, value in fixed.items() if value is not None}
    grid, cases, seeds, folds = (fixed.pop(name, None) for name in _OWN_KEYS)
    axes = _varied("grid", {} if grid is None else grid, _SETTINGS)
    axes = {name: _as_list(f"{name} in the grid", values) for name, values in axes.items()}
    bases = [Point("", None, {})] if cases is None else [*map(_case, _as_list("cases", cases))]
    for name in axes:
        if name in fixed or any(name in base.varied for base in bases):
            raise UsageError(f"{name} is set both in the grid and outside it. Keep one.")
    if "fold" in fixed:
        raise UsageError("A sweep runs every fold. Give folds, and leave fold out.")
    if folds is not None:
        folds = whole_number("folds", folds, least=2, most=MAX_CELLS)
    if seeds is not None:
        seeds = [whole_number("A seed", seed, least=0) for seed in _as_list("seeds", seeds)]
        if "seed" in fixed or len(set(seeds)) < len(seeds):
            raise UsageError("Give each seed once, and either seed or seeds.")
    count = math.prod(map(len, [bases, *axes.values(), seeds or [None]])) * (folds or 1)
    if count > MAX_CELLS:
        raise UsageError(f"This sweep has {count:,} cells, and the limit is {MAX_CELLS:,}.")

    points: dict[str, Point] = {}
    for base, *values in itertools.product(bases, *axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        name = _folder_name(base.case, chosen)
        if name.casefold() in points:  # some file systems ignore case
            raise UsageError(
                f"Two cells would share the folder {name}. Remove the repeat, or list them as "
                "cases with different names."
            )
        points[name.casefold()] = Point(name, base.case, base.varied | chosen)
    return Grid([*points.values()], ["case"] * (cases is not None) + [*axes], fixed, seeds, folds)


def _checked_names(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    found = {one_of("setting", name, names): value for name, value in settings.items()}
    if len(found) < len(settings):
        raise UsageError(f"A setting is given twice among {', '.join(settings)}.")
    return found


def _varied(where: str, settings: object, names: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise UsageError(f"{where} must be a table (a dict) of settings, not {settings!r}.")
    found = _checked_names(settings, (*names, "seeds"))
    for name in found.keys() & _CANNOT_VARY:
        raise UsageError(f"{name} cannot be in {where}. {_CANNOT_VARY[name]}, with the fixed ones.")
    return found


def _as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        first = itertools.islice(values, MAX_CELLS + 1)
        if listed := [each.item() if isinstance(each, np.generic) else each for each in first]:
            return listed
    raise UsageError(
        f"{name} must be a list of one or more values, not {values!r}. In a file, fixed settings "
        "go above [grid], and each case starts with [[cases]]."
    )


def _case(case: object) -> Point:
    settings = _varied("a case", case, (*_SETTINGS, "name"))
    name = settings.pop("name", None)
    name = _describe(settings) if name is None else str(name)
    return Point("", name or "base", settings)


def _folder_name(case: str | None, chosen: dict[str, Any]) -> str:
    """A name from the point's own values, so that adding other points cannot change it."""
    name = ",".join(filter(None, [case, _describe(chosen, bare=case is None)]))
    name = re.sub(r"[^\w.,=+-]+", "-", name).strip("-.") or "base"
    if len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    start = name.encode()[: _MAX_NAME_BYTES - 9].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _describe(settings: dict[str, Any], *, bare: bool = True) -> str:
    parts = []
    for name, value in sorted(settings.items()):
        if (plain := _table_value(name, value)) == _NAMELESS and not isinstance(value, str):
            raise UsageError(
                f"A {type(value).__name__} as {name} has no name to give a folder. Put each in a "
                f'case with a name: cases=[{{"name": ..., "{name}": ...}}].'
            )
        if name in ("data", "test") and isinstance(value, str | PurePath):
            plain = PurePath(value).name  # so that the data can move
        is_bare = bare and len(settings) == 1 and isinstance(plain, str)
        is_bare &= not isinstance(value, Mapping)
        parts.append(plain if is_bare else f"{name}={as_text(plain)}")
    return ",".join(parts)


def _table_value(setting: str, value: Any) -> Any:
    """A number or a text. A list or a dict is one value, and code goes by its name."""
    if value is None or isinstance(value, str | numbers.Real):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        texts = {str(key): as_text(_table_value(setting, each)) for key, each in items}
        if _NAMELESS in texts.values():
            return _NAMELESS
        if isinstance(value, Mapping):
            return "+".join(f"{key}:{text}" for key, text in sorted(texts.items()))
        return "+".join(texts.values()) or "none"
    # Keras numbers its models in the order of their making, and data has its source's name.
    if setting in ("model", "data", "test") and not hasattr(value, "__name__"):
        return _NAMELESS
    return _name_of_code(value)


def _name_of_code(code: object) -> str:
    """A function's or a Keras object's name. An algorithm or a partial also shows its numbers."""
    arguments: Mapping[str, object] = {}
    if isinstance(code, functools.partial):
        name, arguments = _name_of_code(code.func), code.keywords
    elif isinstance(code, Algorithm):
        name, arguments = type(code).__name__, vars(code)
    else:
        own = re.sub(r"_\d+$", "", str(getattr(code, "name", "")))  # Keras's auc_1 is auc
        name = getattr(code, "__name__", own)
    if name in ("", "<lambda>", _NAMELESS):
        return _NAMELESS
    plain = {key: each for key, each in arguments.items() if isinstance(each, str | numbers.Real)}
    listed = ",".join(f"{key}={as_text(each)}" for key, each in plain.items())
    return f"{name}({listed})" if listed else name


def as_text(value: Any) -> str:
    """A setting's value in few characters, the same for 1 and 1.0."""
    if value is None or value != value:  # a table holds None as NaN
        return "default"
    return f"{value:.12g}" if isinstance(value, float) else str(value)
