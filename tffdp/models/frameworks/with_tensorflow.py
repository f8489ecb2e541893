"""TensorFlow, in graph mode or with XLA. `Framework` says what each method is for."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib

from tffdp.errors import UsageError
from tffdp.models.frameworks import Tensor, Tensors

# TensorFlow cannot be relied on to vectorise the gradients of loops, branches and calls.
_CONTROL_FLOW = re.compile(r"(Stateless)?(While|If|Case)|.*(Call|PyFunc.*)|TensorList.*")
# Vectorised, these multiply [n, 1, r, k] by [k, m], for which TensorFlow 2.20's oneDNN kernel gives
# wrong values and corrupts memory (tensorflow/tensorflow#117700). XLA has kernels of its own.
_BATCHED_PRODUCTS = re.compile(r"BatchMatMul.*|Einsum")
_WRITES = re.compile(r"Assign.*VariableOp|Resource(Scatter|Apply|StridedSliceAssign).*")
_TRACING = threading.RLock()


class TensorFlow:
    has_dynamic_shapes = True

    def gradient(
        self, function: Callable[[Tensors], tuple[Tensor, Tensor]], weights: Tensors
    ) -> tuple[Tensors, Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            objective, other = function(weights)
        gradients = tape.gradient(objective, weights, unconnected_gradients="zero")
        return [tf.convert_to_tensor(each) for each in gradients], other  # an Embedding's is sparse

    def for_each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        rows = tf.nest.map_structure(lambda a: tf.TensorSpec(a.shape[1:], a.dtype), arguments)
        traced = tf.function(function, autograph=False).get_concrete_function(*rows)
        if not _can_vectorise(traced.graph):
            results = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
            return tf.map_fn(lambda row: traced(*row), arguments, fn_output_signature=results)
        with _no_warnings():  # of each operation that it has to run in a loop
            return tf.vectorized_map(lambda row: function(*row), arguments)

    def compile(
        self, function: Callable[..., Sequence[Tensor]], device: str, *, xla: bool = False
    ) -> Callable[..., Sequence[Tensor]]:
        traces: dict[tuple, Callable[..., Sequence[Tensor]]] = {}

        def shape_of(array: Tensor) -> tuple[int | None, ...]:
            """Open from the first trace on, so that no result depends on earlier calls."""
            shape = tuple(array.shape)
            return shape if xla or not shape else (None, *shape[1:])

        def trace(specs: dict[str, tf.TensorSpec]) -> Callable[..., Sequence[Tensor]]:
            # With keywords, TensorFlow would format and drop an error message at every call.
            graph = tf.function(lambda given: function(**given), autograph=False, jit_compile=xla)
            return _writing_nothing(graph.get_concrete_function(specs))

        def call(**arrays: Tensor) -> Sequence[Tensor]:
            with self.on(device):
                given = {
                    name: tf.convert_to_tensor(a) for name, a in arrays.items() if a is not None
                }
                key = tuple((name, shape_of(a), a.dtype) for name, a in given.items())
                with _TRACING:
                    if key not in traces:
                        specs = {name: tf.TensorSpec(shape, dtype) for name, shape, dtype in key}
                        traces[key] = trace(specs)
                return traces[key](given)

        return call

    def random_words(self, seed: Tensor, count: int) -> Tensor:
        return tf.random.stateless_uniform([count], seed, None, None, tf.uint32, alg="philox")

    def gpu_bytes(self) -> int:
        if not tf.config.get_visible_devices("GPU"):
            return 0
        devices = device_lib.list_local_devices()
        return next(each.memory_limit for each in devices if each.device_type == "GPU")

    def on(self, device: str) -> contextlib.AbstractContextManager:
        return tf.device(f"/{device}:0")


def _can_vectorise(graph: tf.Graph) -> bool:
    kinds = {each.type for each in graph.get_operations()}
    if any(map(_CONTROL_FLOW.fullmatch, kinds)):
        return False
    is_in_xla = tf.__internal__.get_enclosing_xla_context() is not None
    return is_in_xla or not any(map(_BATCHED_PRODUCTS.fullmatch, kinds))


def _writing_nothing(traced: Any) -> Callable[..., Sequence[Tensor]]:
    """Keras's stateless calls do not stop a layer or a loss from writing to a `tf.Variable`."""
    if any(each.dtype == tf.resource for each in traced.captured_inputs):
        graph = traced.graph.as_graph_def()
        inner = (node for function in graph.library.function for node in function.node_def)
        if any(_WRITES.fullmatch(node.op) for node in (*graph.node, *inner)):
            raise UsageError(
                "Your model or loss writes to a tf.Variable, which would carry one example into "
                "the gradients of others, past the clip. It must keep nothing between calls."
            )
    return traced


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
