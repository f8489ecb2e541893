"""Norms, clipping, and the adaptive clip.

Andrew, Thakkar, McMahan and Ramaswamy 2021, "Differentially Private Learning with Adaptive
Clipping", Algorithm 1: the clip moves toward the median norm, by a noised count of the updates
that are under it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tffdp.errors import UsageError

if TYPE_CHECKING:
    from tffdp.privacy.plan import Plan

INITIAL_CLIP = 0.1
TARGET_QUANTILE = 0.5
CLIP_LEARNING_RATE = 0.2
CLIP_RANGE = (1e-10, 1e15)  # outside it, a squared norm vanishes or overflows in float32
_LEAST_SQUARE = 1.2e-38  # in float32 a smaller one is lost
_NORM_BLOCK = 1024


class Group(NamedTuple):
    """Some weight arrays that follow each other in the model, and are clipped as one vector."""

    arrays: int  # how many
    share: float  # of the clip. The squares of all the groups' shares add up to 1 at most


Shapes = Sequence[tuple[int, ...]]  # of the model's weight arrays, in order
Grouping = Callable[[Shapes], Sequence[Group]]


@dataclasses.dataclass(unsafe_hash=True)
class Clipper:
    """Keeps a vector within the clip, by scaling each group by min(1, share · clip / its norm).

    With no grouping, the whole vector is one group: FlatClip in McMahan et al. 2018. Every backend
    takes its factors from here, for updates and for examples' gradients alike.
    """

    shapes: Shapes
    grouping: Grouping | None = None

    def __post_init__(self) -> None:
        self.shapes = shapes = tuple(map(tuple, self.shapes))
        groups = self.grouping(shapes) if self.grouping and shapes else [Group(len(shapes), 1.0)]
        counts, self._shares = zip(*groups, strict=True)
        is_whole = sum(counts) == len(shapes) and min(*counts, *self._shares) > 0
        if shapes and not (is_whole and math.hypot(*self._shares) <= 1 + 1e-9):
            raise UsageError(f"These groups would miss an array, or pass the clip: {groups}.")
        self._sizes = [math.prod(shape) for shape in shapes]
        starts = list(itertools.accumulate(self._sizes, initial=0))
        bounds = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
        self._arrays = [slice(first, end) for first, end in bounds]
        self._places = [slice(starts[first], starts[end]) for first, end in bounds]
        self.size, self.is_flat = starts[-1], self._shares == (1,)

    def factors(self, squares: Sequence[Any], clip: Any, xp: Any = np) -> tuple[list[Any], Any]:
        """For each weight array, each row's factor. And each row's whole norm.

        A row whose norm is not finite gets 0, but must be left out by selection: 0 · inf is NaN.

        Args:
            squares: For each weight array, each row's sum of squares.
            xp: The library of those arrays: `numpy` or `keras.ops`.
        """
        padded = [each + _LEAST_SQUARE * n for each, n in zip(squares, self._sizes, strict=True)]
        factors, norms = self._group_factors([sum(padded[at]) for at in self._arrays], clip, xp)
        return [factors[g] for g, at in enumerate(self._arrays) for _ in padded[at]], norms

    def clipped_sum(self, rows: np.ndarray, clip: float) -> tuple[np.ndarray, np.ndarray]:
        """The sum of the clipped rows, and their norms. A row that is not finite counts as zero."""
        assert rows.shape[1] == self.size
        squares = [squared_norms(rows[:, at]) for at in self._places]
        factors, norms = self._group_factors(squares, float(clip), np)
        if not np.isfinite(norms).all():
            rows = np.where(np.isfinite(norms)[:, None], rows, 0)
        total = np.empty(self.size, np.result_type(np.float32, rows))
        for at, factor in zip(self._places, factors, strict=True):
            np.dot(factor, rows[:, at], out=total[at])  # on one row, `@` is far slower
        return total, norms

    @np.errstate(all="ignore")
    def _group_factors(self, squares: list[Any], clip: Any, xp: Any) -> tuple[list[Any], Any]:
        *norms, whole = (xp.sqrt(xp.array(each, "float32")) for each in [*squares, sum(squares)])
        pairs = zip(self._shares, norms, strict=True)
        factors = (xp.minimum(1.0, float(share) * clip / norm) for share, norm in pairs)
        return [xp.where(xp.isfinite(whole), each, 0.0) for each in factors], whole


def squared_norms(rows: np.ndarray) -> np.ndarray:
    """Each row's squared norm, summed in blocks, since one long float32 sum would drift.

    A norm is never reported as 0: a square that underflowed can still matter after scaling.
    """
    whole = rows.shape[1] - rows.shape[1] % _NORM_BLOCK
    squares = np.vecdot(rows[:, whole:], rows[:, whole:]).astype(float)
    if whole:
        blocks = rows[:, :whole].reshape(len(rows), whole // _NORM_BLOCK, _NORM_BLOCK)
        squares += np.vecdot(blocks, blocks).sum(axis=1, dtype=float)
    return squares + _LEAST_SQUARE * rows.shape[1]


def norms_of(rows: np.ndarray) -> np.ndarray:
    """Each row's norm. As in TFF, it is infinite where its square overflows float32."""
    return np.sqrt(squared_norms(rows).astype(np.float32))


def count_noise(plan: "Plan") -> np.ndarray:
    """σ_b: each round's standard deviation of the noise on the count of unclipped updates."""
    if plan.count_noise is not None:
        return np.full(plan.rounds, plan.count_noise)
    if plan.clip != "adaptive" or not plan.noise_multiplier:
        return np.zeros(plan.rounds)
    # TFF's default is the first term. The second keeps the updates' noise within 3.3% of z.
    return np.maximum(0.05 * np.array(plan.cohort_sizes), 2 * max(plan.noise_multipliers))


def update_noise(plan: "Plan") -> np.ndarray:
    """z_Δ: each round's multiplier on the updates, so that with the count they cost z together.

    This is Andrew et al. 2021, Theorem 1. Beside correlated noise, the count's noise stays
    independent. It then costs less than it is charged here, since the squared sensitivity is never
    below a client's number of participations.
    """
    noise = np.array(plan.noise_multipliers)
    is_shared = plan.clip == "adaptive" and plan.noise_multiplier
    return (noise**-2 - (2 * count_noise(plan)) ** -2) ** -0.5 if is_shared else noise


def least_voting_norm(plan: "Plan") -> float:
    """A shorter update has no vote in the count.

    DP-FTRL's analysis replaces a client's updates by zeros. If those voted, a client could move
    the count by 1, where 1/2 is charged.
    """
    return 0.0 if plan.sampler_type.is_secret else CLIP_RANGE[0] / 100


def votes(plan: "Plan", norms: np.ndarray, clip: float) -> float:
    """The sum of +1/2 for each update under the clip, and -1/2 for each over it."""
    norms = np.where(np.isfinite(norms), norms, 0)
    return float(np.sum((norms[norms >= least_voting_norm(plan)] <= clip) - 0.5))


def adapted_clip(clip: float, noised_votes: float, cohort: int) -> float:
    """The next clip, by a geometric step toward the target quantile."""
    share_unclipped = min(max(0.5 + noised_votes / cohort, 0), 1)
    clip *= math.exp(-CLIP_LEARNING_RATE * (share_unclipped - TARGET_QUANTILE))
    return float(np.clip(clip, *CLIP_RANGE))
