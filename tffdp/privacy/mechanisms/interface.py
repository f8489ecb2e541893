"""What a mechanism does, and the values that pass through it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.noise.base import Contribution, PrivacyState, Senders

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client
    from tffdp.models.layout import Tally
    from tffdp.models.network import Network


class Noise(NamedTuple):
    """A round's fresh standard normal draws."""

    on_total: np.ndarray
    on_votes: float


class Description(NamedTuple):
    """A mechanism's lines in the privacy statement."""

    protected: str
    adjacency: str
    sampler: str
    trust: str
    not_covered: tuple[str, ...]
    noise: str = "Gaussian"
    accountant: str | None = None  # if it is not dp-accounting's


class Mechanism(Protocol):
    """Made from a plan. The same object adds the noise and says what that is charged."""

    @property
    def name(self) -> str:
        """The kind of noise, in a few words."""

    @property
    def default_sampler(self) -> str: ...

    @property
    def default_clip(self) -> float | str: ...

    @property
    def remembered_vectors(self) -> int:
        """How many copies of the weights its state holds."""

    def check(self) -> None:
        """Refuses a plan that the ledger would not cover."""

    def ledger(self) -> Ledger: ...

    def describe(self, rounds: int) -> Description: ...

    def total_noise(self) -> float:
        """The standard deviation, in clips, of the noise in the sum of all the mean updates."""

    def batches(self, rows: np.ndarray, client: Client) -> Iterator[np.ndarray]:
        """Of a client's rows, those of each of its steps."""

    def gradient(
        self, network: Network, weights: np.ndarray, x: np.ndarray, y: np.ndarray, client: Client
    ) -> tuple[np.ndarray, Tally]:
        """A batch's gradient, as the client's algorithm may see it."""

    def contribute(
        self, updates: np.ndarray, state: PrivacyState, senders: Senders
    ) -> tuple[Contribution, np.ndarray]:
        """What these updates, a row for each client, add to the sum; and their norms."""

    def no_contribution(self, size: int) -> Contribution:
        """The sum of no clients, for a model of so many weights."""

    def draw_noise(self, key: int, round_: int, size: int, factor: float) -> Noise | None:
        """The round's draws, times `factor`. None if the server adds no noise."""

    def release(
        self, summed: Contribution, draws: Noise | None, state: PrivacyState, round_: int
    ) -> tuple[np.ndarray | None, PrivacyState]:
        """The mean update that the server may use, if any, and the next state."""

    def log_columns(self, survivors: int) -> dict[str, float]:
        """What it adds to the log of a round in which so many clients reported."""
