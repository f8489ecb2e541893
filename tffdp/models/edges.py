"""Fixed image features: which way the edges run in each part of the picture, and the ink's size.

Nothing here is learned or fitted, so the features cost no ε. Only built-in layers and operations
are used, so that a saved model loads without tffdp.
"""

import math

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from tffdp.errors import UsageError
from tffdp.models import FEATURE_NORM

_SIDE = 28  # every image is resampled to this many pixels a side
_SPREAD = 0.23 * _SIDE  # the standard deviation of the ink, once upright
_DIRECTIONS = 12
_LEAST_COSINE = 0.85  # an edge counts toward the directions within about 30° of its own
# The first and last bin of each moment, in pixels. They span handwriting that was never resized.
_BINNED = {
    "log height": (0.3, 1.55),  # of the ink's standard deviation, as is the width
    "log width": (-0.4, 1.4),
    "log mass": (2.2, 4.2),
    "centre y": (-1.8, 1.8),
    "centre x": (-1.8, 1.4),
    "slant": (-0.9, 0.6),
}
_BINS = 7
_MOMENT_NORM = 0.21  # of each moment's bins, beside 1 for all the edges


def edge_features(shape: tuple[int, ...], *, with_moments: bool = False) -> keras.Model:
    """A frozen model from one image to 588 numbers, and 16 more for each channel of colour.

    `with_moments` adds 42 for the size, place and slant that the edges were freed of. Only those
    tell a small letter such as c or o from its capital.
    """
    channels = math.prod(shape[2:])
    if with_moments and channels > 1:
        raise UsageError("The model edges-moments needs grey images. For colour, use edges.")
    raw = keras.Input(shape)
    image = layers.Reshape((*shape[:2], channels))(raw)
    if shape[:2] != (_SIDE, _SIDE):
        image = layers.Resizing(_SIDE, _SIDE, antialias=True)(image)
    if channels == 1:
        upright, moments = _upright(image)
        features = _edges(upright)
        if with_moments:
            features = _unit(ops.concatenate([features, _MOMENT_NORM * _soft_bins(moments)], -1))
    else:  # a photograph has no plain background, so its moments say little
        colours = _unit(_pooled(image - 0.5, stride=7))
        grey = ops.mean(image, axis=-1, keepdims=True)
        features = _unit(ops.concatenate([_edges(grey), 0.5 * colours], axis=-1))
    return keras.Model(raw, FEATURE_NORM * features, name="tffdp_features", trainable=False)


def _upright(image: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
    """The image with its ink centred, unslanted and of even size; and the moments in `_BINNED`."""
    corners = image[:, :: _SIDE - 1, :: _SIDE - 1]
    image = image - ops.mean(corners, axis=(1, 2), keepdims=True)  # the background becomes 0
    middle = (_SIDE - 1) / 2
    y, x = np.indices((_SIDE, _SIDE)).reshape(2, -1) - middle
    powers = np.column_stack([x**0, x, y, x * x, x * y, y * y])
    sums = _fixed(layers.Dense(6, use_bias=False), powers, layers.Flatten()(ops.abs(image)))
    mean_x, mean_y, xx, xy, yy = ops.split(sums[:, 1:] / (sums[:, :1] + 1e-6), 5, axis=1)

    # The floors keep a blank image, a dot or a straight line finite.
    variance_y = ops.maximum(yy - mean_y * mean_y, 0.25)
    slant = (xy - mean_x * mean_y) / variance_y
    variance_x = ops.maximum(xx - mean_x * mean_x - slant * slant * variance_y, 0.25)
    # The shorter side is stretched only halfway, so that a 1 stays narrower than a 0.
    longer = ops.maximum(variance_x, variance_y)
    step_x, step_y = (ops.power(v * longer, 0.25) / _SPREAD for v in (variance_x, variance_y))

    shear, zero = slant * step_y, 0 * slant
    source_x = [step_x, shear, mean_x + middle * (1 - step_x - shear)]
    source_y = [zero, step_y, mean_y + middle * (1 - step_y)]
    transform = ops.concatenate([*source_x, *source_y, zero, zero], axis=1)
    sizes = [ops.log(variance_y) / 2, ops.log(variance_x) / 2, ops.log(sums[:, :1] + 1e-6)]
    moments = ops.concatenate([*sizes, mean_y, mean_x, slant], axis=1)
    return ops.image.affine_transform(image, transform), moments


def _soft_bins(moments: KerasTensor) -> KerasTensor:
    """A bell over each moment's bins, so that a linear layer can favour any range of it."""
    low, high = np.array(list(_BINNED.values()), np.float32).T
    place = (_BINS - 1) * ops.clip((moments - low) / (high - low), 0, 1)
    bells = ops.exp(-0.5 * ops.square(place[:, :, None] - np.arange(_BINS, dtype=np.float32)))
    centred = bells - ops.mean(bells, axis=-1, keepdims=True)
    return layers.Flatten()(layers.UnitNormalization()(centred))


def _edges(grey: KerasTensor) -> KerasTensor:
    """The strength of each direction of gradient, on a 7 x 7 grid."""
    sobel = np.outer([1, 2, 1], [-1, 0, 1])
    kernel = np.stack([sobel, sobel.T], axis=-1)[:, :, None]
    gradient = _fixed(layers.Conv2D(2, 3, use_bias=False), kernel, grey)
    dx, dy = ops.split(gradient, 2, axis=-1)
    length = ops.sqrt(dx * dx + dy * dy)
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles), np.full(_DIRECTIONS, -_LEAST_COSINE)])
    voting = layers.Dense(_DIRECTIONS, activation="relu", use_bias=False)
    votes = _fixed(voting, directions, ops.concatenate([dx, dy, length], axis=-1))
    strength = ops.sqrt(_pooled(votes, stride=4))
    # What all images have in common would use up the clip, and tell no class from another.
    return _unit(strength - ops.mean(strength, axis=-1, keepdims=True))


def _pooled(image: KerasTensor, stride: int) -> KerasTensor:
    """Each channel's mean under overlapping Gaussian windows."""
    size = 3 * stride
    bell = np.exp(-2 * ((np.arange(size) - (size - 1) / 2) / stride) ** 2)
    window = np.outer(bell, bell) / bell.sum() ** 2
    pooling = layers.DepthwiseConv2D(size, stride, padding="same", use_bias=False)
    return _fixed(pooling, np.tile(window[:, :, None, None], (image.shape[-1], 1)), image)


def _unit(x: KerasTensor) -> KerasTensor:
    return layers.UnitNormalization()(layers.Flatten()(x))


def _fixed(layer: keras.Layer, kernel: np.ndarray, x: KerasTensor) -> KerasTensor:
    """Applies a layer whose one weight is given, and never trained."""
    layer.trainable = False
    output = layer(x)
    layer.set_weights([kernel])
    return output
