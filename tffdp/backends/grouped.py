"""Groups of clients in one XLA program, with clipping and the sum inside. It is for JAX on a GPU.

The data stays on the device, and a round sends only row numbers. XLA compiles anew for each shape,
so batches and steps are padded to a few sizes, which follow from a client's own size alone. A group
always has the same number of places, so a client runs the same program whoever is beside it.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from tffdp import seeds
from tffdp.algorithms import scaffold
from tffdp.algorithms.client import Client
from tffdp.algorithms.round import Job, State
from tffdp.backends import devices, local_sgd, reference
from tffdp.backends.cohort import CohortSum, Metrics, scales_and_weights
from tffdp.backends.group_program import train_group
from tffdp.backends.local_sgd import Rule
from tffdp.data import Clients
from tffdp.models.frameworks import Tensor, framework
from tffdp.models.layout import Tally
from tffdp.models.network import Network, example_seeds, layer_seed
from tffdp.models.tasks import probing
from tffdp.privacy import clipping
from tffdp.privacy.mechanisms.dp_sgd import DpSgd
from tffdp.privacy.mechanisms.gaussian import Gaussian
from tffdp.privacy.mechanisms.interface import Contribution
from tffdp.training.experiment import Experiment

_MOST_PLACES = 64


class Shape(NamedTuple):
    places: int
    steps: int
    rows: int  # of a batch


class Member(NamedTuple):
    client: Client
    batches: list[np.ndarray]
    factors: np.ndarray  # its row of `scales_and_weights`


Group = Mapping[int, Member]  # by place


def supports(network: Network, experiment: Experiment) -> bool:
    """The data and the largest client must fit, and padding must change no other row's loss."""
    if framework().has_dynamic_shapes or not local_sgd.supports(experiment):
        return False
    data, settings = experiment.data, experiment.settings
    is_dp_sgd = experiment.plan.unit != "client"
    # A size is public only under DP-SGD.
    rows = _padded_rows(data.train.sizes.max() if is_dp_sgd else math.inf, experiment, is_dp_sgd)
    is_ours = isinstance(settings.model, str) and network.objective.loss is None
    return (
        all(layer.supports_jit for layer in network.model._flatten_layers())
        and devices.holds(network.device, data.train.features)
        and devices.clients_that_fit(network, rows, is_dp_sgd) >= 1
        and (is_dp_sgd or is_ours or _treats_rows_alone(network, experiment))
    )


def _treats_rows_alone(network: Network, experiment: Experiment) -> bool:
    """An activity regularizer does not, for one."""
    data, weights = experiment.data, probing.made_up_weights(network.model, 0.1)
    x = probing.made_up_inputs(data.shape, 3)
    y, is_real = probing.made_up_labels(data, 3), np.array([True, True, False])

    def loss(x: np.ndarray, y: np.ndarray) -> float:
        output, penalty = network.output(weights, ops.convert_to_tensor(x), 1)
        return float(
            network.objective.of_batch(output, ops.convert_to_tensor(y), is_real)[0] + penalty
        )

    before = loss(x, y)
    x[2], y[2] = probing.made_up_inputs(data.shape, 1, seed=1)[0], 0
    return loss(x, y) == before


def sum_clients(job: Job, state: State, cohort: np.ndarray) -> CohortSum:
    rule, alike = Rule.of(job, state.round), collections.defaultdict(list)
    for index, factors in zip(cohort, scales_and_weights(job, state, cohort), strict=True):
        client = Client(job, state, index)
        member = Member(client, list(client.batches), factors)
        alike[_shape_for(job, rule, member)].append(member)

    resident, summed = _resident(job.network, job.data.train), CohortSum.empty(job)
    example_clip = clipping.planned_clip(job.plan, state.round)
    shared = {
        "start": resident.put(state.weights),
        "rates": local_sgd.rates(job.settings),
        "update_clip": np.float32(math.inf if rule.is_dp_sgd else state.privacy.clip),
        "example_clip": np.float32(example_clip),
    }
    for shape, members in alike.items():
        if (rule, shape) not in resident.are_places_alike:
            resident.compare_places(rule, shape, shared | _arguments(job, rule, shape, {}))
        for group in _groups(members, shape, resident.are_places_alike[rule, shape]):
            results = resident.train(rule, shared | _arguments(job, rule, shape, group))
            summed.add(_sum_of(job, state, group, *results))
    return summed


def _padded_rows(size: float, job: Job | Experiment, is_dp_sgd: bool) -> int:
    rows = job.settings.batch_size
    if is_dp_sgd and size > rows:  # a Poisson batch seldom passes four standard deviations
        rows = 8 * math.ceil((rows + 4 * math.sqrt(rows)) / 8)
    return min(rows, _next_power(4, max(min(size, rows), 16)))


def _shape_for(job: Job, rule: Rule, member: Member) -> Shape:
    rows = _padded_rows(member.client.size, job, rule.is_dp_sgd)
    while rows < max(map(len, member.batches)):
        rows *= 2
    most = min(max(devices.clients_that_fit(job.network, rows, rule.is_dp_sgd), 1), _MOST_PLACES)
    planned = max(job.plan.cohort_sizes)
    places = math.ceil(planned / math.ceil(planned / most))  # so that the groups come out even
    # The loop ends with the group's last real step, so the padded ones cost nothing.
    return Shape(places, _next_power(8, max(member.client.steps, 8)), rows)


def _next_power(base: int, least: float) -> int:
    return next(base**power for power in itertools.count() if base**power >= least)


def _groups(members: list[Member], shape: Shape, are_places_alike: bool) -> Iterator[Group]:
    """Clients with as many steps go together. If places round differently, each keeps to one."""
    by_place = collections.defaultdict(list)
    for number, member in enumerate(sorted(members, key=lambda each: -each.client.steps)):
        place = (number if are_places_alike else member.client.index) % shape.places
        by_place[place].append(member)
    for group in itertools.zip_longest(*by_place.values()):
        yield {place: member for place, member in zip(by_place, group, strict=True) if member}


def _arguments(job: Job, rule: Rule, shape: Shape, group: Group) -> dict[str, np.ndarray]:
    """Those of `train_group` that have a row for each place."""
    steps = np.zeros(shape.places, np.int32)
    rows = np.full(shape, -1, np.int32)
    layer_seeds = np.zeros(shape if rule.is_dp_sgd else shape[:2], np.int32)
    noise_seeds = np.zeros((*shape[:2], 2), np.int32)
    noise_scales, expected_sizes, factors = np.ones((3, shape.places), np.float32)
    corrected_weights = job.network.layout.size if rule.is_scaffold else 0
    corrections = np.zeros((shape.places, corrected_weights), np.float32)
    for place, (client, batches, own_factors) in group.items():
        steps[place], factors[place] = len(batches), own_factors.prod()
        random = client.random(seeds.Stream.LAYERS)
        for step, batch in enumerate(batches):
            rows[place, step, : len(batch)] = batch
            if rule.is_dp_sgd:
                layer_seeds[place, step, : len(batch)] = example_seeds(random, len(batch))
            else:
                layer_seeds[place, step] = layer_seed(random)
        if isinstance(job.mechanism, DpSgd):
            random = client.random(seeds.Stream.GRADIENT_NOISE)
            noise_seeds[place] = random.integers(-(2**31), 2**31, (shape.steps, 2))
            wanted = job.mechanism.step_noise(client.round, client.index)
            noise_scales[place] = wanted and np.nextafter(np.float32(wanted), np.float32(np.inf))
            expected_sizes[place] = min(job.settings.batch_size, client.size)
        if rule.is_scaffold:
            corrections[place] = scaffold.correction(client)

    arguments = {"steps": steps, "rows": rows, "layer_seeds": layer_seeds, "factors": factors}
    arguments |= {"noise_seeds": noise_seeds, "noise_scales": noise_scales}
    arguments |= {"expected_sizes": expected_sizes}
    return arguments | {"corrections": corrections} if rule.is_scaffold else arguments


def _sum_of(
    job: Job, state: State, group: Group, total: Tensor, norms: Tensor, sums: Tensor, deltas: Tensor
) -> CohortSum:
    """The device's own sum. The updates come back only if something else has to read them."""
    places, sums = list(group), np.asarray(sums)
    is_plain = (
        type(job.mechanism).contribute in (Gaussian.contribute, DpSgd.contribute)
        and not (job.algorithm.keeps_client_state or job.algorithm.sends_unclipped)
        and not (job.settings.transform_update or job.settings.diagnostics)
    )
    if is_plain:
        norms = np.asarray(norms)[places]
        is_finite = np.isfinite(norms)
        votes = clipping.votes(job.plan, norms, state.privacy.clip)
        metrics = Metrics(
            Tally(*sums[places][is_finite].sum(axis=0, dtype=float)), not is_finite.all()
        )
        return CohortSum(Contribution(np.asarray(total), votes), metrics)

    summed, deltas = CohortSum.empty(job), np.asarray(deltas)
    for place, (client, _, factors) in group.items():
        client.tally = Tally(*sums[place].tolist())
        with np.errstate(all="ignore"):  # an update that overflows is caught by its norm
            update = local_sgd.client_update(job, client, deltas[place])
            summed.add(reference.contribution_of(job, state, client, update, factors))
    return summed


class _Resident:
    """A run's data on its device, and what has been learnt there of the compiled programs."""

    def __init__(self, network: Network, clients: Clients) -> None:
        self._network, self._clients = network, clients
        label_type = clients.take(np.arange(0))[1].dtype
        self._features = self.put(np.asarray(clients.features))
        self._labels = self.put(np.asarray(clients.labels, label_type))
        self.are_places_alike: dict[tuple[Rule, Shape], bool] = {}

    def put(self, array: np.ndarray) -> Tensor:
        with framework().on(self._network.device):
            return ops.copy(ops.convert_to_tensor(array))

    def train(self, rule: Rule, arguments: Mapping[str, Tensor]) -> Sequence[Tensor]:
        data = {"features": self._features, "labels": self._labels}
        return self._network.compiled(train_group, rule, xla=True)(**data | dict(arguments))

    def compare_places(self, rule: Rule, shape: Shape, like: Mapping[str, Tensor]) -> None:
        """Trains one made-up client in every place, to see whether all give the same bits.

        No compiler promises that, and local training can amplify a last digit into a whole update.
        """
        count, *input_shape = self._clients.features.shape
        made_up = probing.made_up_inputs(input_shape, min(shape.rows, count))
        stored_as = self._clients.features.dtype
        made_up = (made_up * (1 if stored_as.kind == "f" else 100)).astype(stored_as)
        weights = np.random.default_rng(0).normal(0, 0.1, self._network.layout.size)
        with framework().on(self._network.device):
            padding = [(0, count - len(made_up))] + [(0, 0)] * len(input_shape)
            trial = {
                "features": ops.pad(ops.convert_to_tensor(made_up), padding),
                "labels": ops.ones_like(self._labels),
                "start": self.put(weights.astype(np.float32)),
                "rates": np.array([0.1, 0.5, 0.1, 0.1], np.float32),
                "steps": np.full(shape.places, 2, np.int32),
                "rows": np.broadcast_to(
                    np.arange(shape.rows, dtype=np.int32) % len(made_up), shape
                ),
                "expected_sizes": np.ones(shape.places, np.float32),
                "example_clip": np.float32(1),
            }
        zeros = {name: np.zeros_like(like[name]) for name in like.keys() - trial.keys()}
        updates = np.asarray(self.train(rule, zeros | trial)[-1])
        is_telling = np.isfinite(updates).all() and updates.any()
        self.are_places_alike[rule, shape] = bool(is_telling and (updates == updates[0]).all())


_resident = functools.lru_cache(maxsize=1)(_Resident)  # each run has a network of its own
