"""Reads a study's TOML file, at one scale, into cases.

A case is a dict: keywords of `train`, keys that `derived` turns into such keywords, and labels for
the report. It is merged from `shared`, one of the `parts`, one of the `sweeps`, one of that sweep's
`cases` and a value for each key of its `grid`. The later of these wins.

Any table may have:
    use: the `presets` that it starts from.
    quick, standard, main, paper: a table of what changes at that scale.
    scales: the scales at which it exists, if not all.
    without: keys that it drops from what it was given.

A case may have:
    images: the data that `--data` replaces. Of several, the first that can be had is taken.
    sources: other data. If none can be had, the case is left out and the report says so.
    name, label, folder: of the case, of its curve and of its sweep. Any text may cite other keys,
        as in "clients={clients}".
    seed, seeds, folds: as for `sweep`, and the same for all the cases of one.
    tune, tuned_as: see `running`.
"""

import contextlib
import functools
import tomllib
from pathlib import Path
from typing import Any

from tffdp.data import load, named
from tffdp.tools.sweeps.grid import crossed

Case = dict[str, Any]


def read(name: str, given: Case, data: str | None) -> tuple[list[list[Case]], list[Case]]:
    """The cases of each sweep, in the order in which those run, and the blocks of the report."""
    file = tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))
    scale, available = given["scale"], functools.cache(_first_available)

    def merged(table: Case, under: Case) -> Case:
        presets = [merged(file["presets"][preset], {}) for preset in table.get("use", ())]
        layers = [under, *presets, table, merged(table[scale], {}) if scale in table else {}]
        whole = {key: value for layer in layers for key, value in layer.items()}
        return {key: whole[key] for key in whole if key not in whole.get("without", ())}

    def at_scale(tables: list[Case], under: Case) -> list[Case]:
        each = [merged(table, under) for table in tables]
        return [table for table in each if scale in table.get("scales", [scale])]

    sweeps: dict[tuple[str, str], list[Case]] = {}
    shared = merged(file["shared"], given | {"folder": "{sweep}", "name": "base"})
    for part in at_scale(file.get("parts", [{}]), shared):
        keys = part.get("sweeps", file["sweeps"])
        for sweep in at_scale([file["sweeps"][key] | {"sweep": key} for key in keys], part):
            folder = sweep["folder"].format_map(sweep).replace(":", "-").replace(",", "-")
            for values in crossed(sweep.get("grid", {})):
                for case in at_scale(sweep.get("cases", [{}]), sweep | values):
                    *preferred, last = case.pop("images", [None])
                    source = (
                        (data or available(*preferred) or last)
                        if last
                        else available(*case["sources"])
                    )
                    case |= {"data": source, "data_name": Path(source or "").name, "folder": folder}
                    if source and case not in sweeps.setdefault((folder, sweep["sweep"]), []):
                        sweeps[folder, sweep["sweep"]].append(case)
    return list(sweeps.values()), at_scale(file["report"], {})


def _first_available(*sources: str) -> str | Path | None:
    """A source is a named data set, or FOLDER/FILE among this machine's data."""
    for source in sources:
        if found := named.find(*source.split("/")) if "/" in source else source:
            with contextlib.suppress(named.DataUnavailable):
                load(found)
                return found
    return None
