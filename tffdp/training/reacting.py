"""Noise that reacts: a rule chooses each round's noise, and a filter holds it to the budget."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tffdp.errors import UsageError, real_number
from tffdp.privacy.accounting.renyi_filter import RenyiFilter
from tffdp.privacy.accounting.search import MOST_NOISE
from tffdp.privacy.plan import Plan
from tffdp.runs import folder
from tffdp.runs.run import CHOSEN_NOISE, read_metrics

if TYPE_CHECKING:
    import pandas as pd

# From the log so far, the weights and the even noise, to the next round's noise multiplier.
Rule = Callable[["pd.DataFrame", list[np.ndarray], float], float]

# The columns that a rule sees. The others may come from the training data, with no noise.
_SAFE_COLUMNS = ("round", "sigma", "clip", "val_acc", "val_loss", "val_balanced_acc", "val_roc_auc")


def plateau(log: pd.DataFrame, weights: list[np.ndarray], even_noise: float) -> float:
    """Starts a quarter above the even noise, and lowers it by 15% whenever validation stalls."""
    if log.empty:
        return 1.25 * even_noise
    noise, losses = log["sigma"].iloc[-1], log["val_loss"]
    if losses.iloc[-1] > 0.95 * losses.iloc[:-1].min():  # false if either is missing
        noise *= 0.85
    return max(noise, even_noise)  # any less, and the budget might not last


RULES: dict[str, Rule] = {"plateau": plateau}


class Reaction:
    """A run's rule and filter. Each choice is on disk before its round starts.

    So a round that is done again keeps it: the same draw at two scales would give the sum away.
    """

    def __init__(
        self, rule: str | Rule, plan: Plan, rounds: int, path: Path, *, resumes: bool
    ) -> None:
        self._rule = RULES[rule] if isinstance(rule, str) else rule
        self._path, self._chosen = path, folder.read_chosen_noise(path) if resumes else []
        self.filter = RenyiFilter(plan, rounds)
        if not all(map(self.filter.admit, self._chosen)):
            raise UsageError(f"{path / CHOSEN_NOISE} passes the budget. {folder.AFRESH}")

    def noise(self, round_: int, weights: list[np.ndarray]) -> float | None:
        """The round's noise multiplier, or None if the filter ends the run."""
        if round_ > len(self._chosen):
            raise UsageError(f"{self._path / CHOSEN_NOISE} is gone. {folder.AFRESH}")
        if round_ == len(self._chosen):
            log = read_metrics(self._path).filter(_SAFE_COLUMNS)
            choice = self._rule(log, weights, self.filter.even_noise())
            choice = real_number("The noise that react returns", choice, below=MOST_NOISE)
            if not self.filter.admit(choice):
                return None
            self._chosen.append(choice)
            folder.write_chosen_noise(self._path, self._chosen)
        return self._chosen[round_]
