"""The Gaussian noise of the client-level mechanism."""

import tensorflow as tf


def standard_normal(size: int, seed: tf.Tensor) -> tf.Tensor:
    """Float64 values that are the same in TFF's worker and here, with tails out to 8.2.

    TensorFlow's own normal samplers stop at 5.7, which costs a δ that no accountant counts.
    """
    bits = tf.random.stateless_uniform([size], seed, 0, 2**52, tf.int64, alg="philox")
    return tf.math.ndtri((tf.cast(bits, tf.float64) + 0.5) / 2**52)
