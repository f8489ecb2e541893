"""Membership inference on a finished model: a low loss suggests a member (Yeom et al. 2018)."""

import functools
import hashlib
import html
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special, stats
from sklearn import metrics

from tffdp.analysis import drawing
from tffdp.data import Clients, FederatedData
from tffdp.data.holding_out import FEW_CLIENTS
from tffdp.errors import UsageError
from tffdp.paths import saving_to, typed_path
from tffdp.privacy.display import conditional_note, format_epsilon
from tffdp.runs import own_data
from tffdp.runs.evaluation import score_targets
from tffdp.runs.run import Run, with_model

_FEWEST_UNITS = 5
_ALPHA = 0.05
_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
_PROVES_NOTHING = "A stronger attack may do better, so a failed attack proves nothing."
_HOW_TO_HOLD_OUT = {
    "client": f"Whole clients are held out only from {FEW_CLIENTS} clients on, of data that is "
    "loaded for client level with no person_column. Use more clients, or a larger val_fraction.",
    "example": "They must be held out of the training clients, at random. Load the data with "
    "unit='example', a val_fraction above 0 and no person_column, and train again.",
    "person": "Train with a larger val_fraction or test_fraction.",
}


def attack(run: Run | str | os.PathLike[str], data: object = None) -> "Attack":
    """Tries to tell a model's training clients, examples or persons from those held out.

    It guesses by their mean loss, for the unit that the run protects. The result reads the data
    with no noise, so the run's guarantee does not cover it.

    Args:
        run: A finished run, or its folder. It is only read.
        data: The run's data, unless that is a named data set: what `load` was given, or what it
            returned.
    """
    run = with_model(run)
    data, unit = own_data.data_of(run, data), run.record["unit"]
    candidates = _candidates(data, unit)
    members, others = candidates.counts()
    if min(members, others) < _FEWEST_UNITS:
        raise UsageError(
            f"{data.name} has {members:,} training {unit}s and {others:,} held-out {unit}s of the "
            f"same population, and an attack needs {_FEWEST_UNITS} of each. "
            + _HOW_TO_HOLD_OUT[unit]
        )
    candidates, notes = _without_copies(data, candidates)

    targets = score_targets(run, data, candidates.rows)
    place = targets["example"].to_numpy()
    targets = targets.assign(is_member=candidates.is_member[place])
    targets["loss"] = targets["loss"].fillna(math.inf)
    units = targets.groupby(candidates.units[place]).agg({"loss": "mean", "is_member": "first"})
    return Attack(run, units["loss"].to_numpy(), units["is_member"].to_numpy(), notes)


class Attack:
    """What `attack` returns.

    `auc` is the probability that a member has a lower loss than a non-member. Guessing gives 0.5.
    """

    def __init__(
        self, run: Run, losses: np.ndarray, is_member: np.ndarray, notes: list[str]
    ) -> None:
        self._run, self._notes = run, notes
        self._members, self._others = int(is_member.sum()), int((~is_member).sum())
        ranks = -stats.rankdata(losses)  # finite, even where a loss is not
        self._fpr, self._tpr, _ = metrics.roc_curve(is_member, ranks, drop_intermediate=False)
        self.auc = float(metrics.auc(self._fpr, self._tpr))

    @drawing.plot_style()
    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draws the ROC curve on log axes, under the bound that the run's ε and δ allow."""
        is_own_figure = ax is None
        if ax is None:
            ax = drawing.new_figure(height=5).add_subplot()
        figure = ax.get_figure(root=True)
        assert figure is not None
        least = 1 / min(self._members, self._others)  # a lower rate cannot be measured
        rates, is_shown = np.geomspace(least, 1, 400), self._fpr > 0
        blue, orange = drawing.COLOURS[:2]
        styles: dict[str, drawing.Style] = {}

        def draw(label: str, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
            ax.plot(x, y, **style)
            styles[label] = style

        draw(f"attack: AUC {self.auc:.3f}", self._fpr[is_shown], self._tpr[is_shown], color=blue)
        draw("its lower limit (95%)", *self._cautious_curve, color=blue, linestyle=":")
        draw("guessing", rates, rates, color="0.4", linestyle="--")
        if self._run.epsilon < math.inf:
            draw(f"bound: {self._guarantee}", rates, self._bound(rates), color=orange)
            ax.fill_between(rates, self._bound(rates), 1, color=orange, alpha=0.1, linewidth=0)
        ax.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least / 2, 1.1))
        ax.set(xlabel="False positive rate", ylabel="True positive rate")
        title = drawing.wrap(self._title.replace(": ", "\n"), ax.bbox.width / figure.dpi)
        ax.set_title(title, **drawing.AS_TYPED)
        caption = "\n".join([*self._conditional_notes, _PROVES_NOTHING])
        drawing.add_legend(figure if is_own_figure else ax, styles, caption)
        return figure

    def save(self, out: str | os.PathLike[str]) -> list[Path]:
        """Writes attack.json, with the summary and the curve, and the plot; returns their paths."""
        folder = typed_path(out)
        check_outside(self._run, folder)
        record = {"summary": repr(self).splitlines(), "auc": self.auc}
        record |= {"false_positive_rate": [*self._fpr], "true_positive_rate": [*self._tpr]}
        with saving_to(folder):
            (folder / "attack.json").write_text(json.dumps(record) + "\n", "utf-8")
            return [folder / "attack.json", *drawing.save_figure(self.plot(), folder / "attack")]

    def __repr__(self) -> str:
        epsilon, delta = self._run.epsilon, self._run.record["delta"]
        is_private = epsilon < math.inf
        most = 1 - (1 - delta) ** 2 * special.expit(-epsilon)  # the area under the bound
        allows = f"{self._guarantee} allows {_up(most)}" if is_private else "the run is not private"
        lines = [
            self._title,
            f"AUC {self.auc:.3f}: guessing gives 0.5 ± {self._margin:.3f} (95%), and {allows}.",
        ]
        for rate in _FALSE_POSITIVE_RATES:
            if rate * self._others >= 1:
                found = self._tpr[self._fpr <= rate].max()
                bound = f" (bound {_up(self._bound(np.array(rate)))})" if is_private else ""
                lines.append(
                    f"True positive rate {found:.3f}{bound} at a false positive rate of {rate:g}."
                )
        most_accused, least_found = self._cautious_curve
        if is_private and (least_found > self._bound(most_accused)).any():
            verdict = (
                "The attack passes the bound by more than sampling error. Either the members and "
                "the others differ in some other way, or the guarantee does not hold."
            )
        elif self.auc > 0.5 + self._margin:
            within = ", within the bound" if is_private else ""
            verdict = f"The attack does better than guessing{within}."
        else:
            verdict = "The attack does no better than guessing."
        return "\n".join([*lines, *self._notes, *self._conditional_notes, verdict, _PROVES_NOTHING])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'

    def _bound(self, false_positive_rate: np.ndarray) -> np.ndarray:
        """The most true positives under (ε, δ): Kairouz, Oh and Viswanath 2015, Theorem 2.1."""
        factor, delta = math.exp(min(self._run.epsilon, 700)), self._run.record["delta"]
        one_way = factor * false_positive_rate + delta
        other_way = 1 - (1 - delta - false_positive_rate) / factor
        return np.minimum(np.minimum(one_way, other_way), 1)

    @functools.cached_property
    def _cautious_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Clopper-Pearson limits on both rates, which share α among all the thresholds."""
        members, others = self._members, self._others
        found, accused = np.rint(self._tpr * members), np.rint(self._fpr * others)
        least_found = stats.beta.ppf(_ALPHA / 2 / members, found, members - found + 1)
        most_accused = stats.beta.isf(_ALPHA / 2 / others, accused + 1, others - accused)
        return np.nan_to_num(most_accused, nan=1), np.nan_to_num(least_found, nan=0)

    @property
    def _margin(self) -> float:
        """How far the AUC of guesses strays, by the variance of the Mann-Whitney statistic."""
        variance = (self._members + self._others + 1) / (12 * self._members * self._others)
        return stats.norm.isf(_ALPHA / 2) * math.sqrt(variance)

    @property
    def _title(self) -> str:
        return (
            f"Membership inference on {self._run.path.resolve().name}: {self._members:,} training "
            f"{self._run.record['unit']}s against {self._others:,} held out"
        )

    @property
    def _guarantee(self) -> str:
        return f"ε = {format_epsilon(self._run.epsilon, 2)}, δ = {self._run.record['delta']:g}"

    @property
    def _conditional_notes(self) -> list[str]:
        return [conditional_note(self._run.conditions)] if self._run.conditions else []


def check_outside(run: Run, folder: Path) -> None:
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise UsageError(
            f"An attack's results are not private, so they stay out of the run folder {run.path}."
        )


class _Candidates(NamedTuple):
    """Rows of the data, the number of the unit that each belongs to, and whether it trained."""

    rows: np.ndarray
    units: np.ndarray
    is_member: np.ndarray

    def counts(self) -> tuple[int, int]:
        """How many units trained, and how many were held out."""
        return len({*self.units[self.is_member]}), len({*self.units[~self.is_member]})


def _candidates(data: FederatedData, unit: str) -> _Candidates:
    """The training units, and those that only a random draw kept from being training units.

    A test set that came with the data may be of another population, so it is never used.
    """
    held_out = [data.validation]
    if data.options.get("test_fraction"):
        held_out.append(data.test_by_client or data.test)
    if unit != "person" and data.train.persons is not None:
        held_out = []  # whole persons are held out, who are neither clients nor single examples
    elif unit == "client":
        held_out = _whole_clients(data, held_out)
    elif unit == "example":
        held_out = _rows_of_training_clients(data, held_out)

    parts = [data.train, *held_out]
    rows, sizes = np.concatenate([part.rows for part in parts]), np.hstack([p.sizes for p in parts])
    is_member = np.arange(len(rows)) < len(data.train.rows)
    if unit == "client":
        return _Candidates(rows, np.repeat(np.arange(len(sizes)), sizes), is_member)
    if unit == "person" and data.train.persons is not None:
        return _Candidates(rows, data.train.persons[rows], is_member)
    return _Candidates(rows, np.arange(len(rows)), is_member)


def _whole_clients(data: FederatedData, held_out: list[Clients]) -> list[Clients]:
    """Those parts that share no client with the training clients, or with each other."""
    whole, seen = [], set(data.train.ids)
    for part in held_out:
        if part is not data.test and seen.isdisjoint(part.ids):  # data.test has no clients
            whole.append(part)
            seen.update(part.ids)
    return whole


def _rows_of_training_clients(data: FederatedData, held_out: list[Clients]) -> list[Clients]:
    """A new client's examples would stand out even if the model had learned no single example."""
    if data.options.get("partition") == "iid" or data.train.sizes.max() == 1:
        return held_out
    # Test rows with no client were drawn before the others were partitioned.
    return [part for part in held_out if part is data.test or {*part.ids} <= {*data.train.ids}]


def _without_copies(data: FederatedData, candidates: _Candidates) -> tuple[_Candidates, list[str]]:
    """Leaves out the examples that several units hold, on both sides, so that neither is biased."""
    features, labels = np.asarray(data.train.features), np.asarray(data.train.labels)
    digests = [
        hashlib.sha256(features[row].tobytes() + labels[row].tobytes()).digest()
        for row in candidates.rows
    ]
    holders = pd.Series(candidates.units).groupby(pd.factorize(np.array(digests, object))[0])
    is_copy = holders.transform("nunique").to_numpy() > 1
    if not is_copy.any():
        return candidates, []
    copies = f"{is_copy.sum():,} of {len(is_copy):,} examples are copies of one another"
    rest = _Candidates(*(array[~is_copy] for array in candidates))
    if min(rest.counts()) < _FEWEST_UNITS:  # as in a table whose columns have few values
        return candidates, [f"{copies}, too many to leave out. They blur who was trained on."]
    return rest, [f"{copies}, and are left out."]


def _up(bound: np.ndarray | float) -> str:
    return format_epsilon(float(bound), 3)  # an upper bound is rounded up, as ε is
