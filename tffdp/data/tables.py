"""Reads a user's tables into a pool: which column is what, and which rows stay."""

import dataclasses
import difflib
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tffdp.data import columns, labels, schema
from tffdp.data.columns import Column, as_texts
from tffdp.data.files import check_limit
from tffdp.data.options import DataOptions
from tffdp.data.pool import Pool, check_size, numbered
from tffdp.data.spreadsheet import column_key
from tffdp.data.table_files import UNNAMED, Table, tables_of
from tffdp.declarations import keywords_from
from tffdp.errors import UsageError, listing

_GAP_CODES = (-9, -99, -999, -9999)
_TOTALS = ("total", "totals", "grand_total", "sum", "mean", "average")

Cells = dict[str, np.ndarray]  # by column, from all the tables in turn


@keywords_from(DataOptions)
def read(source: object, **keywords: Any) -> Pool:
    """Types each column, applies `bad_rows`, fits what the schema leaves out, and encodes."""
    options = DataOptions(**keywords)
    label, fills = options.label_column or "label", options.bad_rows == "fill"
    training = tables_of(source, options)
    tables = training + ([] if options.test is None else tables_of(options.test, options))
    sizes = [len(table.rows) for table in tables]
    is_test = np.repeat(np.arange(len(tables)) >= len(training), sizes)
    raw, entries = _joined(tables, len(training), options)
    inputs = [name for name in raw if name != label and name not in options.not_inputs]
    if not inputs:
        raise UsageError(f"{tables[0].name} has no column left to predict {label!r} from.")

    described, cells, bad = {}, {}, {}
    categorical = {column_key(name) for table in tables for name in table.categorical}
    for name in raw:
        column = (
            schema.declared(name, entries[name], fills=fills) if name in entries else Column(name)
        )
        described[name] = column = dataclasses.replace(column, missing=options.missing)
        is_text = name in options.not_inputs or column_key(name) in categorical
        cells[name], bad[name] = _read_column(column, raw[name], tables, is_text=is_text)
        if name in options.not_inputs:  # a test row needs no id
            cells[name], bad[name] = np.where(bad[name], "", cells[name]), bad[name] & ~is_test
    keep = _rows_to_keep(raw, bad, inputs, tables, options.bad_rows or "error")
    _check_last_rows(tables, keep)

    for name in inputs:
        described[name] = _completed(described[name], cells[name][keep & ~bad[name]], fills=fills)
    found = tuple(described[name] for name in inputs)
    check_size(tables[0].name, (keep.sum(), sum(column.width for column in found)))
    features = np.hstack([each.inputs(cells[each.name][keep]) for each in found], dtype=np.float32)
    if options.task == "next-token":
        raise UsageError("A table has one label a row. For next-token, give arrays of tokens.")
    pool = labels.labelled(features, cells[label][keep], entries.get(label), options.task)

    fields: dict[str, Any] = {"conditions": (*pool.conditions, *_conditions(found))}
    if options.client_column:
        fields["owners"], fields["ids"] = numbered(cells[options.client_column], sort=True)
    elif tables[0].client:
        clients = np.array([table.client for table in tables], object).repeat(sizes)
        fields["owners"], fields["ids"] = numbered(clients, sort=False)
    if options.person_column:
        fields["persons"], fields["person_ids"] = numbered(cells[options.person_column], sort=True)
    fields["is_test"] = None if options.test is None else is_test
    fields["is_kept"] = None if keep.all() else keep
    return dataclasses.replace(pool, columns=found, is_users_own=True, **fields)


def spelt_as(known: Iterable[str], names: Collection[str]) -> list[str]:
    """Each name as it is spelt among the `known`, in whatever case or spacing it was typed."""
    exact = set(known)
    by_key = {column_key(name): name for name in sorted(exact.difference(names))}
    return [name if name in exact else by_key.pop(column_key(name), name) for name in names]


def require(table: str, present: Collection[str], names: Iterable[str]) -> None:
    for name in names:
        if name not in present:
            close = difflib.get_close_matches(name, present, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {listing([*present])}."
            raise UsageError(
                f"{table} has no column {name!r}. {hint} The column to predict is named with "
                "label_column, and those of a file with no header with column_names."
            )


def _joined(
    tables: list[Table], training: int, options: DataOptions
) -> tuple[Cells, schema.Schema]:
    """The cells of the columns that are used, and the schema, under one spelling of the names."""
    label, dropped = options.label_column or "label", options.drop_columns or ()
    if label in options.not_inputs:
        raise UsageError(f"The label column {label!r} cannot also be dropped or hold ids.")
    ids = [name for name in (options.client_column, options.person_column) if name]
    header = spelt_as([label, *options.not_inputs], tables[0].columns)
    given = options.schema or {}
    keys = [
        label if key == "label" and key not in header else key for key in spelt_as(header, given)
    ]
    entries = dict(zip(keys, given.values(), strict=True))
    if len(entries) < len(keys) or entries.keys() & ids:
        raise UsageError("The schema must declare no column twice, and no column of ids.")
    require(tables[0].name, dict.fromkeys(header), [label, *ids, *entries])
    # A first column with no name holds the rows' names, as pandas and R write them.
    unused = {*dropped, UNNAMED} - {label, *ids} - (entries.keys() - {*dropped})
    parts: dict[str, list] = {name: [] for name in header if name not in unused}
    seen = set()
    for place, table in enumerate(tables):
        names = spelt_as([*header, *dropped], table.columns)
        own = dict(zip(names, table.columns.values(), strict=True))
        if place >= training:
            own = dict.fromkeys(ids, np.full(len(table.rows), "", object)) | own
        require(table.name, own, parts)
        if extra := sorted(own.keys() - parts.keys() - unused):
            raise UsageError(f"Only {table.name} has {listing(extra)}. Give it in drop_columns.")
        seen.update(own)
        for name, part in parts.items():
            part.append(own[name])
    require(tables[0].name, seen, dropped)
    for name, part in parts.items():
        if name in ids or any(each.dtype == object for each in part):
            part[:] = map(as_texts, part)
    return {name: np.concatenate(part) for name, part in parts.items()}, entries


def _read_column(
    column: Column, raw: np.ndarray, tables: list[Table], *, is_text: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The cells as numbers or as texts, and which of them are bad."""
    if column.is_declared:
        cells = as_texts(raw) if column.categories else column.numbers(raw)
        bad = np.isnan(column.values(cells))
    else:
        cells = as_texts(raw) if is_text else columns.typed(column, raw)
        bad = column.gaps(cells) if cells.dtype == object else np.isnan(cells)
    if cells.dtype == object and len(tables) > 1 and not (column.is_declared or is_text):
        parts = np.split(raw, np.cumsum([len(table.rows) for table in tables])[:-1])
        for table, part in zip(tables, parts, strict=True):
            if len(part) > 1 and not np.isnan(column.numbers(part)).any():
                raise UsageError(
                    f"The column {column.name!r} holds numbers in {table.name}, but words in other "
                    "tables. Code it in one way, or list its values in schema."
                )
    if cells.dtype != object and column.missing is None:
        least = cells[~bad].min(initial=0)
        if least in _GAP_CODES and not ((least < cells) & (cells < least / 10)).any():
            raise UsageError(
                f"In {column.name!r}, {least:g} lies far below all other values. If it marks a "
                f"gap, give missing=['{least:g}']. If it is a real value, give missing=[]."
            )
    return cells, bad


def _rows_to_keep(
    raw: Cells, bad: Cells, inputs: list[str], tables: list[Table], bad_rows: str
) -> np.ndarray:
    """Applies `bad_rows`. A label or an id is never filled in: its row is dropped."""
    is_bad = np.any(list(bad.values()), axis=0)
    if not is_bad.any():
        return ~is_bad
    is_lost = np.any([bad[name] for name in bad.keys() - {*inputs}], axis=0)
    dropped = is_bad if bad_rows == "drop" else is_lost
    starts = np.cumsum([0, *(len(table.rows) for table in tables)])
    lines = []
    for name in [name for name in bad if bad[name].any()][:20]:
        row = bad[name].argmax()
        index = np.searchsorted(starts, row, side="right") - 1
        place = f"{tables[index].name}, row {tables[index].rows[row - starts[index]]}"
        texts = [text[:40] for text in dict.fromkeys(as_texts(raw[name][bad[name]]))]
        lines.append(f"\n  {place}, column {name!r} ({bad[name].sum():,} in all): {listing(texts)}")
    if bad_rows == "error" or dropped.all():
        raise UsageError(
            f"{is_bad.sum():,} of {len(is_bad):,} rows have a cell that is blank, a gap, not a "
            "number or not in the schema. Correct them, or set bad_rows to 'drop' or 'fill'. To "
            "read such cells as values, give missing=[] or list the column's categories in schema, "
            f"where bounds are a tuple.{''.join(lines)}"
        )
    counts = f"{dropped.sum():,} dropped, {(is_bad & ~dropped).sum():,} filled"
    warnings.warn(f"Rows with a bad cell: {counts}.{''.join(lines)}", stacklevel=2)
    return ~dropped


def _check_last_rows(tables: list[Table], keep: np.ndarray) -> None:
    """A row of totals may have no bad cell, as when its title stands among the clients."""
    for table, end in zip(tables, np.cumsum([len(table.rows) for table in tables]), strict=True):
        for cells in table.columns.values():
            is_total = column_key(str(cells[-1])) in _TOTALS and cells[-1] not in cells[:-1]
            if is_total and keep[end - 1]:
                raise UsageError(
                    f"The last row of {table.name} holds {cells[-1]!r}. Delete it if it sums up "
                    "the others, or move it up if it is an example."
                )


def _completed(column: Column, good_cells: np.ndarray, *, fills: bool) -> Column:
    """An input as the schema declares it, or else as fitted to the good cells of the kept rows."""
    name = f"The column {column.name!r}"
    if not len(good_cells):
        raise UsageError(f"{name} has no usable cell. Leave it out with drop_columns.")
    if column.bounds:
        schema.warn_of_clamping(column.name, good_cells, np.add(column.bounds, column.origin))
    if not column.is_declared:
        column = columns.fitted(column, good_cells, fills=fills)
        if pair := labels.first_alike(each for each in column.categories or () if len(each) > 1):
            warnings.warn(f"In {column.name!r}, {pair} count as different.", stacklevel=2)
    check_limit(name, "categories", column.width, columns.MOST_CATEGORIES)
    return column


def _conditions(found: tuple[Column, ...]) -> list[str]:
    """What was read without noise from the inputs that the schema leaves out."""
    fitted = [column for column in found if not column.is_declared]
    taken = {
        "the columns' types": bool(fitted),
        "the categories of text columns": any(each.categories for each in fitted),
        "the values that fill bad cells": any(each.fill is not None for each in fitted),
        "the origins that large numbers are counted from": any(each.origin for each in fitted),
    }
    return [condition for condition, is_taken in taken.items() if is_taken]
