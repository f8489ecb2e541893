"""The tff engine: each round is one call of a `tff.learning` process.

It shares only the cohorts, the batches, the noise's draws and each client's scale with the fast
engine. So each engine checks the other's training, clipping, aggregation and server step.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from tffdp import seeds
from tffdp.algorithms.round import Engine, Job, Metrics, State
from tffdp.algorithms.server import ADAM_DECAY, ADAM_EPSILON
from tffdp.errors import UsageError
from tffdp.models.layout import Tally, join
from tffdp.privacy import clipping
from tffdp.privacy.mechanisms.interface import PrivacyState
from tffdp.tff_engine.adapters import ClientTensors, FunctionalModel, client_tensors
from tffdp.tff_engine.aggregator import keyed_aggregator
from tffdp.tff_engine.fed_avg import TffState, tff_fed_avg
from tffdp.tff_runtime.worker import MOST_MESSAGE_BYTES, temporary_worker, tff

# TFF's name for each of the server's moments, and its sign there: TFF's updates point backward.
_MOMENTS = {"momentum": ("accumulator", -1), "second_moment": ("preconditioner", 1)}


@contextlib.contextmanager
def running(job: Job) -> Iterator[Engine]:
    process = _process(job)

    def step(state: State, noise_factor: float) -> tuple[State, Metrics]:
        output = process.next(_to_tff(job, state, noise_factor, initial), _cohort(job, state))
        measured = output.metrics["client_work"]
        tally = Tally(**{name: float(total) for name, total in measured["train"].items()})
        metrics = Metrics(tally, bool(measured["nonfinite_updates"]))
        after = _from_tff(job, output.state, state)
        if job.plan.trust != "central":
            survivors = int(output.state.aggregator.query_state.survivors)
            metrics.of_mechanism = job.mechanism.noise.log_columns(survivors)
            if metrics.of_mechanism.get("released") == 0:  # the server's optimizer waits too
                after = dataclasses.replace(after, weights=state.weights, server=state.server)
        return after, metrics

    with temporary_worker():
        initial = process.initialize()
        yield step


def _process(job: Job) -> tff.learning.templates.LearningProcess:
    settings, optimizers = job.settings, tff.learning.optimizers
    server_optimizer = optimizers.build_sgdm(settings.server_lr, settings.server_momentum or None)
    if settings.server_optimizer == "adam":
        server_optimizer = optimizers.build_adam(
            settings.server_lr, settings.server_momentum, ADAM_DECAY, ADAM_EPSILON
        )
    return tff_fed_avg(
        FunctionalModel(job.network, job.data, weight_decay=settings.weight_decay, as_sums=True),
        optimizers.build_sgdm(settings.client_lr, settings.client_momentum or None),
        server_optimizer,
        model_aggregator=keyed_aggregator(job.plan, job.key),
        prox_mu=settings.prox_mu,
    )


def _cohort(job: Job, state: State) -> list[ClientTensors]:
    """The round's clients. FedNova and weighting by size are a scale on each one's update."""
    indices = job.cohort(state.round)
    scales = job.factors(state.round, indices).prod(axis=1)
    # The clients' optimizer has the largest rate of any round.
    rate = np.float32(job.settings.in_round(state.round).client_lr / (job.settings.client_lr or 1))
    cohort = []
    for index, scale in zip(indices, scales, strict=True):
        client = job.work(state.round, index)
        batches, random = list(client.batches), client.random(seeds.Stream.LAYERS)
        cohort.append(
            client_tensors(job.data.train, batches, random)._replace(
                scale=scale, number=np.float32(index), rate=rate
            )
        )
    if sum(array.nbytes for client in cohort for array in client) > MOST_MESSAGE_BYTES:
        raise UsageError(
            "The tff engine sends a round's examples to TFF's worker in one message, and these "
            "are over its limit of 2 GB. Use a smaller cohort, or engine fast."
        )
    return cohort


def _to_tff(job: Job, state: State, noise_factor: float, initial: TffState) -> TffState:
    def parts(flat: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(job.network.layout.split(flat))

    optimizer = collections.OrderedDict(initial.finalizer)
    for name, (tff_name, sign) in _MOMENTS.items():
        if tff_name in optimizer:
            optimizer[tff_name] = parts(sign * state.server.get(name, np.zeros_like(state.weights)))
    optimizer["learning_rate"] = np.float32(
        job.settings.in_round(state.round).server_rate(job.plan, state.round)
    )
    if "step" in optimizer:
        optimizer["step"] = np.int32(state.round)
    query, past_noise = initial.aggregator.query_state, state.privacy.past_noise
    query = query._replace(round=np.int32(state.round))
    if job.plan.trust == "central":  # noise that clients add has no state but the round
        query = query._replace(
            clip=np.float32(state.privacy.clip),
            past_noise=query.past_noise if past_noise is None else past_noise,
            noise_factor=np.float64(noise_factor),
        )
    return initial._replace(
        global_model_weights=tff.learning.models.ModelWeights(parts(state.weights), ()),
        aggregator=initial.aggregator._replace(query_state=query),
        finalizer=optimizer,
    )


def _from_tff(job: Job, state: TffState, before: State) -> State:
    query = state.aggregator.query_state
    server = {
        name: sign * join(state.finalizer[tff_name])
        for name, (tff_name, sign) in _MOMENTS.items()
        if tff_name in state.finalizer
    }
    privacy = PrivacyState(clipping.planned_clip(job.plan, int(query.round)))
    if job.plan.trust == "central":
        past_noise = query.past_noise if len(query.past_noise) else None
        privacy = PrivacyState(float(query.clip), past_noise)
    weights = join(state.global_model_weights.trainable)
    return State(int(query.round), weights, privacy, server, average=before.average)
