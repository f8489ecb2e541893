"""Fits a table's columns to its rows, where no schema declares them. Nothing here is private."""

import collections
import dataclasses
import math
import re
from typing import Any

import numpy as np

from tffdp.data.columns import FAR_FROM_ZERO, Column, as_texts, cells_of
from tffdp.data.schema import warn_of_clamping
from tffdp.errors import UsageError

_MOST_CATEGORIES = 1000
_GAP_CODES = (-9, -99, -999, -9999)
_GAPS_AMONG_NUMBERS = ("none", "-", "–", ".")  # elsewhere, these may be categories
_LOOKS_NUMERIC = re.compile(r"[-+(]?[$€£]?\s?[-+]?[\d.,'\s]*\d\s?[-%$€£)]?")


def typed(column: Column, series: Any, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells as numbers or as texts, and which are bad. `tables` gives each row's table."""
    cells = cells_of(series)
    if column.categories:
        return cells, np.isnan(column.values(cells))
    if series.dtype == "category" and not column.bounds:
        return cells, column.gaps(cells)
    numbers = column.numbers(cells)
    bad = np.isnan(column.values(numbers))
    if not column.bounds and _are_words(column, as_texts(cells[bad]), np.sum(~bad)):
        if np.any((np.bincount(tables, bad) == 0) & (np.bincount(tables) > 1)):
            raise UsageError(f"{column.name!r} holds numbers in one table, and words in another.")
        return cells, column.gaps(cells)
    least = numbers[~bad].min(initial=0)
    is_code = least in _GAP_CODES and not np.any((least < numbers) & (numbers < least / 10))
    if is_code and column.missing is None:
        advice = f"If it marks a gap, give missing=['{least:g}'], and if not, missing=[]"
        raise UsageError(f"In {column.name!r}, {least:g} lies far below the rest. {advice}.")
    return numbers, bad


def _are_words(column: Column, unread: np.ndarray, numbers: int) -> bool:
    """Over half the filled cells must be: one typo must not turn numbers into categories."""
    texts = [
        cell for cell in unread[~column.gaps(unread)] if cell.lower() not in _GAPS_AMONG_NUMBERS
    ]
    return 2 * list(map(_LOOKS_NUMERIC.fullmatch, texts)).count(None) > len(texts) + numbers


def fitted(column: Column, cells: np.ndarray, *, fills: bool) -> Column:
    """An input as declared, or else with the categories or origin, and fill, of these good cells."""
    if not len(cells):
        raise UsageError(f"{column.name!r} has no usable cell. Leave it out with drop_columns.")
    if column.bounds:
        warn_of_clamping(column.name, cells - column.origin, column.bounds)
    elif not column.categories and cells.dtype != object:
        origin = round_origin(cells)
        fill = float(np.median(cells)) - origin if fills else None
        column = dataclasses.replace(column, origin=origin, fill=fill)
    elif not column.categories:
        names, counts = zip(*sorted(collections.Counter(cells).items()), strict=True)
        fill = counts.index(max(counts)) if fills else None
        column = dataclasses.replace(column, categories=names, fill=fill)
    most = (
        _MOST_CATEGORIES if column.is_declared else min(_MOST_CATEGORIES, max(10, len(cells) // 2))
    )
    if column.width > most:
        raise UsageError(
            f"{column.name!r} has {column.width:,} different texts, and the limit is {most:,}. If "
            "they are ids, dates or free text, leave them out with drop_columns."
        )
    return column


def round_origin(numbers: np.ndarray) -> float:
    """0, unless the numbers lie so far from it that float32 merges them, as it does Unix times."""
    least, most = float(numbers.min()), float(numbers.max())
    is_far = min(abs(least), abs(most)) > FAR_FROM_ZERO * (most - least)
    if not is_far or len(np.unique(numbers.astype(np.float32))) == len(np.unique(numbers)):
        return 0.0
    step = 10.0 ** math.ceil(math.log10(most - least))
    return math.floor(least / step) * step


def conditions(columns: list[Column]) -> list[str]:
    """What was taken from the data without noise."""
    found = [column for column in columns if not column.is_declared]
    taken = {
        "the columns' types": bool(found),
        "the categories of text columns": any(each.categories for each in found),
        "the values that fill bad cells": any(each.fill is not None for each in found),
        "the origins that large numbers are counted from": any(each.origin for each in found),
    }
    return [condition for condition in taken if taken[condition]]
