"""A line of dense and convolutional layers in NumPy: on a CPU, faster than TensorFlow.

A kernel's gradient is AᵀG, the rows that it multiplies times its output gradients. So clipping
each example needs no backward pass of its own, and for a dense layer no gradient of its own
either: its norm is ‖a‖·‖g‖ (ghost clipping).
"""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np

from tffdp.privacy.mechanism import clip_factors
from tffdp.training import operations
from tffdp.training.models import layers_in_line
from tffdp.training.network import Network, Tally, squared_norms
from tffdp.training.operations import ACTIVATIONS, Array, Backward

_MOST_FLOATS_AT_ONCE = 2**21  # of a convolution's patches, which should stay in the cache


@dataclasses.dataclass
class Stage:
    """A trained layer, and the operations up to the next."""

    layer: keras.Layer
    activation: operations.Activation
    then: list[operations.Operation]


def network_for(model: keras.Model) -> "NumpyNetwork | None":
    """None, unless every layer is one that this path knows."""
    layers = layers_in_line(model)
    if not all(map(_is_plain, layers)):
        return None
    fixed, stages = [], []
    for layer in layers:
        if not stages and (step := operations.preprocessing(layer)):
            fixed.append(step)
        elif activation := _activation(layer, is_last=layer is layers[-1]):
            stages.append(Stage(layer, activation, [activation]))
        elif stages and (operation := operations.without_weights(layer)):
            # Activations rise, so pooling before one gives the same result for less work.
            is_early = type(layer) is keras.layers.MaxPooling2D and len(stages[-1].then) == 1
            stages[-1].then.insert(0 if is_early else len(stages[-1].then), operation)
        else:
            return None
    variables = [id(variable) for stage in stages for variable in stage.layer.weights]
    is_whole = variables == [id(variable) for variable in model.trainable_variables]
    return (
        NumpyNetwork(model, fixed, stages) if is_whole and stages[-1].layer is layers[-1] else None
    )


def _is_plain(layer: keras.Layer) -> bool:
    return (
        layer.compute_dtype == "float32"
        and getattr(layer, "data_format", "channels_last") == "channels_last"
        and not any(getattr(layer, f"{of}_regularizer", 0) for of in ("kernel", "bias", "activity"))
        # A layer that is also used elsewhere on other shapes would report those.
        and len({str(node.outputs[0].shape) for node in layer._inbound_nodes}) == 1
    )


def _activation(layer: keras.Layer, *, is_last: bool) -> operations.Activation | None:
    """The activation of a trained layer that this path knows."""
    is_dense = type(layer) is keras.layers.Dense and len(layer.output.shape) == 2
    is_convolution = type(layer) is keras.layers.Conv2D and layer.groups == 1
    if not (is_dense or (is_convolution and layer.dilation_rate == (1, 1))):
        return None
    if not layer.use_bias or len(layer.weights) != 2:
        return None
    if not is_last:
        return ACTIVATIONS.get(layer.activation)
    linear, is_single = keras.activations.linear, layer.output.shape[-1] == 1
    to_chances = keras.activations.sigmoid if is_single else keras.activations.softmax
    return ACTIVATIONS[linear] if layer.activation in (linear, to_chances) else None  # as logits


class NumpyNetwork(Network):
    def __init__(
        self, model: keras.Model, fixed: list[Callable[[Array], Array]], stages: list[Stage]
    ) -> None:
        super().__init__(model)
        self._fixed, self.stages = fixed, stages
        patches = [
            np.prod(stage.layer.output.shape[1:3]) * np.prod(stage.layer.kernel.shape[:-1])
            for stage in stages
            if type(stage.layer) is keras.layers.Conv2D
        ]
        self.has_convolutions = bool(patches)
        self._examples_at_once = max(_MOST_FLOATS_AT_ONCE // max(patches, default=1), 1)

    def prepare(self, x: Array) -> Array:
        for step in self._fixed:
            x = step(x)
        return x

    def logits(self, weights: Array, x: Array) -> Array:
        parts = self.split(weights)
        outputs = [self._forward(parts, x[piece], None)[0] for piece in self._pieces(len(x))]
        return _two_sided(np.concatenate(outputs))

    def gradient(
        self, weights: Array, x: Array, y: Array, random: np.random.Generator | None
    ) -> tuple[Array, Tally]:
        inputs, errors, tally = self._backward(weights, x, y, random, 1 / len(y))
        return self.outer_products([*map(_rows, inputs)], [*map(_rows, errors)]), tally

    def clipped_gradient_sum(
        self, weights: Array, x: Array, y: Array, random: np.random.Generator, clip: float
    ) -> tuple[Array, Tally]:
        if not len(y):
            return np.zeros_like(weights), Tally()
        results = [self._per_example(weights, x[i], y[i], random) for i in self._pieces(len(y))]
        pieces, tallies = zip(*results, strict=True)
        # For each variable, a pair (u, v) such that an example's gradient is the product uᵀv.
        pairs = [
            [np.concatenate(side) if len(side) > 1 else side[0] for side in zip(*pair, strict=True)]
            for pair in zip(*pieces, strict=True)
        ]
        norms = np.sqrt(np.float32(sum(squared_norms(u) * squared_norms(v) for u, v in pairs)))
        finite = np.isfinite(norms)
        if not finite.all():
            pairs = [[u[finite], v[finite]] for u, v in pairs]
        factors, total = clip_factors(norms[finite], clip)[:, None], np.empty_like(weights)
        for (u, v), part in zip(pairs, self.split(total), strict=True):
            u, v = (u * factors, v) if u.size < v.size else (u, v * factors)
            np.matmul(u.T, v, out=part.reshape(u.shape[1], v.shape[1]))
        return total, Tally(*np.sum(tallies, axis=0))

    def outer_products(self, inputs: list[Array], errors: list[Array]) -> Array:
        """Each layer's AᵀG and bias as a flat vector, or as one for each client."""
        flat = np.empty((*inputs[0].shape[:-2], self.size), np.float32)
        parts = self.split(flat)
        for a, g, kernel, bias in zip(inputs, errors, parts[::2], parts[1::2], strict=True):
            np.matmul(a.mT, g, out=kernel.reshape(*a.shape[:-2], a.shape[-1], g.shape[-1]))
            np.matmul(np.ones(g.shape[-2], np.float32), g, out=bias)
        return flat

    def _pieces(self, examples: int) -> list[slice]:
        step = self._examples_at_once
        return [slice(start, start + step) for start in range(0, examples, step)]

    def _per_example(
        self, weights: Array, x: Array, y: Array, random: np.random.Generator
    ) -> tuple[list[tuple[Array, Array]], Tally]:
        inputs, errors, tally = self._backward(weights, x, y, random)
        ones, pairs = np.ones((len(y), 1), np.float32), []
        for a, g in zip(inputs, errors, strict=True):
            if a.ndim == 2:
                pairs += [(a, g), (ones, g)]
            else:  # a kernel is small, and an example has many rows: form its gradient
                a, g = (each.reshape(len(y), -1, each.shape[-1]) for each in (a, g))
                pairs += [
                    (ones, (a.mT @ g).reshape(len(y), -1)),
                    (ones, np.ones(g.shape[1], np.float32) @ g),
                ]
        return pairs, tally

    def _forward(
        self, parts: list[Array], x: Array, random: np.random.Generator | None
    ) -> tuple[Array, list[tuple[Array, Backward, list[Backward]]]]:
        """The output and, for each stage, its A and the ways back before and after its product."""
        tape = []
        for stage, kernel, bias in zip(self.stages, parts[::2], parts[1::2], strict=True):
            a, before = operations.rows_under(stage.layer, x)
            x = product(a, _rows(kernel))
            x += bias
            after = []
            for operation in stage.then:
                x, backward = operation(x, random)
                after.append(backward)
            tape.append((a, before, after))
        return x, tape

    def _backward(
        self,
        weights: Array,
        x: Array,
        y: Array,
        random: np.random.Generator | None,
        scale: float = 1,
    ) -> tuple[list[Array], list[Array], Tally]:
        """Each stage's A, and the gradient G of each example's scaled loss at its product."""
        parts = self.split(weights)
        output, tape = self._forward(parts, x, random)
        g, losses, hits = loss_gradient(output, y)
        g *= scale
        errors: list[Array] = []
        for i, (_, before, after) in reversed(list(enumerate(tape))):
            for backward in reversed(after):
                g = backward(g)
            errors.insert(0, g)
            if i:
                g = before(product(g, _rows(parts[2 * i]).T))
        return [a for a, *_ in tape], errors, Tally(float(losses.sum()), float(hits.sum()), len(y))


def loss_gradient(output: Array, y: Array) -> tuple[Array, Array, Array]:
    """Cross-entropy's gradient at the output, its value, and whether the top class is right."""
    # With the classes first, each operation runs along the many examples, which is far faster.
    logits = np.ascontiguousarray(_rows(_two_sided(output)).T)
    logits = logits - logits.max(axis=0)
    labelled = (y.ravel(), np.arange(y.size))
    error = np.exp(logits)
    total = error.sum(axis=0)
    error /= total
    error[labelled] -= 1
    losses, hits = np.log(total) - logits[labelled], logits.argmax(axis=0) == y.ravel()
    gradient = np.ascontiguousarray(error[-output.shape[-1] :].T).reshape(output.shape)
    return gradient, losses.reshape(y.shape), hits.reshape(y.shape)


def product(a: Array, matrix: Array) -> Array:
    """`a @ matrix` as one large product, which is faster than a small one for each first index."""
    return (_rows(a) @ matrix).reshape(*a.shape[:-1], matrix.shape[-1])


def _two_sided(output: Array) -> Array:
    """A single logit z is the pair (0, z)."""
    return np.concatenate([np.zeros_like(output), output], -1) if output.shape[-1] == 1 else output


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
