"""Local and distributed noise as TFF aggregation factories.

The rotation, the secure modular sum, the private factory and the clipping are TFF's and
tensorflow-privacy's. The rest of TFF's own `ddp_secure_aggregator` is not sound for a plan: its
Skellam noise is seeded by the clock, its clipping reports an exact count of the clipped updates,
and it releases a sum of too few clients. Its rounding cannot be seeded, so no run could resume.
"""

import collections
from typing import NamedTuple

import dp_accounting
import numpy as np
import tensorflow as tf

from tffdp import seeds
from tffdp.privacy import clipping
from tffdp.privacy.mechanisms.distributed import Distributed, fitted_to
from tffdp.privacy.plan import Plan
from tffdp.tff_engine.noise import check_noisable, fresh_salt, round_within, standard_normal
from tffdp.tff_runtime.importing import privacy
from tffdp.tff_runtime.worker import tff

# isort: split
from tensorflow_federated.python.core.impl.types import type_conversions

Record = tuple[tf.Tensor, tf.Tensor]  # a flat vector, and one number beside it
Measurements = collections.OrderedDict[str, tf.Tensor]


class Anonymous(tff.aggregators.UnweightedAggregationFactory):
    """For a user's own loop. Its clients have no numbers, so each draws a fresh seed."""

    def __init__(self, plan: Plan, key: int) -> None:
        self._plan, self._key = plan, key

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        plan = self._plan
        if plan.trust == "distributed":
            plan = fitted_to(plan, sum(_sizes(value_type)))
        numbered = _process(plan, self._key, value_type, is_salted=True)
        state_type, values_type, _ = numbered.next.type_signature.parameter

        @tff.federated_computation(state_type, values_type)
        def next_round(state: tff.Value, values: tff.Value) -> tff.templates.MeasuredProcessOutput:
            return numbered.next(state, values, tff.federated_value(0.0, tff.CLIENTS))

        return tff.templates.AggregationProcess(numbered.initialize, next_round)


class Numbered(tff.aggregators.WeightedAggregationFactory):
    """For the engine. In place of a weight it takes each client's number, which seeds its noise."""

    takes_client_numbers = True

    def __init__(self, plan: Plan, key: int) -> None:
        self._plan, self._key = plan, key

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        return _process(self._plan, self._key, value_type, is_salted=False)


def _process(
    plan: Plan, key: int, value_type: tff.Type, *, is_salted: bool
) -> tff.templates.AggregationProcess:
    specs, sizes = type_conversions.type_to_tf_tensor_specs(value_type), _sizes(value_type)
    check_noisable(specs)
    padding = plan.dimension - sum(sizes) if plan.dimension else 0

    @tff.tensorflow.computation(value_type, np.float32)
    def flatten(update: object, number: tf.Tensor) -> Record:
        parts = [tf.reshape(tf.cast(each, tf.float32), [-1]) for each in tf.nest.flatten(update)]
        return tf.concat([*parts, tf.zeros([padding])], axis=0), number[None]

    @tff.tensorflow.computation(flatten.type_signature.result)
    def unflatten(vector: tf.Tensor, _: tf.Tensor) -> object:
        parts = zip(tf.split(vector[: sum(sizes)], sizes), tf.nest.flatten(specs), strict=True)
        tensors = [tf.cast(tf.reshape(part, spec.shape), spec.dtype) for part, spec in parts]
        return tf.nest.pack_sequence_as(specs, tensors)

    is_rotated = plan.trust == "distributed"
    factory = tff.aggregators.DifferentiallyPrivateFactory(_LocalQuery(plan, key, is_salted))
    if is_rotated:
        query = _SkellamQuery(plan, key, is_salted)
        secure_sum = tff.aggregators.SecureModularSumFactory(np.int64(query.modulus))
        factory = tff.aggregators.DifferentiallyPrivateFactory(query, secure_sum)
    inner = private = factory.create(flatten.type_signature.result)
    if is_rotated:
        rotation = tff.aggregators.HadamardTransformFactory(factory)
        inner = rotation.create(flatten.type_signature.result)
    rotation_seeds = _seeds(plan, key, seeds.Stream.ROTATION)

    @tff.tensorflow.computation(np.int32)
    def rotation_seed(round_: tf.Tensor) -> tf.Tensor:
        return tf.gather(rotation_seeds, round_within(round_, plan.rounds))

    @tff.federated_computation(
        private.state_type,
        tff.FederatedType(value_type, tff.CLIENTS),
        tff.FederatedType(np.float32, tff.CLIENTS),
    )
    def next_round(
        state: tff.Value, updates: tff.Value, numbers: tff.Value
    ) -> tff.templates.MeasuredProcessOutput:
        records = tff.federated_map(flatten, (updates, numbers))
        if is_rotated:  # the rotation's state is its seed, which it would take from the clock
            seed = tff.federated_map(rotation_seed, state.query_state.round)
            output = inner.next(tff.federated_zip((state, seed)), records)
            state, measurements = output.state[0], output.measurements["hd"]
        else:
            output = inner.next(state, records)
            state, measurements = output.state, output.measurements
        mean = tff.federated_map(unflatten, output.result)
        return tff.templates.MeasuredProcessOutput(state, mean, measurements)

    return tff.templates.AggregationProcess(private.initialize, next_round)


def _sizes(value_type: tff.Type) -> list[int]:
    specs = type_conversions.type_to_tf_tensor_specs(value_type)
    return [spec.shape.num_elements() for spec in tf.nest.flatten(specs)]


def _seeds(plan: Plan, key: int, stream: seeds.Stream) -> np.ndarray:
    return np.array([seeds.tensorflow_seed(key, stream, t) for t in range(plan.rounds)])


class RoundState(NamedTuple):
    round: tf.Tensor
    survivors: tf.Tensor  # of the last round


class _LocalQuery(privacy.SumAggregationDPQuery):
    """A record is an update and its client's number. A message is a vector and a 1, to count."""

    def __init__(self, plan: Plan, key: int, is_salted: bool) -> None:
        self._plan, self._is_salted = plan, is_salted
        self._seeds = _seeds(plan, key, seeds.Stream.CLIENT_NOISE)
        self._clips = np.array([clipping.planned_clip(plan, t) for t in range(plan.rounds)])

    def initial_global_state(self) -> RoundState:
        return RoundState(tf.constant(0), tf.constant(0))

    def derive_sample_params(self, global_state: RoundState) -> tf.Tensor:
        return round_within(global_state.round, self._plan.rounds)

    def preprocess_record(self, params: tf.Tensor, record: Record) -> Record:
        update, number = record
        update = tf.where(tf.math.is_finite(tf.norm(update)), update, tf.zeros_like(update))
        update, clip = tf.cast(update, tf.float64), tf.gather(self._clips, params)
        if self._plan.clip != "none":
            update = privacy.GaussianSumQuery(clip, 0.0).preprocess_record(clip, update)
        # Rotating a single number can only have flipped its sign.
        own = tf.concat([tf.zeros([1], tf.int64), tf.cast(tf.abs(number), tf.int64)], axis=0)
        seed = tf.gather(self._seeds, params) ^ (fresh_salt() if self._is_salted else own)
        message = self._message(update, clip, seed)
        return message, tf.ones([1], message.dtype)

    def get_noised_result(
        self, sample_state: Record, global_state: RoundState
    ) -> tuple[Record, RoundState, dp_accounting.DpEvent]:
        total, count = sample_state
        t, survivors = round_within(global_state.round, self._plan.rounds), count[0]
        mean = self._decoded(total, survivors, t) / self._plan.cohort_sizes[0]
        result = tf.cast(mean, tf.float32), tf.zeros([1])
        # What a round costs depends on who is in it, so rounds cannot be charged one by one.
        event = dp_accounting.UnsupportedDpEvent()
        return result, RoundState(t + 1, tf.cast(survivors, tf.int32)), event

    def derive_metrics(self, global_state: RoundState) -> Measurements:
        return collections.OrderedDict(survivors=global_state.survivors)

    def _message(self, clipped: tf.Tensor, clip: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        if multiplier := self._plan.noise_multiplier:
            clipped += multiplier * clip * standard_normal(clipped.shape[0], seed)
        return tf.cast(clipped, tf.float32)

    def _decoded(self, total: tf.Tensor, survivors: tf.Tensor, round_: tf.Tensor) -> tf.Tensor:
        return total


class _SkellamQuery(_LocalQuery):
    """It is given rotated updates. privacy/mechanisms/distributed.py has its parameters."""

    def __init__(self, plan: Plan, key: int, is_salted: bool) -> None:
        super().__init__(plan, key, is_salted)
        self._mechanism = Distributed(plan)
        self.modulus = 2**self._mechanism.bits

    def initial_sample_state(self, template: Record | None = None) -> Record:
        vector, count = super().initial_sample_state(template)
        return tf.cast(vector, tf.int64), tf.cast(count, tf.int64)

    def _message(self, clipped: tf.Tensor, clip: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        mechanism, shape = self._mechanism, clipped.shape
        scaled = clipped * (mechanism.scaled_clip / clip)

        def seed_of(use: tf.Tensor | int) -> tf.Tensor:
            return seed ^ tf.stack([tf.cast(use, tf.int64), tf.zeros([], tf.int64)])

        def rounding(tries: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            uniform = tf.random.stateless_uniform(shape, seed_of(tries), dtype=tf.float64)
            return tries + 1, tf.floor(scaled + uniform)

        _, rounded = tf.while_loop(
            lambda _, rounded: tf.reduce_sum(rounded * rounded) > mechanism.skellam.l2**2,
            lambda tries, _: rounding(tries),
            rounding(tf.constant(1)),
        )
        mean = tf.constant([mechanism.share_variance / 2] * 2, tf.float64)
        draws = tf.random.stateless_poisson([*shape, 2], seed_of(0), mean, tf.int64)
        return (tf.cast(rounded, tf.int64) + draws[:, 0] - draws[:, 1]) % self.modulus

    def _decoded(self, total: tf.Tensor, survivors: tf.Tensor, round_: tf.Tensor) -> tf.Tensor:
        centred = (total + self.modulus // 2) % self.modulus - self.modulus // 2
        step = tf.gather(self._clips, round_) / self._mechanism.scaled_clip
        is_released = tf.cast(survivors >= self._mechanism.min_survivors, tf.float64)
        return tf.cast(centred, tf.float64) * step * is_released
