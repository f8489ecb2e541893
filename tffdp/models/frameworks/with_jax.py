"""JAX, which compiles everything with XLA. `Framework` says what each method is for."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tffdp.models.frameworks import Tensor, Tensors


class Jax:
    has_dynamic_shapes = False

    def gradient(
        self, function: Callable[[Tensors], tuple[Tensor, Tensor]], weights: Tensors
    ) -> tuple[Tensors, Tensor]:
        return jax.grad(function, has_aux=True)(weights)

    def for_each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return jax.vmap(function)(*arguments)

    def compile(
        self, function: Callable[..., Sequence[Tensor]], device: str, *, xla: bool = False
    ) -> Callable[..., Sequence[Tensor]]:
        compiled = jax.jit(function, compiler_options={"xla_gpu_deterministic_ops": True})

        def call(**arrays: Tensor) -> Sequence[Tensor]:
            with self.on(device), jax.default_matmul_precision("highest"):
                return compiled(**{name: a for name, a in arrays.items() if a is not None})

        return call

    def random_words(self, seed: Tensor, count: int) -> Tensor:
        words = jax.lax.bitcast_convert_type(seed, "uint32")
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return jax.random.bits(key, (count,), "uint32")

    def gpu_bytes(self) -> int:
        first = jax.devices()[0]
        return first.memory_stats()["bytes_limit"] if first.platform == "gpu" else 0

    def on(self, device: str) -> contextlib.AbstractContextManager:
        return jax.default_device(jax.devices(device)[0])
