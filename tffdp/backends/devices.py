"""Whether to train on a GPU, and how much fits there.

Both follow from the model and the plan, and never from a client's size: the device and the group
affect a client's rounding, which must not depend on another client's data. The one exception is
`holds`: data that is too large for the card takes another backend.
"""

import functools
import math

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
    for_a_row = _COPIES_OF_ACTIVATIONS * _activations(network.model) + (
        2 * size if is_dp_sgd else 0
    )
    return _memory(network.device) // 2 // (4 * (_COPIES_OF_WEIGHTS * size + rows * for_a_row))


def _memory(device: str) -> int:
    """A power of two, so that the groups stay the same when a run resumes with a little less."""
    return _CPU_BYTES if device == "cpu" else 2 ** int(math.log2(framework().gpu_bytes()))


@functools.lru_cache(maxsize=1)
def _activations(model: keras.Model) -> int:
    """Roughly how many numbers go into and out of the layers with weights, for one example."""
    total = 0
    for layer in model._flatten_layers():
        shapes = list((layer._build_shapes_dict or {}).values())
        if layer.weights and shapes and not isinstance(layer, keras.Model):
            shape = [length for length in keras.tree.flatten(shapes[:1]) if length]
            positions = shape if isinstance(layer, keras.layers.Embedding) else shape[:-1]
            width = max((1, *each.shape)[-1] for each in layer.weights)
            total += math.prod(shape) + math.prod(positions) * width
    return total
