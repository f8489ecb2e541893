"""Reads TFF's `ClientData` and TensorFlow's datasets, without importing either."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tffdp.data import arrays
from tffdp.data.pool import Pool
from tffdp.errors import UsageError


def is_tensorflow_data(source: object) -> bool:
    return hasattr(source, "create_tf_dataset_for_client") or hasattr(source, "as_numpy_iterator")


def read(source: Any, test: Any = None, schema: Any = None, task: Any = None, **keys: Any) -> Pool:
    """Reads a TFF `ClientData`, a list or dict of each client's `tf.data.Dataset`, or just one.

    The `keys` are `label_column` and `drop_columns`, for elements that are dicts.
    """
    task = task or getattr(source, "task", None)  # which `to_tff` leaves there

    def as_arrays(data: Any, *, inverts: bool = False) -> Any:
        if hasattr(data, "as_numpy_iterator"):
            x, y = _examples(data, keys, task)
            return (1 - np.array(x) if inverts else x), y
        if is_tensorflow_data(data):
            clients = {id_: data.create_tf_dataset_for_client(id_) for id_ in data.client_ids}
            return as_arrays(clients, inverts=getattr(data, "inverts_pixels", False))
        if isinstance(data, list | Mapping):
            items = data.items() if isinstance(data, Mapping) else enumerate(data)
            return {client: as_arrays(each, inverts=inverts) for client, each in items}
        return data

    pool = arrays.read(held := as_arrays(source), test=as_arrays(test), schema=schema, task=task)
    copies = [_copies(*pair) for pair in (held.values() if isinstance(held, dict) else [held])]
    repeating = [len(counts) for counts in copies if math.gcd(*counts) > 1]
    if len(repeating) == len(copies) or max(repeating, default=0) >= 10:  # fewer may be chance
        raise UsageError("Copies of rows would be tested on. For repeat(), use local_epochs.")
    return dataclasses.replace(pool, is_users_own=not getattr(source, "inverts_pixels", False))


def _copies(x: Any, y: Any) -> list[int]:
    """How often each distinct example occurs."""
    rows = (hash(np.array(a).tobytes() + np.array(b).tobytes()) for a, b in zip(x, y, strict=True))
    return [*collections.Counter(rows).values()]


def _examples(dataset: Any, keys: dict[str, Any], task: str | None) -> tuple[list, list]:
    """A dataset's inputs and labels, one for each example, whether or not it is batched."""
    if dataset.cardinality() == -1:
        raise UsageError("A dataset never ends. In place of repeat(), set local_epochs.")
    spec = _pair(dataset.element_spec, **keys)[1]
    pairs = [_pair(element, **keys) for element in dataset.as_numpy_iterator()]
    least = 2 if task == "next-token" else 1  # axes in a batch of labels
    if not all(np.ndim(x) > 1 and np.ndim(y) >= least and len(x) == len(y) for x, y in pairs):
        return [x for x, _ in pairs], [y for _, y in pairs]
    # A batch's size is None, unless drop_remainder fixed it.
    if spec.shape.rank == 1 and spec.shape[0] and all(arrays.is_one_hot(y) for _, y in pairs):
        raise UsageError("The elements may be batches or one-hot. Batch without drop_remainder.")
    return [row for x, _ in pairs for row in x], [label for _, y in pairs for label in y]


def _pair(element: Any, label_column: str | None = None, drop_columns: Any = ()) -> tuple:
    if isinstance(element, Mapping):
        label = label_column or ("y" if "y" in element else "label")
        inputs = [key for key in element if key != label and key not in drop_columns]
        if len(inputs) == 1 and {label, *drop_columns} <= element.keys():
            return element[inputs[0]], element[label]
    elif isinstance(element, tuple) and len(element) == 2 and not (label_column or drop_columns):
        return element
    advice = "In dicts, name the label with label_column, and leave one input with drop_columns"
    raise UsageError(f"Elements must be (x, y) pairs or dicts, not {element!r:.200}. {advice}.")
