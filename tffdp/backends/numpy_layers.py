"""Common Keras layers in NumPy, forward and backward. Each treats every example on its own."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers
from scipy import special

Array = np.ndarray
Random = np.random.Generator | None  # with None, dropout is off
Preprocessing = Callable[[Array, int], Array]  # takes the inputs of so many clients of one size
Backward = Callable[[Array], Array]  # from the gradient at a layer's output to that at its input
Operation = Callable[[Array, Random], tuple[Array, Backward]]


class Activation(NamedTuple):
    apply: Callable[[Array], Array]  # in place
    slope: Callable[[Array], Array | int]  # in terms of the output

    def __call__(self, x: Array, random: Random) -> tuple[Array, Backward]:
        y = self.apply(x)
        return y, lambda g: g * self.slope(y)


ACTIVATIONS = {
    keras.activations.linear: Activation(lambda z: z, lambda a: 1),
    keras.activations.relu: Activation(lambda z: np.maximum(z, 0, out=z), lambda a: a > 0),
    keras.activations.tanh: Activation(lambda z: np.tanh(z, out=z), lambda a: 1 - a * a),
    keras.activations.sigmoid: Activation(lambda z: special.expit(z, out=z), lambda a: a * (1 - a)),
}


def preprocessing(layer: keras.Layer) -> Preprocessing | None:
    """A fixed layer as a function that may overwrite its input, if it is one that we know."""
    kind = type(layer)
    if kind is layers.Reshape or kind is layers.Flatten:
        shape = layer.output.shape[1:]
        return lambda x, _: x.reshape(len(x), *shape)
    if kind is layers.Rescaling:
        factor, offset = np.float32(layer.scale), np.float32(layer.offset)
        return lambda x, _: np.add(np.multiply(x, factor, out=x), offset, out=x)
    if kind is layers.UnitNormalization and layer.axis == -1:
        return lambda x, _: x / np.maximum(np.sqrt(np.vecdot(x, x)), 1e-12)[..., None]
    if kind is layers.Normalization and not layer.invert:
        mean, scale = np.array(layer.mean), np.maximum(np.sqrt(layer.variance), 1e-7)
        return lambda x, _: (x - mean) / scale
    is_projection = kind is layers.Dense and layer.activation is keras.activations.linear
    if is_projection and not (layer.trainable or layer.use_bias):
        return functools.partial(_projected, layer.kernel.numpy())
    return None


def _projected(kernel: Array, x: Array, clients: int) -> Array:
    """A product for each client: in a shared one, a row's rounding could depend on the others."""
    by_client = x.reshape(clients, len(x) // clients, *x.shape[1:])
    return (by_client @ kernel).reshape(*x.shape[:-1], kernel.shape[1])


def without_weights(layer: keras.Layer) -> Operation | None:
    """The operation of a layer between trained ones, if it is one that we know."""
    kind = type(layer)
    if kind is layers.Flatten:
        return lambda x, _: (x.reshape(len(x), np.prod(x.shape[1:])), lambda g: g.reshape(x.shape))
    if kind is layers.Dropout and not layer.noise_shape:
        return lambda x, random: _dropout(x, layer.rate, random)
    if kind is layers.MaxPooling2D and (layer.strides, layer.padding) == (layer.pool_size, "valid"):
        return lambda x, _: _max_pool(x, *layer.pool_size)
    return None


def rows_under(layer: keras.Layer, x: Array) -> tuple[Array, Backward]:
    """What a layer's kernel multiplies: a dense layer's input, or a convolution's patches."""
    if type(layer) is layers.Dense:
        return x, lambda g: g
    (height, width), (down, across) = layer.kernel_size, layer.strides
    count, channels = len(x), x.shape[-1]
    rows, columns = layer.output.shape[1:3]
    span = (down * (rows - 1) + height, across * (columns - 1) + width)
    # Keras pads evenly, with the odd one at the end. Under "valid" there is none to add.
    extra = [max(need - have, 0) for need, have in zip(span, x.shape[1:3], strict=True)]
    inside = np.s_[:, extra[0] // 2 :, extra[1] // 2 :], np.s_[:, : x.shape[1], : x.shape[2]]
    shape = (count, x.shape[1] + extra[0], x.shape[2] + extra[1], channels)
    padded = np.zeros(shape, np.float32)
    padded[inside[0]][inside[1]] = x
    example, row, column, _ = padded.strides
    # Each row of a window is one opaque item, which NumPy copies far faster than its numbers.
    item, strides = f"V{width * column}", (example, down * row, across * column, row)
    windows: Array = np.ndarray((count, rows, columns, height), item, padded, strides=strides)

    def backward(g: Array) -> Array:
        g = g.reshape(count, rows, columns, height, width, channels)
        total = np.zeros(shape, np.float32)
        for i, j in itertools.product(range(height), range(width)):
            total[:, i::down, j::across][:, :rows, :columns] += g[:, :, :, i, j]
        return total[inside[0]][inside[1]]

    return windows.copy().view(np.float32), backward


def _dropout(x: Array, rate: float, random: Random) -> tuple[Array, Backward]:
    if random is None:
        return x, lambda g: g
    mask = (random.random(x.shape, np.float32) >= rate) * np.float32(1 / (1 - rate))
    return x * mask, lambda g: g * mask


def _max_pool(x: Array, height: int, width: int) -> tuple[Array, Backward]:
    rows, columns = x.shape[1] // height * height, x.shape[2] // width * width
    places = [np.s_[:, i:rows:height, j:columns:width] for i in range(height) for j in range(width)]
    rivals = np.stack([x[place] for place in places])
    y = rivals.max(axis=0)
    wins = rivals == y

    def backward(g: Array) -> Array:
        below = np.zeros_like(x)
        for place, has_won in zip(places, wins, strict=True):
            below[place] = taken = g * has_won
            g = g - taken  # on a tie the first takes it all, as in TensorFlow
        return below

    return y, backward
