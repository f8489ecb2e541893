"""The models that have a name. Each is a list of layers, up to but without the output layer."""

import math
from collections.abc import Callable

from keras import layers

from tffdp.models.edges import edge_features

Layers = list[layers.Layer]


def _dense(*widths: int, dropout: float = 0.0) -> Layers:
    stack = [layers.Flatten()]
    for width in widths:
        stack.append(layers.Dense(width, activation="relu"))
        if dropout:
            stack.append(layers.Dropout(dropout))
    return stack


def _channels_last(shape: tuple[int, ...]) -> layers.Layer:
    return layers.Reshape((*shape[:2], math.prod(shape[2:])))


def _cnn(shape: tuple[int, ...]) -> Layers:
    return [
        _channels_last(shape),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Dropout(0.25),
        *_dense(128, dropout=0.5),
    ]


def _cnn_cifar(shape: tuple[int, ...]) -> Layers:
    return [
        _channels_last(shape),
        layers.Conv2D(64, 5, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 5, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        *_dense(200),
    ]


def _cnn_small(shape: tuple[int, ...]) -> Layers:
    return [
        _channels_last(shape),
        layers.Conv2D(16, 8, strides=2, padding="same", activation="tanh"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 4, strides=2, padding="same", activation="tanh"),
        layers.Flatten(),
        layers.Dense(32, activation="tanh"),
    ]


def _groupnorm(shape: tuple[int, ...]) -> Layers:
    stack = [_channels_last(shape)]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, padding="same"), layers.GroupNormalization(8)]
        stack += [layers.ReLU(), layers.AveragePooling2D(2)]
    return [*stack, layers.Flatten()]


ARCHITECTURES: dict[str, Callable[[tuple[int, ...]], Layers]] = {
    # The thesis saw pixels as TFF gives them, with the background at 1.
    "thesis": lambda shape: [layers.Rescaling(-1.0, offset=1.0), *_dense(200, 200)],
    "mlp": lambda shape: _dense(200, 200),
    "mlp-600": lambda shape: _dense(600, 100),
    "mlp-512": lambda shape: [
        layers.Rescaling(1 / 0.3081, offset=-0.1307 / 0.3081),
        *_dense(512, 256, 128, dropout=0.2),
    ],
    "logistic": lambda shape: _dense(),
    "linear": lambda shape: [layers.Flatten(), layers.UnitNormalization()],
    "hidden": lambda shape: [layers.Flatten(), layers.UnitNormalization(), *_dense(200)],
    "edges": lambda shape: [edge_features(shape)],
    "edges-moments": lambda shape: [edge_features(shape, with_moments=True)],
    "cnn": _cnn,
    "cnn-cifar": _cnn_cifar,
    "cnn-small": _cnn_small,
    "groupnorm": _groupnorm,
}
