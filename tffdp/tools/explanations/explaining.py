"""`explain`: checks its arguments, finds the run's data and a run to set beside it."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from tffdp import declarations
from tffdp.data import FederatedData
from tffdp.errors import UsageError, require_library, whole_number
from tffdp.paths import saving_to, typed_path
from tffdp.runs.identity import is_code
from tffdp.runs.own_data import data_of
from tffdp.runs.run import Run, with_model
from tffdp.tools.explanations.results import Explanation, Sample, save
from tffdp.training.settings import Settings
from tffdp.training.train import train

AnyRun = Run | str | os.PathLike[str]

_WITHOUT_NOISE: dict[str, Any] = {
    "noise_multiplier": 0,
    "trust": "central",
    "per_client_noise": False,
    **dict.fromkeys(["count_noise", "bits", "min_survivors", "dimension"]),
    **dict.fromkeys(["noise_factors", "client_ids"]),
}


def explain(
    run: AnyRun,
    *,
    against: AnyRun | None = None,
    data: Any = None,
    test: Any = None,
    examples: int = 20,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Explanation:
    """Explains a run's model on test examples, and writes the plots and the values.

    The explanations are not covered by the run's guarantee: they reveal the examples.

    Args:
        run: A finished run, or its folder. It is only read.
        against: A run on the same data, to set beside it. By default a private run gets a twin,
            trained here with the same settings and no noise.
        data: The run's data, if it came from a path or from memory: what `load` was given, or
            what it returned.
        test: The run's own test set, if `load` was given one.
        examples: How many test examples to explain, about equally many from each class.
        out: The folder for the results and the twin. By default it is under explanations/.
    """
    require_library("shap", extra="explain")
    examples = whole_number("examples", examples)
    first = with_model(run)
    if (task := first.record.get("task", "classification")) != "classification":
        raise UsageError(f"explain is for classification, and the task of {first.path} is {task}.")
    loaded = data_of(first, data, test)
    sample = Sample.of(loaded, examples)
    runs = [first]
    if against is not None:
        runs.append(_comparable(with_model(against), loaded, data, test))
    twin = _twin_options(first) if against is None and first.epsilon < math.inf else None
    folder = _folder(out, runs)

    from tffdp.models.saved import Saved
    from tffdp.tools.explanations import shapley  # Keras and shap take seconds to load

    models = [Saved(each).model for each in runs]
    names = _names(runs)
    if twin:
        if twin["model"].startswith("custom-"):
            twin["model"] = lambda: shapley.untrained(models[0])
        twins = folder / "not-private"
        trained = loaded.pooled() if first.record["data_options"].get("pooled") else loaded
        runs.append(with_model(train(trained, root=twins, progress=progress, **twin)))
        models.append(Saved(runs[1]).model)
        names.append("twin")
    values = [
        shapley.values(model, sample, name if progress else None)
        for name, model in zip(names, models, strict=True)
    ]
    explanation = Explanation(folder, names, runs, values, sample)
    save(explanation)
    return explanation


def _comparable(other: Run, data: FederatedData, source: Any, test: Any) -> Run:
    """`other`, if its data is `data`, however that was partitioned among clients."""
    if other.record["data_fingerprint"] == data.fingerprint:
        return other
    if other.record["data"] == data.name:
        its = data_of(other, source, test)
        if (its.shape, its.columns, its.classes) == (data.shape, data.columns, data.classes):
            return other
    raise UsageError(
        f"{other.path} was not trained on the same inputs and classes of {data.name}. Use another "
        "run, or leave --against out."
    )


def _twin_options(run: Run) -> dict[str, Any]:
    """The keywords with which `train` repeats `run` without noise, but at the same rates."""
    record = run.record
    code = [name for name in ("transform_update", "server_step") if record[name]]
    code += [name for name in ("algorithm", "loss") if is_code(record.get(name))]
    if code:
        raise UsageError(
            f"{run.path} does not hold your own {' and '.join(code)}. Train it again with "
            "noise=0, and give that run with --against (against=)."
        )
    left_out = {"react", "callback", "engine", "max_epsilon", "patience", "diagnostics"}
    left_out |= {"metrics", "device", "local_epochs" if record["local_steps"] else "local_steps"}
    if record["unit"] != "client":  # the plan fixes them
        left_out |= {"batch_size", "local_epochs", "local_steps"}
    names = set(declarations.names(Settings)) - left_out
    options = {name: value for name, value in record.items() if name in names}
    plan = dataclasses.replace(run.plan, **_WITHOUT_NOISE)
    return options | {"plan": plan, "stop_after": record["rounds"]}


def _folder(out: str | os.PathLike[str] | None, runs: list[Run]) -> Path:
    name = f"{runs[0].path.resolve().name}-{runs[0].record['experiment'][:6]}"
    folder = Path("explanations", name) if out is None else typed_path(out)
    for run in runs:
        if folder.resolve().is_relative_to(run.path.resolve()):
            raise UsageError(
                f"Explanations are not private, so they stay out of the run folder {run.path}. "
                "Choose another --out (out=)."
            )
    with saving_to(folder):
        return folder


def _names(runs: list[Run]) -> list[str]:
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [names[0], f"{names[1]} (against)"]
