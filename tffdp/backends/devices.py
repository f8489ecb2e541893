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
from tffdp.training.experiment import Experiment

_LEAST_OPERATIONS_FOR_GPU = 2e12  # two cores do fewer in about the time that compiling takes
_LEAST_FROZEN_WEIGHTS_FOR_GPU = 10**6
_NOMINAL_CLIENT_SIZE = 100
_CPU_BYTES = 2**32
_COPIES_OF_WEIGHTS = 8  # weights, velocity, gradient, noise, update, and their next values
_COPIES_OF_ACTIVATIONS = 6


def choose(model: keras.Model, experiment: Experiment) -> str:
    """Either cpu or gpu, from the setting `device`."""
    wanted = experiment.settings.device
    if wanted == "cpu" or (wanted == "auto" and not gains_by_gpu(model, experiment)):
        return "cpu"
    if framework().gpu_bytes():
        return "gpu"
    if wanted == "gpu":
        raise UsageError(
            f"device is gpu, but {keras.backend.backend()} finds no GPU here. Leave device out or, "
            "in Colab, choose a GPU under Runtime, Change runtime type."
        )
    return "cpu"


def gains_by_gpu(model: keras.Model, experiment: Experiment) -> bool:
    """Whether the run is long enough to repay compiling. It looks for no card."""
    plan, settings = experiment.plan, experiment.settings
    if settings.engine != "fast" or not isinstance(settings.algorithm, str):
        return False
    if plan.local_steps is not None:
        examples = np.mean(plan.local_steps) * settings.batch_size
    elif settings.implementation.pools_clients:  # nothing is protected
        examples = settings.local_epochs * len(experiment.data.train.rows)
    else:
        epoch = min(settings.batch_size, _NOMINAL_CLIENT_SIZE) * (settings.local_steps or 0)
        examples = epoch or settings.local_epochs * _NOMINAL_CLIENT_SIZE
    # A multiplication and an addition, once forward and twice backward.
    operations = 6 * _cost(model).multiplications * examples * sum(plan.cohort_sizes)
    frozen = sum(math.prod(each.shape) for each in model.non_trainable_weights)
    return operations > _LEAST_OPERATIONS_FOR_GPU or frozen > _LEAST_FROZEN_WEIGHTS_FOR_GPU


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
