"""The little that `keras.ops` lacks, for the framework that Keras runs on: TensorFlow or JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import keras

from tffdp.errors import UsageError

Tensor: TypeAlias = Any  # the framework's own
Tensors: TypeAlias = list[Tensor]


class Framework(Protocol):
    has_dynamic_shapes: bool  # whether one trace serves batches of any size

    def gradient(
        self, function: Callable[[Tensors], tuple[Tensor, Tensor]], weights: Tensors
    ) -> tuple[Tensors, Tensor]:
        """The gradient of the function's first result, and its second result as it is."""

    def for_each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function on each row of the arguments alone, vectorised where that can be done."""

    def compile(
        self, function: Callable[..., Sequence[Tensor]], device: str, *, xla: bool = False
    ) -> Callable[..., Sequence[Tensor]]:
        """A function of arrays, which are passed by keyword. One that is None is left out.

        Products are in full float32, never TF32, and the same arguments give the same bits.
        """

    def random_words(self, seed: Tensor, count: int) -> Tensor:
        """Uniform uint32 numbers from a seed of two int32 numbers."""

    def gpu_bytes(self) -> int:
        """The memory of the first GPU, or 0 if there is none."""

    def on(self, device: str) -> contextlib.AbstractContextManager:
        """Places new tensors on "cpu" or "gpu"."""


@functools.cache
def framework() -> Framework:
    name = keras.backend.backend()
    if name == "tensorflow":
        from tffdp.models.frameworks.with_tensorflow import TensorFlow

        return TensorFlow()
    if name == "jax":
        from tffdp.models.frameworks.with_jax import Jax

        return Jax()
    raise UsageError(f"tffdp cannot use Keras on {name}. Set KERAS_BACKEND to tensorflow or jax.")
