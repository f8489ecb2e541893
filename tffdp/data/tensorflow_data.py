"""Reads TFF's `ClientData` and TensorFlow's datasets, without importing either."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tffdp.data import arrays, labels
from tffdp.data.pool import Pool
from tffdp.errors import UsageError

_INFINITE_CARDINALITY = -1  # tf.data's


def is_tensorflow_data(source: object) -> bool:
    return hasattr(source, "create_tf_dataset_for_client") or hasattr(source, "as_numpy_iterator")


def read(
    source: Any,
    *,
    test: Any = None,
    label_column: str | None = None,
    drop_columns: Sequence[str] = (),
    schema: Any = None,
    task: str | None = None,
) -> Pool:
    """Reads a TFF `ClientData`, a list or dict of each client's `tf.data.Dataset`, or just one."""
    task = task or getattr(source, "task", None)  # which `to_tff` leaves there

    def as_arrays(data: Any, *, inverts: bool = False) -> Any:
        if hasattr(data, "as_numpy_iterator"):
            x, y = _examples(data, (label_column, drop_columns), task)
            return (1 - np.array(x) if inverts else x), y
        if is_tensorflow_data(data):
            clients = {id_: data.create_tf_dataset_for_client(id_) for id_ in data.client_ids}
            return as_arrays(clients, inverts=getattr(data, "inverts_pixels", False))
        if isinstance(data, list | Mapping):
            items = data.items() if isinstance(data, Mapping) else enumerate(data)
            return {client: as_arrays(each, inverts=inverts) for client, each in items}
        return data

    pool = arrays.read(as_arrays(source), test=as_arrays(test), schema=schema, task=task)
    _check_for_copies(pool)
    return dataclasses.replace(pool, is_users_own=not getattr(source, "inverts_pixels", False))


def _examples(dataset: Any, keys: tuple, task: str | None) -> tuple[list, list]:
    """A dataset's inputs and labels, one for each example, whether or not it is batched."""
    if dataset.cardinality() == _INFINITE_CARDINALITY:
        raise UsageError("A dataset never ends. Load it without repeat(), and set local_epochs.")
    spec = _pair(dataset.element_spec, *keys)[1]
    pairs = [_pair(element, *keys) for element in dataset.as_numpy_iterator()]
    if pairs and _are_batches(pairs, spec, task):
        return [row for x, _ in pairs for row in x], [label for _, y in pairs for label in y]
    return [x for x, _ in pairs], [y for _, y in pairs]


def _pair(element: Any, label_column: str | None, drop_columns: Sequence[str]) -> tuple:
    if isinstance(element, Mapping):
        label = label_column or ("y" if "y" in element else "label")
        inputs = [key for key in element if key != label and key not in drop_columns]
        if len(inputs) == 1 and {label, *drop_columns} <= element.keys():
            return element[inputs[0]], element[label]
    elif isinstance(element, tuple) and len(element) == 2 and not (label_column or drop_columns):
        return element
    advice = "In dicts, name the label with label_column, and leave one input with drop_columns"
    raise UsageError(f"Elements must be (x, y) pairs or dicts, not {element!r:.200}. {advice}.")


def _are_batches(pairs: list[tuple], label_spec: Any, task: str | None) -> bool:
    x, y = map(np.asarray, pairs[0])
    if task == "next-token":
        return y.ndim == 2
    if not x.ndim or not y.ndim or any(len(x) != len(y) for x, y in pairs):
        return False
    # A row of tokens would pass for a batch of single numbers.
    is_shifted = x.shape == y.shape and len(y) > 3 and np.array_equal(x[1:], y[:-1])
    if is_shifted and not task and len(np.unique(y)) > 2:
        raise UsageError('A dataset\'s labels are its inputs, shifted. Give task="next-token".')
    may_be_one_label = y.ndim == 1 and all(len(y) == 1 or labels.is_one_hot(y) for _, y in pairs)
    # A batch's size is None, unless drop_remainder fixed it.
    if not may_be_one_label or label_spec.shape[0] is None:
        return True
    if x.ndim > 1 and len(y) > 1:
        raise UsageError("The elements may be batches or one-hot. Batch without drop_remainder.")
    return False


def _check_for_copies(pool: Pool) -> None:
    """Refuses a client that holds each of its rows several times over, as after `repeat(5)`."""
    copies: dict[int, collections.Counter] = collections.defaultdict(collections.Counter)
    for row in range(len(pool.labels) if pool.is_test is None else np.sum(~pool.is_test)):
        client = 0 if pool.owners is None else pool.owners[row]
        copies[client][hash(pool.features[row].tobytes() + pool.labels[row].tobytes())] += 1
    repeating = [len(counts) for counts in copies.values() if math.gcd(*counts.values()) > 1]
    # In a client of few distinct rows it may be chance.
    if len(repeating) == len(copies) or max(repeating, default=0) >= 10:
        advice = "Load the data without repeat(), and set local_epochs"
        raise UsageError(f"Clients hold copies of each row, which would be tested on. {advice}.")
