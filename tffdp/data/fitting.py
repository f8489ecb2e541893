"""What is fitted to the data where no schema declares it. None of it is noised."""

import collections
import dataclasses
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tffdp.data.dataset import FederatedData, Preprocessing
from tffdp.data.schema import FAR_FROM_ZERO, Column, cells_of, each
from tffdp.errors import UsageError, whole_number

_GAPS_AMONG_NUMBERS = ("none", "-", "–", ".")  # elsewhere, these may be categories
_NUMERIC = re.compile(r"[-+(]?[$€£]?\s?[-+]?[\d.,'\s]*\d\s?[-%$€£)]?")


def typed(column: Column, series: Any, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells as numbers or as texts, and which are bad. `tables` gives each row's table."""
    cells = cells_of(series)
    if column.categories or (series.dtype == "category" and not column.bounds):
        return cells, column.places(cells) < 0 if column.categories else column.gaps(cells)
    bad = np.isnan(numbers := column.numbers(cells))
    if cells.dtype == object and not column.bounds:
        rows = np.flatnonzero(bad)[~column.gaps(cells[bad])]
        filled = rows[each(lambda text: text.lower() not in _GAPS_AMONG_NUMBERS, cells[rows]) > 0]
        words = tables[filled[each(lambda text: not _NUMERIC.fullmatch(text), cells[filled]) > 0]]
        if len(np.setdiff1d(words, tables[~bad])) and len(np.setdiff1d(tables[~bad], words)):
            raise UsageError(f"{column.name!r} has numbers in one table and words in another.")
        if 2 * len(words) > len(filled) + np.sum(~bad):  # one typo must not make categories
            return cells, column.gaps(cells)
    least = numbers[~bad].min(initial=0)
    is_apart = numbers[numbers > least].min(initial=0) > least / 9
    if least in (-9, -99, -999, -9999) and is_apart and column.missing is None:
        advice = f"If it marks a gap, give missing=['{least:g}'], and if not, missing=[]"
        raise UsageError(f"In {column.name!r}, {least:g} lies far below the rest. {advice}.")
    return numbers, bad


def fitted(column: Column, cells: np.ndarray, *, fills: bool) -> Column:
    """An input as declared, or else with the categories or origin, and fill, of its good cells."""
    if not len(cells):
        raise UsageError(f"{column.name!r} has no usable cell. Leave it out with drop_columns.")
    if column.bounds and (count := np.sum(column.inputs(cells)[:, 0] != cells - column.origin)):
        warnings.warn(f"Values of {column.name!r} outside its bounds: {count:,}.", stacklevel=2)
    if not column.is_declared and cells.dtype != object:
        origin = round_origin(cells)
        fill = float(np.median(cells)) - origin if fills else None
        return dataclasses.replace(column, origin=origin, fill=fill)
    if not column.is_declared:
        names, counts = zip(*sorted(collections.Counter(cells).items()), strict=True)
        fill = counts.index(max(counts)) if fills else None
        column = dataclasses.replace(column, categories=names, fill=fill)
    if column.width > min(1000, math.inf if column.is_declared else max(10, len(cells) / 2)):
        advice = "If they are ids, dates or free text, leave them out with drop_columns"
        raise UsageError(f"{column.name!r} has too many categories, {column.width:,}. {advice}.")
    return column


def round_origin(numbers: np.ndarray) -> float:
    """0, unless the numbers lie so far from it that float32 merges them, as it does Unix times."""
    least, most = float(numbers.min()), float(numbers.max())
    is_far = min(abs(least), abs(most)) > FAR_FROM_ZERO * (most - least)
    if not is_far or len(np.unique(numbers.astype(np.float32))) == len(np.unique(numbers)):
        return 0.0
    step = 10.0 ** math.ceil(math.log10(most - least))
    return math.floor(least / step) * step


def conditions(columns: list[Column]) -> Iterator[str]:
    """What these columns took from the data."""
    if found := [column for column in columns if not column.is_declared]:
        yield "the columns' types"
    if any(column.categories for column in found):
        yield "the categories of text columns"
    if any(column.fill is not None for column in found):
        yield "the values that fill bad cells"
    if any(column.origin for column in found):
        yield "the origins that large numbers are counted from"


def with_preprocessing(data: FederatedData, standardize: bool, pca: int | None) -> FederatedData:
    """Centres and scales by the schema where it can, and else by the training rows."""
    train, columns, width = data.train, data.columns, math.prod(data.shape)
    count, step = len(train.rows), max(1, 4_000_000 // width)
    whole_number("pca", pca or 1, most=min(width, count))
    whole_number("With pca, the number of inputs", width if pca else 1, most=5000)

    def batches() -> Iterator[np.ndarray]:
        for rows in np.split(train.rows, range(step, count, step)):
            yield train.take(rows)[0].reshape(-1, width).astype(float)

    mean, scale, axes, taken = np.zeros(width), np.ones(width), None, [*data.conditions]
    average = np.sum([batch.sum(axis=0) for batch in batches()], axis=0) / count
    if standardize and not (columns and all(column.is_declared for column in columns)):
        squares = sum(np.square(batch - average).sum(axis=0) for batch in batches())
        mean, scale = average.copy(), np.where(squares > 0, np.sqrt(squares / count), 1)
        taken.append("the inputs' means and standard deviations")
    end = 0
    for column in columns if standardize else ():
        own = slice(end, end := end + column.width)
        if column.bounds:  # by the rule of thumb that a range is four standard deviations
            mean[own], scale[own] = np.mean(column.bounds), np.ptp(column.bounds) / 4
        elif column.categories:  # a rare category's indicator must not become huge
            mean[own], scale[own] = 1 / column.width if column.is_declared else mean[own], 1
    if pca:
        scatter = sum(x.T @ x for x in ((batch - average) / scale for batch in batches()))
        axes = np.linalg.eigh(scatter).eigenvectors[:, ::-1][:, :pca]
        signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(pca)])  # else arbitrary
        mean, axes = average, (axes * signs).astype(np.float32)
        taken.append("the principal components")
    preprocessing = Preprocessing(mean.astype(np.float32), scale.astype(np.float32), axes)
    return dataclasses.replace(data, preprocessing=preprocessing, conditions=tuple(taken))


def with_target_scaling(data: FederatedData, bounds: tuple[float, float] | None) -> FederatedData:
    """A regression's centre and scale. Bounds also clamp the training labels, and no others."""
    labels = data.train.labels[data.train.rows].astype(float)
    if bounds:
        low, high = bounds
        data.train.labels[data.train.rows] = labels.clip(low, high)
        return dataclasses.replace(data, target_scaling=((low + high) / 2, (high - low) / 2))
    # Rounded, since the fingerprint hashes them and the last digits depend on the processor.
    scaling = float(np.float32(labels.mean())), float(np.float32(labels.std())) or 1.0
    taken = (*data.conditions, "the labels' mean and standard deviation")
    return dataclasses.replace(data, target_scaling=scaling, conditions=taken)
