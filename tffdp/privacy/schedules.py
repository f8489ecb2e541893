"""Noise schedules: each round's factor on the noise multiplier."""

import math

from tffdp.errors import UsageError, one_of

# u runs from 0 in the first round to 1 in the last, and k from 0 to 4 in five equal stages.
_FORMULAS = {
    "flat": lambda u, k, low, high: 1.0,
    "step5_low_to_high": lambda u, k, low, high: low + (high - low) * k / 4,
    "step5_high_to_low": lambda u, k, low, high: high - (high - low) * k / 4,
    "cosine": lambda u, k, low, high: low + (high - low) * (1 + math.cos(math.pi * u)) / 2,
    "linear_decreasing": lambda u, k, low, high: high - (high - low) * u,
    "exponential_decay": lambda u, k, low, high: high * (low / high) ** u,
}
SCHEDULES = tuple(_FORMULAS)


def factors(text: str, rounds: int) -> list[float]:
    name, low, high = _parse(text)
    formula, last = _FORMULAS[name], max(rounds - 1, 1)
    return [formula(t / last, 5 * t // rounds, low, high) for t in range(rounds)]


def standard_spelling(text: str) -> str:
    name, low, high = _parse(text)
    return f"{name}:{low:.15g},{high:.15g}" if ":" in text else name


def _parse(text: str) -> tuple[str, float, float]:
    """`NAME:LOW,HIGH`, or `NAME` for the thesis's range."""
    typed, has_range, bounds = text.partition(":")
    name = one_of("schedule", typed, SCHEDULES)
    try:
        low, high = map(float, bounds.split(",")) if has_range else (1.0, 1.6)
    except ValueError:
        low = high = math.nan
    if not 0 < low <= high < math.inf or (has_range and name == "flat"):
        raise UsageError(f"Bad range in schedule {text!r}. Write flat, or as in cosine:1,1.6.")
    return name, low, high
