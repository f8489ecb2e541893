"""A run, as read from its folder."""

from __future__ import annotations

import dataclasses
import html
import json
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tffdp.data import conditions_of_first_release
from tffdp.errors import UsageError
from tffdp.paths import typed_path
from tffdp.privacy.display import conditional_note, format_epsilon
from tffdp.privacy.plan import Plan, shown_as_conditional
from tffdp.privacy.statement import conditional_paragraph
from tffdp.runs import first_release

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from tffdp.runs.evaluation import Evaluation

Record = dict[str, Any]  # a run.json

FORMAT = 1
RECORD = "run.json"
METRICS = "metrics.csv"
STATEMENT = "statement.md"
MODEL = "model.keras"
CHECKPOINT = "checkpoint.npz"
CHOSEN_NOISE = "chosen_noise.json"
RELEASED = "released_rounds.txt"
# Settings that the oldest folders of this format lack, with the values that they ran under.
_LATER_PLAN_FIELDS = {"mechanism": "independent", "bands": None}
_LATER_SETTINGS = {"mechanism": "independent", "react": None}
_ALWAYS_RECORDED = ("data", "rounds", "epsilon", "delta", "stop_reason", "test_acc", "test_loss")
_MOST_RECORD_BYTES = 200_000_000
_NUMBER_RANGES = {
    "epsilon": (0, sys.float_info.max),
    "delta": (0, 1),
    "test_acc": (0, 1),
    "test_loss": (-sys.float_info.max, sys.float_info.max),
    "test_rmse": (0, sys.float_info.max),
    "test_mae": (0, sys.float_info.max),
    "test_r2": (-sys.float_info.max, 1),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A run folder. `record` is its run.json: the settings and the results."""

    path: Path
    record: Record

    @property
    def metrics(self) -> pd.DataFrame:
        """One row a round."""
        return read_metrics(self.path)

    @property
    def plan(self) -> Plan:
        return shown_as_conditional(Plan(**self.record["plan"]), self.conditions)

    @property
    def epsilon(self) -> float:
        """What the run is charged. A stop that depends on results pays for every planned round."""
        return math.inf if self.record["epsilon"] is None else self.record["epsilon"]

    @property
    def conditions(self) -> tuple[str, ...]:
        """What was taken from the data without noise. If anything was, ε is conditional."""
        return conditions_of(self.record)

    @property
    def test_acc(self) -> float | None:
        """None for regression, whose `record` has test_rmse, test_mae and test_r2."""
        return self.record["test_acc"]

    @property
    def test_loss(self) -> float | None:
        return self.record["test_loss"]

    @property
    def model_path(self) -> Path:
        """The final model, for `keras.saving.load_model`. It takes raw inputs."""
        return self.path / MODEL

    def predict(self, inputs: object, *, data: object = None) -> np.ndarray:
        """The model's class name, or its value in a regression, for each input.

        Names are text, as in `data.classes`, even if the labels were numbers.

        Args:
            inputs: A DataFrame with the table's columns, images (uint8, or from 0 to 1), or an
                array like the one that `load` was given. Rows of token numbers get the likeliest
                next token at each place.
            data: The run's own data. Only the folders of the first release may need it.
        """
        from tffdp.runs.predicting import predict  # pandas takes a third of a second to load

        return predict(self, inputs, data)

    def evaluate(self, data: object = None, by: str | None = None) -> Evaluation:
        """The model's scores on the test data, as a DataFrame. `.plot_spread()` draws them.

        The scores have no noise, so the guarantee does not cover them.

        Args:
            data: The run's data, unless that is a named data set: what `load` was given, or what
                it returned.
            by: "client" or "class" gives a row for each, and None gives one row.
        """
        from tffdp.runs.evaluation import evaluate  # matplotlib takes a second to load

        return evaluate(self, data, by)

    def statement(self) -> str:
        """What the guarantee is, and what it leaves out, as Markdown."""
        text = (self.path / STATEMENT).read_text(encoding="utf-8")
        if first_release.wrote(self.record) and self.conditions:  # its file does not say so
            text += f"\n{conditional_paragraph(self.conditions)}\n"
        return text

    def __repr__(self) -> str:
        record = self.record
        ending = record["stop_reason"] or "unfinished"
        score = ""
        if record.get("test_rmse") is not None:
            score = f", test RMSE {record['test_rmse']:.4g}"
        elif self.test_acc is not None:
            score = f", test accuracy {self.test_acc:.4f}"
        note = f". {conditional_note(self.conditions)}" if self.conditions else ""
        return (
            f"Run {self.path.name} on {record['data']}: {record['rounds']} rounds ({ending}), "
            f"ε = {format_epsilon(self.epsilon)}, δ = {record['delta']:g}{score}{note}"
        )

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>"


def conditions_of(record: Record) -> tuple[str, ...]:
    """The reasons why a run's ε is conditional. A run that is not private has none."""
    if record.get("epsilon") is None:
        return ()
    options = record.get("data_options")
    if first_release.wrote(record) and isinstance(options, dict):
        return conditions_of_first_release(record.get("data") or "", options, record.get("clients"))
    return tuple(record.get("conditions") or ())


def read_metrics(folder: Path) -> pd.DataFrame:
    import pandas as pd

    try:
        return pd.read_csv(folder / METRICS, float_precision="round_trip")
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {folder / METRICS}: {error}") from None


def read_record(file: Path) -> Record:
    """Reads a run.json, and checks the values that it has. Any of them may be missing or null."""
    try:
        if file.stat().st_size > _MOST_RECORD_BYTES:
            raise ValueError(f"it is over {_MOST_RECORD_BYTES:,} bytes, the limit")
        record = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(file, str(error)) from None
    if not isinstance(record, dict):
        raise _damaged(file, "it does not hold a JSON object")
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise UsageError(
            f"{file} has format {record['format']}, and this tffdp reads up to format {FORMAT}. "
            "Upgrade tffdp to read it."
        )
    for key, value in record.items():
        if value is not None and not _is_valid(key, value):
            raise _damaged(file, f"{key} cannot be {value!r:.40}")
    return record


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder, finished or not."""
    path = typed_path(path)
    file = path / RECORD
    if not file.is_file():
        raise UsageError(f"{path} is not a run folder: it has no {RECORD}.")
    record = _LATER_SETTINGS | read_record(file)
    if record.get("format") != FORMAT:
        raise _damaged(file, f"its format is not {FORMAT}")
    for key in ("plan", *_ALWAYS_RECORDED):
        if key not in record:
            raise _damaged(file, f"it has no {key}")
    if not isinstance(record["plan"], dict):
        raise _damaged(file, "its plan is not a JSON object")
    record["plan"] = _LATER_PLAN_FIELDS | record["plan"]
    return Run(path, record)


def with_model(given: Run | str | os.PathLike[str]) -> Run:
    """The run as its folder now has it, if that holds a model that can be used."""
    if not isinstance(given, Run | str | os.PathLike):
        raise UsageError(f"A run or its folder is needed here, not a {type(given).__name__}.")
    run = load_run(given.path if isinstance(given, Run) else given)
    if run.record["stop_reason"] is None:
        raise UsageError(f"{run.path} is unfinished. Give its training command again to finish it.")
    if run.record["stop_reason"] == "diverged":
        raise UsageError(f"{run.path} diverged, so its model is of no use.")
    if not run.model_path.is_file():
        raise UsageError(f"{run.path} has no {MODEL}, so there is no model to use.")
    return run


def _is_valid(key: str, value: Any) -> bool:
    if key in ("format", "seed", "clients"):
        return type(value) is int
    if key in ("data", "unit", "engine", "experiment", "task", "command"):
        return isinstance(value, str)
    if key in ("given", "data_options"):
        return isinstance(value, dict)
    if key == "columns":
        return isinstance(value, list) and all(isinstance(each, dict) for each in value)
    if key in ("conditions", "classes"):
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    if key in _NUMBER_RANGES:
        low, high = _NUMBER_RANGES[key]
        return type(value) in (int, float) and low <= value <= high
    return True


def _damaged(file: Path, cause: str) -> UsageError:
    return UsageError(f"Cannot read {file}: it is damaged, or is not a run's record ({cause}).")
