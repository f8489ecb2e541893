"""What the studies measure beyond a run's own scores. Each function gives a column of the runs."""

import functools
import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from tffdp.analysis.summary import over_seeds
from tffdp.privacy.display import format_epsilon
from tffdp.tools.studies.derived import SAMPLING_RATE

_ORDERS = range(2, 101)  # of the Rényi divergence


def optimum(runs: pd.DataFrame) -> pd.Series:
    """F*: the training loss of the problem's centralised run."""
    losses = runs.nonprivate_full_train_loss.where(runs.sweep == "optimum")
    return losses.groupby([runs.family, runs.split]).transform("first")


def gap(runs: pd.DataFrame) -> pd.Series:
    """log₁₀(F − F*). It also takes rounds in place of runs."""
    excess = (runs.nonprivate_full_train_loss - runs.optimum).astype(float)
    return np.log10(excess.where(excess > 0))


def bound(runs: pd.DataFrame) -> pd.Series:
    """The ε that DP-SCAFFOLD's paper would claim, rounded up."""
    settings = runs[["clients", "records", "noise_multiplier", "rounds", "local_steps"]]
    settings = settings[runs.sweep.isin(["runs", "full-k"])]
    return settings.apply(lambda row: format_epsilon(paper_bound(*row), 2), axis="columns")


def gain(runs: pd.DataFrame) -> pd.Series:
    """Points of test accuracy over flat noise with the same seed, and so the same cohorts."""
    flat = runs.test_acc.where((runs.method == "flat") & (runs.sweep == "runs"))
    paired = flat.groupby([runs.setting, runs.epsilon, runs.seed]).transform("first")
    return (100 * (runs.test_acc - paired)).where(runs.method != "flat")


def interval(runs: pd.DataFrame) -> pd.Series:
    """The 95% t interval of the mean gain, with † if it leaves 0 out."""
    means = over_seeds(runs[runs.sweep == "runs"], "case", ["gain"]).dropna()
    ends = zip(means.case, means.gain_low, means.gain_high, strict=True)
    return runs.case.map({c: f"{a:+.2f} to {b:+.2f}{'†' * (a * b > 0)}" for c, a, b in ends})


def costs(runs: pd.DataFrame) -> pd.Series:
    """A round's seconds and megabytes, and the run's. Centralised training sends nothing."""
    sent = (runs.nonprivate_bytes / 1e6).where(runs.algorithm != "centralised", 0)
    each = zip(runs.nonprivate_seconds, sent, sent * runs.rounds, strict=True)
    return pd.Series(["{:.2f}; {:.1f}; {:,.0f}".format(*figures) for figures in each])


def updates(runs: pd.DataFrame) -> pd.Series:
    return runs.run.map(lambda run: f"{sum(run.plan.cohort_sizes):,}")


@functools.cache
def paper_bound(users: int, records: int, noise: float, rounds: int, steps: int) -> float:
    """The ε that Noble and others claim toward a third party, at δ = 1/(users x records).

    `noise` is twice their σ. The bound is very loose, and only for comparison.
    """
    step = _subsampled(lambda order: 2 * order / (noise**2 * SAMPLING_RATE * users))
    round_ = _subsampled(lambda order: steps * step(order))
    return min(rounds * round_(a) + math.log(users * records) / (a - 1) for a in _ORDERS)


def _subsampled(divergence: Callable[[int], float]) -> Callable[[int], float]:
    """Wang, Balle and Kasiviswanathan 2019, Theorem 9: sampling without replacement."""
    logs = {j: math.log(2) + (j - 1) * divergence(j) for j in _ORDERS}
    logs[2] = divergence(2) + math.log(min(-4 * math.expm1(-divergence(2)), 2))

    def amplified(a: int) -> float:
        terms = (math.log(math.comb(a, j) * SAMPLING_RATE**j) + logs[j] for j in range(2, a + 1))
        return float(special.logsumexp([0, *terms])) / (a - 1)

    return amplified
