"""Federated data sets: where they come from, and how they are split among clients."""

from tffdp.data.dataset import FederatedData  # noqa: F401
from tffdp.data.loading import load, load_with  # noqa: F401
from tffdp.data.named import NAMES, DataUnavailable, is_named  # noqa: F401
from tffdp.data.options import DataOptions  # noqa: F401
from tffdp.data.pool import Clients  # noqa: F401


def conditions_of_first_release(*_: object) -> tuple[str, ...]:  # TRANSITIONAL
    return ()
