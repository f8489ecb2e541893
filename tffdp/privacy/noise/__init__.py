"""The kinds of noise. base.py says what one is, and draws.py makes the random numbers."""

from tffdp.privacy.noise.draws import (  # noqa: F401
    Recurrence,
    add_to_gradient,
    correlate,
    for_round,
    skellam,
)
