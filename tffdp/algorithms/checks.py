"""Refuses an algorithm that its settings or its plan do not cover."""

import numpy as np

from tffdp.algorithms import ALGORITHMS
from tffdp.algorithms.settings import RoundSettings
from tffdp.errors import UsageError
from tffdp.privacy.plan import Plan


def check(plan: Plan, settings: RoundSettings, last_round: int) -> None:
    name, traits = settings.algorithm_name, settings.traits
    changed = settings.changed(type(settings)).difference(traits.own_settings)
    for owner, other in ALGORITHMS.items():
        for setting in changed.intersection(other.traits.own_settings):
            raise UsageError(f"{setting} is for algorithm {owner}.")
    lowest = [settings.in_round(int(np.argmin(each))) for each in settings.rate_schedules.values()]
    for extreme in (settings, *lowest):
        settings.implementation.check_settings(extreme)
    if (warm_up := settings.warm_up_rounds(plan)) >= last_round:
        raise UsageError(f"{name} spends its first {warm_up} rounds warming up. Give it more.")
    if traits.is_own_code and plan.is_dp_sgd:
        raise UsageError(
            f"{name} may read a client's batches as they are, so only client-level privacy covers "
            f"it. Leave unit {plan.unit} out."
        )
    is_private, way_out = plan.protects_clients, "Use unit example, or noise 0."
    if is_private and traits.sends_unclipped:
        raise UsageError(f"{name} is not covered: its clients send values past the clip. {way_out}")
    if is_private and traits.pools_clients:
        raise UsageError(f"Centralised training has no clients to protect. {way_out}")
    if is_private and traits.keeps_client_state and not plan.sampler_type.covers_client_state:
        raise UsageError(
            f"{name} keeps a state on each client, which the accounting of sampler {plan.sampler} "
            "does not cover. Leave sampler out."
        )
    if settings.weighting == "size" and not plan.is_dp_sgd and plan.clip != "none":
        raise UsageError(
            "Weighting by size would let a large client pass the clip. At client level it needs "
            "noise 0 and clip none."
        )
