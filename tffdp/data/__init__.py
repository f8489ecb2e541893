"""Federated data sets: where they come from, and how they are split among clients."""

from tffdp.data.dataset import FederatedData  # noqa: F401
from tffdp.data.loading import load  # noqa: F401
from tffdp.data.named import NAMES, DataUnavailable, is_named  # noqa: F401
from tffdp.data.options import DataOptions  # noqa: F401
from tffdp.data.pool import Clients  # noqa: F401
