"""One step of a client's local SGD, on NumPy arrays and on tensors alike."""

from typing import Any, NamedTuple

import numpy as np


class StepRule(NamedTuple):
    """The terms of a step. One that is None is left out, and costs nothing.

    A compiled program takes the values as arguments, so a sweep over them compiles once.

    Attributes:
        rate: The learning rate.
        momentum: The share of the velocity that is kept. It starts from 0 in each round.
        decay: This times the weights is added to each gradient.
        pull: This times the way from the starting weights is added to each gradient.
        drift: A flat vector that is added to each gradient.
        stays_at_start: If given, every gradient is taken at the starting weights.
    """

    rate: Any
    momentum: Any = None
    decay: Any = None
    pull: Any = None
    drift: Any = None
    stays_at_start: Any = None

    def arrays(self) -> dict[str, np.ndarray]:
        """The terms that it has, by name."""
        terms = self._asdict().items()
        return {name: np.asarray(value, np.float32) for name, value in terms if value is not None}

    def point(self, start: list, weights: list) -> list:
        """Where the next gradient is taken."""
        return weights if self.stays_at_start is None else start

    def step(
        self, start: list, weights: list, velocity: list, gradients: list, drift: list
    ) -> tuple[list, list]:
        """The next weights and velocity. Each list holds the same parts of a flat vector.

        NumPy's weights and gradients are changed in place, which saves copies.
        """
        point, weights, velocity = self.point(start, weights), list(weights), list(velocity)
        for i, gradient in enumerate(gradients):
            if self.decay is not None:
                gradient += self.decay * point[i]
            if self.pull is not None:
                gradient += self.pull * (weights[i] - start[i])
            if self.drift is not None:
                gradient += drift[i]
            if self.momentum is None:
                gradient *= self.rate
            else:
                velocity[i] = self.momentum * velocity[i] + gradient
                gradient = self.rate * velocity[i]
            weights[i] -= gradient
        return weights, velocity
