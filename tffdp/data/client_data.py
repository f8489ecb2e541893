"""The kit's clients as a `tff.simulation.datasets.ClientData`."""

import collections
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tffdp.data.pool import Clients, is_image
from tffdp.tff_runtime.worker import tff


class ClientData(tff.simulation.datasets.ClientData):
    """Images come as `label` and `pixels`, as in TFF's EMNIST, and other data as `x` and `y`."""

    def __init__(self, clients: Clients, task: str, *, inverts_pixels: bool) -> None:
        self._clients = clients
        self._places = {id_: place for place, id_ in enumerate(clients.ids)}
        self.task = task  # for `load`
        self.inverts_pixels = inverts_pixels  # `load` reads this, to undo it

    @property
    def client_ids(self) -> list[str]:
        return list(self._clients.ids)

    @property
    def element_type_structure(self) -> collections.OrderedDict:
        return self.create_tf_dataset_for_client(self._clients.ids[0]).element_spec

    @property
    def serializable_dataset_fn(self) -> Callable[[str | tf.Tensor], tf.data.Dataset]:
        return self._dataset

    def _dataset(self, client_id: str | tf.Tensor) -> tf.data.Dataset:
        clients = self._clients
        if tf.executing_eagerly():
            place = self._places[tf.convert_to_tensor(client_id).numpy().decode()]
            inputs, labels = self._arrays(clients.rows_of(place))
        else:
            # Any client may be asked for when the graph runs, so it has to hold them all.
            is_match = tf.equal(client_id, list(clients.ids))
            is_known = tf.Assert(tf.reduce_any(is_match), ["No client has the id", client_id])
            with tf.control_dependencies([is_known]):
                place = tf.argmax(is_match)
            start, end = tf.gather(clients.offsets, place), tf.gather(clients.offsets, place + 1)
            inputs, labels = (array[start:end] for array in self._arrays(clients.rows))

        if inputs.dtype == tf.uint8:
            inputs = tf.cast(inputs, tf.float32) / 255
        if self.inverts_pixels:
            inputs = 1 - inputs
        if is_image(clients.features):
            elements = collections.OrderedDict(label=labels, pixels=inputs)
        else:
            elements = collections.OrderedDict(x=inputs, y=labels)
        return tf.data.Dataset.from_tensor_slices(elements)

    def _arrays(self, rows: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
        """Inputs and labels. Pixels stay bytes, which keeps a graph small."""
        features, labels = self._clients.features[rows], self._clients.labels[rows]
        if self.task == "next-token":
            features = features.astype(np.int32)
        label_type = np.float32 if self.task == "regression" else np.int32
        return tf.constant(features), tf.constant(labels.astype(label_type))
