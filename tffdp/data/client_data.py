"""The kit's clients as a `tff.simulation.datasets.ClientData`."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf

from tffdp.data.pool import Clients, is_image
from tffdp.tff_runtime.worker import tff


def client_data(clients: Clients, task: str, *, inverts_pixels: bool) -> Any:
    """Images come as `label` and `pixels`, as in TFF's EMNIST, and other data as `x` and `y`."""
    places = {id_.encode(): place for place, id_ in enumerate(clients.ids)}

    def tensors(rows: np.ndarray) -> list[tf.Tensor]:
        """Pixels stay bytes, which keeps a graph small."""
        x, y = clients.features[rows], clients.labels[rows]
        x = x.astype(np.int32) if task == "next-token" else x
        return [tf.constant(x), tf.constant(y.astype("f4" if task == "regression" else "i4"))]

    def dataset(client_id: str | tf.Tensor) -> tf.data.Dataset:
        if tf.executing_eagerly():
            x, y = tensors(clients.rows_of(places[tf.convert_to_tensor(client_id).numpy()]))
        else:  # any client may be asked for when the graph runs, so it has to hold them all
            is_match = tf.equal(client_id, list(clients.ids))
            is_known = tf.Assert(tf.reduce_any(is_match), ["No client has the id", client_id])
            with tf.control_dependencies([is_known]):
                place = tf.argmax(is_match)
            start, end = tf.gather(clients.offsets, place), tf.gather(clients.offsets, place + 1)
            x, y = (each[start:end] for each in tensors(clients.rows))
        x = tf.cast(x, tf.float32) / 255 if x.dtype == tf.uint8 else x
        x = 1 - x if inverts_pixels else x
        elements = {"label": y, "pixels": x} if is_image(clients.features) else {"x": x, "y": y}
        return tf.data.Dataset.from_tensor_slices(collections.OrderedDict(elements))

    made = tff.simulation.datasets.ClientData.from_clients_and_tf_fn(clients.ids, dataset)
    made.task, made.inverts_pixels = task, inverts_pixels  # `load` reads these, to undo them
    return made
