"""What many runs on the same people cost together, by Rényi DP."""

import collections
import math

import numpy as np
from dp_accounting.rdp import rdp_privacy_accountant as library

from tffdp.privacy.accounting import rdp
from tffdp.privacy.display import conditional_note, format_epsilon
from tffdp.runs.run import Run

_ORDERS = (*(k / 10 for k in range(11, 110)), *range(11, 64), 80, 100, 128, 256, 512, 1024)
# Logarithmic, geometric and Poisson numbers of runs, by the shape of Papernot and Steinke 2022.
_COUNT_SHAPES = (0.0, 1.0, math.inf)
_KNOWN_SEED = (
    "Whoever knows a run's seed can remove its noise. Runs that share a known seed have no joint "
    "guarantee: this total is what the same runs cost without seeds."
)


def cost(charged: list[tuple[Run, int]]) -> tuple[float, list[str]]:
    """The ε of releasing so many rounds of each run, at their smallest δ, and sentences on it."""
    runs = [run for run, _ in charged]
    counts = collections.Counter((run.plan, rounds) for run, rounds in charged)
    adjacencies = {(plan.unit, plan.trust, plan.sampler) for plan, _ in counts}
    refusals = {
        "no run has started": not runs,
        "a run is not private": any(run.epsilon == math.inf for run in runs),
        "a run's noise reacts, and its filter bounds one order": any(
            r.record["react"] for r in runs
        ),
        "the runs differ in unit, trust or sampler": len(adjacencies) > 1,
        "the runs differ in their data or in who the clients are": len({*map(_whose, runs)}) > 1,
    }
    for reason in filter(refusals.get, refusals):
        return math.inf, [f"No joint guarantee, so the total ε is inf: {reason}."]

    delta = min(plan.delta for plan, _ in counts)
    ledgers = [plan.ledger.part(slice(rounds)) for plan, rounds in counts]
    # Each curve is that of the client whose privacy loss is largest.
    curves = np.array(
        [[rdp.divergences(each, a)[:, -1].max() for a in _ORDERS] for each in ledgers]
    )
    # Theorems 2 and 6 of that paper, for the costliest run. The library's public route takes an
    # event, and would need minutes for a plan with many noise levels.
    repeated = library._compute_rdp_repeat_and_select
    ways = [np.dot([*counts.values()], curves)]
    ways += [repeated(_ORDERS, curves.max(axis=0), len(runs), shape) for shape in _COUNT_SHAPES]
    totals = [float(library.compute_epsilon(_ORDERS, curve, delta)[0]) for curve in ways]
    total, logarithmic, geometric, poisson = (format_epsilon(each, 3) for each in totals)

    conditions = [*dict.fromkeys(reason for run in runs for reason in run.conditions)]
    said = [
        f"Tuning cost: {'conditional ' * bool(conditions)}ε = {total} at δ = {delta:g} for the "
        f"{len(runs):,} runs together, by RDP composition.",
        conditional_note(conditions) if conditions else "",
        _KNOWN_SEED * any(run.record["seed"] is not None for run in runs),
        f"Not what was done: a secret, random number of runs with that mean would cost "
        f"{logarithmic} (logarithmic), {geometric} (geometric) or {poisson} (Poisson), but only "
        "toward those who see the best run alone, which a server does not.",
        "Scores get no noise: no ε covers them, or a choice made by them.",
    ]
    return totals[0], list(filter(None, said))


def _whose(run: Run) -> str:
    """Equal for runs that protect the same units.

    An example or a person is the same under any partition, but another one makes other clients.
    """
    options = run.record["data_options"] | {"conditions": run.conditions}
    names = ["person_column"] if run.record["unit"] == "person" else []
    if run.record["unit"] == "client":
        names = ["clients", "partition", "client_column", "person_column", "exact_ids"]
        if "partition" in options:  # the conditions say what a simulated split has read
            names += ["split_seed", "test_fraction", "conditions"]
        if "examples_per_client" in options:  # which rows are repeated depends on the hold-out
            names += ["examples_per_client", "val_fraction", "folds", "fold"]
    return repr([run.record["data"], *map(options.get, names)])
