"""Finds the runs that some paths stand for, reads their logs, and names and groups them."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from tffdp.analysis.headings import HINTS
from tffdp.analysis.metrics import parse_metrics
from tffdp.data.spreadsheet import Limits, Sheet, inner_path, read_sheet
from tffdp.errors import UsageError
from tffdp.paths import typed_path
from tffdp.runs.run import METRICS, RECORD, Record, conditions_of, read_record

_LIMITS = Limits(size=200_000_000, lines=1_000_000, columns=10_000, cells=10_000_000)
_SEED_SUFFIX = re.compile(r"[/_\-. ]seed[_\-= ]?\d+$", re.IGNORECASE)
_LOG_SUFFIXES = (".csv", ".tsv")
_NEVER_LOGS = {".png", ".pdf", ".md", ".tex", ".html", ".toml", ".py", ".ipynb", ".keras", ".npz"}

Labels = Mapping[str, str] | Sequence[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """One run: its rows by round, its run.json (empty for a bare CSV) and what it is called."""

    path: Path
    metrics: pd.DataFrame
    record: Record
    part: tuple[str, ...] = ()  # which of its file's runs it is, if the file has several
    notes: tuple[str, ...] = ()  # of what was assumed or left out in reading its file
    name: str = ""
    group: str = ""

    @property
    def finished(self) -> bool:
        return self.record.get("stop_reason", "not recorded") is not None

    @property
    def conditions(self) -> tuple[str, ...]:
        return conditions_of(self.record)

    @property
    def is_named_after_group(self) -> bool:
        return _SEED_SUFFIX.sub("", self.name) == self.group


@dataclasses.dataclass
class Found:
    """What some paths hold."""

    logs: list[Log] = dataclasses.field(default_factory=list)
    # Why each file that might have been a log gave no run.
    problems: list[str] = dataclasses.field(default_factory=list)
    # The kit's own tables and reference runs, which need no warning.
    passed_over: list[Path] = dataclasses.field(default_factory=list)

    @property
    def left_out(self) -> list[str]:
        return [f"Left out: {problem}" for problem in dict.fromkeys(self.problems)]

    @property
    def not_searched(self) -> list[str]:
        names = ", ".join(map(str, self.passed_over))
        return (
            [f"Passed over, as the kit's own tables or reference runs: {names}."] if names else []
        )


def read_logs(sources: Iterable[object]) -> Found:
    """Reads each run once, in the order given, and gives it a name and a group of seeds."""
    paths = list(_paths(sources))
    if not paths:
        raise UsageError("Name at least one run folder, folder of runs or CSV log to compare.")
    found = _read_all(paths)
    if not found.logs:
        lines = [f"No runs in {path}." for path in paths if path.is_dir()]
        for folder in filter(Path.is_dir, found.passed_over):
            lines.append(f"To see the reference runs, name {folder}.")
        raise UsageError(" ".join([*lines, *found.problems]))
    return dataclasses.replace(found, logs=_name_runs(found.logs))


def list_runs(folder: Path) -> Found:
    """The runs under a folder, each called by its path there, whatever else the folder holds."""
    found = _read_all([folder] if folder.is_dir() else [])
    return dataclasses.replace(found, logs=_name_runs(found.logs, root=folder))


def _paths(sources: Iterable[object]) -> Iterator[Path]:
    for source in sources:
        source = getattr(source, "path", source)
        if isinstance(source, str | os.PathLike):
            path = typed_path(source)
            try:
                if not path.exists():
                    raise UsageError(f"{path} does not exist. Name a run folder or a CSV log.")
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
            yield path
        elif isinstance(source, Iterable) and not isinstance(source, pd.DataFrame | dict | bytes):
            yield from _paths(source)
        else:
            raise UsageError(
                f"Cannot compare a {type(source).__name__}: give a run, a folder or a CSV file."
            )


def _read_all(paths: Sequence[Path]) -> Found:
    found = Found()
    files: dict[str, Path] = {}
    for path in paths:
        inside = sorted(_search(path, found), key=_natural_order) if path.is_dir() else [path]
        if path.is_dir() and not inside and len(paths) > 1:
            found.problems.append(f"{path} holds no log.")
        for file in inside:
            files.setdefault(os.path.realpath(file), file)
    for file in files.values():
        try:
            sheet = _open(file)
            if file not in paths and _is_table_of_results(sheet):
                found.passed_over.append(file)
            else:
                found.logs += _read(file, sheet)
        except UsageError as error:
            found.problems.append(str(error))
    return found


def _search(folder: Path, found: Found, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files that may be logs. The others are noted in `found`."""
    real = folder.resolve()
    if real in above:  # a link back to a folder that is being searched
        return
    try:
        # Jupyter keeps a copy of each opened file in a hidden folder.
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        folders = list(filter(Path.is_dir, entries))
    except OSError as error:
        found.problems.append(f"Cannot read {folder}: {error.strerror}.")
        return
    if above and (above[-1].name, folder.name) == ("runs", "reference") and folders:
        found.passed_over.append(folder)
    else:
        for path in folders:
            yield from _search(path, found, (*above, real))

    is_run_folder = folder / RECORD in entries
    if is_run_folder:
        yield folder / METRICS
    for path in sorted(set(entries) - set(folders)):
        suffix = inner_path(path).suffix.lower()
        if is_run_folder:
            if suffix in _LOG_SUFFIXES and path.name != METRICS:
                found.problems.append(f"{path} is in a run's folder. To compare it, name it.")
        elif suffix in _LOG_SUFFIXES:
            yield path
        elif suffix not in _NEVER_LOGS:
            found.problems.append(f"{path} is not a .csv or .tsv file.")


def _natural_order(path: Path) -> list[str]:
    """Sorts seed2 before seed10, and lr=0.05 before lr=0.1."""

    def padded(number: re.Match[str]) -> str:
        return number[1].zfill(20) + (number[2] or "")

    return [re.sub(r"(\d+)(\.\d+)?", padded, part) for part in path.parts]


def _open(path: Path) -> Sheet:
    # Every run's file is called metrics.csv, so messages need the whole path.
    try:
        sheet = read_sheet(path, header_hint=HINTS, limits=_LIMITS)
    except UsageError as error:
        message = str(error)
        if str(path) not in message:
            message = message.replace(path.name, str(path), 1)
        raise UsageError(message) from None
    return dataclasses.replace(sheet, name=str(path))


def _is_table_of_results(sheet: Sheet) -> bool:
    """Whether a comparison or a sweep saved it. Its column `rounds` counts no rows."""
    is_a_sweeps = sheet.header[0] == "name" and "epsilon_spent" in sheet.header
    return is_a_sweeps or sheet.header[:3] == ["run", "engine", "rounds"]


def _read(path: Path, sheet: Sheet) -> list[Log]:
    record_path = _record_path(path)
    try:
        record = read_record(record_path) if record_path else {}
    except UsageError as error:  # the log alone may show less ε than the run is charged
        raise UsageError(f"{error} To compare {METRICS} alone, move {RECORD} away.") from None
    runs, notes = parse_metrics(sheet)
    if any(metrics.empty for metrics in runs.values()):
        raise UsageError(f"{path} has no rounds yet.")
    if record and len(runs) > 1:
        raise UsageError(f"{path} repeats rounds, but its {RECORD} is of one run.")
    return [Log(path, metrics, record, part, tuple(notes)) for part, metrics in runs.items()]


def _record_path(path: Path) -> Path | None:
    beside = path.with_name(RECORD)
    return beside if path.name == METRICS and os.path.lexists(beside) else None


def _name_runs(logs: Sequence[Log], root: Path | None = None) -> list[Log]:
    """Calls each run by its path under `root`, or by the shortest end of it that is its own."""
    paths = [_path_name(log) for log in logs]
    # The folder flat/ and the file flat.csv differ only in the extension.
    uses = Counter(paths)
    paths = [
        path + log.path.suffix if uses[path] > 1 and not _is_folder(log) else path
        for log, path in zip(logs, paths, strict=True)
    ]
    stems = [_SEED_SUFFIX.sub("", path) for path in paths]
    short = _shortest_unique_ends(set(stems)) if root is None else _under(root, set(stems))
    names = [short[stem] + path[len(stem) :] for path, stem in zip(paths, stems, strict=True)]

    members: dict[Hashable, list[int]] = {}
    repeats: Counter[Hashable] = Counter()
    for index, log in enumerate(logs):
        # Under a root, runs that the user named differently stay apart, however equal they are.
        key = _experiment(log, paths[index], stems[index]), root and stems[index]
        # A copy of a run is no new sample, so it must not narrow the band.
        sample = key, log.record["seed"] if log.record.get("seed") is not None else paths[index]
        members.setdefault((key, repeats[sample]), []).append(index)
        repeats[sample] += 1

    groups: dict[int, str] = {}
    all_names, taken = set(names), set()
    for indices in members.values():
        name, stem = names[indices[0]], short[stems[indices[0]]]
        if stem in all_names and stem not in (names[index] for index in indices):
            stem = f"seeds of {stem}"  # another run has the plain name
        if len(indices) > 1 and stem not in taken:
            name = stem
        taken.add(name)
        groups |= dict.fromkeys(indices, name)
    return [
        dataclasses.replace(log, name=names[index], group=groups[index])
        for index, log in enumerate(logs)
    ]


def relabel(logs: Sequence[Log], labels: Labels | None) -> list[Log]:
    """Renames runs or groups. A group's new name carries over to its runs: new/seed0."""
    if labels is None:
        return list(logs)
    names = [log.name for log in logs]
    groups = list(dict.fromkeys(log.group for log in logs))
    new = _as_mapping(labels, names, groups)
    renamed = []
    for log in logs:
        group = new.get(log.group, log.group)
        seed = log.name[len(log.group) :]
        inherited = group + seed if log.is_named_after_group else log.name
        renamed.append(dataclasses.replace(log, name=new.get(log.name, inherited), group=group))
    for after in [log.name for log in renamed], [new.get(group, group) for group in groups]:
        name, count = Counter(after).most_common(1)[0]
        if count > 1:
            raise UsageError(f"The labels give {count} runs the name {name!r}. Give each its own.")
    return renamed


def _as_mapping(labels: Labels, names: list[str], groups: list[str]) -> dict[str, str]:
    if isinstance(labels, Mapping):
        known = dict.fromkeys(groups + names)
        for old in labels:
            if old not in known:
                raise UsageError(f"No run is named {old!r}. The names are: {', '.join(known)}.")
        return {old: str(new) for old, new in labels.items()}
    listed = [labels] if isinstance(labels, str) else list(labels)
    for old_names in groups, names:
        if len(listed) == len(old_names):
            return dict(zip(old_names, map(str, listed), strict=True))
    raise UsageError(
        f"labels has {len(listed)} names, but needs {len(groups)}: "
        f"one for each of {', '.join(groups)}."
    )


def _is_folder(log: Log) -> bool:
    return log.path.name == METRICS


def _path_name(log: Log) -> str:
    path = _absolute(log.path)
    name = (path.parent if _is_folder(log) else inner_path(path).with_suffix("")).as_posix()
    # A slash in a method's name would be taken for a folder, and its start left off.
    settings = [part.replace("/", "|") for part in log.part]
    seed = [settings.pop()] if settings and _SEED_SUFFIX.match(f"/{settings[-1]}") else []
    return "/".join(filter(None, [name, ",".join(settings), *seed]))


def _absolute(path: Path) -> Path:
    """Unlike resolve(), this keeps the name by which the user knows a linked folder."""
    return Path(os.path.normpath(path.absolute()))


def _shortest_unique_ends(stems: set[str]) -> dict[str, str]:
    def ends(stem: str) -> list[str]:
        parts = stem.split("/")
        return ["/".join(parts[-length:]) for length in range(1, len(parts) + 1)]

    uses = Counter(end for stem in stems for end in ends(stem))
    return {stem: next((end for end in ends(stem) if uses[end] == 1), stem) for stem in stems}


def _under(root: Path, stems: set[str]) -> dict[str, str]:
    start = f"{_absolute(root).as_posix()}/"
    return {
        stem: stem.removeprefix(start) if stem.startswith(start) else stem.rsplit("/")[-1]
        for stem in stems
    }


def _experiment(log: Log, path: str, stem: str) -> Hashable:
    """Returns a value that is equal for runs that differ only in seed."""
    if log.finished and log.record.get("experiment"):
        return log.record["experiment"]
    if log.finished and stem != path:
        return "seeds of", stem
    return "alone", path
