"""Local and distributed noise as a TFF aggregation factory.

The rotation, the secure modular sum, the private factory and the clipping are TFF's and
tensorflow-privacy's. The rest of TFF's own `ddp_secure_aggregator` is not sound for a plan: its
Skellam noise is seeded by the clock, its clipping reports an exact count of the clipped updates,
and it releases a sum of too few clients. Its rounding cannot be seeded, so no run could resume.
"""

import collections
import dataclasses
from typing import NamedTuple

import dp_accounting
import numpy as np
import tensorflow as tf

from tffdp import seeds
from tffdp.privacy.calibration import fitted_to
from tffdp.privacy.mechanism import Mechanism
from tffdp.privacy.plan import Plan
from tffdp.tff_engine import noise
from tffdp.tff_runtime.importing import privacy
from tffdp.tff_runtime.worker import tff

# isort: split
from tensorflow_federated.python.core.impl.types import type_conversions

Record = tuple[tf.Tensor, tf.Tensor]  # a flat vector, and one number beside it


@dataclasses.dataclass
class ClientNoise(tff.aggregators.WeightedAggregationFactory):
    """In place of a weight it takes each client's number, which seeds that client's noise.

    The clients of a user's own loop have no numbers. With `is_salted`, each draws a fresh seed.
    """

    plan: Plan
    key: int = dataclasses.field(repr=False)
    is_salted: bool

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> tff.templates.MeasuredProcess:
        sizes, grid = noise.sizes_of(value_type), Mechanism(self.plan).noise.grid
        plan = fitted_to(self.plan, sum(sizes)) if grid and self.is_salted else self.plan
        specs = type_conversions.type_to_tf_tensor_specs(value_type)

        @tff.tensorflow.computation(value_type, np.float32)
        def flatten(update: object, number: tf.Tensor) -> Record:
            parts = [tf.reshape(tf.cast(a, tf.float32), [-1]) for a in tf.nest.flatten(update)]
            padding = tf.zeros([plan.dimension - sum(sizes) if grid else 0])
            return tf.concat([*parts, padding], axis=0), number[None]

        @tff.tensorflow.computation(flatten.type_signature.result)
        def unflatten(vector: tf.Tensor, _: tf.Tensor) -> object:
            parts = zip(tf.split(vector[: sum(sizes)], sizes), tf.nest.flatten(specs), strict=True)
            tensors = [tf.cast(tf.reshape(part, spec.shape), spec.dtype) for part, spec in parts]
            return tf.nest.pack_sequence_as(specs, tensors)

        @tff.tensorflow.computation(np.int32)
        def rotation_seed(round_: tf.Tensor) -> tf.Tensor:
            return noise.seed_of(plan, self.key, seeds.Stream.ROTATION, round_)

        record = flatten.type_signature.result
        query = (_SkellamQuery if grid else _LocalQuery)(plan, self.key, self.is_salted)
        summing = tff.aggregators.SecureModularSumFactory(np.int64(2**grid.bits)) if grid else None
        factory = tff.aggregators.DifferentiallyPrivateFactory(query, summing)
        private = factory.create(record)
        rotated = grid and tff.aggregators.HadamardTransformFactory(factory).create(record)
        at_clients = (tff.FederatedType(each, tff.CLIENTS) for each in (value_type, np.float32))

        @tff.federated_computation(private.state_type, *at_clients)
        def next_round(state: tff.Value, updates: tff.Value, numbers: tff.Value) -> tff.Value:
            records = tff.federated_map(flatten, (updates, numbers))
            if grid:  # the rotation's state is its seed, which it would take from the clock
                seed = tff.federated_map(rotation_seed, state.query_state.round)
                output = rotated.next(tff.federated_zip((state, seed)), records)
                state, measurements = output.state[0], output.measurements["hd"]
            else:
                output = private.next(state, records)
                state, measurements = output.state, output.measurements
            mean = tff.federated_map(unflatten, output.result)
            return tff.templates.MeasuredProcessOutput(state, mean, measurements)

        return tff.templates.AggregationProcess(private.initialize, next_round)


class RoundState(NamedTuple):
    round: tf.Tensor
    survivors: tf.Tensor  # of the last round


class _LocalQuery(privacy.SumAggregationDPQuery):
    """A record is an update and its client's number. A message is a vector and a 1, to count."""

    def __init__(self, plan: Plan, key: int, is_salted: bool) -> None:
        self._plan, self._key, self._is_salted = plan, key, is_salted
        self._clips = np.array([plan.clip_in(t) for t in range(plan.rounds)])
        self._grid = Mechanism(plan).noise.grid

    def initial_global_state(self) -> RoundState:
        return RoundState(tf.constant(0), tf.constant(0))

    def derive_sample_params(self, global_state: RoundState) -> tf.Tensor:
        return noise.round_within(global_state.round, self._plan.rounds)

    def preprocess_record(self, params: tf.Tensor, record: Record) -> Record:
        update, number = record
        update = tf.where(tf.math.is_finite(tf.norm(update)), update, tf.zeros_like(update))
        update, clip = tf.cast(update, tf.float64), tf.gather(self._clips, params)
        if self._plan.clip != "none":
            update = privacy.GaussianSumQuery(clip, 0.0).preprocess_record(clip, update)
        # Rotating a single number can only have flipped its sign.
        own = tf.pad(tf.cast(tf.abs(number), tf.int64), [[1, 0]])
        seed = noise.seed_of(self._plan, self._key, seeds.Stream.CLIENT_NOISE, params)
        seed ^= noise.fresh_salt() if self._is_salted else own
        message = self._message(update, clip, seed)
        return message, tf.ones([1], message.dtype)

    def get_noised_result(
        self, sample_state: Record, global_state: RoundState
    ) -> tuple[Record, RoundState, dp_accounting.DpEvent]:
        total, count = sample_state
        t, survivors = noise.round_within(global_state.round, self._plan.rounds), count[0]
        mean = self._decoded(total, survivors, t) / self._plan.cohort_sizes[0]
        result = tf.cast(mean, tf.float32), tf.zeros([1])
        # What a round costs depends on who is in it, so rounds cannot be charged one by one.
        event = dp_accounting.UnsupportedDpEvent()
        return result, RoundState(t + 1, tf.cast(survivors, tf.int32)), event

    def derive_metrics(self, global_state: RoundState) -> collections.OrderedDict:
        return collections.OrderedDict(survivors=global_state.survivors)

    def _message(self, clipped: tf.Tensor, clip: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        if multiplier := self._plan.noise_multiplier:
            clipped += multiplier * clip * noise.standard_normal(clipped.shape[0], seed)
        return tf.cast(clipped, tf.float32)

    def _decoded(self, total: tf.Tensor, survivors: tf.Tensor, round_: tf.Tensor) -> tf.Tensor:
        return total


class _SkellamQuery(_LocalQuery):
    """It is given rotated updates. Its draws are TensorFlow's, not those of the fast engine."""

    def initial_sample_state(self, template: Record | None = None) -> Record:
        vector, count = super().initial_sample_state(template)
        return tf.cast(vector, tf.int64), tf.cast(count, tf.int64)

    def _message(self, clipped: tf.Tensor, clip: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        grid, shape = self._grid, clipped.shape
        scaled = clipped * (grid.scaled_clip / clip)

        def seed_of(use: tf.Tensor | int) -> tf.Tensor:
            return seed ^ tf.stack([tf.cast(use, tf.int64), tf.zeros([], tf.int64)])

        def rounding(tries: tf.Tensor, _: object = None) -> tuple[tf.Tensor, tf.Tensor]:
            uniform = tf.random.stateless_uniform(shape, seed_of(tries), dtype=tf.float64)
            return tries + 1, tf.floor(scaled + uniform)

        def is_too_long(_: tf.Tensor, rounded: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(rounded * rounded) > grid.l2**2

        _, rounded = tf.while_loop(is_too_long, rounding, rounding(tf.constant(1)))
        mean = tf.constant([grid.share_variance / 2] * 2, tf.float64)
        draws = tf.random.stateless_poisson([*shape, 2], seed_of(0), mean, tf.int64)
        return (tf.cast(rounded, tf.int64) + draws[:, 0] - draws[:, 1]) % 2**grid.bits

    def _decoded(self, total: tf.Tensor, survivors: tf.Tensor, round_: tf.Tensor) -> tf.Tensor:
        half = 2 ** (self._grid.bits - 1)
        centred = (total + half) % (2 * half) - half
        step = tf.gather(self._clips, round_) / self._grid.scaled_clip
        is_released = tf.cast(survivors >= self._grid.min_survivors, tf.float64)
        return tf.cast(centred, tf.float64) * step * is_released
