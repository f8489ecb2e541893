"""The kinds of plot: what each one shows, and how it is drawn on one set of axes."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tffdp.analysis.curves import THIN, Group, Points, draw_curve
from tffdp.analysis.summary import shared_epsilon_interval, summarise

ROUND, EPSILON, ACCURACY = "Round", "Privacy spent, ε", "Validation accuracy"
PALE = THIN | {"linewidth": 0.9, "alpha": 0.45}
GREY = PALE | {"color": "0.2"}


@dataclasses.dataclass(frozen=True)
class Curves:
    """A curve for each group. With `training`, the cohort's own figures lie behind it."""

    needs: str
    axis_labels: tuple[str, ...]
    points: Points
    training: Points | None = None

    def drawable(self, groups: Sequence[Group]) -> list[Group]:
        return [group for group in groups if group.has(self.training or self.points)]

    def draw(self, ax: Axes, groups: Sequence[Group]) -> set[str]:
        """Returns what the legend has to explain."""
        notes = set()
        for group in self.drawable(groups):
            if self.training:
                look, overrides = ("Pale", PALE) if len(groups) > 1 else ("Grey", GREY)
                notes |= draw_curve(ax, group, self.training, **overrides)
                notes.add(f"{look}: the cohort during local training.")
            if group.has(self.points):
                notes |= draw_curve(ax, group, self.points)
                if self.training:
                    notes.add("With markers: validation.")
        ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), self.axis_labels, strict=False)))
        if self.axis_labels[0] == ROUND:
            ax.xaxis.set_major_locator(
                MaxNLocator("auto", integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1)
            )
        return notes


@dataclasses.dataclass(frozen=True)
class Dots:
    """One column of the summary table, a row for each group. Bars would need an axis from 0."""

    needs: str
    column: str
    axis_label: str

    def drawable(self, groups: Sequence[Group]) -> list[Group]:
        return list(self._values(groups))

    def draw(self, ax: Axes, groups: Sequence[Group]) -> set[str]:
        notes = set()
        values = self._values(groups)
        for row, (group, seeds) in enumerate(values.items()):
            style: dict[str, Any] = group.style | {"linestyle": "", "markersize": 6}
            ax.plot(seeds.mean(), row, label=group.name, zorder=3, **style)
            if len(seeds) > 1:
                ax.plot(seeds, [row] * len(seeds), "|-", color=style["color"], lw=0.6, alpha=0.7)
                notes.add(f"Marker: mean of {group.seeds}. Ticks: single seeds.")
        names = [textwrap.fill(group.label, 32) for group in values]
        ax.set_yticks(range(len(values)), names, parse_math=False, usetex=False)
        ax.set(xlabel=self.axis_label, ylabel="Run", ylim=(len(values) - 0.5, -0.5))
        ax.margins(x=0.1)
        ax.locator_params(axis="x", nbins=5)
        interval = shared_epsilon_interval([log for group in groups for log in group.logs])
        if self.column == "auc" and interval:
            notes.add("Area over ε = {:.3f} to {:.3f}, divided by its length.".format(*interval))
        return notes

    def _values(self, groups: Sequence[Group]) -> dict[Group, pd.Series]:
        table = summarise([log for group in groups for log in group.logs])
        values = {g: table.loc[table.group == g.name, self.column].dropna() for g in groups}
        return {group: seeds for group, seeds in values.items() if len(seeds)}


def _columns(*names: str) -> Points:
    return lambda metrics: pd.DataFrame(
        {name: metrics.index if name == "round" else metrics[name] for name in names}
    )


def _accuracy_per_epsilon(metrics: pd.DataFrame) -> pd.DataFrame:
    private = metrics[metrics.epsilon < float("inf")]
    return pd.DataFrame({"x": private.index, "y": private.val_acc / private.epsilon})


def _marginal_gain(metrics: pd.DataFrame) -> pd.DataFrame:
    change = metrics[["epsilon", "val_acc"]].dropna().diff()
    change = change[change.epsilon.between(0, float("inf"), inclusive="neither")]
    return pd.DataFrame({"x": change.index, "y": change.val_acc / change.epsilon})


BOTH = "val_acc and a finite epsilon"
PLOTS: dict[str, Curves | Dots] = {
    "accuracy": Curves("val_acc", (ROUND, ACCURACY), _columns("round", "val_acc")),
    "loss": Curves("val_loss", (ROUND, "Validation loss"), _columns("round", "val_loss")),
    "train_val_accuracy": Curves(
        "train_acc",
        (ROUND, "Accuracy"),
        _columns("round", "val_acc"),
        training=_columns("round", "train_acc"),
    ),
    "train_val_loss": Curves(
        "train_loss",
        (ROUND, "Loss"),
        _columns("round", "val_loss"),
        training=_columns("round", "train_loss"),
    ),
    "epsilon": Curves("a finite epsilon", (ROUND, EPSILON), _columns("round", "epsilon")),
    "sigma": Curves("sigma", (ROUND, "Noise multiplier, σ"), _columns("round", "sigma")),
    "accuracy_vs_epsilon": Curves(BOTH, (EPSILON, ACCURACY), _columns("epsilon", "val_acc")),
    "accuracy_per_epsilon": Curves(BOTH, (ROUND, f"{ACCURACY} / ε"), _accuracy_per_epsilon),
    "marginal_gain": Curves(
        f"{BOTH} at two rounds", (ROUND, "Marginal gain, Δaccuracy / Δε"), _marginal_gain
    ),
    "auc": Dots(
        f"{BOTH} over a range of ε that the runs share", "auc", "AUC of accuracy against ε"
    ),
    "test_accuracy": Dots("test_acc", "test_acc", "Final test accuracy"),
    "3d": Curves(BOTH, (ROUND, EPSILON, ACCURACY), _columns("round", "epsilon", "val_acc")),
}
PLOT_KINDS = ("overview", *PLOTS)


def panels_of(kind: str, groups: Sequence[Group]) -> list[Curves | Dots]:
    """Returns the plots that make up `kind`, without those that no run has the values for."""
    names = [kind]
    if kind == "overview":
        names = [
            "accuracy" if PLOTS["accuracy"].drawable(groups) else "train_val_accuracy",
            "accuracy_vs_epsilon",
            "epsilon",
            "sigma",
        ]
        if not PLOTS["accuracy_vs_epsilon"].drawable(groups):
            names[1] = "loss" if PLOTS["loss"].drawable(groups) else "train_val_loss"
    return [PLOTS[name] for name in names if PLOTS[name].drawable(groups)]
