"""The results of each run, their mean over seeds, and the notes that a reader needs beside them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from tffdp.analysis.headings import SCORES, SPLITS, column_name
from tffdp.analysis.tables import format_score
from tffdp.errors import UsageError
from tffdp.privacy.display import MARK, conditional_note, format_epsilon

# Calibrating by cohort size lands a percent or two under the target, which is the same budget.
SAME_BUDGET_RATIO = 1.02
USUAL_SCORES = ["val_acc", "val_loss", "test_acc", "test_loss", "acc_per_epsilon", "auc"]
_SETTINGS = ["engine", "data", "delta", "trust", "bits"]
_RECORDED = [*_SETTINGS, "seed", "unit", "clients", "loss", "experiment", "per_client_noise"]


def results_of(log: pd.DataFrame, record: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """A run's row. `record` is its run.json, or empty. Any caution is added to `notes`."""
    stop, conditions = record.get("stop_reason"), record.get("conditions")
    if stop and len(log) < (record.get("rounds") or 0):
        raise UsageError(f"it has {len(log)} rounds, but the run made {record['rounds']}.")
    if record and stop in (None, "diverged"):
        notes.append(f"the run {'diverged' if stop else 'is not finished'}.")
    spent = log.epsilon.dropna().to_numpy()
    if (spent[1:] < spent[:-1]).any() or (len(spent) and math.isnan(log.epsilon.iloc[-1])):
        notes.append("ε falls, or the last round has none, so it may be less than the total spent.")
    epsilon = record.get("epsilon", math.nan)
    epsilon = math.inf if epsilon is None else epsilon
    if len(spent) and not stop:  # while a run goes on, its log may be ahead of its run.json
        epsilon = np.fmax(epsilon, spent[-1])

    counted = log.tail(1) if stop == "diverged" else log  # an earlier score would hide the end
    scores = _last_evaluation(counted, "val_") | _last_evaluation(counted, "test_")
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
    scores |= {column_name(name): numbers[name] for name in numbers if name.startswith("test_")}
    row = {name: ((record.get("plan") or {}) | record).get(name) for name in _RECORDED}
    row |= dict.fromkeys(USUAL_SCORES, math.nan)
    row |= scores if scores or record else _last_evaluation(log, "train_")
    row |= {
        "rounds": log["round"].iloc[-1],
        "epsilon": epsilon,
        "finished": bool(stop or not record),
    }
    row["acc_per_epsilon"] = row["val_acc"] / epsilon if 0 < epsilon < math.inf else math.nan
    return row | {"conditions": conditional_note(conditions) if conditions else None}


def _last_evaluation(log: pd.DataFrame, split: str) -> dict[str, float]:
    """The scores all come from one row, since an earlier loss would hide that the last was NaN."""
    evaluations = log.filter(regex=f"^{split}").dropna(how="all")
    return evaluations.iloc[-1].dropna().to_dict() if len(evaluations) else {}


def mean_accuracy_over_epsilon(rounds: pd.DataFrame) -> tuple[pd.Series, str]:
    """Each run's trapezoid area over the range of ε that all share, divided by its length."""
    points = rounds[["epsilon", "val_acc"]].replace(math.inf, math.nan).dropna()
    curves = {run: rows.to_numpy().T for run, rows in points.groupby(level=0)}
    curves = {
        run: (x, y) for run, (x, y) in curves.items() if x[0] < x[-1] and min(np.diff(x)) >= 0
    }
    low = max((x[0] for x, _ in curves.values()), default=0)
    high = min((x[-1] for x, _ in curves.values()), default=0)
    areas = {}
    for run, (x, y) in curves.items() if low < high else ():
        (first, last), inside = np.interp([low, high], x, y), (low <= x) & (x <= high)
        areas[run] = np.trapezoid([first, *y[inside], last], [low, *x[inside], high]) / (high - low)
    return pd.Series(areas, dtype=float), f"{format_epsilon(low, 3)} to {format_epsilon(high, 3)}"


def over_seeds(table: pd.DataFrame, by: str | list[str], columns: Sequence[str]) -> pd.DataFrame:
    """One row for each value of `by`, in order of appearance, with its number of `seeds`.

    Each of `columns` gives its mean, its sample standard deviation as `*_std`, and the 95% t
    interval of the mean, `*_low` to `*_high`. All four are NaN if a seed lacks the value, since a
    mean that skipped a diverged run would flatter its settings.
    """
    groups = table.astype(dict.fromkeys(columns, float)).groupby(by, sort=False, dropna=False)
    summary = {"seeds": (seeds := groups.size())}
    for name in columns:
        is_whole = groups[name].count() == seeds
        mean, std = groups[name].mean().where(is_whole), groups[name].std().where(is_whole)
        margin = special.stdtrit(seeds - 1, 0.975) * std / np.sqrt(seeds)
        summary |= {name: mean, f"{name}_std": std}
        summary |= {f"{name}_low": mean - margin, f"{name}_high": mean + margin}
    return pd.DataFrame(summary).reset_index()


def score_columns(runs: pd.DataFrame) -> list[str]:
    """The usual ones, the other known ones, and then the user's own."""
    known = [name for score in SCORES for split in SPLITS if (name := f"{split}_{score}") in runs]
    return list(dict.fromkeys([*USUAL_SCORES, *known, *runs.filter(regex="^(train|val|test)_")]))


def text_table(runs: pd.DataFrame, by: str | list[str], scores: Sequence[str]) -> pd.DataFrame:
    """For each value of `by`: its seeds, their largest ε, and each score as mean ± deviation."""
    means = over_seeds(runs, by, scores)
    groups = runs.assign(conditions=runs.get("conditions")).groupby(by, sort=False, dropna=False)
    largest = groups.epsilon.agg(lambda epsilon: format_epsilon(np.max(epsilon.to_numpy(float)), 3))
    marked = largest.replace("nan", "-") + np.where(groups.conditions.count(), MARK, "")
    cells = means.loc[:, :"seeds"].assign(epsilon=marked.to_numpy())
    for name in scores:
        cells[name] = [format_score(name, *pair) for pair in means[[name, f"{name}_std"]].values]
    return cells


def for_reading(runs: pd.DataFrame) -> list[pd.DataFrame]:
    """The runs and, if some are seeds of one experiment, the groups, as text."""
    scores = list(runs[score_columns(runs)].dropna(axis="columns", how="all"))
    # What all runs have in common is told in a note, which keeps the table narrow.
    own = [name for name in _SETTINGS if runs[name].nunique(dropna=False) > 1]
    tables = [
        runs[["run", *own, "rounds"]].merge(text_table(runs, "run", scores).drop(columns="seeds"))
    ]
    if not runs.group.is_unique:
        tables.append(text_table(runs, "group", ["rounds", *scores]))
        tables[1].insert(2, "rounds", tables[1].pop("rounds"))
    return [table.rename(columns={"auc": "mean_acc_over_ε"}) for table in tables]  # no ROC-AUC


def conditional_notes(runs: pd.DataFrame) -> list[str]:
    """Explains the mark beside a conditional ε. Groups are named if their reasons differ."""
    names = runs.groupby("conditions", sort=False).group.unique()
    starts = [f"For {', '.join(groups)}, " * (len(names) > 1) for groups in names]
    return [f"{MARK} {start}{note}" for start, note in zip(starts, names.index, strict=True)]


def definitions(runs: pd.DataFrame, auc_range: str) -> Iterator[str]:
    """The notes without which a figure would be misread. Even a paper's table keeps them."""
    yield from conditional_notes(runs)
    if not runs.group.is_unique:
        yield "Groups show the mean ± one standard deviation over seeds, and the largest ε."
    if names := ", ".join(runs.run[runs.per_client_noise.map(bool)]):
        yield f"Each client has its own ε in {names}: the largest is shown."
    if runs.auc.notna().any():
        yield f"The mean accuracy over ε is on validation data, over ε = {auc_range}."


def in_common(runs: pd.DataFrame) -> Iterator[str]:
    shared = {name: runs[name].iloc[0] for name in _SETTINGS if len(runs[name].unique()) == 1}
    said = [f"{n.replace('delta', 'δ =')} {v}" for n, v in shared.items() if v and v != "central"]
    if said:
        yield f"Every run: {', '.join(sorted(said))}."
    for group, names in runs.groupby("group", sort=False).run:
        if len(names) > 1 and not names.str.startswith(group).all():
            yield f"The group {group} holds runs that differ only in seed: {', '.join(names)}."


def cautions(runs: pd.DataFrame) -> Iterator[str]:
    """What limits the conclusions that the table allows."""
    yield from dict.fromkeys(note for notes in runs.notes for note in notes)
    differing = ["ε"] if runs.epsilon.max() > SAME_BUDGET_RATIO * runs.epsilon.min() else []
    recorded = runs.loc[runs.record.map(bool), ["delta", "data", "unit", "trust", "loss"]]
    differing += [name for name in recorded if recorded[name].map(repr).nunique() > 1]
    if differing:
        yield f"These runs differ in {' and in '.join(differing)}, so they do not rank methods."
