"""What every study asks of its sweeps."""

from tffdp.errors import UsageError
from tffdp.sweeps import Sweep


def whole(sweep: Sweep) -> Sweep:
    """`sweep`, unless a cell failed: a study reports on all of its runs or on none."""
    for name, error in sweep.failures.items():
        raise UsageError(f"The run {sweep.path / name} failed: {error}")
    return sweep
