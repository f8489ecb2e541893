"""Federated data sets: where they come from, and how they are split among clients."""

from tffdp.data.dataset import Clients, FederatedData
from tffdp.data.files import DataUnavailable
from tffdp.data.loading import load
from tffdp.data.sources import NAMES

__all__ = ["NAMES", "Clients", "DataUnavailable", "FederatedData", "load"]
