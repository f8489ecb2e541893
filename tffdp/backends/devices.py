"""Whether to train on a GPU, and how much fits there.

Both follow from the model and the plan, and never from a client's size: the device and the group
affect a client's rounding, which must not depend on another client's data. The one exception is
`holds`: data that is too large for the card takes another backend.
"""

import functools
import math
from typing import NamedTuple

import keras
import numpy as np

from tffdp.errors import UsageError
from tffdp.models.frameworks import framework
from tffdp.models.network import Network

_CPU_BYTES = 2**32
_COPIES_OF_WEIGHTS = 8  # weights, velocity, gradient, noise, update, and their next values
_COPIES_OF_ACTIVATIONS = 6


def choose(model: keras.Model, wanted: str) -> str:
    """Either cpu or gpu, from the setting `device`."""
    if wanted == "cpu" or (wanted == "auto" and not gains_by_gpu(model)):
        return "cpu"
    if framework().gpu_bytes():
        return "gpu"
    if wanted == "gpu":
        raise UsageError(
            f"device is gpu, but {keras.backend.backend()} finds no GPU here. Leave device out or, "
            "in Colab, choose a GPU under Runtime, Change runtime type."
        )
    return "cpu"


def gains_by_gpu(model: keras.Model) -> bool:
    """Whether it trains any layer but Dense, or has over a million frozen weights."""
    dense = [layer for layer in model._flatten_layers() if type(layer) is keras.layers.Dense]
    of_dense = {id(each) for layer in dense for each in layer.weights}
    frozen = sum(math.prod(each.shape) for each in model.non_trainable_weights)
    return frozen > 10**6 or any(id(each) not in of_dense for each in model.trainable_weights)


def holds(device: str, features: np.ndarray) -> bool:
    return device == "cpu" or features.nbytes <= _memory(device) / 4


def clients_that_fit(network: Network, rows: int, is_dp_sgd: bool) -> int:
    """How many can train at once on batches of so many rows, in half of the device's memory."""
    size = network.layout.size
    for_a_row = _COPIES_OF_ACTIVATIONS * _cost(network.model).activations
    if is_dp_sgd:
        for_a_row += 2 * size
    return _memory(network.device) // 2 // (4 * (_COPIES_OF_WEIGHTS * size + rows * for_a_row))


@functools.cache
def _memory(device: str) -> int:
    """A power of two, so that the groups stay the same when a run resumes with a little less."""
    return _CPU_BYTES if device == "cpu" else 2 ** int(math.log2(framework().gpu_bytes()))


class _Cost(NamedTuple):
    """Rough figures for one example's forward pass."""

    multiplications: int  # by trainable weights
    activations: int


@functools.lru_cache(maxsize=1)
def _cost(model: keras.Model) -> _Cost:
    multiplications = activations = 0
    for layer in model._flatten_layers():
        shapes = list((layer._build_shapes_dict or {}).values())
        if isinstance(layer, keras.Model) or not (layer.weights and shapes):
            continue
        shape = [length for length in keras.tree.flatten(shapes[:1]) if length] or [1]
        is_lookup = isinstance(layer, keras.layers.Embedding)
        positions = math.prod(shape if is_lookup else shape[:-1])
        width = max((tuple(each.shape) or (1,))[-1] for each in layer.weights)
        activations += math.prod(shape) + positions * width
        weights = sum(math.prod(each.shape) for each in layer.trainable_weights)
        multiplications += positions * (width if is_lookup else weights)
    return _Cost(multiplications, activations)
