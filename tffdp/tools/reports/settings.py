"""The settings of some runs, as tables of text."""

import json
import re
from collections.abc import Sequence

import pandas as pd

from tffdp.analysis import summary
from tffdp.analysis.logs import Log
from tffdp.runs.identity import DEFAULTS

_LONGEST_VALUE = 120
_NOT_SETTINGS = re.compile(
    r"format|experiment|initial_weights|data_fingerprint|source|conditions|test_.*"
    r"|command|given|classes|columns|input_shape|pixels"
)
_SECTIONS = ("plan", "data_options", "versions")


def settings_tables(logs: Sequence[Log]) -> list[pd.DataFrame]:
    """What the runs have in common, what each has of its own, and the commands that made them."""
    by_run = {log.name: _flat(log) for log in logs}
    names = dict.fromkeys(name for values in by_run.values() for name in values)
    rows = {
        name: [_text(name, by_run[log.name], log) for log in logs]
        for name in names
        if any(values.get(name) is not None for values in by_run.values())
    }
    # The plan repeats some settings. Its rounds are those planned, and not those done.
    repeats = [f"plan.{name}" for name in rows if rows.get(f"plan.{name}") == rows[name]]
    frame = pd.DataFrame(rows, index=list(by_run)).T
    frame = frame.drop([name for name in repeats if name != "plan.rounds"])

    is_common = frame.nunique(axis="columns") == 1
    frame = frame.map(_shortened)
    common = frame[is_common].iloc[:, 0]
    shown = [pd.DataFrame({"setting": common.index, "value": common.values})]
    if not is_common.all():
        own = [
            "; ".join(f"{name}: {value}" for name, value in column.items())
            for _, column in frame[~is_common].items()
        ]
        shown.append(pd.DataFrame({"run": frame.columns, "own settings": own}))
    commands = {log.name: str(log.record["command"]) for log in logs if log.record.get("command")}
    if commands:
        shown.append(pd.DataFrame(commands.items(), columns=["run", "command"]))
    return shown


def _flat(log: Log) -> dict[str, object]:
    flat: dict[str, object] = {"epsilon": None}  # so that it comes first
    for name, value in log.record.items():
        if name in _SECTIONS and isinstance(value, dict):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif not _NOT_SETTINGS.fullmatch(name):
            flat[name] = value
    flat["epsilon"] = summary.epsilon_cell(summary.final_epsilon(log), bool(log.conditions))
    if not log.finished:
        flat |= {"stop_reason": "unfinished", "rounds": int(log.metrics.index[-1])}
    return flat


def _text(name: str, values: dict[str, object], log: Log) -> str:
    if name in values:
        value = values[name]
    elif "plan" in log.record and (setting := name.removeprefix("plan.")) in DEFAULTS:
        value = DEFAULTS[setting]  # a run that is older than a setting had its default
    else:
        return "not given" if name.startswith("data_options.") else "not recorded"
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
