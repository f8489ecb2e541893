"""What a group of clients does on the device: local training, clipping, and the sum."""

import math

from keras import ops

from tffdp.backends import local_sgd
from tffdp.backends.local_sgd import Rule
from tffdp.models.frameworks import Tensor, Tensors, framework
from tffdp.models.network import Network, sum_of_clipped


def train_group(
    network: Network,
    rule: Rule,
    *,
    features: Tensor,
    labels: Tensor,
    start: Tensor,
    rates: Tensor,
    update_clip: Tensor,
    example_clip: Tensor,
    # The rest have a row for each place in the group.
    steps: Tensor,  # 0 for an empty place
    rows: Tensor,  # [place, step, row of the batch], with -1 for padding
    layer_seeds: Tensor,  # for each step or, under DP-SGD, for each row
    noise_seeds: Tensor,
    noise_scales: Tensor,
    expected_sizes: Tensor,
    factors: Tensor,
    corrections: Tensor | None = None,
) -> Tensors:
    """The sum of the clipped updates, and for each place its norm, its tally and its raw update."""
    places, start_parts = steps.shape[0], network.split(start)

    def one_step(weights: Tensors, velocity: Tensors, correction: Tensors, batch: dict) -> tuple:
        at = start_parts if rule.stays_at_start else weights
        arguments = (at, batch["x"], batch["y"], batch["layer_seeds"], batch["is_real"])
        if rule.is_dp_sgd:
            total, sums = network.clipped_sum(*arguments, example_clip)
            draws = standard_normal(batch["noise_seed"], network.layout.size)
            pairs = zip(total, network.split(batch["noise_scale"] * draws), strict=True)
            gradients = [(clipped + noise) / batch["expected_size"] for clipped, noise in pairs]
        else:
            gradients, sums = network.batch_gradient(*arguments)
        moved = local_sgd.step(rule, rates, start_parts, weights, velocity, gradients, correction)
        return *moved, sums

    def all_places(step: Tensor, carried: tuple[Tensors, Tensors, Tensor]) -> tuple:
        weights, velocity, sums = carried
        now = rows[:, step]
        # Padding repeats a client's own row. An empty batch borrows row 0, and never uses it.
        taken = ops.where(now >= 0, now, ops.maximum(now[:, :1], 0))
        batch = {
            "x": _as_inputs(ops.take(features, taken, axis=0)),
            "y": ops.take(labels, taken, axis=0),
            "is_real": now >= 0,
            "layer_seeds": layer_seeds[:, step],
            "noise_seed": noise_seeds[:, step],
            "noise_scale": noise_scales,
            "expected_size": expected_sizes,
        }
        correction = [] if corrections is None else network.split(corrections)
        moved, sped, more = framework().for_each(one_step, weights, velocity, correction, batch)
        is_training = step < steps
        weights = _selected(is_training, moved, weights)
        velocity = _selected(is_training, sped, velocity)
        return weights, velocity, sums + ops.where(is_training[:, None], more, 0.0)

    weights = [ops.broadcast_to(part, (places, *part.shape)) for part in start_parts]
    velocity = [ops.zeros_like(part) for part in weights] if rule.has_momentum else []
    carried = (weights, velocity, ops.zeros((places, 3)))
    weights, _, sums = ops.fori_loop(0, ops.max(steps), all_places, carried)

    deltas = ops.concatenate([ops.reshape(part, (places, -1)) for part in weights], axis=1) - start
    (total,), norms = sum_of_clipped([deltas * factors[:, None]], update_clip, steps > 0)
    return [total, norms, sums, deltas]


def standard_normal(seed: Tensor, size: int) -> Tensor:
    """The Box-Muller transform, as in `noise.add_to_gradient`, with tails out to 9.4.

    The frameworks' own samplers start from 23 random bits, and so stop near 5.5.
    """
    pairs = (size + 1) // 2
    words = ops.cast(framework().random_words(seed, 3 * pairs), "float32") * 2.0**-32
    high, low, turns = ops.unstack(ops.reshape(words, (3, pairs)))
    uniform = ops.minimum(high + (low + 2.0**-33) * 2.0**-32, 1.0)
    radius, angle = ops.sqrt(-2 * ops.log(uniform)), 2 * math.pi * (turns - 0.5)
    return ops.concatenate([radius * ops.cos(angle), radius * ops.sin(angle)])[:size]


def _as_inputs(stored: Tensor) -> Tensor:
    """As `Clients.take` gives them."""
    inputs = ops.cast(stored, "float32")
    return inputs / 255 if ops.dtype(stored) == "uint8" else inputs


def _selected(is_new: Tensor, new: Tensors, old: Tensors) -> Tensors:
    return [
        ops.where(ops.reshape(is_new, [-1] + [1] * (len(a.shape) - 1)), a, b)
        for a, b in zip(new, old, strict=True)
    ]
