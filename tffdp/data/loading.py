"""`load`: from any source to a federated data set."""

import dataclasses
import inspect
import warnings
from typing import Any

import numpy as np

from tffdp.data import labels, named, partitions, preprocessing, schema, sources, splitting
from tffdp.data.dataset import AS_GIVEN, INK_AT_ONE, SCALED, FederatedData
from tffdp.data.options import DataOptions
from tffdp.data.pool import Clients, Pool, is_image
from tffdp.data.splitting import TEST, TRAIN, VALIDATION
from tffdp.declarations import keywords_from, names
from tffdp.errors import UsageError, listing, one_of

_READER_OPTIONS = (
    *("test", "client_column", "label_column", "drop_columns", "schema", "bad_rows"),
    *("only_digits", "person_column", "task", "missing", "encoding", "column_names"),
)
# These are split as a user's data is, so that their ε is unconditional. The other named data sets
# get the stratified split that is usual for benchmarks.
_NOT_STRATIFIED = ("heart-disease", "parkinsons", "shakespeare")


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
    return load_with(source, DataOptions(**known))


def load_with(source: object, options: DataOptions) -> FederatedData:
    """`load`, with its keywords already checked."""
    name, read = sources.resolve(source)
    given = {option: value for option, value in vars(options).items() if value is not None}
    if options.unit == "person" and options.person_column is None:
        if name != "parkinsons":
            raise UsageError('unit="person" needs a table, and its person_column.')
        given["person_column"] = named.PATIENT
    if options.schema is not None:
        given["schema"] = schema.parse(options.schema, options.label_column, options.task)
    applying = inspect.signature(read).parameters
    for option in (given.keys() & _READER_OPTIONS) - {"task", *applying}:
        raise UsageError(f"{option} does not apply to {name}. Leave it out.")
    pool = read(**{option: given[option] for option in given.keys() & applying.keys()})
    if options.test is not None:  # from here on, the options hold only what run.json can
        given["test"] = sources.resolve(options.test)[0]
    options = DataOptions(**_defaults(name, pool, options) | given)
    _check(name, pool, options)
    return _assemble(name, pool, options)


def _defaults(name: str, pool: Pool, options: DataOptions) -> dict[str, Any]:
    """Of the options whose defaults depend on the source or on other options."""
    defaults: dict[str, Any] = {"standardize": bool(pool.columns)}
    defaults["test_fraction"] = pool.default_test_fraction if pool.is_test is None else None
    defaults["val_fraction"] = None if options.folds else 0.1
    if pool.owners is None:
        clients = options.clients or (pool.default_clients if options.unit == "client" else 5)
        if clients is None:
            raise UsageError(
                f"Nothing says which client each row of {name} belongs to. Name that column with "
                "client_column, or give a number of clients to partition the rows among."
            )
        return defaults | {"partition": "iid", "clients": clients}
    owners = pool.owners if pool.is_test is None else pool.owners[~pool.is_test]
    return defaults | {"clients": len(np.setdiff1d(owners, [-1])) if options.partition else None}


def _check(name: str, pool: Pool, options: DataOptions) -> None:
    """Refuses options that have no meaning for this data, and ids that would void the guarantee."""
    by_class = options.partition and partitions.parse(options.partition).uses_labels
    if options.task not in (None, pool.task):
        raise UsageError(f"The task of {name} is {pool.task}, not {options.task}. Leave task out.")
    if pool.is_test is not None and options.test_fraction is not None:
        raise UsageError(f"test_fraction does not apply: {name} has a test set. Leave it out.")
    if by_class and (pool.task != "classification" or pool.person_ids):
        raise UsageError(f"{options.partition} needs classes, and cuts through persons. Use iid.")
    if options.examples_per_client and (options.partition is None or pool.person_ids):
        raise UsageError("examples_per_client needs a partition, and cuts through persons.")
    if pool.task == "next-token" and (options.standardize or options.pca):
        raise UsageError("Token numbers are not measurements. Leave out standardize and pca.")
    pair = labels.first_alike(pool.ids) or labels.first_alike(pool.person_ids)
    if pair and pool.is_users_own and not options.exact_ids:
        raise UsageError(
            f"The ids {pair} differ only in spelling. As two ids, one person gets a weaker "
            "guarantee. Spell them alike, or give exact_ids=True if they really differ."
        )


def _assemble(name: str, pool: Pool, options: DataOptions) -> FederatedData:
    is_stratified = named.is_named(name) and name not in _NOT_STRATIFIED
    split = splitting.split(pool, options, stratified=is_stratified)
    persons = (
        pool.persons if pool.persons is None or pool.is_kept is None else pool.persons[pool.is_kept]
    )
    nobody = Clients(pool.features, pool.labels, np.arange(0), np.arange(1), (), persons)
    rows = [split.rows[split.parts == part] for part in (TRAIN, VALIDATION, TEST)]
    owners = [split.owners[split.parts == part] for part in (TRAIN, VALIDATION, TEST)]
    train, validation = (
        nobody.regrouped(rows[i], owners[i], split.ids) for i in (TRAIN, VALIDATION)
    )
    test = nobody.regrouped(rows[TEST], np.zeros_like(rows[TEST]), ["test"])
    test_owners = np.full(len(pool.labels), -1, np.int32)
    test_owners[rows[TEST]] = owners[TEST]
    for part, title in ((TEST, "Test examples"), (VALIDATION, "Validation rows")):
        if np.isin(owners[part], owners[TRAIN]).any():
            split.caveats.append(
                f"{title} belong to training clients; scores on them get no noise."
            )
    _check_held_out(pool, options, rows)

    standardize = bool(options.standardize)
    fitted, taken = preprocessing.fit(train, pool.columns, standardize=standardize, pca=options.pca)
    scaling = _target_scaling(pool, train.rows) if pool.task == "regression" else None
    if scaling and not pool.label_bounds:
        taken.append("the labels' mean and standard deviation")
    pixels = SCALED if pool.features.dtype == np.uint8 else AS_GIVEN
    pixels = INK_AT_ONE if pool.features.ndim == 3 and not pool.is_users_own else pixels
    return FederatedData(
        *(name, train, validation, test, pool.classes, is_image(pool.features), pool.columns),
        preprocessing=fitted,
        caveats=(*pool.caveats, *split.caveats),
        options={option: value for option, value in vars(options).items() if value is not None},
        conditions=(*pool.conditions, *split.conditions, *taken),
        task=pool.task,
        target_scaling=scaling,
        person_ids=tuple(pool.person_ids),
        is_public=is_stratified,
        pixels=pixels if is_image(pool.features) else None,
        _test_owners=(test_owners, split.ids) if (test_owners >= 0).any() else None,
    )


def _check_held_out(pool: Pool, options: DataOptions, rows: list[np.ndarray]) -> None:
    if options.test and pool.task == "classification" and len(rows[TEST]):
        trained, tested = (np.unique(pool.labels[rows[part]]) for part in (TRAIN, TEST))
        if not np.isin(tested, trained).any():
            unseen = listing([pool.classes[label] for label in tested])
            raise UsageError(f"No test label ({unseen}) occurs in training. Spell them alike.")
    wanted = {VALIDATION: options.val_fraction or options.folds, TEST: options.test_fraction}
    if any(wanted[part] and not len(rows[part]) for part in wanted):
        warnings.warn("The clients have too few rows for validation or testing.", stacklevel=4)


def _target_scaling(pool: Pool, training_rows: np.ndarray) -> tuple[float, float]:
    """A regression's centre and scale. Bounds also clamp the training labels, and no others."""
    values = pool.labels[training_rows].astype(float)
    if pool.label_bounds:
        low, high = pool.label_bounds
        schema.warn_of_clamping("label", np.float32(values), np.float32(pool.label_bounds))
        pool.labels[training_rows] = values.clip(low, high)
        return (low + high) / 2, (high - low) / 2
    # Rounded, since the fingerprint hashes them and the last digits depend on the processor.
    return float(np.float32(values.mean())), float(np.float32(values.std())) or 1.0


# TRANSITIONAL
FIRST_SPLIT_CONDITION = (
    "the first release's split, which depended on other clients' sizes or on labels"
)
