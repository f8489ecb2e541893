"""`load`: from any source to a federated data set."""

import dataclasses
import functools
import html
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tffdp.data import named, partitions, preprocessing, sources, splitting, targets
from tffdp.data import schema as schemas
from tffdp.data.dataset import FederatedData
from tffdp.data.holding_out import FEW_CLIENTS
from tffdp.data.options import DataOptions
from tffdp.data.pool import (
    CATEGORIES_CONDITION,
    CLASSES_CONDITION,
    FILL_CONDITION,
    TYPES_CONDITION,
    Pool,
)
from tffdp.declarations import keywords_from, names
from tffdp.errors import UsageError, listing, one_of

Splitter = Callable[[Pool, DataOptions], splitting.Split]

_READER_OPTIONS = (
    *("test", "client_column", "label_column", "drop_columns", "schema", "bad_rows"),
    *("only_digits", "person_column", "task", "missing", "encoding", "column_names"),
)
_DEFAULT_SILOS = 5
_DEFAULT_VAL_FRACTION = 0.1
FIRST_SPLIT_CONDITION = (
    "the first release's split, which depended on other clients' sizes or on labels"
)


@keywords_from(DataOptions)
def load(source: object, **keywords: Any) -> FederatedData:
    """Loads training clients, validation data and a pooled test set.

    Args:
        source: One of `NAMES`; the path of a table (CSV, Excel or Parquet), a folder of tables or
            of images, an .npz, a LEAF folder or a TFF sqlite file; a DataFrame; `(x, y)` or
            `(x, y, client_ids)`; a list or dict of each client's DataFrame, `(x, y)` or
            `tf.data.Dataset`; or a TFF `ClientData`.
    """
    known = {one_of("keyword", name, names(DataOptions)): keywords[name] for name in keywords}
    return load_with(source, DataOptions(**_given(known)))


def load_with(source: object, options: DataOptions) -> FederatedData:
    """`load`, with its keywords already checked."""
    name, read = sources.resolve(source)
    if options.unit == "person" and options.person_column is None:
        if name != "parkinsons":
            raise UsageError(
                'unit="person" needs a table with a column that says which person each row is '
                "about. Name it with person_column."
            )
        options = dataclasses.replace(options, person_column=named.PATIENT)
    reader_options = _given({option: getattr(options, option) for option in _READER_OPTIONS})
    if "task" not in inspect.signature(read).parameters:
        reader_options.pop("task", None)  # the source has one task, which is checked below
    for option in reader_options:
        if option not in inspect.signature(read).parameters:
            raise UsageError(f"{option} does not apply to {name}. Leave it out.")
    # From here on, the options hold only what run.json can.
    if options.schema is not None:
        schema = reader_options["schema"] = schemas.parse(
            options.schema, options.label_column, options.task
        )
        options = dataclasses.replace(options, schema=schema.to_json())
    if options.test is not None:
        options = dataclasses.replace(options, test=sources.resolve(options.test)[0])
    pool = read(**reader_options)
    if options.task not in (None, pool.task):
        raise UsageError(f"The task of {name} is {pool.task}, not {options.task}. Leave task out.")

    if sources.was_named_at_first(name):
        public = _assemble(name, pool, options, splitting.split_as_first_release)
        return dataclasses.replace(public, _is_public=True)
    _warn_of_similar_ids("client", pool.ids)
    _warn_of_similar_ids("person", pool.person_ids)
    _check_test_labels(pool)
    if pool.repeats_rows:
        pool = _noting_repeats(pool)
    data = _assemble(name, pool, options, splitting.split)
    _warn_of_empty_parts(data)
    is_new = sources.is_named(name) or options.schema or options.person_column
    if is_new or pool.task != "classification":  # the first release stored no such run
        return data
    # Without its features, which a sweep swaps for a shared copy.
    bare_pool = dataclasses.replace(pool, features=np.empty(0))
    split_again = functools.partial(_split_again, name, bare_pool, options)
    return dataclasses.replace(data, _split_again=split_again)


def digits_instead(error: named.DataUnavailable) -> FederatedData:
    """For the notebooks: goes on with `digits`, under a banner that nobody can miss."""
    from IPython.display import display

    headline = "Going on with digits: nothing below is a result on the data that you asked for."
    style = "background:#b00020; color:white; padding:1.5em; font-size:1.1em"
    banner = (
        f'<div style="{style}"><p style="font-size:2em; line-height:1.2; font-weight:bold">'
        f"{headline}</p><p>{html.escape(str(error))}</p></div>"
    )
    display({"text/html": banner, "text/plain": f"{headline}\n{error}"}, raw=True)
    return load("digits")


def _assemble(name: str, pool: Pool, options: DataOptions, splitter: Splitter) -> FederatedData:
    options = _with_defaults(name, pool, options)
    _check_fit(pool, options)
    split = splitter(pool, options)
    scaling, scaling_conditions = None, list[str]()
    if pool.task == "regression":
        scaling, scaling_conditions = targets.scaling(split.train, pool.label_bounds)
    fitted, fit_conditions = preprocessing.fit(
        split.train, pool.columns, standardize=bool(options.standardize), pca=options.pca
    )
    recorded = _given(vars(options))
    if options.partition is not None:
        recorded["partition"] = str(partitions.parse(options.partition))
    return FederatedData(
        name,
        split.train,
        split.validation,
        split.test,
        pool.classes,
        is_image=pool.is_image,
        columns=pool.columns,
        preprocessing=fitted,
        caveats=(*pool.caveats, *split.caveats),
        options=recorded,
        conditions=(*pool.conditions, *split.conditions, *fit_conditions, *scaling_conditions),
        task=pool.task,
        target_scaling=scaling,
        _other_columns=pool.other_columns,
        person_ids=tuple(split.person_ids),
        _test_owners=None if split.test_owners is None else (split.test_owners, split.ids),
        _has_ink_at_one=pool.features.ndim == 3 and not pool.pixels_as_given,
    )


def _with_defaults(name: str, pool: Pool, options: DataOptions) -> DataOptions:
    """Fills in the options whose defaults depend on the source or on other options."""
    if pool.is_test is not None and options.test_fraction is not None:
        raise UsageError(f"test_fraction does not apply: {name} has a test set. Leave it out.")
    if pool.is_test is None and options.test_fraction is None:
        options = dataclasses.replace(options, test_fraction=pool.default_test_fraction)
    if options.val_fraction is None and options.folds is None:
        options = dataclasses.replace(options, val_fraction=_DEFAULT_VAL_FRACTION)
    if options.partition is None and pool.owners is None:
        options = dataclasses.replace(options, partition="iid")
    if options.partition is not None and options.clients is None:
        options = dataclasses.replace(options, clients=_default_clients(name, pool, options.unit))
    if options.standardize is None:
        options = dataclasses.replace(options, standardize=bool(pool.columns))
    if options.partition is None and options.examples_per_client is not None:
        raise UsageError(
            "The data has clients of its own. For examples_per_client, give a partition, such as "
            "iid, to simulate new ones."
        )
    return options


def _check_fit(pool: Pool, options: DataOptions) -> None:
    """Refuses options that have no meaning for this task, or for persons."""
    by_class = options.partition is not None and partitions.parse(options.partition).uses_labels
    if by_class and (pool.task != "classification" or pool.persons is not None):
        reason = f"the task is {pool.task}" if pool.persons is None else "persons stay whole"
        raise UsageError(
            f"The partition {options.partition} goes by each row's class, but {reason}. Use iid."
        )
    if pool.persons is not None and options.examples_per_client is not None:
        raise UsageError("examples_per_client would cut through persons. Leave it out.")
    if pool.task == "next-token" and (options.standardize or options.pca):
        raise UsageError("Token numbers are not measurements. Leave out standardize and pca.")


def _default_clients(name: str, pool: Pool, unit: str) -> int:
    if pool.owners is not None:
        return len(pool.roster)
    if unit != "client":
        return _DEFAULT_SILOS
    if pool.default_clients is None:
        raise UsageError(
            f"Nothing says which client each row of {name} belongs to. Name that column with "
            "client_column, or give a number of clients to partition the rows among."
        )
    return pool.default_clients


def _warn_of_similar_ids(kind: str, ids: Sequence[str]) -> None:
    first_spellings: dict[str, str] = {}
    pairs = []
    for id_ in ids:
        other = first_spellings.setdefault("".join(id_.casefold().split()).removesuffix(".0"), id_)
        if other != id_:
            pairs.append(f"{other!r} and {id_!r}")
    if pairs:
        more = f"; and {len(pairs) - 10:,} more" if len(pairs) > 10 else ""
        warnings.warn(
            f"Ids that differ only in case, spacing or a final .0 count as different {kind}s: "
            f"{'; '.join(pairs[:10])}{more}. If they are one person, the guarantee is weaker for "
            "that person: spell them alike.",
            stacklevel=4,
        )


def _check_test_labels(pool: Pool) -> None:
    if pool.is_test is None or pool.task != "classification":
        return
    is_test = pool.kept(pool.is_test)
    trained, tested = (np.unique(pool.labels[rows]) for rows in (~is_test, is_test))
    unseen = [pool.classes[label] for label in np.setdiff1d(tested, trained)]
    if unseen and len(unseen) == len(tested):
        raise UsageError(
            f"No test label occurs in training. The test set has {listing(unseen)}, and the "
            f"training set {listing([pool.classes[label] for label in trained])}. Spell them alike."
        )
    if unseen:
        warnings.warn(
            f"These test labels never occur in training: {listing(unseen)}.", stacklevel=4
        )


def _noting_repeats(pool: Pool) -> Pool:
    caveat = (
        "Clients hold several copies of each of their rows, as after repeat(). Copies may be held "
        "out, which flatters the scores, and an example-level guarantee covers only one copy."
    )
    warnings.warn(f"{caveat} Load the data without them, and set local_epochs.", stacklevel=4)
    conditions = (*pool.conditions, "the further copies of each row")
    return dataclasses.replace(pool, conditions=conditions).noting(caveat)


def _warn_of_empty_parts(data: FederatedData) -> None:
    wants_validation = data.options.get("val_fraction") or data.options.get("folds")
    empty = []
    if wants_validation and not len(data.validation):
        empty.append("validation")
    if data.options.get("test_fraction") and not len(data.test):
        empty.append("testing")
    if empty:
        warnings.warn(
            f"{data.name} has so few rows for each client that none is held out for "
            f"{' or '.join(empty)}. Raise the fraction, or give a test set with test=.",
            stacklevel=4,
        )


def _split_again(
    name: str, pool: Pool, options: DataOptions, features: np.ndarray
) -> tuple[FederatedData, FederatedData]:
    """The data as it was loaded, and as the first release loaded it."""
    if len(features) != len(pool.labels):
        raise UsageError("These are not the features that were loaded.")
    pool = dataclasses.replace(pool, features=features)
    with warnings.catch_warnings(action="ignore"):  # `load` gave them already
        loaded = _assemble(name, pool, options, splitting.split)
    first = _assemble(name, pool.without_dropped_rows(), options, splitting.split_as_first_release)
    conditions = (*first.conditions, FIRST_SPLIT_CONDITION)
    return loaded, dataclasses.replace(first, conditions=conditions)


def conditions_of_first_release(
    data_name: str, data_options: Mapping[str, Any], training_clients: int | None = None
) -> tuple[str, ...]:
    """The conditions of a run whose run.json, written by the first release, does not list them.

    Where the record leaves a doubt, the condition is included.
    """
    conditions = []
    suffix = Path(data_name).suffix.lower()
    if not sources.was_named_at_first(data_name) and suffix not in (
        *sources.DATABASE_SUFFIXES,
        ".bin",
    ):
        conditions.append(CLASSES_CONDITION)
        is_arrays = data_name in ("arrays", "client-data") or suffix == ".npz"
        has_own_test_set = data_options.keys().isdisjoint(("test", "test_fraction"))  # no table has
        if not is_arrays and not has_own_test_set:
            conditions += [TYPES_CONDITION, CATEGORIES_CONDITION]
    if data_options.get("bad_rows", "").strip().lower() == "fill":
        conditions.append(FILL_CONDITION)
    partition = data_options.get("partition")
    if partition and partitions.parse(partition).uses_labels:
        conditions.append(splitting.LABELS_CONDITION)
    if data_options.get("standardize"):
        conditions.append(preprocessing.MOMENTS_CONDITION)
    if data_options.get("pca"):
        conditions.append(preprocessing.PCA_CONDITION)
    if not sources.was_named_at_first(data_name) and _split_used_the_data(
        data_options, training_clients
    ):
        conditions.append(FIRST_SPLIT_CONDITION)
    return tuple(conditions)


def _split_used_the_data(options: Mapping[str, Any], training_clients: int | None) -> bool:
    if options.get("test_fraction") or "bad_rows" in options:
        return True
    if "partition" in options or not (options.get("val_fraction") or options.get("folds")):
        return False
    clients = options.get("clients") or training_clients or 0
    return options.get("unit") == "example" or clients < FEW_CLIENTS


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
