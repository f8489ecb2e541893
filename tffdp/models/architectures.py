"""The models that have a name.

Each of `ARCHITECTURES` is a list of layers, up to but without the output layer. The models for text
are whole, and take a length and a vocabulary's size.
"""

import math
from collections.abc import Callable

import keras
from keras import layers, ops

from tffdp.models.edges import edge_features

Layers = list[layers.Layer]

# For contexts of one, two and three tokens: the rows of a table, primes that spread them evenly,
# and a factor on it. Short contexts recur most, and with no factor would fill the clip.
_TABLES = ((2039, 0.3), (2039, 0.6), (8191, 1.0))
_MOST_NGRAM_WEIGHTS = 2**21  # in a table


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


def lstm(length: int, vocabulary: int) -> keras.Model:
    """TFF's model for Shakespeare (Reddi et al. 2021). cuDNN's kernel cannot be used under XLA."""
    recurrent = [layers.LSTM(256, return_sequences=True, use_cudnn=False) for _ in range(2)]
    embedding, output = layers.Embedding(vocabulary, 8), layers.Dense(vocabulary)
    return keras.Sequential([keras.Input((length,)), embedding, *recurrent, output])


def ngram(length: int, vocabulary: int) -> keras.Model:
    """Logistic regression on the last one, two and three tokens, hashed to the rows of tables.

    A client's update touches few of the weights, and so stands out from the noise on each.
    """
    inputs = keras.Input((length,))
    context = earlier = ops.cast(inputs, "int32")
    logits = 0
    for order, (most_rows, factor) in enumerate(_TABLES, start=1):
        rows = min(vocabulary**order, most_rows, max(_MOST_NGRAM_WEIGHTS // vocabulary, 1))
        table = layers.Embedding(rows, vocabulary, embeddings_initializer="zeros")
        logits += factor * table(ops.mod(context, rows))
        earlier = ops.pad(earlier[:, :-1], [(0, 0), (1, 0)])
        context = ops.mod(context, 2**31 // vocabulary - 1) * vocabulary + earlier
    return keras.Model(inputs, logits)
