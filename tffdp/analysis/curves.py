"""Draws a group of runs, in the style that it keeps in every plot."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tffdp.analysis.logs import Log

# Okabe and Ito's colour-blind safe palette without its faint yellow, then Paul Tol's muted one.
# The three lengths share no factor, so 660 groups pass before a style repeats.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
COLOURS += ["#882255", "#999933", "#332288", "#888888", "#117733"]
MARKERS = "os^DvPX*<>p"
DASHES = ["-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (1, 1)), (0, (8, 2))]
THIN: dict[str, Any] = {"linestyle": "-", "linewidth": 0.5, "marker": ".", "markersize": 1}
MARKERS_PER_CURVE = 7
GOLDEN_RATIO = 1.618  # Its multiples spread evenly, however many groups there are.

# Turns a run's metrics into the points of one curve: a column an axis, a row a round.
Points = Callable[[pd.DataFrame], pd.DataFrame]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in seed, or one run alone."""

    name: str
    logs: list[Log]
    place: int
    label: str  # the name, with the number of seeds where the groups differ in that
    seeds: str  # what a caption calls this group's runs

    @property
    def style(self) -> dict[str, Any]:
        return {
            "color": COLOURS[self.place % len(COLOURS)],
            "marker": MARKERS[self.place % len(MARKERS)],
            "linestyle": DASHES[self.place % len(DASHES)],
            "linewidth": 1.3,
            "markersize": 4,
        }

    def curves(self, points: Points) -> list[pd.DataFrame]:
        """Returns each run's finite points."""
        frames = [points(log.metrics) for log in self.logs]
        return [frame[np.isfinite(frame.to_numpy()).all(axis=1)] for frame in frames]

    def has(self, points: Points) -> bool:
        return any(
            np.isfinite(points(log.metrics).to_numpy()).all(axis=1).any() for log in self.logs
        )


def groups_of(logs: Sequence[Log]) -> list[Group]:
    names = dict.fromkeys(log.group for log in logs)
    members = {name: [log for log in logs if log.group == name] for name in names}
    alike = len({len(runs) for runs in members.values()}) == 1
    groups = []
    for place, (name, runs) in enumerate(members.items()):
        count = f"{len(runs)} seeds"
        label = name if alike or len(runs) == 1 else f"{name} ({count})"
        groups.append(Group(name, runs, place, label, count if alike else "the seeds"))
    return groups


def draw_curve(ax: Axes, group: Group, points: Points, **overrides: Any) -> set[str]:
    """Draws the mean over seeds with its band, and returns what the legend has to explain."""
    curves = group.curves(points)
    by_round = pd.concat(curves).groupby(level="round")
    # A mean over fewer and fewer seeds would jump wherever one of them stops.
    shared = by_round.size() == len(curves)
    mean, spread = by_round.mean()[shared], by_round.std()[shared].iloc[:, -1]
    style = group.style | overrides
    # Staggered markers keep curves that coincide visible.
    step = max(1, round(len(mean) / MARKERS_PER_CURVE))
    markevery = slice(int(group.place * GOLDEN_RATIO % 1 * step), None, step)
    ax.plot(*mean.to_numpy().T, label=group.name, markevery=markevery, **style)

    notes = set()
    if len(curves) > 1 and len(mean):
        has_band = mean.shape[1] == 2 and spread.max() > 1e-12
        notes.add(f"Line: mean of {group.seeds}.")
        if has_band:
            x, y = mean.to_numpy().T
            ax.fill_between(x, y - spread, y + spread, color=style["color"], alpha=0.15, lw=0)
            notes.add("Shaded band: ±1 standard deviation.")
    for curve in curves:
        alone = pd.Series(~curve.index.isin(mean.index), curve.index)
        if not alone.any():
            continue
        joined = curve.where(alone | alone.shift(-1, fill_value=False))
        ax.plot(*joined.to_numpy().T, **(style | THIN))
        notes.add("Thin lines: single seeds, where the others have no value.")
    return notes
