"""Finds the runs that some paths stand for, and reads what each left behind."""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from tffdp.analysis.metrics import KNOWN_COLUMNS, is_log, parse_metrics
from tffdp.errors import UsageError
from tffdp.spreadsheet import Sheet, read_sheet

NEWEST_FORMAT = 1
RECORD_TYPES = {
    **dict.fromkeys(["format", "seed", "clients"], int),
    **dict.fromkeys(["epsilon", "delta", "test_acc", "test_loss"], int | float),
    **dict.fromkeys(["data", "unit", "engine", "experiment"], str),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """One run: its rows by round, its run.json (empty for a bare CSV) and what it is called."""

    path: Path
    metrics: pd.DataFrame
    record: dict[str, Any]
    name: str = ""
    group: str = ""

    @property
    def finished(self) -> bool:
        return self.record.get("stop_reason", "not recorded") is not None


def read_logs(sources: Iterable[object]) -> list[Log]:
    """Reads each run once, in the order named."""
    paths = list(_paths(sources))
    if not paths:
        raise UsageError("Name at least one run folder, folder of runs or CSV log to compare.")
    logs: dict[Path, Log] = {}
    for path in paths:
        for log in _search(path) if path.is_dir() else [_read(path, _open(path))]:
            logs.setdefault(log.path.resolve(), log)
    for log in logs.values():
        if log.metrics.empty:
            warnings.warn(f"{log.path} has no rounds yet, so it is left out.", stacklevel=3)
    started = [log for log in logs.values() if not log.metrics.empty]
    if not started:
        raise UsageError(f"No round is logged yet in {', '.join(map(str, paths))}.")
    return started


def _paths(sources: Iterable[object]) -> Iterator[Path]:
    for source in sources:
        source = getattr(source, "path", source)
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            if not path.exists():
                raise UsageError(f"{path} does not exist. Name a run folder or a CSV log.")
            yield path
        elif isinstance(source, Iterable) and not isinstance(source, pd.DataFrame | dict | bytes):
            yield from _paths(source)
        else:
            raise UsageError(
                f"Cannot compare a {type(source).__name__}: give a run, a folder or a CSV file."
            )


def _search(folder: Path) -> list[Log]:
    logs = []
    for path in sorted(_csv_files(folder), key=_natural_order):
        try:
            sheet = _open(path)
        except UsageError as error:  # It may be a log or not, so the user has to hear of it.
            warnings.warn(f"Left out: {error}", stacklevel=4)
            continue
        if is_log(sheet) or _record_path(path):
            logs.append(_read(path, sheet))
    if not logs:
        hint = f" To see the reference runs, name {folder / 'reference'}."
        raise UsageError(
            f"No runs in {folder}: no CSV file there has a round column and a measure such as "
            f"val_acc.{hint if (folder / 'reference').is_dir() else ''}"
        )
    return logs


def _csv_files(folder: Path) -> Iterator[Path]:
    is_run_folder = _record_path(folder / "metrics.csv") is not None
    for path in folder.iterdir():
        # Jupyter keeps a copy of each opened file in a hidden folder.
        hidden = path.name.startswith(".")
        if hidden or (path.name == "reference" and folder.resolve().name == "runs"):
            continue
        if path.is_dir():
            yield from _csv_files(path)
        elif path.name == "metrics.csv" if is_run_folder else path.suffix.lower() == ".csv":
            yield path


def _natural_order(path: Path) -> list[str]:
    """Sorts seed2 before seed10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _open(path: Path) -> Sheet:
    # Every run's file is called metrics.csv, so messages need the whole path.
    try:
        sheet = read_sheet(path, header_hint=KNOWN_COLUMNS)
    except UsageError as error:
        raise UsageError(f"In {path.parent.absolute()}: {error}") from None
    return dataclasses.replace(sheet, name=str(path))


def _read(path: Path, sheet: Sheet) -> Log:
    record_path = _record_path(path)
    record = _read_record(record_path) if record_path else {}
    return Log(path, parse_metrics(sheet), record)


def _record_path(path: Path) -> Path | None:
    beside = path.with_name("run.json")
    return beside if path.name == "metrics.csv" and beside.is_file() else None


def _read_record(path: Path) -> dict[str, Any]:
    way_out = "Restore it, or move it away to compare metrics.csv alone."
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. {way_out}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{path} does not hold a JSON object. {way_out}")
    if isinstance(record.get("format"), int) and record["format"] > NEWEST_FORMAT:
        raise UsageError(
            f"{path} has format {record['format']}, and this tffdp reads up to format "
            f"{NEWEST_FORMAT}. Upgrade tffdp."
        )
    for key, expected in RECORD_TYPES.items():
        if record.get(key) is not None and not isinstance(record[key], expected):
            raise UsageError(f"{path}: {key} cannot be {record[key]!r}. {way_out}")
    return record
