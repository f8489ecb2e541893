"""Groups of clients in one XLA program, with clipping and the sum inside. It is for JAX on a GPU.

The data stays on the device, and a round sends only row numbers. XLA compiles anew for each shape,
so batches and steps are padded to a few sizes, which follow from a client's own size alone. A group
always has the same number of places, so a client runs the same program whoever is beside it.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from tffdp import seeds
from tffdp.algorithms.client import Client, Work
from tffdp.algorithms.round import Job, State
from tffdp.algorithms.sgd import StepRule
from tffdp.algorithms.sums import CohortSum, Metrics
from tffdp.backends import compiled, devices, reference
from tffdp.backends.group_program import train_group
from tffdp.backends.numpy_network import NumpyNetwork
from tffdp.data import Clients
from tffdp.models.frameworks import Tensor, Tensors, framework
from tffdp.models.layout import Tally
from tffdp.models.network import Network
from tffdp.models.tasks import probing
from tffdp.privacy import clipping
from tffdp.privacy.mechanism import Contribution

_MOST_PLACES = 64


class Member(NamedTuple):
    client: int
    factors: np.ndarray  # its row of `Job.factors`
    arrays: dict[str, np.ndarray]  # its row of each argument of `train_group`


Group = Sequence[Member | None]  # by place


def supports(job: Job) -> bool:
    """The data and the largest client must fit, and padding must change no other row's loss."""
    network, is_dp_sgd = job.network, job.plan.is_dp_sgd
    rows = _padded_rows(job, job.sizes.max() if is_dp_sgd else math.inf)  # else sizes are private
    return (
        not (framework().has_dynamic_shapes or isinstance(network, NumpyNetwork))
        and job.algorithm.traits.sends_local_sgd
        and not job.plan.is_by_person
        and all(layer.supports_jit for layer in network.model._flatten_layers())
        and devices.clients_that_fit(job, rows) >= 1
        and (is_dp_sgd or _treats_rows_alone(job))
    )


def _treats_rows_alone(job: Job) -> bool:
    """An activity regularizer does not, for one."""
    x, y = probing.made_up_inputs(job.data.shape, 3), probing.made_up_labels(job.data, 3)
    loss = job.network.compiled(_loss_of_two_rows)
    before = float(loss(x=x, y=y)[0])
    x[2], y[2] = probing.made_up_inputs(job.data.shape, 1, seed=1)[0], 0
    return float(loss(x=x, y=y)[0]) == before


def _loss_of_two_rows(network: Network, x: Tensor, y: Tensor) -> Tensors:
    output, penalty = network.output(probing.made_up_weights(network.model, 0.1), x, 1)
    return [network.objective.of_batch(output, y, np.array([True, True, False]))[0] + penalty]


def sum_clients(job: Job, state: State, cohort: np.ndarray) -> CohortSum:
    alike = collections.defaultdict(list)
    for index, factors in zip(cohort, job.factors(state.round, cohort), strict=True):
        work = job.work(state.round, index)
        rule = job.algorithm.step_rule(Client(work, state, reference.local_sgd))
        arrays = _arrays_of(work) | rule.arrays() | {"factor": factors.prod()}
        alike[arrays["rows"].shape, *arrays].append(Member(index, factors, arrays))
    device = _device(job.network, job.data.train, job.mechanism.clipper)
    clip = np.float32(math.inf if job.plan.is_dp_sgd else state.privacy.clip)
    shared = {"start": device.put(state.weights), "update_clip": clip}
    return CohortSum.of(
        _sum_of(job, state, group, *device.train(group, **shared))
        for kind, members in alike.items()
        for group in device.groups(kind, members, _places(job, members[0].arrays["rows"].shape[1]))
    )


def _arrays_of(work: Work) -> dict[str, np.ndarray]:
    noise, width = work.noise, _padded_rows(work.job, work.job.sizes[work.index])
    while width < max(map(len, work.batches)):
        width *= 2
    # A power of 8. The loop ends with the group's last real step, so padded ones cost nothing.
    steps = 8 ** math.ceil(math.log2(max(len(work.batches), 8)) / 3)
    rows = np.full((steps, width), -1, np.int32)
    layer_seeds = np.zeros((steps, width if noise else 1), np.int32)
    for step, batch in enumerate(work.batches):
        rows[step, : len(batch)] = batch
        layer_seeds[step, : len(batch)] = compiled.layer_seeds(work, batch)
    arrays = {"steps": np.int32(len(work.batches)), "rows": rows, "seeds": layer_seeds}
    if noise:
        random = work.random(seeds.Stream.GRADIENT_NOISE)
        arrays["noise_seeds"] = random.integers(-(2**31), 2**31, (steps, 2)).astype(np.int32)
        arrays["clip"], arrays["expected_size"] = np.float32([noise.clip, noise.expected_size])
        arrays["deviation"] = np.nextafter(*np.float32([noise.deviation, 2 * noise.deviation]))
    return arrays


def _padded_rows(job: Job, size: float) -> int:
    rows = job.settings.batch_size
    if job.plan.is_dp_sgd and size > rows:  # a Poisson batch seldom passes four standard deviations
        rows = 8 * math.ceil((rows + 4 * math.sqrt(rows)) / 8)
    return min(rows, 4 ** math.ceil(math.log2(max(min(size, rows), 16)) / 2))  # a power of 4


def _places(job: Job, rows: int) -> int:
    """As many as fit, or a few less, so that the planned cohort's groups come out even."""
    fitting, planned = devices.clients_that_fit(job, rows), max(job.plan.cohort_sizes)
    return math.ceil(planned / math.ceil(planned / min(max(fitting, 1), _MOST_PLACES)))


def _sum_of(job: Job, state: State, group: Group, *results: Tensor) -> CohortSum:
    """The device's own sum. The updates come back only if something else has to read them."""
    total, norms, sums = map(np.asarray, results[:3])
    taken = {place: member for place, member in enumerate(group) if member}
    is_read = job.settings.transform_update or job.settings.diagnostics
    if job.mechanism.noise.is_plain_sum and job.algorithm.traits.is_standard and not is_read:
        norms, sums = norms[list(taken)], sums[list(taken)]
        is_finite, votes = np.isfinite(norms), clipping.votes(job.plan, norms, state.privacy.clip)
        metrics = Metrics(Tally(*sums[is_finite].sum(axis=0, dtype=float)), not is_finite.all())
        return CohortSum(Contribution(total, votes, len(taken)), metrics)

    def trained(place: int, work: Work, rule: StepRule, start: np.ndarray) -> np.ndarray:
        """Stands in for the client's local SGD, which is done already."""
        work.tally = Tally(*sums[place].tolist())
        return deltas[place]

    deltas = np.asarray(results[3])
    return CohortSum.of(
        reference.one_client(job, state, index, factors, functools.partial(trained, place))
        for place, (index, factors, _) in taken.items()
    )


class _Device:
    """A run's data on its device, and what has been learnt there of the compiled programs."""

    def __init__(self, network: Network, clients: Clients, clipper: clipping.Clipper) -> None:
        self._network, self._program = network, network.compiled(train_group, clipper)
        labels = np.asarray(clients.labels, clients.take(np.arange(0))[1].dtype)
        self._data = {"features": self.put(clients.features), "labels": self.put(labels)}
        self._are_places_alike: dict[tuple, bool] = {}

    def put(self, array: np.ndarray) -> Tensor:
        with framework().on(self._network.device):
            return ops.copy(ops.convert_to_tensor(np.asarray(array)))

    def groups(self, kind: tuple, members: list[Member], places: int) -> Iterator[Group]:
        """Clients with as many steps go together. If places round differently, each keeps one."""
        if kind not in self._are_places_alike:
            self._are_places_alike[kind] = self._compare_places(members[0], places)
        by_place: list[list[Member]] = [[] for _ in range(places)]
        for number, member in enumerate(sorted(members, key=lambda each: -each.arrays["steps"])):
            place = number if self._are_places_alike[kind] else member.client
            by_place[place % places].append(member)
        return itertools.zip_longest(*by_place)

    def train(self, group: Group, **shared: Tensor) -> Tensors:
        empty = {name: np.zeros_like(a) for name, a in next(filter(None, group)).arrays.items()}
        rows = [member.arrays if member else empty for member in group]
        stacked = {name: np.stack([row[name] for row in rows]) for name in empty}
        return self._program(**self._data | shared | stacked)

    def _compare_places(self, like: Member, places: int) -> bool:
        """Whether one made-up client of this shape gets the same bits in every place.

        No compiler promises that, and local training can amplify a last digit into a whole update.
        """
        real, rows = self._data["features"], like.arrays["rows"]
        x = probing.made_up_inputs(real.shape[1:], min(rows.shape[1], len(real)))
        x = self.put((x * (1 if real.dtype.kind == "f" else 100)).astype(real.dtype))
        arrays = {name: np.full_like(array, 0.1) for name, array in like.arrays.items()}
        arrays |= {"steps": np.int32(2), "rows": np.indices(rows.shape, np.int32)[1] % len(x)}
        start = np.random.default_rng(0).normal(0, 0.1, self._network.layout.size)
        made_up = {
            "features": ops.pad(x, [(0, len(real) - len(x))] + [(0, 0)] * (x.ndim - 1)),
            "labels": self.put(np.ones_like(self._data["labels"])),
            "start": self.put(start.astype(np.float32)),
            "update_clip": np.float32(1),
        }
        updates = np.asarray(self.train([like._replace(arrays=arrays)] * places, **made_up)[3])
        return bool(updates.any() and (updates == updates[0]).all() and np.isfinite(updates).all())


_device = functools.lru_cache(maxsize=1)(_Device)  # each run has a network of its own
