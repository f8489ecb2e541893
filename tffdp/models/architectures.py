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


def _image(shape: tuple[int, ...], *stack: layers.Layer) -> Layers:
    """A grey image may come with no axis for its channel."""
    return [layers.Reshape((*shape[:2], math.prod(shape[2:]))), *stack]


def _cnn(shape: tuple[int, ...]) -> Layers:
    convolutions = [layers.Conv2D(filters, 3, activation="relu") for filters in (32, 64)]
    pooling = [layers.MaxPooling2D(), layers.Dropout(0.25)]
    return _image(shape, *convolutions, *pooling, *_dense(128, dropout=0.5))


def _cnn_cifar(shape: tuple[int, ...]) -> Layers:
    first, second = (layers.Conv2D(64, 5, padding="same", activation="relu") for _ in range(2))
    return _image(shape, first, layers.MaxPooling2D(), second, layers.MaxPooling2D(), *_dense(200))


def _cnn_small(shape: tuple[int, ...]) -> Layers:
    first = layers.Conv2D(16, 8, strides=2, padding="same", activation="tanh")
    second = layers.Conv2D(32, 4, strides=2, padding="same", activation="tanh")
    head = [layers.Flatten(), layers.Dense(32, activation="tanh")]
    return _image(shape, first, layers.MaxPooling2D(), second, *head)


def _groupnorm(shape: tuple[int, ...]) -> Layers:
    stack = _image(shape)
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, padding="same"), layers.GroupNormalization(8)]
        stack += [layers.ReLU(), layers.AveragePooling2D(2)]
    return [*stack, layers.Flatten()]


def _mlp_512(shape: tuple[int, ...]) -> Layers:
    """It starts with MNIST's standardisation."""
    return [layers.Rescaling(1 / 0.3081, -0.1307 / 0.3081), *_dense(512, 256, 128, dropout=0.2)]


ARCHITECTURES: dict[str, Callable[[tuple[int, ...]], Layers]] = {
    # The thesis saw pixels as TFF gives them, with the background at 1.
    "thesis": lambda shape: [layers.Rescaling(-1.0, offset=1.0), *_dense(200, 200)],
    "mlp": lambda shape: _dense(200, 200),
    "mlp-600": lambda shape: _dense(600, 100),
    "mlp-512": _mlp_512,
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
