"""The contract of every backend: on all that it claims to support, it gives the reference's result.

A backend or an algorithm that is added to its table is tested here with no further work.
"""

import dataclasses
import functools

import keras
import numpy as np
import pytest

from tffdp import backends
from tffdp.algorithms import ALGORITHMS, Algorithm, fedavg, round
from tffdp.algorithms.interface import ClientUpdate
from tffdp.backends import numpy_layers, numpy_network
from tffdp.models.network import Network
from tffdp.models.tasks import TASKS
from tffdp.models.tasks.objective import Objective
from tffdp.privacy import clipping
from tffdp.privacy.mechanisms.interface import PrivacyState
from tffdp.runs import writer
from tffdp.training.experiment import Experiment

layers = keras.layers
TASK = Objective(TASKS["classification"])
OPTIONS = {"noise": 0.1, "cohort": 9, "clip": 0.3, "rounds": 2, "batch_size": 4, "client_lr": 0.2}
PLAIN = {"noise": 0, "clip": "none", "cohort": None}


def mlp(activation="relu", *before, last=None):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(7, activation), layers.Dense(5, activation)]
    return keras.Sequential([keras.Input((6,)), *before, *hidden, layers.Dense(3, last)])


def convolutional():
    return mlp("relu", layers.Reshape((2, 3, 1)), layers.Conv2D(2, 2), layers.Flatten())


# Backends draw dropout's masks differently, so no case has any.
CASES = {
    **{
        f.__name__: {"model": lambda f=f: mlp(f), "local_epochs": 3}
        for f in numpy_layers.ACTIVATIONS
    },
    **{name: {**PLAIN, "algorithm": name, "rounds": 5, "local_steps": 2} for name in ALGORITHMS},
    **{
        f"{name}, example": {
            "unit": "example",
            "algorithm": name,
            "cohort": None,
            "rounds": 5,
            "local_steps": 2,
        }
        for name in ALGORITHMS
    },
    "softmax": {"model": lambda: mlp(last="softmax"), "local_steps": 3},
    "rescaled": {"model": lambda: mlp("relu", layers.Rescaling(-2, 1), layers.UnitNormalization())},
    "normalised": {"model": lambda: mlp("tanh", layers.Normalization(mean=1, variance=4))},
    "unknown layer": {"model": lambda: mlp("relu", layers.LayerNormalization())},
    "convolution": {"model": convolutional},
    "convolution, example": {"model": convolutional, "unit": "example"},
    "momentum": {"client_momentum": 0.5},
    "weight decay": {"weight_decay": 0.1},
    "beyond the Gram form": {"local_epochs": 13, "batch_size": 20, "client_lr": 0.01},
    "adaptive": {"clip": "adaptive", "diagnostics": True},
    "toeplitz": {"mechanism": "toeplitz", "bands": 2},
    "by size": {**PLAIN, "weighting": "size"},
    "transform_update": {"transform_update": lambda update: [np.tanh(9 * u) for u in update]},
    "example, no clip": {**PLAIN, "unit": "example"},
}


@pytest.fixture(scope="module")
def clients(toy):
    random = np.random.default_rng(0)
    sizes = [9, 1, 2, 7, 7, 7, 8, 23, 40, 4, 4]
    return toy([(random.normal(size=(n, 6)), np.arange(n) % 3) for n in sizes])


def on_each_backend(model, job):
    """The job on every backend that claims to support it. test_grouped.py has the slow one."""
    experiment = Experiment(job.data, job.plan, job.settings)
    # Tracing takes most of the time.
    network = functools.cache(lambda kind: kind(job.network.model, job.network.objective))
    return {
        name: dataclasses.replace(job, backend=backend, network=network(backend.network))
        for name, backend in backends.BACKENDS.items()
        if name != "grouped" and backend.supports(network(Network), experiment)
    }


def first_state(job):
    privacy = PrivacyState(clipping.planned_clip(job.plan, 0))
    return round.State(0, job.network.initial_weights, privacy)


def trained(job):
    state, tallies = first_state(job), []
    while state.round < job.plan.rounds:
        state, metrics = round.federated_round(job, state)
        state = writer.state_from(writer.arrays_of(state))  # as through a checkpoint
        tallies.append(metrics.tally)
    return state, tallies


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_references_result(job_of, clients, case):
    jobs = on_each_backend(*job_of(clients, **{"model": mlp, **OPTIONS, **CASES[case]}))
    reference = jobs.pop("reference")
    expected, tallies = trained(reference)
    assert jobs and np.abs(expected.weights - reference.network.initial_weights).max() > 1e-3
    for name, job in jobs.items():
        found, its_tallies = trained(job)
        np.testing.assert_allclose(found.weights, expected.weights, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(its_tallies, tallies, rtol=1e-4, err_msg=name)
        assert found.privacy.clip == pytest.approx(expected.privacy.clip)
        assert found.clients.keys() == expected.clients.keys()


@pytest.mark.parametrize(
    "case", ["tanh", "convolution", "beyond the Gram form", "fedprox, example"]
)
def test_an_update_is_the_same_bit_for_bit_in_any_cohort(job_of, clients, case, monkeypatch):
    options = {"model": mlp, **OPTIONS, **CASES[case], "client_lr": 2, "weighting": "uniform"}
    for name, job in on_each_backend(*job_of(clients, **options)).items():
        seen, contribute = [], job.mechanism.contribute

        def watched(updates, state, senders, seen=seen, contribute=contribute):
            seen.extend(update.tobytes() for update in updates)
            return contribute(updates, state, senders)

        with monkeypatch.context() as patch:
            patch.setattr(job.mechanism, "contribute", watched)
            everyone = np.arange(len(clients.train))
            for cohort in (everyone, *everyone[:, None]):
                job.backend.sum_clients(job, first_state(job), cohort)
        assert sorted(seen[: len(everyone)]) == sorted(seen[len(everyone) :]), name


def test_a_new_algorithm_is_never_run_as_fedavg(job_of, clients, monkeypatch):
    def backward(client, weights):
        return ClientUpdate(-fedavg.local_sgd(client, weights))

    monkeypatch.setitem(ALGORITHMS, "backward", Algorithm(backward, fedavg.server_update))
    options = {"model": mlp, **OPTIONS, **PLAIN, "rounds": 1}
    usual = job_of(clients, **options)[1]
    start = usual.network.initial_weights
    for job in on_each_backend(*job_of(clients, algorithm="backward", **options)).values():
        moves = [trained(each)[0].weights - start for each in (job, usual)]
        np.testing.assert_allclose(moves[0], -moves[1], atol=1e-6)


def test_the_fastest_backend_that_supports_a_job_is_chosen(job_of, clients):
    chosen = {"relu": "stacked", "momentum": "numpy", "unknown layer": "compiled"}
    chosen["convolution"] = "numpy"
    for case, name in chosen.items():
        job = job_of(clients, **{"model": mlp, **OPTIONS, **CASES[case]})[1]
        assert job.backend is backends.BACKENDS[name]


def test_a_large_cnn_is_compiled_at_client_level(job_of, digits):
    job = job_of(digits, model="cnn-cifar", **OPTIONS)[1]
    assert job.backend is backends.BACKENDS["compiled"]


@pytest.mark.parametrize(
    "layer",
    [
        layers.Dense(4, "gelu"),
        layers.Dense(4, use_bias=False),
        layers.Dense(4, kernel_regularizer="l2"),
        layers.Dense(4, trainable=False),
        layers.LayerNormalization(),
        layers.Dropout(0.5),
        layers.Lambda(lambda x: x - keras.ops.mean(x)),
    ],
)
def test_numpy_declines_what_it_does_not_know(layer):
    assert numpy_network.stages_of(mlp("relu", layer)) is None


def test_numpys_dropout_is_unbiased_and_has_the_right_gradient():
    stack = [keras.Input((1,)), layers.Dense(4000), layers.Dropout(0.25), layers.Dense(2)]
    network = numpy_network.NumpyNetwork(keras.Sequential(stack), TASK)
    split = network.layout.split
    weights = np.zeros(network.layout.size, np.float32)
    split(weights)[1][:] = 1
    split(weights)[2][:, 0] = 1e-9
    x, y = np.ones((1, 1), np.float32), np.array([1])
    _, bias, kernel, _ = split(network.gradient(weights, x, y, np.random.default_rng(0))[0])
    assert np.mean(kernel[:, 0] == 0) == pytest.approx(0.25, abs=0.02)
    assert kernel[:, 0].mean() == pytest.approx(0.5, abs=0.02)
    np.testing.assert_allclose(bias, 1e-9 * kernel[:, 0], rtol=1e-4)


def test_without_noise_or_clipping_it_is_plain_fedavg(path_of, ragged):
    model, local = mlp(), []
    for client in range(len(ragged.train)):
        copy = keras.models.clone_model(model)
        copy.set_weights(model.get_weights())
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        copy.compile(keras.optimizers.SGD(0.2), loss, run_eagerly=True)
        for _ in range(2):
            copy.train_on_batch(*ragged.train[client])
        local.append(np.concatenate([weight.ravel() for weight in copy.get_weights()]))
    options = {"noise": 0, "clip": 1e6, "cohort": 8, "batch_size": 50, "local_epochs": 2}
    path = path_of(ragged, model=model, **(OPTIONS | options))
    np.testing.assert_allclose(path[0], np.mean(local, axis=0), atol=1e-6)


def test_a_long_norm_does_not_drift():
    rows = np.full((2, 1_000_003), 0.1, np.float32)
    assert clipping.norms_of(rows) == pytest.approx([0.1 * 1_000_003**0.5] * 2, rel=3e-7)


@pytest.mark.parametrize(
    "stack",
    [
        [layers.Conv2D(3, 3, activation="relu"), layers.Conv2D(2, 2), layers.MaxPooling2D()],
        [layers.Conv2D(3, 1), layers.Conv2D(2, (4, 3), strides=(2, 3), padding="same")],
        [
            layers.Conv2D(3, 2, activation="tanh"),
            layers.Conv2D(2, 2, strides=2, activation="sigmoid"),
        ],
        [layers.Conv2D(2, 1, activation="relu"), layers.MaxPooling2D((3, 2))],  # with many ties
    ],
)
def test_convolutions_match_the_general_path(digits, stack, monkeypatch):
    monkeypatch.setattr(numpy_network, "_MOST_FLOATS_AT_ONCE", 500)
    model = keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.Flatten(), layers.Dense(10)])
    model.set_weights([weight + 0.01 for weight in model.get_weights()])
    special, general = numpy_network.NumpyNetwork(model, TASK), Network(model, TASK)
    x, y = digits.train[0]
    shared = (general.initial_weights, x[..., None], y, np.random.default_rng())
    for method, arguments in [("gradient", shared), ("clipped_gradient_sum", (*shared, 0.5))]:
        ours, theirs = (getattr(each, method)(*arguments) for each in (special, general))
        np.testing.assert_allclose(ours[0], theirs[0], atol=2e-6)
        assert ours[1] == pytest.approx(theirs[1])
