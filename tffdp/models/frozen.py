"""A model's frozen first layers, such as a pretrained backbone, are computed once for each row."""

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Hashable, Sequence

import keras
import numpy as np
from keras import ops

from tffdp import threads
from tffdp.data import Clients, FederatedData
from tffdp.models.frameworks import Tensor, framework
from tffdp.models.tasks import probing
from tffdp.runs.fingerprint import NotComparable
from tffdp.runs.identity import model_digest
from tffdp.training.recipes import FEATURE_NORM

_BATCH = 64
_MOST_FEATURES = 8192  # for a row, unless its input has more. Wider ones would fill the memory
# From this many clients on, edge features are kept as 16-bit integers. The roster is public.
_LEAST_CLIENTS_FOR_16_BITS = 1000
_STEP_OF_16_BITS = FEATURE_NORM / 32_000


def computed_once(
    model: keras.Model, data: FederatedData, device: str, *, is_ours: bool, in_16_bits: bool
) -> tuple[keras.Model, FederatedData]:
    """The part of a model from `building.build` that trains, and the data as that part sees it."""
    if not (parts := _split(model, data, is_ours=is_ours)):
        return model, data
    stage, rest = parts
    is_large = len(data.train) >= _LEAST_CLIENTS_FOR_16_BITS and in_16_bits
    step = _STEP_OF_16_BITS if is_ours and is_large else None
    splits = (data.train, data.validation, data.test)
    # The three usually share one array of inputs.
    by_array = {id(clients.features): clients for clients in splits}
    features = {
        array: _features_of(_Work.of(stage, clients, step, device, is_ours=is_ours))
        for array, clients in by_array.items()
    }
    train, validation, test = (
        dataclasses.replace(clients, features=features[id(clients.features)]) for clients in splits
    )
    data = dataclasses.replace(data, train=train, validation=validation, test=test)
    restoring = [keras.layers.Rescaling(step)] if step else []
    return keras.Sequential([keras.Input(data.shape), *restoring, *rest]), data


def _split(
    model: keras.Model, data: FederatedData, *, is_ours: bool
) -> tuple[keras.Model, list[keras.Layer]] | None:
    """The longest frozen start that is worth keeping and gives the same result each time."""
    own = next(layer for layer in model.layers if layer.trainable_variables)
    if not own.non_trainable_weights:
        return None
    pieces = _pieces(model)
    trained = [id(variable) for variable in model.trainable_variables]
    frozen = next(place for place, piece in enumerate(pieces) if piece.trainable_variables)
    for end in range(frozen, 0, -1):
        first, rest = pieces[:end], pieces[end:]
        if not any(piece.weights for piece in first):
            break
        stage = keras.Sequential([keras.Input(data.shape), *first])
        is_whole = trained == [id(each) for piece in rest for each in piece.trainable_variables]
        if is_whole and (is_ours or _can_be_kept(stage, data)):
            return stage, rest
    return None


def _pieces(layer: keras.Layer) -> list[keras.Layer]:
    """Layers that do, one after another, what this one does. Frozen parts stay whole."""
    if not layer.trainable_variables:
        return [layer]
    if type(layer) is keras.Sequential:
        return [piece for each in layer.layers for piece in _pieces(each)]
    if type(layer).__name__ == "Functional" and layer.non_trainable_weights:
        # The last tensor that no trainable layer has touched, and that all later ones go through.
        for depth in sorted(layer._nodes_by_depth):
            for node in layer._nodes_by_depth[depth]:
                if len(node.outputs) == 1 and not node.is_input:
                    start = keras.Model(layer.input, node.outputs[0])
                    if start.weights and not start.trainable_variables:
                        with contextlib.suppress(ValueError):  # some later layer goes around it
                            return [start, keras.Model(node.outputs[0], layer.outputs[0])]
    return [layer]


def _can_be_kept(stage: keras.Model, data: FederatedData) -> bool:
    """It must be narrow, draw nothing at random, pass on no mask and treat each row alone."""
    shape = stage.output_shape[1:]
    if None in shape or math.prod(shape) > max(_MOST_FEATURES, math.prod(data.shape)):
        return False
    x = probing.made_up_inputs(data.shape, 2)
    with keras.StatelessScope():
        in_training, alone = stage(x, training=True), stage(x[:1], training=False)
    has_mask = getattr(alone, "_keras_mask", None) is not None or any(
        getattr(layer, "mask_zero", False) for layer in stage._flatten_layers()
    )
    in_training, alone = (
        ops.convert_to_numpy(ops.cast(a, "float32")) for a in (in_training, alone)
    )
    is_same = np.allclose(in_training[:1], alone, atol=1e-3 * np.abs(alone).max())
    return is_same and not has_mask and len(stage.variables) == len(stage.weights)


@dataclasses.dataclass(frozen=True)
class _Work:
    """Equal for the same layers on the same inputs, however those are split among clients."""

    key: Hashable
    step: float | None
    device: str
    is_ours: bool
    stage: keras.Model = dataclasses.field(compare=False)
    clients: Clients = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls, stage: keras.Model, clients: Clients, step: float | None, device: str, *, is_ours: bool
    ) -> "_Work":
        arrays = [np.ascontiguousarray(a) for a in (clients.features, *stage.get_weights())]
        checksums = tuple((a.shape, zlib.crc32(a.data)) for a in arrays)
        try:
            layers: Hashable = model_digest(stage)
        except NotComparable:
            layers = object()
        return cls((layers, checksums), step, device, is_ours, stage, clients)


@functools.lru_cache(maxsize=1)  # a sweep trains on the same inputs in cell after cell
def _features_of(work: _Work) -> np.ndarray:
    """Every batch has one shape, since in a shorter one a row could be rounded differently."""
    count, compute = len(work.clients.features), _compiled(work)
    kept_as = np.int16 if work.step else np.float32
    features = np.empty((count, *work.stage.output_shape[1:]), kept_as)

    def fill(start: int) -> None:
        rows = np.arange(start, min(start + _BATCH, count))
        (batch,) = compute(x=work.clients.take(np.resize(rows, _BATCH))[0])
        batch = np.asarray(batch)[: len(rows)]
        features[rows] = np.rint(np.nan_to_num(batch) / work.step) if work.step else batch

    tasks = [functools.partial(fill, start) for start in range(0, count, _BATCH)]
    for _ in threads.in_order(tasks, width=max(len(tasks), 1)):
        pass
    return features


def _compiled(work: _Work) -> Callable[..., Sequence[Tensor]]:
    def alone(row: Tensor) -> Tensor:
        # A batch of its own, and no weight is written: no layer can mix rows, or remember one.
        with keras.StatelessScope():
            return work.stage(row[None])[0]

    def features(x: Tensor) -> list[Tensor]:
        x = ops.reshape(x, (_BATCH, *x.shape[1:]))
        if work.is_ours:
            return [work.stage(x)]
        return [ops.cast(framework().for_each(alone, x), "float32")]

    return framework().compile(features, work.device)
