"""From a model and data to the network that trains, reusing work between runs of one process."""

import copy
import dataclasses
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tffdp.data import FederatedData
from tffdp.training import models, numpy_network
from tffdp.training.features import STAGE_NAME
from tffdp.training.network import Network, join

_BATCH = 256

# Each holds only what the last run used.
_features: dict[object, np.ndarray] = {}
_networks: dict[object, Network] = {}


def assemble(
    model: Any, data: FederatedData, seed: int | None
) -> tuple[keras.Model, Network, FederatedData]:
    """The whole model, the network for its trainable part, and the data as that part sees it."""
    whole = trained = models.build(model, data, seed)
    if not isinstance(model, str):
        return whole, _network_for(whole), data
    key = (model, data.shape, data.classes, data.preprocessing and data.fingerprint)
    first, *rest = whole.layers[0].layers if len(whole.layers) == 1 else whole.layers
    if first.name == STAGE_NAME:
        data = _with_features(first, model, data)
        trained = keras.Sequential([keras.Input(data.shape), *rest])
    if key not in _networks:
        _networks.clear()
        _networks[key] = _network_for(trained)
    network = copy.copy(_networks[key])  # its traced functions take the weights as an argument
    network.initial_weights = join([variable.numpy() for variable in trained.trainable_variables])
    return whole, network, data


def _network_for(model: keras.Model) -> Network:
    """NumPy if it suits the model, else the general path, which also serves a GPU."""
    has_gpu = tf.config.get_visible_devices("GPU")
    return (None if has_gpu else numpy_network.network_for(model)) or Network(model)


def _with_features(stage: keras.Model, name: str, data: FederatedData) -> FederatedData:
    parts = {"train": data.train, "validation": data.validation, "test": data.test}
    arrays = {id(each.features): each.features for each in parts.values()}  # often one for all
    checksums = {at: zlib.crc32(np.ascontiguousarray(x).data) for at, x in arrays.items()}
    keys = {
        part: (name, each.features.shape, checksums[id(each.features)])
        for part, each in parts.items()
    }
    for stale in _features.keys() - keys.values():
        del _features[stale]
    compute = tf.function(stage.__call__, [tf.TensorSpec([None, *data.shape])])
    for part, clients in parts.items():
        if keys[part] not in _features:
            rows = np.arange(len(clients.features))
            values = np.empty((len(rows), *stage.output_shape[1:]), np.float32)
            for start in rows[::_BATCH]:
                batch = rows[start : start + _BATCH]
                values[batch] = compute(clients.take(batch)[0])
            _features[keys[part]] = values
    changed: dict[str, Any] = {
        part: dataclasses.replace(clients, features=_features[keys[part]])
        for part, clients in parts.items()
    }
    return dataclasses.replace(data, **changed)
