"""`explain`: finds the run's data, its examples and a run to set beside it."""

import dataclasses
import math
import zlib
from typing import Any

import numpy as np
import pandas as pd

from tffdp import declarations, paths
from tffdp.algorithms.settings import RoundSettings
from tffdp.errors import UsageError, require_library, whole_number
from tffdp.runs.evaluation import saved_model
from tffdp.runs.own_data import data_of
from tffdp.runs.run import Run, with_model
from tffdp.tools.explanations.results import FILES, Explanation
from tffdp.tools.findings import Folder, outside
from tffdp.training.settings import RunSettings
from tffdp.training.train import train

_BACKGROUND_EXAMPLES = 10
_SETTINGS = declarations.names(RunSettings, RoundSettings)
_OF_NOISE = ("count_noise", "bits", "min_survivors", "dimension", "noise_factors", "client_ids")
# They stop a run, watch it, or say where it runs.
_NOT_FOR_TWINS = "react max_epsilon patience callback diagnostics metrics engine device"


def explain(
    run: Run | Folder,
    *,
    against: Run | Folder | None = None,
    data: Any = None,
    test: Any = None,
    examples: int = 20,
    out: Folder | None = None,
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
    runs = [with_model(each) for each in (run, against) if each is not None]
    first, place = runs[0], runs[0].path.resolve()
    folder = outside(out or f"explanations/{place.name}-{zlib.crc32(bytes(place)):08x}", *runs)
    paths.check_free(folder, FILES)
    loaded, names = data_of(first, data, test), [each.path.resolve().name for each in runs]
    if loaded.task != "classification" or not len(loaded.test.rows):
        raise UsageError(f"explain is for classification with a test set, unlike {first.path}.")
    if runs[-1].record["data_fingerprint"] != first.record["data_fingerprint"]:
        its = data_of(runs[1], data, test)  # it may have another partition
        if (its.name, its.describe()) != (loaded.name, loaded.describe()):
            raise UsageError(f"{against} was not trained on the same inputs and classes as {run}.")
    if against is None and first.epsilon < math.inf:
        trained = loaded.pooled() if first.record["data_options"].get("pooled") else loaded
        twin = train(trained, root=folder / "not-private", progress=progress, **_twin_of(first))
        runs, names = [first, with_model(twin)], [*names, "twin"]
    if len(set(names)) < len(names):
        names[1] += " (against)"

    from tffdp.tools.explanations import shapley  # shap takes seconds to load

    rows = np.random.default_rng(0).permutation(loaded.test.rows)
    classes = pd.Series(loaded.test.labels[rows])
    in_turn = np.lexsort((classes, classes.groupby(classes).cumcount()))
    inputs, labels = loaded.test.take(rows[in_turn[:examples]])
    background, _ = loaded.test.take(rows[-_BACKGROUND_EXAMPLES:])
    networks = [saved_model(each).network for each in runs]
    values = [shapley.values(each, loaded, inputs, background, progress) for each in networks]
    explanation = Explanation(folder, tuple(runs), tuple(values), inputs, labels, names, loaded)
    explanation.save(folder)
    return explanation


def _twin_of(run: Run) -> dict[str, Any]:
    """The keywords with which `train` repeats `run` without noise, but at the same rates."""
    record, plan = run.record, run.plan
    left_out = {*_NOT_FOR_TWINS.split(), "local_epochs" if record["local_steps"] else "local_steps"}
    left_out |= {"batch_size", "local_epochs", "local_steps"} if plan.is_dp_sgd else set()
    options = {name: record.get(name) for name in {*_SETTINGS} - left_out}
    if code := sorted(options.keys() & {*record["own_code"]} - {"model"}):
        raise UsageError(
            f"{run.path} does not hold your own {' and '.join(code)}. Train it again with "
            "noise=0, and give that run with --against (against=)."
        )
    if "model" in record["own_code"]:
        options["model"] = lambda: _untrained(saved_model(run).model.layers[-1])
    off: dict[str, Any] = dict.fromkeys(_OF_NOISE) | {"per_client_noise": False, "trust": "central"}
    plan = dataclasses.replace(plan, noise_multiplier=0, **off)
    return options | {"plan": plan, "stop_after": record["rounds"]}


def _untrained(model: Any) -> Any:
    """A copy with the model's fixed weights, and new trainable ones."""
    copy = type(model).from_config(model.get_config())
    for new, old in zip(copy.non_trainable_weights, model.non_trainable_weights, strict=True):
        new.assign(old)
    return copy
