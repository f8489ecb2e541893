"""The server's step, with the formulas of TFF's optimizers."""

import math

import numpy as np

from tffdp.errors import UsageError
from tffdp.training.network import Network, join
from tffdp.training.state import Job, State

ADAM_DECAY = 0.999
ADAM_EPSILON = 1e-7


def step(job: Job, state: State, update: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The next weights and moments, given the round's (noised) mean update."""
    settings, split = job.settings, job.network.split
    if settings.server_step:
        weights = settings.server_step(split(state.weights.copy()), split(update), state.round + 1)
        return from_hook("server_step", weights, job.network), {}
    rate, momentum = settings.server_rate(job.plan, state.round), settings.server_momentum
    if settings.server_optimizer == "adam":
        first = momentum * state.recall("momentum") + (1 - momentum) * update
        second = ADAM_DECAY * state.recall("second_moment") + (1 - ADAM_DECAY) * update**2
        steps = state.round + 1 - settings.warm_rounds(job.plan)
        rate *= math.sqrt(1 - ADAM_DECAY**steps) / (1 - momentum**steps)
        change = rate * first / (np.sqrt(second) + ADAM_EPSILON)
        return state.weights + change, {"momentum": first, "second_moment": second}
    if not momentum:
        return state.weights + rate * update, {}
    velocity = momentum * state.recall("momentum") + update
    return state.weights + rate * velocity, {"momentum": velocity}


def from_hook(name: str, arrays: list[np.ndarray], network: Network) -> np.ndarray:
    """The flat form of what a user's function returned."""
    shapes = [np.shape(array) for array in arrays] if isinstance(arrays, list | tuple) else arrays
    if not isinstance(shapes, list) or shapes != network.shapes:
        raise UsageError(f"{name} must return a list of arrays of the shapes {network.shapes}.")
    return join(arrays)
