"""The NumPy path and its Gram form, against the general one and against Keras itself."""

import keras
import numpy as np
import pytest

from tffdp.training import assembly, cohort, numpy_network, operations
from tffdp.training.network import Network

layers = keras.layers
OPTIONS = {"noise": 0.1, "cohort": 6, "clip": 0.3, "rounds": 3, "batch_size": 4, "client_lr": 0.2}


def mlp(activation="relu", *before, last=None):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(7, activation), layers.Dense(5, activation)]
    return keras.Sequential([keras.Input((6,)), *before, *hidden, layers.Dense(3, last)])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((mlp(activation), {"local_epochs": 3}) for activation in operations.ACTIVATIONS),
        (mlp(last="softmax"), {"local_steps": 3}),
        (mlp("relu", layers.Rescaling(-2, 1), layers.UnitNormalization()), {}),
        (mlp("tanh", layers.Normalization(mean=1, variance=4)), {"client_momentum": 0.5}),
        (mlp(), {"local_epochs": 15, "client_lr": 0.01}),  # the largest client leaves the Gram form
        (mlp("sigmoid"), {"unit": "example"}),
        (mlp(), {"unit": "example", "noise": 0, "clip": "none"}),
        (mlp("relu", layers.Reshape((2, 3, 1)), layers.Conv2D(2, 2), layers.Flatten()), {}),
    ],
)
def test_it_matches_the_general_path(path_of, ragged, monkeypatch, model, options):
    assert isinstance(assembly.assemble(model, ragged, 0)[1], numpy_network.NumpyNetwork)
    special = path_of(ragged, model=model, **(OPTIONS | options))
    monkeypatch.setattr(assembly, "_network_for", Network)
    np.testing.assert_allclose(
        special, path_of(ragged, model=model, **(OPTIONS | options)), atol=5e-6
    )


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
def test_it_declines_what_it_does_not_know(layer):
    assert numpy_network.network_for(mlp("relu", layer)) is None


def test_its_dropout_is_unbiased_and_has_the_right_gradient():
    stack = [keras.Input((1,)), layers.Dense(4000), layers.Dropout(0.25), layers.Dense(2)]
    network = numpy_network.network_for(keras.Sequential(stack))
    weights = np.zeros(network.size, np.float32)
    network.split(weights)[1][:] = 1
    network.split(weights)[2][:, 0] = 1e-9
    x, y = np.ones((1, 1), np.float32), np.array([1])
    _, bias, kernel, _ = network.split(network.gradient(weights, x, y, np.random.default_rng(0))[0])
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
    assert cohort.norms_of(rows) == pytest.approx([0.1 * 1_000_003**0.5] * 2, rel=3e-7)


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
    special, general = numpy_network.network_for(model), Network(model)
    x, y = digits.train[0]
    shared = (general.initial_weights, x[..., None], y, np.random.default_rng())
    for method, arguments in [("gradient", shared), ("clipped_gradient_sum", (*shared, 0.5))]:
        ours, theirs = (getattr(each, method)(*arguments) for each in (special, general))
        np.testing.assert_allclose(ours[0], theirs[0], atol=2e-6)
        assert ours[1] == pytest.approx(theirs[1])
