"""Searching for the least noise that meets a budget."""

import functools
import math
from collections.abc import Callable

from scipy import optimize

from tffdp.errors import UsageError

MOST_NOISE = 1e6
LEAST_NOISE = 1e-2  # anything less is charged as no noise at all


class OutOfReach(UsageError):
    """No noise meets the budget."""


def least_noise(epsilon_at: Callable[[float], float], budget: float, lowest_factor: float) -> float:
    """The least noise multiplier that meets the budget. `lowest_factor` is the schedule's."""
    epsilon_at = functools.cache(epsilon_at)

    def excess(log_noise: float) -> float:
        return math.log(max(epsilon_at(math.exp(log_noise)), 1e-12) / budget)

    # Walk out to a bracket from the middle: the accountants are slow at the extremes.
    step = math.log(3)
    low = high = -math.log(lowest_factor)
    while excess(high) > 0:
        if math.exp(high + step) >= MOST_NOISE / 2:
            raise OutOfReach(
                f"No noise meets ε = {budget:g}. Try fewer rounds or, under distributed trust, "
                f"more bits. Here the least ε is {round_up(epsilon_at(math.exp(high)), 2):g}."
            )
        low, high = high, high + step
    while excess(low) <= 0:
        if math.exp(low - step) * lowest_factor < LEAST_NOISE:
            return math.exp(low)
        low, high = low - step, low
    noise = round_up(math.exp(optimize.brentq(excess, low, high, xtol=1e-5)))
    while epsilon_at(noise) > budget:  # account for the very number that will be used
        noise = round_up(noise * 1.00002)
    return noise


def round_up(value: float, digits: int = 5) -> float:
    """To so many significant digits."""
    decimals = digits - 1 - math.floor(math.log10(value))
    return round(math.ceil(value * 10**decimals) / 10**decimals, decimals)
