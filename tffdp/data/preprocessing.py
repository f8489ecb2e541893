"""Centring, scaling and PCA: from the schema where it can be, or else from the training data."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tffdp.data.columns import Column
from tffdp.data.files import check_limit
from tffdp.data.pool import Clients
from tffdp.errors import whole_number

_BATCH_VALUES = 4_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """Maps flat inputs to `(x - mean) / scale`, times `components` if given.

    It is applied by the model's first layers, so that a saved model takes raw inputs.
    """

    mean: np.ndarray
    scale: np.ndarray
    components: np.ndarray | None = None  # (inputs, outputs)


def fit(
    train: Clients, columns: Sequence[Column], *, standardize: bool, pca: int | None
) -> tuple[Preprocessing | None, list[str]]:
    """The preprocessing asked for, if any, and what it took from the data."""
    if not standardize and pca is None:
        return None, []
    width, count = math.prod(train.features.shape[1:]), len(train.rows)

    def batches() -> Iterator[np.ndarray]:
        step = max(1, _BATCH_VALUES // width)
        for rows in np.split(train.rows, range(step, count, step)):
            yield train.take(rows)[0].reshape(-1, width).astype(float)

    mean, scale, components, conditions = np.zeros(width), np.ones(width), None, []
    average = np.sum([batch.sum(axis=0) for batch in batches()], axis=0) / count
    if standardize and not (columns and all(column.is_declared for column in columns)):
        squares = sum(np.square(batch - average).sum(axis=0) for batch in batches())
        mean, scale = average.copy(), np.where(squares > 0, np.sqrt(squares / count), 1)
        conditions.append("the inputs' means and standard deviations")
    end = 0
    for column in columns if standardize else ():
        inputs = slice(end, end := end + column.width)
        if column.bounds:  # by the rule of thumb that a range is four standard deviations
            mean[inputs], scale[inputs] = np.mean(column.bounds), np.ptp(column.bounds) / 4
        elif column.categories:  # a rare category's indicator must not become huge
            mean[inputs], scale[inputs] = (
                1 / column.width if column.is_declared else mean[inputs],
                1,
            )
    if pca is not None:
        whole_number("pca", pca, most=min(width, count))
        check_limit("PCA", "inputs", width, 5000)
        scatter = sum(x.T @ x for x in ((batch - average) / scale for batch in batches()))
        axes = np.linalg.eigh(scatter).eigenvectors[:, ::-1][:, :pca]
        signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(pca)])  # else arbitrary
        mean, components = average, (axes * signs).astype(np.float32)
        conditions.append("the principal components")
    return Preprocessing(mean.astype(np.float32), scale.astype(np.float32), components), conditions
