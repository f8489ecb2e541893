"""FedAvg as a `tff.learning` process whose clients hold plain tensors.

TFF's own builders, and `compose_learning_process`, accept only a `tf.data.Dataset` for each
client. Serialising and rebuilding those takes several times as long as training on them. The
state, the metrics, the aggregator and the server's step here are TFF's usual ones.
"""

import collections
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tffdp.errors import UsageError, real_number
from tffdp.tff_engine.adapters import ClientTensors, FunctionalModel, Tensors, Weights
from tffdp.tff_runtime.worker import tff

TffState: TypeAlias = tff.learning.templates.LearningAlgorithmState
_ModelWeights: TypeAlias = tff.learning.models.ModelWeights
_Optimizer: TypeAlias = tff.learning.optimizers.Optimizer


def tff_fed_avg(
    model: FunctionalModel,
    client_optimizer_fn: _Optimizer,
    server_optimizer_fn: _Optimizer | None = None,
    *,
    model_aggregator: tff.aggregators.AggregationFactory | None = None,
    prox_mu: float = 0.0,
) -> tff.learning.templates.LearningProcess:
    """A faster `tff.learning.algorithms.build_unweighted_fed_avg`, for a `tff_model`.

    Its `next` takes `tff_datasets(..., as_tensors=True)`.

    Args:
        model: What `tffdp.tff_model` returns.
        client_optimizer_fn: One of `tff.learning.optimizers`.
        server_optimizer_fn: Another. By default the server adds the aggregated update.
        model_aggregator: Any TFF aggregation factory, by default the unweighted mean. A weighted
            one is given the number of examples that each client trained on.
        prox_mu: FedProx's μ (Li et al. 2020): each client's loss gains μ/2 ‖w − w_global‖².
    """
    if not isinstance(model, FunctionalModel):
        raise UsageError(
            f"tff_fed_avg takes what tffdp.tff_model returns, not a {type(model).__name__}. "
            "For another model, use tff.learning.algorithms.build_unweighted_fed_avg."
        )
    prox_mu = real_number("prox_mu", prox_mu, zero=True)
    if server_optimizer_fn is None:
        server_optimizer_fn = tff.learning.optimizers.build_sgdm(1.0)
    for optimizer in (client_optimizer_fn, server_optimizer_fn):
        if not isinstance(optimizer, tff.learning.optimizers.Optimizer):
            raise UsageError(
                "tff_fed_avg takes TFF's own optimizers, such as "
                f"tff.learning.optimizers.build_sgdm(0.1), not a {type(optimizer).__name__}."
            )
    if model_aggregator is None:
        model_aggregator = tff.aggregators.UnweightedMeanFactory()
    if isinstance(model_aggregator, tff.aggregators.UnweightedAggregationFactory):
        model_aggregator = tff.aggregators.as_weighted_aggregator(model_aggregator)
    if not isinstance(model_aggregator, tff.aggregators.WeightedAggregationFactory):
        raise UsageError(
            "model_aggregator must be a TFF aggregation factory, such as tffdp.aggregator(plan), "
            f"not a {type(model_aggregator).__name__}."
        )

    @tff.tensorflow.computation
    def initial_weights() -> _ModelWeights:
        return _ModelWeights(*model.initial_weights)

    weights_type = initial_weights.type_signature.result
    client_work = _client_work(model, client_optimizer_fn, prox_mu, weights_type)
    aggregator = model_aggregator.create(weights_type.trainable, tff.TensorType(np.float32))
    finalizer = tff.learning.templates.build_apply_optimizer_finalizer(
        server_optimizer_fn, weights_type
    )
    by_number = getattr(model_aggregator, "takes_client_numbers", False)  # see client_noise.py
    return _compose(initial_weights, client_work, aggregator, finalizer, by_number=by_number)


def _client_work(
    model: FunctionalModel, optimizer: _Optimizer, prox_mu: float, weights_type: tff.Type
) -> tff.Computation:
    """From the server's weights and the clients' tensors to their results and summed metrics."""

    @tff.tensorflow.computation(weights_type, model.tensors_type)
    @tf.function
    def client_update(
        weights: _ModelWeights, client: ClientTensors
    ) -> tuple[tff.learning.templates.ClientResult, tuple[Tensors, tf.Tensor]]:
        start = weights.trainable
        trained, metrics = _train(model, optimizer, prox_mu, start, client)
        # TFF's updates point backward, like gradients.
        update = tf.nest.map_structure(lambda old, new: client.scale * (old - new), start, trained)
        examples = tf.reduce_sum(tf.cast(client.batches >= 0, tf.float32))
        is_finite = tf.math.is_finite(tf.linalg.global_norm(update))
        if not is_finite:
            update = tf.nest.map_structure(tf.zeros_like, update)
            examples = 0.0
            metrics = model.initialize_metrics_state()
        return tff.learning.templates.ClientResult(update, examples), (
            metrics,
            tf.cast(~is_finite, tf.int32),
        )

    @tff.tensorflow.computation(client_update.type_signature.result[1])
    def measure(sums: Tensors, nonfinite_updates: tf.Tensor) -> dict[str, Tensors | tf.Tensor]:
        train = model.finalize_metrics(sums)
        return collections.OrderedDict(train=train, nonfinite_updates=nonfinite_updates)

    @tff.federated_computation(
        tff.FederatedType(weights_type, tff.SERVER),
        tff.FederatedType(model.tensors_type, tff.CLIENTS),
    )
    def client_work(weights: tff.Value, clients: tff.Value) -> tuple[tff.Value, tff.Value]:
        broadcast = tff.federated_broadcast(weights)
        results, metrics = tff.federated_map(client_update, (broadcast, clients))
        return results, tff.federated_map(measure, tff.federated_sum(metrics))

    return client_work


def _train(
    model: FunctionalModel,
    optimizer: _Optimizer,
    prox_mu: float,
    start: Weights,
    client: ClientTensors,
) -> tuple[Weights, Tensors]:
    """One client's local steps. Every shape follows from its own batches, and nothing is masked."""
    weights, metrics = start, model.initialize_metrics_state()
    optimizer_state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, start))
    for step in tf.range(tf.size(client.seeds)):
        x, y = client.batch(step)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            output = model.predict_on_batch((weights, ()), x, training=True)
            loss = model.loss(output, y)
            if prox_mu:
                distances = tf.nest.map_structure(tf.subtract, weights, start)
                loss += prox_mu * tf.add_n([tf.nn.l2_loss(each) for each in distances])
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        gradients = tf.nest.map_structure(
            lambda each: client.rate * tf.convert_to_tensor(each), gradients
        )
        optimizer_state, weights = optimizer.next(optimizer_state, weights, gradients)
        batch_output = tff.learning.models.BatchOutput(loss, output, tf.shape(y)[0])
        metrics = model.update_metrics_state(metrics, y, batch_output)
    return weights, metrics


def _compose(
    initial_weights: tff.Computation,
    client_work: tff.Computation,
    aggregator: tff.templates.AggregationProcess,
    finalizer: tff.learning.templates.FinalizerProcess,
    *,
    by_number: bool,
) -> tff.learning.templates.LearningProcess:
    """The `LearningProcess` that `compose_learning_process` would make of these parts."""

    @tff.federated_computation
    def initialize() -> tff.Value:
        state = TffState(
            global_model_weights=tff.federated_eval(initial_weights, tff.SERVER),
            distributor=tff.federated_value((), tff.SERVER),
            client_work=tff.federated_value((), tff.SERVER),
            aggregator=aggregator.initialize(),
            finalizer=finalizer.initialize(),
        )
        return tff.federated_zip(state)

    state_type = initialize.type_signature.result

    @tff.federated_computation(state_type, client_work.type_signature.parameter[1])
    def next_round(
        state: tff.Value, client_data: tff.Value
    ) -> tff.learning.templates.LearningProcessOutput:
        results, client_metrics = client_work(state.global_model_weights, client_data)
        weights = client_data.number if by_number else results.update_weight
        aggregated = aggregator.next(state.aggregator, results.update, weights)
        finalized = finalizer.next(state.finalizer, state.global_model_weights, aggregated.result)
        next_state = TffState(
            global_model_weights=finalized.result,
            distributor=state.distributor,
            client_work=state.client_work,
            aggregator=aggregated.state,
            finalizer=finalized.state,
        )
        metrics = collections.OrderedDict(
            distributor=tff.federated_value((), tff.SERVER),
            client_work=client_metrics,
            aggregator=aggregated.measurements,
            finalizer=finalized.measurements,
        )
        return tff.learning.templates.LearningProcessOutput(
            tff.federated_zip(next_state), tff.federated_zip(metrics)
        )

    @tff.tensorflow.computation(state_type.member)
    def get_model_weights(state: TffState) -> _ModelWeights:
        return state.global_model_weights

    @tff.tensorflow.computation(state_type.member, state_type.member.global_model_weights)
    def set_model_weights(state: TffState, weights: _ModelWeights) -> TffState:
        return state._replace(global_model_weights=weights)

    return tff.learning.templates.LearningProcess(
        initialize, next_round, get_model_weights, set_model_weights
    )
