"""A plan in words. The sentences are in wording.toml, where they can be read in one place."""

import importlib.metadata
import importlib.resources
import tomllib
from typing import TYPE_CHECKING, Any

import numpy as np

from tffdp.privacy.display import span
from tffdp.privacy.mechanism import Mechanism
from tffdp.privacy.samplers import most_turns

if TYPE_CHECKING:
    from tffdp.privacy.plan import Plan

WORDING = tomllib.loads(
    (importlib.resources.files(__package__) / "wording.toml").read_text("utf-8")
)
_LIBRARY = f"dp-accounting {importlib.metadata.version('dp-accounting')}"


def describe(plan: "Plan", rounds: int) -> dict[str, Any]:
    """The figures of a plan's first rounds, and the sentences that its parts say of them."""
    mechanism, multipliers = Mechanism(plan), plan.noise_multipliers[:rounds]
    factors = plan.noise_factors or 1
    words: dict[str, Any] = {
        "plan": plan,
        "rounds": rounds,
        "noise": mechanism.noise,
        "grid": mechanism.noise.grid,
        "library": f"{plan.accountant.upper()}, as in {_LIBRARY}",
        "multipliers": span(
            [min(multipliers) * np.min(factors), max(multipliers) * np.max(factors)]
        ),
        "clips": span(plan.clip),
        "cohort": f"{span(plan.cohort_sizes[:rounds])} of {plan.clients:,} clients",
        "turns": most_turns(plan, rounds),
        "separation": plan.clients // plan.cohort_sizes[0],
        "batches": plan.batch_size and span(plan.batch_sizes),
        "steps": plan.local_steps and span(plan.local_steps),
        "most_shared": max(map(len, plan.overlaps or [()])),
        "not_covered": [],
    }
    sections = ["any", plan.unit, mechanism.sampler.wording, mechanism.noise.wording]
    sections += [name for name in ("overlaps", "per_client_noise") if getattr(plan, name)]
    for section in [*sections, "grouping"] if mechanism.clipper.grouping else sections:
        sentences = dict(WORDING[section])
        words["not_covered"] += [
            each.format_map(words) for each in sentences.pop("not_covered", ())
        ]
        words |= {name: sentence.format_map(words) for name, sentence in sentences.items()}
    return words
