"""The keywords of `load`, each declared once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tffdp.data import partitions
from tffdp.declarations import Declared, choice, positive, setting, switch, whole
from tffdp.errors import UsageError, whole_number

_fraction, _bad = positive(zero=True, below=1), choice(("error", "drop", "fill"))


def _text(_: str, name: object) -> str:
    return str(name)


def _texts(option: str, names: object) -> list[str] | None:
    texts = [str(name).strip() for name in np.atleast_1d(np.array(names, object))]
    return texts if texts or option == "missing" else None


def _list_setting(meaning: str) -> Any:
    return setting(meaning, _texts, parse=lambda text: text.split(","))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(Declared):
    """How a source is read, split and preprocessed. None stands for "not given"."""

    clients: int | None = setting(
        "The number of clients to simulate, or to choose from the data's own, before any are held "
        "out (default: all of them, or a number that suits the data set).",
        whole(),
        common=True,
    )
    partition: str | None = setting(
        "iid, dirichlet:A, shards:S or similarity:G (default: the data's own clients, or iid).",
        lambda _, text: str(partitions.parse(text)),
    )
    examples_per_client: int | None = setting(
        "Gives each simulated client this many examples, repeating them if need be.", whole()
    )
    val_fraction: float | None = setting("The share kept for validation (default 0.1).", _fraction)
    folds: int | None = setting("The number of parts for cross-validation.", whole(least=2))
    fold: int | None = setting("The part that is held out for validation, counted from 0.")
    unit: str = setting(
        "What the guarantee protects: client, example or person (default client).",
        choice(("client", "example", "person")),
        default="client",
    )
    split_seed: int = setting("Decides the whole split (default 0).", whole(least=0), default=0)
    test: object = setting("Your own test set, in the same form as the data.", parse=str)
    test_fraction: float | None = setting("The share kept for testing (default 0.2).", _fraction)
    client_column: str | None = setting("The column that names a row's client.", _text, common=True)
    label_column: str | None = setting("The column to predict (default label).", _text, common=True)
    person_column: str | None = setting("The column that says whom a row is about.", _text)
    exact_ids: bool | None = setting("Ids that differ only in case or spacing do differ.", switch)
    task: str | None = setting(
        "classification, regression or next-token (default: as the labels or the schema imply).",
        choice(("classification", "regression", "next-token")),
    )
    drop_columns: Sequence[str] | None = _list_setting("The table's columns that are not inputs.")
    schema: Any = setting(
        "Public bounds, categories and classes, as a dict or a TOML file.", parse=str, common=True
    )
    bad_rows: str | None = setting("What a bad cell does: error (the default), drop or fill.", _bad)
    missing: Sequence[str] | None = _list_setting("Gap markers, in place of ?, NA, NaN and null.")
    encoding: str | None = setting("The encoding of text files (default utf-8).", _text)
    column_names: Sequence[str] | None = _list_setting("The names, if the files have no header.")
    standardize: bool | None = setting("Centre and scale the inputs (default: of tables).", switch)
    pca: int | None = setting("Project the inputs on this many principal components.", whole())
    only_digits: bool | None = setting("Of TFF's EMNIST, read only digits (the default).", switch)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds is not None or self.fold is not None:
            if self.folds is None or self.fold is None or self.val_fraction is not None:
                raise UsageError("Cross-validation takes both folds and fold, and no val_fraction.")
            fold = whole_number("fold", self.fold, least=0, most=self.folds - 1)
            object.__setattr__(self, "fold", fold)

    @property
    def label(self) -> str:
        return self.label_column or "label"

    @property
    def id_columns(self) -> list[str]:
        return [name for name in (self.client_column, self.person_column) if name]
