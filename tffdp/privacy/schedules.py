"""Noise schedules: round t of T, counted from 0, gets the noise multiplier z * f(t, T)."""

import functools
import math
from collections.abc import Callable

from tffdp.errors import UsageError, one_of, real_number

LOW, HIGH = 1.0, 1.6


def flat(t: int, rounds: int, low: float, high: float) -> float:
    return 1.0


def step5_low_to_high(t: int, rounds: int, low: float, high: float) -> float:
    """Five stages of equal length, evenly spaced from `low` to `high`."""
    return low + (high - low) * (5 * t // rounds) / 4


def step5_high_to_low(t: int, rounds: int, low: float, high: float) -> float:
    return step5_low_to_high(t, rounds, high, low)


def cosine(t: int, rounds: int, low: float, high: float) -> float:
    """Half a cosine wave, from `high` in the first round to `low` in the last."""
    return low + (high - low) * (1 + math.cos(math.pi * _progress(t, rounds))) / 2


def linear_decreasing(t: int, rounds: int, low: float, high: float) -> float:
    return high - (high - low) * _progress(t, rounds)


def exponential_decay(t: int, rounds: int, low: float, high: float) -> float:
    return high * (low / high) ** _progress(t, rounds)


def _progress(t: int, rounds: int) -> float:
    return t / max(rounds - 1, 1)


SCHEDULES = {
    schedule.__name__: schedule
    for schedule in (
        flat,
        step5_low_to_high,
        step5_high_to_low,
        cosine,
        linear_decreasing,
        exponential_decay,
    )
}


def parse(text: str) -> tuple[str, Callable[[int, int], float]]:
    """The standard spelling and the function of `NAME` or `NAME:LOW,HIGH`."""
    typed, has_range, bounds = text.partition(":")
    name = one_of("schedule", typed, SCHEDULES)
    if not has_range:
        return name, functools.partial(SCHEDULES[name], low=LOW, high=HIGH)
    if name == "flat":
        raise UsageError("The flat schedule takes no range: set the noise itself instead.")
    try:
        low, high = map(float, bounds.split(","))
    except ValueError:
        raise UsageError(f"Write a schedule's range as in {name}:1,1.6, not {text!r}.") from None
    if real_number("A schedule's low end", low) > real_number("A schedule's high end", high):
        raise UsageError(f"A schedule's low end comes first: write {name}:{high:g},{low:g}.")
    return f"{name}:{low:.15g},{high:.15g}", functools.partial(SCHEDULES[name], low=low, high=high)
