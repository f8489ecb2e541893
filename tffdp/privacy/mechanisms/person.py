"""DP-SGD on whole persons, each of whom may have any number of rows.

Charles et al. 2024, "Fine-Tuning Large Language Models with User-Level Differential Privacy", calls
it user-level sampling: a batch is a sample of persons, and each one's mean gradient is clipped. It
is accounted as DP-SGD is, with persons for examples. Nothing but that gradient may read how many
rows a person has, so a client's size is its number of persons.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tffdp import seeds
from tffdp.errors import UsageError
from tffdp.models.layout import Tally
from tffdp.privacy import clipping, samplers
from tffdp.privacy.mechanisms.dp_sgd import DpSgd
from tffdp.privacy.mechanisms.interface import Description

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client
    from tffdp.data import Clients
    from tffdp.models.network import Network


class PersonDpSgd(DpSgd):
    def batches(self, rows: np.ndarray, client: Client) -> Iterator[np.ndarray]:
        """All the rows of a Poisson sample of the persons."""
        _, places = np.unique(client.persons_of(rows), return_inverse=True)
        random = client.random(seeds.Stream.BATCHES)
        for _ in range(client.steps):
            sample = samplers.poisson_sample(random, client.size, client.settings.batch_size)
            yield rows[np.isin(places, sample)]

    def gradient(
        self, network: Network, weights: np.ndarray, x: np.ndarray, y: np.ndarray, client: Client
    ) -> tuple[np.ndarray, Tally]:
        """(Σ clipped mean gradients + N(0, (σC)²)) / L, where L persons are expected."""
        clip = clipping.planned_clip(self.plan, client.round)
        persons, layers = client.persons_of(client.batch), client.random(seeds.Stream.LAYERS)
        total, tally = np.zeros_like(weights), Tally()
        for person in np.unique(persons):
            own = persons == person
            gradient, own_tally = network.gradient(weights, x[own], y[own], layers)
            total += clipping.clipped_sum(gradient[None], clip)[0]
            tally = tally.plus(own_tally)
        return self.noised_mean(total, client), tally

    def describe(self, rounds: int) -> Description:
        described = super().describe(rounds)
        sampler = described.sampler
        if self.plan.overlaps:
            most = max(map(len, self.plan.overlaps))
            sampler += (
                f". Some persons are with several clients, {most:,} at most, and are charged the "
                "ledgers of all of those together"
            )
        return described._replace(
            protected="one person, with all their rows at every client",
            adjacency="every client keeps its persons, and one person gives no gradient anywhere "
            "(zero-out)",
            sampler=sampler,
            not_covered=(
                "Which persons a client holds, and which clients take part when, are treated as "
                "public. A person's number of rows is protected.",
                "Someone who is in the data under two ids counts as two persons, and is protected "
                "less than this ε says.",
            ),
        )


class Roster(NamedTuple):
    """What is public about the persons, under the names of the plan's fields."""

    client_sizes: tuple[int, ...]
    overlaps: tuple[tuple[int, ...], ...] | None


def roster_of(clients: Clients) -> Roster:
    if clients.persons is None:
        raise UsageError("Unit person needs to know whose each row is. Load with person_column.")
    sizes, clients_of = [], collections.defaultdict(list)
    for client in range(len(clients)):
        persons = np.unique(clients.persons[clients.rows_of(client)]).tolist()
        sizes.append(len(persons))
        for person in persons:
            clients_of[person].append(client)
    overlaps = {tuple(each) for each in clients_of.values() if len(each) > 1}
    return Roster(tuple(sizes), tuple(sorted(overlaps)) or None)
