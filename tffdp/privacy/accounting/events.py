"""What one step of a ledger is, in the manner of dp_accounting's events.

An accountant refuses an event that it has no formula for.
"""

from typing import NamedTuple, NoReturn

from tffdp.errors import UsageError


class Gaussian(NamedTuple):
    """Gaussian noise with no sampling.

    Such steps add up to one Gaussian mechanism, whose squared sensitivity is their number. So that
    number need not be whole.
    """


class PoissonSampled(NamedTuple):
    """Gaussian noise on a sample that each unit joins independently, at the ledger's rate."""


class SampledWithoutReplacement(NamedTuple):
    """Gaussian noise on a sample of a fixed size: the ledger's rate times the population."""

    population: int


class Skellam(NamedTuple):
    """Skellam noise on a sum of integer vectors, with no sampling."""

    l2: float  # the sensitivities, Δ₂ and Δ₁
    l1: float
    variance: float  # μ


Event = Gaussian | PoissonSampled | SampledWithoutReplacement | Skellam


def refuse(event: object, accountant: str) -> NoReturn:
    raise UsageError(f"The {accountant} accountant does not cover the event {event!r}.")
