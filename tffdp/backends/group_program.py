"""What a group of clients does on the device: local training, clipping, and the sum."""

import math

from keras import ops

from tffdp.backends.compiled import descend
from tffdp.models.frameworks import Tensor, Tensors, framework
from tffdp.models.network import Network, join_tensors, sum_of_clipped
from tffdp.privacy.clipping import Clipper

SHARED = ("features", "labels", "start", "update_clip")


def train_group(network: Network, clipper: Clipper, **given: Tensor) -> Tensors:
    """The sum of the clipped updates, and for each place its norm, its tally and its raw update.

    All but the `SHARED` arguments have a row for each place. An empty place has no steps.
    """
    features, labels, start, update_clip = map(given.pop, SHARED)

    def one_client(own: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        def gradient(step: Tensor, at: Tensors) -> tuple[Tensors, Tensor]:
            rows, seeds = own["rows"][step], own["seeds"][step]
            # Padding, which is -1, repeats a client's own row. An empty batch borrows row 0.
            taken = ops.where(rows >= 0, rows, ops.maximum(rows[0], 0))
            x, y = ops.cast(features[taken], "float32"), labels[taken]
            x = x / 255 if ops.dtype(features) == "uint8" else x  # as `Clients.take` gives them
            if "noise_seeds" not in own:
                return network.batch_gradient(at, x, y, seeds[0], rows >= 0)
            total, sums = network.clipped_sum(at, x, y, seeds, rows >= 0, clipper, own["clip"])
            noise = own["deviation"] * standard_normal(own["noise_seeds"][step], len(start))
            pairs = zip(total, network.split(noise), strict=True)
            return [(clipped + added) / own["expected_size"] for clipped, added in pairs], sums

        flat = {"start": start, "weights": start}
        flat |= {"velocity": ops.zeros_like(start)} if "momentum" in own else {}
        weights, _, sums = descend(network, gradient, own["steps"], own | flat)
        return weights - start, sums

    deltas, sums = framework().for_each(one_client, given)
    updates = network.split(deltas * given["factor"][:, None])
    total, norms = sum_of_clipped(updates, clipper, update_clip, given["steps"] > 0)
    return [join_tensors(total), norms, sums, deltas]


def standard_normal(seed: Tensor, size: int) -> Tensor:
    """The Box-Muller transform, as on the host, with tails out to 9.4.

    The host's own draws would take far longer than a GPU's step. The frameworks' samplers start
    from 23 random bits, and so stop near 5.5.
    """
    pairs = (size + 1) // 2
    words = ops.cast(framework().random_words(seed, 3 * pairs), "float32") * 2.0**-32
    high, low, turns = ops.unstack(ops.reshape(words, (3, pairs)))
    uniform = ops.minimum(high + (low + 2.0**-33) * 2.0**-32, 1.0)
    radius, angle = ops.sqrt(-2 * ops.log(uniform)), 2 * math.pi * (turns - 0.5)
    return ops.concatenate([radius * ops.cos(angle), radius * ops.sin(angle)])[:size]
