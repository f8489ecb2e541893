"""Federated data sets: where they come from, and how they are split among clients."""

from tffdp.data.dataset import FederatedData
from tffdp.data.loading import conditions_of_first_release, digits_instead, load, load_with
from tffdp.data.named import DataUnavailable
from tffdp.data.options import DataOptions
from tffdp.data.pool import Clients
from tffdp.data.sources import NAMES, is_named

__all__ = [
    "NAMES",
    "Clients",
    "DataOptions",
    "DataUnavailable",
    "FederatedData",
    "conditions_of_first_release",
    "digits_instead",
    "is_named",
    "load",
    "load_with",
]
