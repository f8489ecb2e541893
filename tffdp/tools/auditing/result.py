"""What an audit found."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tffdp import figures, paths
from tffdp.analysis.tables import Printable
from tffdp.privacy.display import conditional_note, format_epsilon
from tffdp.runs.run import Run
from tffdp.tools.auditing.statistics import one_run_bound, one_shot_estimate, threshold_bound
from tffdp.tools.findings import Folder

_ALPHA = 0.05
# The shares of canaries guessed "in" and "out". All are tried, so each gets a part of α.
_GUESSES = ((1 / 2, 1 / 2), (1 / 8, 1 / 8), (1 / 32, 0))
_SUSPECT_ERRORS = 3  # standard errors of the inserted canaries' mean score
_NOISY = "The lower bound has 95% confidence. The last three figures are noisy, and decide nothing."
_MEANINGS = {
    "refuted": "Refuted. The lower bound is above the claim, which points to a fault.",
    "suspect": "Suspect. The estimate is above the claim by more than sampling error explains.",
    "consistent": "Consistent. Nothing here contradicts the claim. That does not prove it.",
}


class Audit(Printable):
    """What `audit` returns.

    Attributes:
        claimed: The run's ε.
        lower_bound: The true ε is at least this, with 95% confidence.
        estimate: The ε that the final model seems to give away. It is no bound.
        verdict: "refuted" (by the bound), "suspect" (by the estimate) or "consistent".
        conditions: What was taken from the data without noise. The audit does not test these.
        scores: A row for each canary: `is_inserted`, and its `final` and `by_round` scores, in
            standard deviations of the score of a direction that has nothing to do with the run.
    """

    def __init__(self, title: str, run: Run, conditions: tuple, scores: pd.DataFrame) -> None:
        plan, claimed = run.plan, run.epsilon
        self.claimed, self.scores, self._title = claimed, scores, title
        self.conditions = conditions = conditions if claimed < math.inf else ()
        self._notes = [f"The claimed {conditional_note(conditions)}"] if conditions else []
        seen, delta = scores.final[scores.is_inserted].to_numpy(), plan.delta

        def estimate(mean: float, std: float = 1) -> float:
            # Local noise must hide any two updates, and the opposite one would score the opposite.
            return one_shot_estimate((-mean if plan.trust == "local" else 0, 1), (mean, std), delta)

        self.lower_bound, self.estimate = _lower_bound(scores, delta), estimate(seen.mean())
        cautious = seen.mean() - _SUSPECT_ERRORS * max(seen.std(), 1) / len(seen) ** 0.5
        verdict = "suspect" if estimate(max(cautious, 0)) > claimed else "consistent"
        self.verdict = "refuted" if self.lower_bound > claimed else verdict
        groups = (scores.by_round[scores.is_inserted == side] for side in (False, True))
        null, inserted = ((each.mean(), max(each.std(ddof=0), 1e-6)) for each in groups)
        self._epsilons = {name: vars(self)[name] for name in ("claimed", "lower_bound", "estimate")}
        self._epsilons["estimate_fitted"] = estimate(seen.mean(), max(seen.std(), 1e-6))
        self._epsilons["estimate_all_rounds"] = one_shot_estimate(null, inserted, delta)
        self._epsilons["threshold_bound"] = threshold_bound((0, 1), seen, delta, _ALPHA)

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draws the canaries' scores against the final model, with the values of ε."""
        bins = np.histogram_bin_edges(self.scores.final, 40).tolist()
        names = ("claimed", "estimate", "lower_bound")
        values = ", ".join(f"{name.replace('_', ' ')} {self._rounded(name, 2)}" for name in names)
        with figures.axes(ax) as ax:
            for is_inserted, final in self.scores.groupby("is_inserted").final:
                label = f"{'inserted' if is_inserted else 'left out'} ({len(final):,})"
                ax.hist(final, bins, alpha=0.6, label=label)
            ax.set_xlabel("Cosine with the model's change, in standard deviations of a random one")
            ax.set(ylabel="Canaries", ymargin=0.25)
            ax.legend(loc="upper center", ncols=2)
            lines = [self._title, f"ε: {values} ({self.verdict})", *self._notes]
            figures.add_title(ax, "\n".join(lines))
        return figures.figure_of(ax)

    def save(self, out: Folder) -> list[Path]:
        """Writes audit.json, where an infinite ε is null, and the plot; returns their paths."""
        record: dict[str, object] = {"audit": self._title, "verdict": self.verdict}
        record |= {name: None if e == math.inf else e for name, e in self._epsilons.items()}
        record |= {"conditions": self.conditions, "note": self._notes[0]} if self._notes else {}
        files = figures.files_of(self.plot(), "audit")
        return paths.save_files(paths.typed_path(out), {"audit.json": json.dumps(record), **files})

    def _printed(self) -> tuple[list[pd.DataFrame], list[str], list[str]]:
        rows = [f"{n.replace('_', ' '):<21}ε = {self._rounded(n, 3)}" for n in self._epsilons]
        return [], [self._title, *rows, _NOISY, *self._notes, _MEANINGS[self.verdict]], []

    def _rounded(self, name: str, decimals: int) -> str:
        """A bound is rounded down, since a larger one would claim more than was measured."""
        if name.endswith("bound"):
            return f"{np.floor(self._epsilons[name] * 10**decimals) / 10**decimals:.{decimals}f}"
        return format_epsilon(self._epsilons[name], decimals)


def _lower_bound(scores: pd.DataFrame, delta: float) -> float:
    count, alpha, bounds = len(scores), _ALPHA / (2 * len(_GUESSES)), []
    for score in ("final", "by_round"):
        ranked = scores.sort_values(score).is_inserted.to_numpy()
        for top, bottom in (np.array(_GUESSES) * count).astype(int):
            correct = ranked[count - top :].sum() + (~ranked[:bottom]).sum()
            bounds.append(one_run_bound(count, top + bottom, correct, delta, alpha))
    return max(bounds)
