"""Runs side by side: the table, the plots and their export."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tffdp.analysis import kinds as plot_kinds
from tffdp.analysis import summary, tables
from tffdp.analysis.headings import label_of
from tffdp.analysis.logs import Found, Labels, read_logs, relabel
from tffdp.analysis.plots import make_figure
from tffdp.figures import files_of
from tffdp.paths import save_files, typed_path

_HEADINGS_IN_PRINT = {
    "epsilon": "ε",
    "delta": "δ",
    "acc_per_epsilon": "Acc./ε",
    summary.MEAN_OVER_EPSILON: "Mean acc. over ε",
}


def compare(*paths: object, labels: Labels | None = None) -> "Comparison":
    """Compares runs, from their logs alone.

    Args:
        paths: Runs, run folders, folders of them, bare CSV logs, or lists of those.
        labels: New names for runs or groups of seeds: {old: new}, or a list in order.
    """
    return Comparison(read_and_warn(paths, labels))


def read_and_warn(paths: Iterable[object], labels: Labels | None) -> Found:
    found = read_logs(paths)
    for problem in found.left_out:  # first, since it may be why the labels do not fit
        warnings.warn(problem, stacklevel=3)
    found = dataclasses.replace(found, logs=relabel(found.logs, labels))
    for caution in summary.cautions(found.logs):
        warnings.warn(caution, stacklevel=3)
    return found


class Comparison:
    """What `compare` returns. Print it, or leave it as the value of a notebook cell."""

    def __init__(self, found: Found) -> None:
        self._found, self._logs = found, found.logs

    @property
    def table(self) -> pd.DataFrame:
        """One row a run: where it ended, and what its accuracy cost."""
        return self._table.copy()

    @property
    def over_seeds(self) -> pd.DataFrame:
        """One row a group of seeds: each result's mean, and its standard deviation as `*_std`."""
        table = self.table
        results = ["rounds", "epsilon", *summary.score_columns(table)]
        means = summary.over_seeds(table, "group", results)
        means = means.drop(columns=[f"{name}_{end}" for name in results for end in ("low", "high")])
        if "conditions" in table:
            means = means.join(table.groupby("group").conditions.first(), on="group")
        return means

    @property
    def frame(self) -> pd.DataFrame:
        """One row a run and round, with every numeric column of the logs."""
        frames = {(log.name, log.group): log.metrics for log in self._logs}
        frame = pd.concat(frames, names=["run", "group"]).reset_index()
        if any(log.conditions for log in self._logs):
            frame["conditions"] = frame.run.map(self.table.set_index("run").conditions)
        return frame

    def plot(
        self,
        kind: str | None = None,
        *,
        labels: Labels | None = None,
        ax: Axes | None = None,
        width: float | None = None,
        font_size: float | None = None,
    ) -> Figure:
        """Draws one plot and returns its figure.

        Args:
            kind: One of `PLOT_KINDS`, any column of the logs or of `table`, such as "val_f1", or
                "COLUMN_vs_epsilon". The default is the overview, or its first panel on `ax`.
            labels: New names, for this plot only.
            ax: Axes of your own to draw on.
            width: The figure's width in inches.
            font_size: In points.
        """
        groups = self._groups
        if labels is not None:
            groups = plot_kinds.groups_of(relabel(self._logs, labels))
        if kind is None:
            kind = "overview" if ax is None else (*plot_kinds.overview_of(groups), "accuracy")[0]
        return make_figure(kind, groups, ax=ax, width=width, font_size=font_size)

    def save(
        self,
        out: str | PathLike[str],
        *,
        kinds: str | Iterable[str] | None = None,
        width: float | None = None,
        font_size: float | None = None,
    ) -> list[Path]:
        """Writes summary.csv, .md and .tex and each plot as PNG and PDF; returns their paths.

        Args:
            out: The folder, which is made if need be.
            kinds: The plots to draw. The default is every kind that the logs have values for.
            width: Each figure's width in inches.
            font_size: In points.
        """
        # Everything is drawn before anything is written, so a mistake leaves no half result.
        figures = {
            kind: self.plot(kind, width=width, font_size=font_size) for kind in self._kinds(kinds)
        }
        files: dict[str, str | bytes] = {
            "summary.csv": tables.as_csv(self.table),
            "summary.md": self.to_markdown(),
            "summary.tex": self.to_latex(),
        }
        for kind, figure in figures.items():
            files |= files_of(figure, file_stem(kind))
        return save_files(typed_path(out), files)

    def to_markdown(self) -> str:
        """Returns the table, and the means over seeds if there are any, as Markdown."""
        return tables.as_markdown(*summary.for_reading(self._table), notes=self._notes())

    def to_latex(self) -> str:
        """Returns the table, and the means over seeds if there are any, as booktabs tabulars."""
        printed = [
            cells.replace({"epsilon": {"inf": "∞"}}).rename(columns=_heading_in_print)
            for cells in summary.for_reading(self.table)
        ]
        # A reader of the paper must see what the figures are. The rest is for its author.
        visible = summary.definitions(self._logs)
        comments = [note for note in self._notes() if note not in visible]
        return tables.as_latex(*printed, notes=visible, comments=comments)

    def __repr__(self) -> str:
        # With a ± in every cell, the whole table of groups would wrap in a terminal.
        too_wide = ["val_loss", "acc_per_epsilon"]
        shown = [
            cells.drop(columns=too_wide, errors="ignore") if "seeds" in cells else cells
            for cells in summary.for_reading(self._table)
        ]
        return tables.as_text(*shown, notes=[*self._notes(), *self._found.not_searched])

    def _repr_html_(self) -> str:
        notes = [*self._notes(), *self._found.not_searched]
        return tables.as_html(*summary.for_reading(self._table), notes=notes)

    @functools.cached_property
    def _table(self) -> pd.DataFrame:
        return summary.summarise(self._logs)

    @functools.cached_property
    def _groups(self) -> list[plot_kinds.Group]:
        return plot_kinds.groups_of(self._logs)

    def _notes(self) -> list[str]:
        return [*summary.notes(self._logs), *self._found.left_out]

    def _kinds(self, named: str | Iterable[str] | None) -> list[str]:
        if named is not None:
            listed = [named] if isinstance(named, str) else named
            return [plot_kinds.checked_kind(kind, self._groups) for kind in listed]
        kinds = plot_kinds.usual_kinds(self._groups)
        # A bare CSV is not expected to hold a test score, nor regression an accuracy.
        skipped = [kind for kind in plot_kinds.PLOT_KINDS if kind not in [*kinds, "test_accuracy"]]
        if skipped and not any("rmse" in kind for kind in kinds):
            warnings.warn(f"No run has the values to draw: {', '.join(skipped)}.", stacklevel=3)
        return kinds


def file_stem(kind: str) -> str:
    """A column's name may hold a slash or a dot."""
    return re.sub(r"\W", "_", kind)


def _heading_in_print(column: str) -> str:
    heading = _HEADINGS_IN_PRINT.get(column) or label_of(column, short=True)
    return column.capitalize() if heading == column else heading
