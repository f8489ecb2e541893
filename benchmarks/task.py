"""What a contender is asked to do, and what it reports. Both environments import this."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))
CLIENT_LR = 0.01
CLIPS = {"client": 0.1, "example": 1.0}  # at client level, where adaptive clipping starts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """FedAvg with plain SGD. At client level a client makes one pass over its examples."""

    data: Path = Path()  # a folder written by inputs.py
    model: str = "mlp"
    unit: str = "client"
    population: int = 600
    cohort: int = 100
    sampler: str = "fixed"
    size: int = 100  # each client's examples, unless the folder has clients of its own
    batch_size: int = 20
    local_steps: int = 1  # example level only
    rounds: int = 30
    noise: float = 1.0
    dropout: bool = True
    device: str = "cpu"
    setting: str = ""  # how the contender uses the cores
    mode: str = ""  # which of its algorithms it uses

    @property
    def clip(self) -> float:
        return CLIPS[self.unit]

    @property
    def count_noise(self) -> float:
        """TFF's default for adaptive clipping's count, and no less than its 100 clients get."""
        return 0.05 * max(self.cohort, 100)

    @property
    def update_noise(self) -> float:
        """What is left of the noise multiplier for the updates, beside the count's."""
        return self.noise and (self.noise**-2 - (2 * self.count_noise) ** -2) ** -0.5

    @property
    def steps_a_round(self) -> int:
        each = self.local_steps if self.unit == "example" else self.size // self.batch_size
        return self.cohort * each

    @property
    def examples_a_round(self) -> int:
        return self.steps_a_round * self.batch_size


@dataclasses.dataclass(kw_only=True)
class Trace:
    stamps: list[float]  # time.monotonic() at the end of each round
    update: np.ndarray | None  # the first round's change in the weights, in Keras's order
    examples: int | None = None  # counted over the whole run
    steps: int | None = None
    round_sizes: list[int] | None = None  # each round's examples, where clients are unequal

    @property
    def seconds(self) -> np.ndarray:
        """Each round's time but the first's, which is the warm-up."""
        return np.diff(self.stamps)


class Examples:
    """A task's images, memory-mapped, and dealt to equal clients. They repeat if too few."""

    def __init__(self, task: Task) -> None:
        self.pixels = np.asarray(np.load(task.data / "pixels.npy", mmap_mode="r"))
        self.labels = np.load(task.data / "labels.npy")
        self._size = task.size

    def rows_of(self, client: int) -> np.ndarray:
        return np.arange(client * self._size, (client + 1) * self._size) % len(self.labels)

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.pixels.dtype != np.uint8:  # tokens
            return self.pixels[rows], self.labels[rows]
        return np.divide(self.pixels[rows], np.float32(255), dtype=np.float32), self.labels[rows]

    def shuffled(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        return self.take(np.random.default_rng().permutation(self.rows_of(client)))


def initial_weights(shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """The weights that every contender starts from: Glorot's kernels, in Keras's shapes."""
    random, weights = np.random.default_rng(0), []
    for shape in shapes:
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:]))) if shape[1:] else 0.1
        weights.append(random.uniform(-limit, limit, shape).astype(np.float32))
    return weights


def change(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(new - old) for old, new in zip(before, after, strict=True)])
