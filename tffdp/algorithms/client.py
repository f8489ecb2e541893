"""One client in one round: the work that a backend does for it, and what its algorithm sees."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tffdp import seeds
from tffdp.algorithms import states
from tffdp.algorithms.sgd import StepRule
from tffdp.errors import UsageError
from tffdp.models.layout import Tally

if TYPE_CHECKING:
    from tffdp.algorithms.round import Job, State

Weights = list[np.ndarray]  # one array for each trainable variable
Batch = tuple[np.ndarray, np.ndarray]  # inputs and labels


class Work:
    """A client's batches and gradients. They follow from its own data, the key and the round.

    Attributes:
        round: Counted from 0.
        index: The client's place among the training clients.
        noise: Under DP-SGD, each step's clip and noise. Otherwise it is None.
        random: From a `seeds.Stream` to this client's generator for it.
        tally: Of the examples that it has trained on so far.
    """

    def __init__(self, job: Job, round_: int, index: int) -> None:
        self.job, self.round, self.index = job, round_, int(index)
        self.noise = job.mechanism.noise.step(round_, self.index)
        self.random = functools.cache(lambda use: seeds.generator(job.key, use, round_, index))
        self.tally = Tally()

    @functools.cached_property
    def batches(self) -> list[np.ndarray]:
        """The rows of each step."""
        job, clients = self.job, self.job.data.train
        rows, steps = clients.rows_of(self.index), job.steps(self.index)
        if job.sizes[self.index] <= (size := job.settings.batch_size):  # there is nothing to draw
            return [rows] * steps
        persons = clients.persons[rows] if job.plan.is_by_person else None
        random = self.random(seeds.Stream.BATCHES)
        return list(job.mechanism.sampler.batches(rows, steps, size, random, persons))

    def gradient(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """On these rows, as a new array. Under DP-SGD it is clipped and noised."""
        job, (x, y) = self.job, self.job.data.train.take(rows)
        if self.noise is None:
            return self.raw_gradient(weights, x, y)
        network, clipper, clip = job.network, job.mechanism.clipper, self.noise.clip
        if job.plan.is_by_person:  # each person's mean gradient is clipped
            persons, total = job.data.train.persons[rows], np.zeros_like(weights)
            for own in (persons == person for person in np.unique(persons)):
                mean = self.raw_gradient(weights, x[own], y[own])
                total += clipper.clipped_sum(mean[None], clip)[0]
        else:
            x, random = network.prepare(x), self.random(seeds.Stream.LAYERS)
            total, tally = network.clipped_gradient_sum(weights, x, y, random, clipper, clip)
            self.tally = self.tally.plus(tally)
        return self.noise.noised_mean(total, self.random(seeds.Stream.GRADIENT_NOISE))

    def raw_gradient(self, weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Of the batch's mean loss. It may overwrite x."""
        network, random = self.job.network, self.random(seeds.Stream.LAYERS)
        gradient, tally = network.gradient(weights, network.prepare(x), y, random)
        self.tally = self.tally.plus(tally)
        return gradient


# A backend's way from flat starting weights to their change, after a step on each batch.
LocalSgd = Callable[[Work, StepRule, np.ndarray], np.ndarray]


class Client:
    """What `client_update` sees. All of it is a copy, and none of it is another client's.

    Attributes:
        id: Its name in the data.
        round: The round's number, counted from 1 as in the log.
        steps: How many batches it has in this round.
        state: Its own dictionary of numbers, arrays and lists of arrays. It lasts until the
            client's next round, and is in the checkpoint but in no other file.
        unclipped: Arrays that are summed for the server as they are, if the algorithm declares so.
    """

    def __init__(self, work: Work, state: State, local_sgd: LocalSgd) -> None:
        job = work.job
        self.id, self.round = job.data.train.ids[work.index], state.round + 1
        self.plan, self.settings, self.steps = job.plan, job.settings, len(work.batches)
        self.state = states.unpacked(state.clients.get(work.index, {}))
        self.unclipped: dict[str, np.ndarray] = {}
        self._work, self._before, self._local_sgd = work, state, local_sgd
        self.layout, self._unspent = job.network.layout, iter(work.batches)

    @functools.cached_property
    def weights(self) -> Weights:
        """The global weights."""
        return self.layout.split(self._before.weights.copy())

    @functools.cached_property
    def server_state(self) -> dict[str, Any]:
        """`server.state` as the last round left it."""
        return states.unpacked(self._before.server, states.ON_SERVER)

    @property
    def share(self) -> float:
        """Its weight among all the training clients. Only `weighting="size"` reads their sizes."""
        sizes, is_by_size = self._work.job.sizes, self.settings.weighting == "size"
        return float(sizes[self._work.index] / sizes.sum()) if is_by_size else 1 / len(sizes)

    @functools.cached_property
    def batches(self) -> list[Batch]:
        """The inputs and labels of each of its steps. Only client-level privacy covers them."""
        if self.plan.is_dp_sgd:
            raise UsageError(f"With unit {self.plan.unit}, an algorithm may not read raw batches.")
        return [self._work.job.data.train.take(rows) for rows in self._work.batches]

    def gradient(self, weights: Weights, batch: Batch | None = None) -> Weights:
        """Of a batch's mean loss. With none given, of the next, which under DP-SGD is noised."""
        flat = self.layout.join_checked("The weights for client.gradient", weights)
        if batch is None:
            return self.layout.split(self._work.gradient(flat, *self._spend(1)))
        return self.layout.split(self._work.raw_gradient(flat, *map(np.array, batch)))

    def train(self, weights: Weights) -> Weights:
        """How SGD on the batches changes these weights, at `client_lr` and the other settings."""
        if self.plan.is_dp_sgd:
            self._spend(self.steps)
        start = self.layout.join_checked("The weights for client.train", weights)
        rule = self._work.job.algorithm.step_rule(self)
        return self.layout.split(self._local_sgd(self._work, rule, start))

    def _spend(self, steps: int) -> list[np.ndarray]:
        """The next batches. Under DP-SGD, a second use of one would not be charged."""
        if len(batches := list(itertools.islice(self._unspent, steps))) < steps:
            raise UsageError(f"The algorithm asked for more than the client's {self.steps} steps.")
        return batches
