"""One client in one round, as its algorithm sees it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tffdp import seeds
from tffdp.algorithms import checks
from tffdp.errors import UsageError
from tffdp.models.layout import Tally

if TYPE_CHECKING:
    from tffdp.algorithms.round import Job, State


class Client:
    """It holds nothing of any other client's, so its update cannot depend on them.

    Attributes:
        index: Its place among the training clients.
        round: The round's number, counted from 0.
        size: How many examples it has or, at person level, how many persons.
        steps: How many gradients it may take in this round.
        state: What it kept from the last round that it took part in. At first it is empty.
        server_state: What the server kept from the last round, which every client may know.
    """

    def __init__(self, job: Job, state: State, index: int) -> None:
        self.index, self.id, self.round = int(index), job.data.train.ids[index], state.round
        self.plan, self.settings, self.layout = job.plan, job.settings, job.network.layout
        self.size = int(job.sizes[index])
        self.steps = step_count(job, index)
        self.state = checks.frozen(state.clients.get(self.index, {}))
        self.server_state = checks.frozen(state.server)
        self.tally = Tally()
        self.batch = np.arange(0)  # the rows of its latest step
        self._job = job
        self._generators: dict[seeds.Stream, np.random.Generator] = {}

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """The gradient on the next batch, as a new array. At example level it is noised."""
        rows = next(self.batches, None)
        if rows is None:  # one more would not be charged
            raise UsageError(f"The algorithm asked for more than the client's {self.steps} steps.")
        self.batch = rows
        return self.gradient_on(weights, *self.take(rows))

    def gradient_on(self, weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The same on any batch, which only client-level privacy covers. It may overwrite x."""
        network = self._job.network
        gradient, tally = self._job.mechanism.gradient(
            network, weights, network.prepare(x), y, self
        )
        self.tally = self.tally.plus(tally)
        return gradient

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._job.data.train.take(rows)

    @functools.cached_property
    def batches(self) -> Iterator[np.ndarray]:
        """The rows of each step that is left."""
        job = self._job
        rows, batch_size = job.data.train.rows_of(self.index), self.settings.batch_size
        if self.size <= batch_size:  # there is nothing to draw
            return itertools.repeat(rows, self.steps)
        return job.mechanism.batches(rows, self)

    def persons_of(self, rows: np.ndarray) -> np.ndarray:
        persons = self._job.data.train.persons
        assert persons is not None
        return persons[rows]

    def random(self, stream: seeds.Stream) -> np.random.Generator:
        """The generator that is this client's alone, in this round and for this purpose."""
        if stream not in self._generators:
            key = self._job.key
            self._generators[stream] = seeds.generator(key, stream, self.round, self.index)
        return self._generators[stream]

    @property
    def share_of_population(self) -> float:
        """Its weight among all the training clients. Only `weighting="size"` reads their sizes."""
        sizes = self._job.sizes
        return self.size / int(sizes.sum()) if self.settings.weighting == "size" else 1 / len(sizes)


def step_count(job: Job, client: int) -> int:
    """A client's steps in a round. If the plan has them, they are the ones that it charges."""
    planned, settings = job.plan.local_steps, job.settings
    if planned is not None:
        return planned[client] if isinstance(planned, tuple) else planned
    batches = math.ceil(job.data.train.sizes[client] / settings.batch_size)
    return settings.local_steps or settings.local_epochs * batches
