"""A plan as a TFF aggregation factory."""

import collections
import warnings
from typing import NamedTuple, TypeAlias

import dp_accounting
import numpy as np
import tensorflow as tf

from tffdp import seeds
from tffdp.privacy import clipping
from tffdp.privacy.mechanism import Mechanism
from tffdp.privacy.plan import Plan
from tffdp.tff_engine import check_plan, noise
from tffdp.tff_engine.client_noise import ClientNoise
from tffdp.tff_runtime.importing import privacy
from tffdp.tff_runtime.worker import tff

_Update: TypeAlias = tf.Tensor  # or any nested structure of them


def aggregator(plan: Plan, *, seed: int | None = None) -> tff.aggregators.AggregationFactory:
    """An unweighted TFF aggregation factory that follows the plan, and ends with it.

    The plan's ε holds only with the cohorts of `tffdp.cohorts(plan)`, each state used once.
    With no seed, every `initialize()` draws fresh noise. The state holds its key: keep it secret.
    Under central trust it is a `tff.aggregators.DifferentiallyPrivateFactory`. Under distributed
    trust, a round with fewer than `min_survivors` clients gives zeros.
    """
    check_plan(plan)
    key, is_salted = seeds.key_from(seed), seed is None
    if plan.noise_type.is_at_server:
        return ServerNoise(plan, key, is_salted)
    if seed is not None:
        warnings.warn(
            f"seed does not repeat the noise under trust {plan.trust}: an aggregator cannot tell "
            "clients apart, so each draws a fresh seed. train(engine='tff') does repeat it.",
            stacklevel=2,
        )
    return _Unnumbered(ClientNoise(plan, key, is_salted=True))


class _Unnumbered(tff.aggregators.UnweightedAggregationFactory):
    """For a user's own loop, whose clients have no numbers."""

    def __init__(self, factory: ClientNoise) -> None:
        self._factory = factory

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        numbered = self._factory.create(value_type, tff.TensorType(np.float32))

        @tff.federated_computation(numbered.state_type, tff.FederatedType(value_type, tff.CLIENTS))
        def next_round(state: tff.Value, values: tff.Value) -> tff.Value:
            return numbered.next(state, values, tff.federated_value(0.0, tff.CLIENTS))

        return tff.templates.AggregationProcess(numbered.initialize, next_round)


class ServerNoise(tff.aggregators.DifferentiallyPrivateFactory):
    """It makes its query once it knows the updates' size, which correlated noise's memory needs.

    With `is_salted`, each `initialize()` gives other noise. Without, a round can be done again.
    """

    def __init__(self, plan: Plan, key: int, is_salted: bool) -> None:
        self._arguments = plan, key, is_salted

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        query = _PlannedQuery(*self._arguments, size=sum(noise.sizes_of(value_type)))
        return tff.aggregators.DifferentiallyPrivateFactory(query).create(value_type)


class QueryState(NamedTuple):
    round: tf.Tensor
    clip: tf.Tensor  # for the next round
    last_clip: tf.Tensor
    had_nonfinite_update: tf.Tensor
    salt: tf.Tensor
    past_noise: tf.Tensor
    noise_factor: tf.Tensor  # on the plan's noise. Only the kit's own filter may change it from 1


class _Record(NamedTuple):
    update: _Update
    unclipped: tf.Tensor  # +1/2 or -1/2
    nonfinite: tf.Tensor


class _PlannedQuery(privacy.SumAggregationDPQuery):
    """tensorflow-privacy's clipping and quantile queries, with the plan's noise.

    Their own noise is set to 0: it cannot be seeded in TFF, and its tails stop short.
    """

    def __init__(self, plan: Plan, key: int, is_salted: bool, size: int) -> None:
        self._plan, self._key, self._is_salted, self._size = plan, key, is_salted, size
        self._noise = Mechanism(plan).noise
        self._clips = np.array([plan.clip_in(t) for t in range(plan.rounds + 1)], np.float32)

    def initial_global_state(self) -> QueryState:
        salt = noise.fresh_salt() if self._is_salted else tf.zeros([2], tf.int64)
        clip, factor = tf.constant(self._clips[0]), tf.ones([], tf.float64)
        past_noise = tf.zeros([self._noise.remembered_vectors, self._size])
        return QueryState(tf.constant(0), clip, clip, tf.constant(False), salt, past_noise, factor)

    def derive_sample_params(self, global_state: QueryState) -> tf.Tensor:
        return global_state.clip

    def initial_sample_state(self, template: _Update | None = None) -> _Record:
        return _Record(super().initial_sample_state(template), tf.zeros([]), tf.zeros([]))

    def preprocess_record(self, params: tf.Tensor, record: _Update) -> _Record:
        is_finite = tf.math.is_finite(tf.linalg.global_norm(tf.nest.flatten(record)))
        record = tf.nest.map_structure(lambda v: tf.where(is_finite, v, tf.zeros_like(v)), record)
        clipped, norm = privacy.GaussianSumQuery(params, 0.0).preprocess_record_impl(params, record)
        quantile = _quantile_query(params, 1)
        quantile_params = quantile.derive_sample_params(quantile.initial_global_state())
        norm = tf.cast(norm, tf.float32)
        is_counted = tf.cast(norm >= clipping.least_voting_norm(self._plan), tf.float32)
        return _Record(
            record if self._plan.clip == "none" else clipped,
            is_counted * quantile.preprocess_record(quantile_params, norm),
            tf.cast(~is_finite, tf.float32),
        )

    def get_noised_result(
        self, sample_state: _Record, global_state: QueryState
    ) -> tuple[_Update, QueryState, dp_accounting.DpEvent]:
        plan, clip = self._plan, global_state.clip
        t = noise.round_within(global_state.round, plan.rounds)

        def draw(size: int, stream: seeds.Stream) -> tf.Tensor:
            seed = noise.seed_of(plan, self._key, stream, t) ^ global_state.salt
            return noise.standard_normal(size, seed)

        def now(multipliers: object) -> tf.Tensor:
            return global_state.noise_factor * tf.gather(np.array(multipliers), t)

        cohort = tf.gather(np.array(plan.cohort_sizes), t)
        sums = tf.nest.flatten(sample_state.update)
        sizes = [each.shape.num_elements() for each in sums]
        multiplier = now(clipping.update_noise(plan))
        deviation = tf.math.multiply_no_nan(tf.cast(clip, tf.float64), multiplier)  # none: inf * 0
        whole, past_noise = draw(self._size, seeds.Stream.UPDATE_NOISE), global_state.past_noise
        if self._noise.remembered_vectors:
            whole, past_noise = noise.correlate(whole, past_noise, self._noise.recurrence, t)
        means = [
            (each + tf.cast(tf.reshape(part, each.shape), each.dtype)) / tf.cast(cohort, each.dtype)
            for each, part in zip(sums, tf.split(whole * deviation, sizes), strict=True)
        ]

        next_clip = tf.gather(self._clips, t + 1)
        if plan.clip == "adaptive":
            on_count = draw(1, seeds.Stream.COUNT_NOISE)[0] * now(clipping.count_noise(plan))
            count = sample_state.unclipped + tf.cast(on_count, tf.float32)
            quantile = _quantile_query(clip, cohort)
            estimate = quantile.get_noised_result(count, quantile.initial_global_state())[0]
            next_clip = tf.clip_by_value(estimate, *clipping.CLIP_RANGE)

        state = global_state._replace(round=t + 1, clip=next_clip, past_noise=past_noise)
        state = state._replace(last_clip=clip, had_nonfinite_update=sample_state.nonfinite > 0)
        # One float64 event: dp-accounting drops part of TFF's own float32 pair of events.
        event = dp_accounting.GaussianDpEvent(now(plan.noise_multipliers))
        if self._noise.remembered_vectors:  # correlated rounds cannot be charged one by one
            event = dp_accounting.UnsupportedDpEvent()
        return tf.nest.pack_sequence_as(sample_state.update, means), state, event

    def derive_metrics(self, global_state: QueryState) -> collections.OrderedDict[str, tf.Tensor]:
        return collections.OrderedDict(
            clip=global_state.last_clip, nonfinite_update=global_state.had_nonfinite_update
        )


def _quantile_query(clip: tf.Tensor, cohort: tf.Tensor | int) -> privacy.QuantileEstimatorQuery:
    return privacy.QuantileEstimatorQuery(
        initial_estimate=clip,
        target_quantile=clipping.TARGET_QUANTILE,
        learning_rate=clipping.CLIP_LEARNING_RATE,
        below_estimate_stddev=0.0,
        expected_num_records=cohort,
        geometric_update=True,
    )
