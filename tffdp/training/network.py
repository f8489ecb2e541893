"""Any Keras 3 model, as functions of one flat vector of its trainable weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

_MOST_FLOATS_AT_ONCE = 2**24  # of per-example gradients
_NORM_BLOCK = 1024


class Tally(NamedTuple):
    """Sums over the examples that were trained on."""

    loss: float = 0.0
    correct: float = 0.0
    examples: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(self, other, strict=True)))


class Network:
    """The general path, in TensorFlow. Each function is traced once, for batches of any size."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.shapes = [tuple(variable.shape) for variable in model.trainable_variables]
        self.initial_weights = join([variable.numpy() for variable in model.trainable_variables])
        self._sizes = [math.prod(shape) for shape in self.shapes]
        self._ends = np.cumsum(self._sizes).tolist()
        self.size = sum(self._sizes)
        frozen = {id(variable) for variable in model.non_trainable_weights}
        # What is not a weight is the state of a random layer; None marks it.
        self._frozen = [
            v.numpy() if id(v) in frozen else None for v in model.non_trainable_variables
        ]
        self._gives_probabilities = self._probe_output()

        weights = tf.TensorSpec(self.initial_weights.shape)
        x, y = tf.TensorSpec(model.input_shape), tf.TensorSpec([None], tf.int32)
        seed, clip = tf.TensorSpec([], tf.int64), tf.TensorSpec([])
        self._logits = tf.function(self._trace_logits, [weights, x])
        self._gradient = tf.function(self._trace_gradient, [weights, x, y, seed])
        self._exact_gradient = tf.function(self._trace_gradient, [weights, x, y])
        self._clipped_sum = tf.function(self._trace_clipped_sum, [weights, x, y, seed, clip])

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """Views of a flat vector, or of one for each client, in the variables' shapes."""
        parts = zip(self._ends, self._sizes, self.shapes, strict=True)
        rows = weights.shape[:-1]
        return [weights[..., end - size : end].reshape(rows + shape) for end, size, shape in parts]

    def prepare(self, x: np.ndarray) -> np.ndarray:
        """Inputs as the methods below take them. `x` may be overwritten."""
        return x

    def logits(self, weights: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._logits(weights, x).numpy()

    def gradient(
        self, weights: np.ndarray, x: np.ndarray, y: np.ndarray, random: np.random.Generator | None
    ) -> tuple[np.ndarray, Tally]:
        """The gradient of the batch's mean loss. With no `random`, dropout is off."""
        if random is None:
            gradient, loss, correct = self._exact_gradient(weights, x, y)
        else:
            gradient, loss, correct = self._gradient(weights, x, y, layer_seed(random))
        return gradient.numpy(), Tally(float(loss), float(correct), len(y))

    def clipped_gradient_sum(
        self,
        weights: np.ndarray,
        x: np.ndarray,
        y: np.ndarray,
        random: np.random.Generator,
        clip: float,
    ) -> tuple[np.ndarray, Tally]:
        """The sum of each example's gradient, clipped. One that is not finite counts as zero."""
        total, tally = np.zeros_like(weights), Tally()
        step = max(_MOST_FLOATS_AT_ONCE // len(weights), 1)
        for part in (slice(start, start + step) for start in range(0, len(y), step)):
            clipped, loss, correct = self._clipped_sum(
                weights, x[part], y[part], layer_seed(random), clip
            )
            total += clipped.numpy()
            tally = tally.plus(Tally(float(loss), float(correct), len(y[part])))
        return total, tally

    def call(
        self, weights: Sequence[tf.Tensor], x: tf.Tensor, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits, and the model's own penalties. With a seed, the model is in training mode."""
        output, penalty = self._output(weights, x, seed)
        if output.shape[-1] == 1:
            other = 1 - output if self._gives_probabilities else tf.zeros_like(output)
            output = tf.concat([other, output], axis=1)
        if self._gives_probabilities:
            output = tf.math.log(tf.maximum(output, 1e-30))
        return output, penalty

    def _output(
        self, weights: Sequence[tf.Tensor], x: tf.Tensor, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        others = [
            tf.constant(value)
            if value is not None
            else tf.cast(tf.stack([0 if seed is None else seed, index << 16]), variable.dtype)
            for index, (variable, value) in enumerate(
                zip(self._model.non_trainable_variables, self._frozen, strict=True)
            )
        ]
        output, _, losses = self._model.stateless_call(
            list(weights), others, x, training=seed is not None, return_losses=True
        )
        return tf.cast(output, tf.float32), tf.add_n([0.0, *map(tf.reduce_sum, losses)])

    def _probe_output(self) -> bool:
        """Zero weights give logits of 0, a softmax that sums to 1, or sigmoids of 1/2."""
        zeros = [tf.zeros(shape) for shape in self.shapes]
        output = self._output(zeros, tf.zeros([1, *self._model.input_shape[1:]]), None)[0].numpy()
        return bool((output >= 0).all() and (np.isclose(output.sum(), 1) or (output == 0.5).all()))

    def _unflatten(self, weights: tf.Tensor) -> list[tf.Tensor]:
        parts = zip(tf.split(weights, self._sizes), self.shapes, strict=True)
        return [tf.reshape(part, shape) for part, shape in parts]

    def _trace_logits(self, weights: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return self.call(self._unflatten(weights), x, None)[0]

    def _trace_gradient(
        self, weights: tf.Tensor, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        parts = self._unflatten(weights)
        with tf.GradientTape() as tape:
            tape.watch(parts)
            logits, penalty = self.call(parts, x, seed)
            losses = cross_entropy(logits, y)
            objective = tf.reduce_mean(losses) + penalty
        gradients = tape.gradient(objective, parts, unconnected_gradients="zero")
        return join_tensors(gradients), tf.reduce_sum(losses), count_correct(logits, y)

    def _trace_clipped_sum(
        self, weights: tf.Tensor, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor, clip: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        # Each example is a batch of its own, so that no layer can mix one with another.
        def one(example: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            x, y, seed = example
            gradient, loss, correct = self._trace_gradient(weights, x[None], y[None], seed)
            norm = tf.norm(gradient)
            scaled = gradient * tf.minimum(1.0, clip / norm)
            return tf.where(tf.math.is_finite(norm), scaled, 0.0), loss, correct

        example_seeds = (seed + tf.range(tf.size(y, tf.int64))) % 2**31
        each = tf.map_fn(one, (x, y, example_seeds), fn_output_signature=(tf.float32,) * 3)
        clipped, loss, correct = (tf.reduce_sum(values, axis=0) for values in each)
        return clipped, loss, correct


def cross_entropy(logits: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)


def count_correct(logits: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tf.equal(tf.argmax(logits, 1, tf.int32), y), tf.float32))


def layer_seed(random: np.random.Generator) -> np.int64:
    return np.int64(random.integers(2**31))


def squared_norms(rows: np.ndarray) -> np.ndarray:
    """Each row's, in float64, from short float32 sums: a long one would drift.

    None is taken as 0, since beside a huge factor a square that underflowed can matter.
    """
    whole = rows.shape[1] - rows.shape[1] % _NORM_BLOCK
    squares = np.vecdot(rows[:, whole:], rows[:, whole:]).astype(float)
    if whole:
        blocks = rows[:, :whole].reshape(len(rows), whole // _NORM_BLOCK, _NORM_BLOCK)
        squares += np.vecdot(blocks, blocks).sum(axis=1, dtype=float)
    return squares + 1e-38 * rows.shape[1]


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)


def join_tensors(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(part, [-1]) for part in parts], axis=0)
