"""The special path for stacks of dense layers, in NumPy. It needs no tracing or compiling.

A dense layer's gradient is AᵀG, its inputs times its output gradients. So an example's norm
needs no per-example gradient (ghost clipping), and a client's SGD needs no weights of its own
(the Gram form): after steps with rows A and G, x·W = x·W₀ + (x·Aᵀ)·G. That lets many clients
share each large product. A client's norm takes no short cut: its update is formed, then measured.
"""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import numpy as np
from scipy import special

from tffdp.privacy.mechanism import clip_factors
from tffdp.training.models import layers_in_line
from tffdp.training.network import Network, Tally

Array = np.ndarray

# Each activation, applied in place, and its slope in terms of its output.
ACTIVATIONS: dict[Callable, tuple[Callable[[Array], Array], Callable[[Array], Array | int]]] = {
    keras.activations.linear: (lambda z: z, lambda a: 1),
    keras.activations.relu: (lambda z: np.maximum(z, 0, out=z), lambda a: a > 0),
    keras.activations.tanh: (lambda z: np.tanh(z, out=z), lambda a: 1 - a * a),
    keras.activations.sigmoid: (lambda z: special.expit(z, out=z), lambda a: a * (1 - a)),
}

MOST_GRAM_ROWS = 512  # beyond this, Gram matrices cost more than per-client weights


@dataclasses.dataclass
class _Layer:
    activation: Callable
    dropout: float = 0.0


def network_for(model: keras.Model) -> "DenseNetwork | None":
    """None, unless the model is known preprocessing and then dense layers."""
    layers = layers_in_line(model)
    fixed = []
    while (step := _fixed_step(layers[0])) is not None:
        fixed.append(step)
        layers.pop(0)
    stack = _dense_stack(layers)
    variables = [id(variable) for layer in layers for variable in layer.weights]
    is_whole = variables == [id(variable) for variable in model.trainable_variables]
    return DenseNetwork(model, fixed, stack) if stack and is_whole else None


def _fixed_step(layer: keras.Layer) -> Callable[[Array], Array] | None:
    """A preprocessing layer as a function of flat rows, if it is one that we know."""
    kind, layers = type(layer), keras.layers
    if layer.trainable_weights or layer.compute_dtype != "float32":
        return None
    if kind is layers.Reshape or (kind is layers.Flatten and layer.data_format == "channels_last"):
        return lambda x: x
    if kind is layers.Rescaling and np.ndim(layer.scale) == np.ndim(layer.offset) == 0:
        return lambda x: np.add(np.multiply(x, layer.scale, out=x), layer.offset, out=x)
    if not _takes_rows(layer):
        return None
    if kind is layers.UnitNormalization and layer.axis == -1:
        return lambda x: x / np.maximum(np.sqrt(np.vecdot(x, x)), 1e-12)[:, None]
    if kind is layers.Normalization and not layer.invert:
        mean, deviation = np.array(layer.mean), np.maximum(np.sqrt(layer.variance), 1e-7)
        return lambda x: (x - mean) / deviation
    if kind is layers.Dense and layer.activation is keras.activations.linear and not layer.use_bias:
        kernel = layer.kernel.numpy()
        return lambda x: x @ kernel
    return None


def _takes_rows(layer: keras.Layer) -> bool:
    return len(getattr(getattr(layer, "input", None), "shape", ())) == 2


def _dense_stack(layers: Sequence[keras.Layer]) -> list[_Layer] | None:
    stack: list[_Layer] = []
    for layer in layers:
        kind = type(layer)
        if not _takes_rows(layer) or layer.activity_regularizer or layer.compute_dtype != "float32":
            return None
        if kind is keras.layers.Dense and len(layer.weights) == 2 and layer.use_bias:
            if layer.kernel_regularizer or layer.bias_regularizer:
                return None
            stack.append(_Layer(layer.activation))
        elif kind is keras.layers.Dropout and stack and not layer.noise_shape:
            stack[-1].dropout = 1 - (1 - stack[-1].dropout) * (1 - layer.rate)
        else:
            return None
    is_single = layers[-1].output.shape[-1] == 1
    to_probabilities = keras.activations.sigmoid if is_single else keras.activations.softmax
    if (
        stack[-1].activation not in (keras.activations.linear, to_probabilities)
        or stack[-1].dropout
    ):
        return None
    stack[-1].activation = keras.activations.linear  # the loss is taken from the logits
    return stack if all(layer.activation in ACTIVATIONS for layer in stack) else None


class DenseNetwork(Network):
    def __init__(
        self, model: keras.Model, fixed: list[Callable[[Array], Array]], stack: list[_Layer]
    ) -> None:
        super().__init__(model)
        self._fixed, self._stack = fixed, stack
        self.has_dropout = any(layer.dropout for layer in stack)

    def prepare(self, x: Array) -> Array:
        x = x.reshape(len(x), np.prod(x.shape[1:]))
        for step in self._fixed:
            x = step(x)
        return x

    def logits(self, weights: Array, x: Array) -> Array:
        return _two_sided(self._forward(self.split(weights), x, None)[0][-1])

    def gradient(
        self, weights: Array, x: Array, y: Array, random: np.random.Generator | None
    ) -> tuple[Array, Tally]:
        inputs, errors, tally = self._backward(weights, x, y, random)
        return self._outer_products(inputs, [g / len(y) for g in errors]), tally

    def clipped_gradient_sum(
        self, weights: Array, x: Array, y: Array, random: np.random.Generator, clip: float
    ) -> tuple[Array, Tally]:
        inputs, errors, tally = self._backward(weights, x, y, random)
        squares = sum((_squares(a) + 1) * _squares(g) for a, g in zip(inputs, errors, strict=True))
        norms = np.sqrt(np.float32(squares))
        if not (finite := np.isfinite(norms)).all():
            inputs, errors = [a[finite] for a in inputs], [g[finite] for g in errors]
        factors = clip_factors(norms[finite], clip)
        return self._outer_products(inputs, [g * factors[:, None] for g in errors]), tally

    def sgd_updates(
        self, weights: Array, x: Array, y: Array, rates: Array, ends: Sequence[int]
    ) -> tuple[Array, Array]:
        """Each client's update and tally after plain SGD, for several clients at once.

        `x`, `y` and `rates` are indexed by client and row, and step s takes the rows up to
        `ends[s]`. A row's rate is the learning rate over its batch's size, or NaN for padding.
        """
        parts = self.split(weights)
        kernels, biases = parts[::2], parts[1::2]
        is_real, rates = ~np.isnan(rates), np.nan_to_num(rates)
        steps = [np.empty((*y.shape, len(bias)), np.float32) for bias in biases]
        inputs = [x, *map(np.empty_like, steps[:-1])]
        first_output = _product(x, kernels[0])  # at once, since x does not depend on the weights
        losses, hits = np.empty(y.shape), np.empty(y.shape)
        for start, end in zip([0, *ends], ends, strict=False):
            past, now = slice(start), slice(start, end)
            for i, layer in enumerate(self._stack):
                a = inputs[i][:, now]
                z = (_product(a, kernels[i]) if i else first_output[:, now]) + biases[i]
                if start:  # a bias is the weight of an input that is always 1
                    z += (a @ inputs[i][:, past].mT + 1) @ steps[i][:, past]
                if i + 1 < len(inputs):
                    inputs[i + 1][:, now] = ACTIVATIONS[layer.activation][0](z)
            g, losses[:, now], hits[:, now] = _loss_gradient(z, y[:, now])
            steps[-1][:, now] = g = g * -rates[:, now, None]
            for i in range(len(kernels) - 1, 0, -1):
                below = _product(g, kernels[i].T)
                if start:
                    below += (g @ steps[i][:, past].mT) @ inputs[i][:, past]
                below *= ACTIVATIONS[self._stack[i - 1].activation][1](inputs[i][:, now])
                steps[i - 1][:, now] = g = below
        tallies = np.stack([losses, hits, is_real]).sum(axis=2, where=is_real).T
        return self._outer_products(inputs, steps), tallies

    def _forward(
        self, parts: list[Array], x: Array, random: np.random.Generator | None
    ) -> tuple[list[Array], list[Array | int]]:
        """The input and each layer's output, and the slope of each activation and dropout."""
        values, slopes = [x], []
        for layer, kernel, bias in zip(self._stack, parts[::2], parts[1::2], strict=True):
            activate, slope = ACTIVATIONS[layer.activation]
            values.append(activate(values[-1] @ kernel + bias))
            slopes.append(slope(values[-1]))
            if layer.dropout and random is not None:
                is_kept = random.random(values[-1].shape, np.float32) >= layer.dropout
                mask = is_kept * np.float32(1 / (1 - layer.dropout))
                values[-1] *= mask
                slopes[-1] = slopes[-1] * mask
        return values, slopes

    def _backward(
        self, weights: Array, x: Array, y: Array, random: np.random.Generator | None
    ) -> tuple[list[Array], list[Array], Tally]:
        """Each layer's inputs, and the gradient of each example's loss at its outputs."""
        parts = self.split(weights)
        (*inputs, logits), slopes = self._forward(parts, x, random)
        error, losses, hits = _loss_gradient(logits, y)
        errors = [error]
        for kernel, slope in zip(parts[-2:0:-2], slopes[-2::-1], strict=True):
            errors.insert(0, (errors[0] @ kernel.T) * slope)
        return inputs, errors, Tally(float(losses.sum()), float(hits.sum()), len(y))

    def _outer_products(self, inputs: list[Array], errors: list[Array]) -> Array:
        """Each layer's AᵀG and bias as a flat vector, or as one for each client."""
        flat = np.empty((*inputs[0].shape[:-2], self.size), np.float32)
        parts = self.split(flat)
        for a, g, kernel, bias in zip(inputs, errors, parts[::2], parts[1::2], strict=True):
            np.matmul(a.mT, g, out=kernel)
            g.sum(axis=-2, out=bias)
        return flat


def _loss_gradient(output: Array, y: Array) -> tuple[Array, Array, Array]:
    """Cross-entropy's gradient at the output, its value, and whether the top class is right."""
    logits = _two_sided(output)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    error = np.exp(shifted)
    total = error.sum(axis=-1, keepdims=True)
    is_label = y[..., None] == np.arange(logits.shape[-1])
    error /= total
    error -= is_label
    losses = np.log(total[..., 0]) - shifted[is_label].reshape(y.shape)
    return error[..., -output.shape[-1] :], losses, logits.argmax(axis=-1) == y


def _two_sided(output: Array) -> Array:
    """A single logit z is the pair (0, z)."""
    return np.concatenate([np.zeros_like(output), output], -1) if output.shape[-1] == 1 else output


def _product(a: Array, matrix: Array) -> Array:
    """One large product for all clients, which is faster than a small one for each."""
    return (a.reshape(-1, a.shape[-1]) @ matrix).reshape(*a.shape[:-1], -1)


def _squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows, dtype=float)
