"""Reads a user's tables into a pool: which column is what, and which rows stay."""

import dataclasses
import os
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tffdp.data import columns, doubts, files
from tffdp.data.columns import Cells, Field
from tffdp.data.pool import CLASSES_CONDITION, Column, Pool, check_classes, numbered
from tffdp.data.schema import Bounds, Categories, Schema
from tffdp.data.table_files import UNNAMED, Reader, Table
from tffdp.errors import UsageError, listing, one_of
from tffdp.paths import typed_path


def read(
    source: object,
    *,
    test: object = None,
    client_column: str | None = None,
    person_column: str | None = None,
    label_column: str = "label",
    task: str | None = None,
    drop_columns: Sequence[str] = (),
    schema: Schema | None = None,
    bad_rows: str = "error",
    missing: Sequence[str] | None = None,
    encoding: str | None = None,
    column_names: Sequence[str] | None = None,
) -> Pool:
    bad_rows = one_of("bad_rows", bad_rows, ("error", "drop", "fill"))
    id_columns = [name for name in (client_column, person_column) if name is not None]
    reader = Reader(label_column, [*id_columns, *drop_columns], encoding, column_names)
    _check_file_options(reader, source, test)
    tables = reader.tables(source)
    training_rows = sum(len(table.rows) for table in tables)
    for table in tables:
        for name in id_columns:
            table.require(name)
    if test is not None:
        names = {table.name for table in tables}
        for table in reader.tables(test):
            name = f"{table.name} for testing" if table.name in names else table.name
            tables.append(dataclasses.replace(table, name=name))
    is_test = np.arange(sum(len(table.rows) for table in tables)) >= training_rows

    label_name = tables[0].require(label_column, "Name the one to predict with label_column. ")
    declared = _declared(tables[0], schema, label_name, id_columns) if schema else {}
    row_names = _row_names(tables, [label_name, *reader.not_inputs, *declared], bool(schema))
    input_names = _inputs(tables, label_name, [*reader.not_inputs, *row_names])
    label, *inputs = (
        columns.read(Cells(name, tables, missing), declared.get(name))
        for name in (label_name, *input_names)
    )
    client = _clients(tables, client_column, is_test, missing)
    person = _ids(Cells(person_column, tables, missing), is_test) if person_column else None
    keep = _rows_to_keep([field for field in (client, person, label) if field], inputs, bad_rows)
    if is_test[keep].all():
        raise UsageError("Every training row has a bad cell, so none is left.")
    for table, end in zip(tables, np.cumsum(label.cells.sizes), strict=True):
        if keep[end - 1]:
            doubts.of_last_row(table)
    for kind, field in (("Clients", client), ("Persons", person)):
        if field:
            _warn_of_losses(kind, field.values[~is_test], keep[~is_test])
    if not keep.all() and not isinstance(label.declared, Bounds) and task != "regression":
        _warn_of_lost_classes(label, keep)

    labels, classes = columns.as_labels(label, keep, task)
    features, input_columns = columns.as_inputs(tables[0].name, inputs, keep)
    (owners, ids), (persons, person_ids) = _numbered(client), _numbered(person)
    conditions = [CLASSES_CONDITION] if classes and not label.declared else []
    roles = [
        *(("label column", label_name), ("client column", client_column)),
        ("person column", person_column),
        *(("columns left out", name) for name in (*drop_columns, *row_names)),
    ]
    return Pool(
        features,
        labels,
        classes,
        task="classification" if classes else "regression",
        label_bounds=label.declared if isinstance(label.declared, Bounds) else None,
        is_test=None if test is None else is_test,
        owners=owners,
        is_kept=None if keep.all() else keep,
        ids=ids,
        persons=persons,
        person_ids=person_ids,
        ids_follow_rows=client_column is not None,
        columns=input_columns,
        other_columns=tuple((role, name) for role, name in roles if name),
        conditions=(*conditions, *columns.conditions(inputs, input_columns, keep)),
    )


def encode(frame: pd.DataFrame, inputs: Sequence[Column]) -> np.ndarray:
    """New rows as the inputs of a model that was trained on these columns. Others are ignored."""
    table = as_table("The DataFrame", frame)
    values = []
    for column in inputs:
        table.require(column.name, purpose=", which the model needs")
        values.append(columns.values_for(column, Cells(column.name, [table], None)))
    return columns.features_of(values, inputs)


def as_table(name: str, frame: pd.DataFrame) -> Table:
    return Reader("label").from_frame(name, frame)


def with_schema(name: str, pool: Pool, schema: Schema) -> Pool:
    """A named table under a schema. The types and classes of a published table are public."""
    frame = pd.DataFrame(pool.features, columns=[column.name for column in pool.columns])
    frame["label"] = np.array(pool.classes)[pool.labels]
    declared = read(as_table(name, frame), schema=schema)
    return dataclasses.replace(declared, default_clients=pool.default_clients, conditions=())


def _check_file_options(reader: Reader, *sources: object) -> None:
    paths = [typed_path(each) for each in sources if isinstance(each, str | os.PathLike)]
    paths = [file for path in paths for file in (files.tables_in(path) or [path])]
    suffixes = {files.table_suffix(path) for path in paths} - {*files.PARQUET_SUFFIXES}
    if reader.column_names and not suffixes:
        raise UsageError("column_names is for text files and workbooks. Leave it out.")
    if reader.encoding and not suffixes - {*files.WORKBOOK_SUFFIXES}:
        raise UsageError("encoding is for text files. Leave it out.")


def _row_names(tables: list[Table], spoken_for: list[str], has_schema: bool) -> list[str]:
    """The unnamed first column, if it numbers or names the rows, as pandas and R write it."""
    table = next((table for table in tables if UNNAMED in table.columns), None)
    if table is None or UNNAMED in map(table.match, spoken_for):
        return []
    cells = Cells(UNNAMED, [table], None)
    numbers, is_distinct = cells.numbers, len(set(cells.texts)) == len(table.rows)
    are_whole = bool(((numbers >= 0) & (numbers == np.floor(numbers))).all())
    if are_whole and numbers.min() <= 1 and doubts.counts_rows(numbers):
        return [UNNAMED]
    # A filtered or sampled table keeps some of its row numbers.
    are_some = are_whole and ((np.diff(numbers) > 0).all() or numbers.max() < 2 * len(numbers))
    # With a schema, the cells must not decide what the inputs are.
    is_left_out = has_schema or (is_distinct and (are_some or np.isnan(numbers).all()))
    outcome = "is taken for row names and left out" if is_left_out else "is kept as an input"
    warnings.warn(
        f"The first column of {table.name} has no name, and {outcome}. To settle it, give it a "
        f"name, or give drop_columns={UNNAMED!r}.",
        stacklevel=2,
    )
    return [UNNAMED] if is_left_out else []


def _inputs(tables: list[Table], label: str, not_inputs: list[str]) -> list[str]:
    """The names of the inputs, as the first table spells them. Every table must have them."""
    first = tables[0]
    for name in not_inputs:
        if not any(table.match(name) for table in tables):
            first.require(name)
    left_out = {first.match(name) for name in not_inputs}
    if label in left_out:
        raise UsageError(f"The label column {label!r} cannot also be dropped or name the clients.")
    inputs = [name for name in first.columns if name != label and name not in left_out]
    if not inputs:
        raise UsageError(f"{first.name} has no column left to predict {label!r} from.")
    for table in tables[1:]:
        known = {*map(table.require, (label, *inputs)), *map(table.match, not_inputs)}
        if extra := [name for name in table.columns if name not in known]:
            raise UsageError(
                f"{table.name} has the column {extra[0]!r}, which {first.name} lacks. Leave it "
                "out with drop_columns."
            )
    return inputs


def _declared(
    table: Table, schema: Schema, label: str, id_columns: list[str]
) -> dict[str, Bounds | Categories]:
    """The schema's entries, by the names that the table gives their columns."""
    declared: dict[str, Bounds | Categories] = {}
    for name, entry in schema.columns.items():
        if name == "label" and not table.match(name):
            column = label
        else:
            column = table.require(name, purpose=", which the schema declares")
        if column in declared:
            raise UsageError(f"The schema declares the column {column!r} twice.")
        if column in map(table.match, id_columns):
            raise UsageError(f"Leave {name!r} out of the schema: the list of ids is public.")
        if column == label and isinstance(entry, Categories):
            check_classes(f"The schema's label {name!r}", len(entry.names))
        declared[column] = entry
    return declared


def _clients(
    tables: list[Table], column: str | None, is_test: np.ndarray, missing: Sequence[str] | None
) -> Field | None:
    if column is not None:
        return _ids(Cells(column, tables, missing), is_test)
    if tables[0].client is None:
        return None
    names = np.array([table.client or "" for table in tables], object)
    cells = Cells("", tables, missing)
    return Field(cells, names.repeat(cells.sizes), bad=np.zeros_like(is_test))


def _ids(cells: Cells, is_test: np.ndarray) -> Field:
    return Field(cells, np.where(cells.gaps, "", cells.texts), cells.gaps & ~is_test)


def _numbered(field: Field | None) -> tuple[np.ndarray | None, list[str]]:
    if field is None:
        return None, []
    places, ids = numbered(field.values)
    return np.where(field.values == "", -1, places), ids


def _rows_to_keep(essential: list[Field], inputs: list[Field], bad_rows: str) -> np.ndarray:
    """Applies `bad_rows`. A label or an id is never filled in: its row is dropped."""
    for field in essential:
        if field.bad.all():
            raise UsageError(f"{field.fault(0)}, and the column has no usable cell.")
    for field in inputs:
        if field.bad.all():
            way_out = "Correct it or the schema" if field.declared else "Write plain numbers there"
            raise UsageError(
                f"{field.fault(0)}, and the column has no usable cell. {way_out}, or leave it out "
                "with drop_columns."
            )
    faulty = [field for field in essential + inputs if field.bad.any()]
    if not faulty:
        return ~essential[0].bad
    faulty.sort(key=lambda field: field.bad.argmax())
    bad = np.any([field.bad for field in faulty], axis=0)
    if bad_rows == "error":
        raise UsageError(
            f"{faulty[0].fault(int(bad.argmax()))}. Rows with a bad cell: {bad.sum():,}. Correct "
            "them, or set bad_rows to 'drop' or 'fill'."
        )
    dropped = bad if bad_rows == "drop" else np.any([field.bad for field in essential], axis=0)
    lines = [f"{_worst_fault(field)} ({field.bad.sum():,} in the column)" for field in faulty[:20]]
    if len(faulty) > 20:
        lines.append(f"and more in {listing([field.name for field in faulty[20:]])}")
    warnings.warn(
        f"Rows with a bad cell: {dropped.sum():,} dropped, {(bad & ~dropped).sum():,} filled. "
        "Among them:\n  " + "\n  ".join(lines),
        stacklevel=2,
    )
    return ~dropped


def _worst_fault(field: Field) -> str:
    """A bad cell that is not blank may be a value that was misread, so it is the one to show."""
    is_filled = field.bad & (field.cells.texts != "")
    return field.fault(int((is_filled if is_filled.any() else field.bad).argmax()))


def _warn_of_lost_classes(label: Field, keep: np.ndarray) -> None:
    values = label.values[~label.bad]
    if label.is_numeric and (values % 1).any():  # a regression
        return
    if isinstance(label.declared, Categories):
        values = np.array(label.declared.names, object)[values]
    names = np.array([f"{value:.0f}" if label.is_numeric else value for value in values], object)
    _warn_of_losses("Classes", names, keep[~label.bad])


def _warn_of_losses(kind: str, names: np.ndarray, keep: np.ndarray) -> None:
    if lost := sorted(set(names[~keep]) - set(names[keep]) - {""}):
        warnings.warn(
            f"{kind} left out, since all their rows are bad: {listing(lost)}.", stacklevel=2
        )
