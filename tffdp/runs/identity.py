"""What makes two runs the same run: their data, settings and code, as run.json holds them."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import re
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tffdp import declarations
from tffdp.privacy.mechanisms import mechanism_of
from tffdp.privacy.plan import Plan
from tffdp.runs import first_release
from tffdp.runs.fingerprint import NotComparable, fingerprint, model_fingerprint
from tffdp.runs.run import FORMAT, Record
from tffdp.training.experiment import Experiment
from tffdp.training.settings import Settings

if TYPE_CHECKING:
    import keras

NOT_COMPARABLE = "not-comparable"
STEERED = "steered_by_callback"  # a key of run.json
_SHOWN_FROM_PLAN = (
    *("unit", "clients", "cohort", "noise_multiplier", "delta", "accountant", "sampler", "clip"),
    *("mechanism", "trust"),
)
DEFAULTS = {
    field.name: field.default
    for field in (*dataclasses.fields(Settings), *dataclasses.fields(Plan))
    if field.default is not dataclasses.MISSING
}


@dataclasses.dataclass(frozen=True)
class Identity:
    record: Record  # all of run.json but the results
    first_release_names: dict[str, str]  # of the user's functions and model, where they differ
    cautions: tuple[str, ...]  # one for each piece of code that cannot be compared

    @property
    def folder_name(self) -> str:
        record = self.record
        digest = _digest([record["experiment"], record["initial_weights"]])[:6]
        noise = record["schedule"] if record["mechanism"] == "independent" else record["mechanism"]
        if record["trust"] != "central":
            noise = record["trust"]
        name = f"{record['data']}-{'reactive' if record['react'] else noise}-{digest}"
        return as_folder_name(name if record["seed"] is None else f"{name}-seed{record['seed']}")

    def differences_from(self, stored: Record) -> list[str]:
        """Why a stored run is not this one. A callback only watches, so it may differ."""
        if stored.get(STEERED):
            return ["its callback changed what its other functions read"]
        ours = self.record | {"experiment": stored.get("experiment")}
        if first_release.wrote(stored):
            ours |= self.first_release_names
        return _differences(stored, ours | {"callback": stored.get("callback")})


def identify(experiment: Experiment) -> Identity:
    data, plan, settings = experiment.data, experiment.plan, experiment.settings
    plan_fields = json.loads(plan.to_json())
    values = {name: getattr(settings, name) for name in declarations.names(Settings)}
    values |= settings.rate_schedules
    del values["device"]  # a run may resume on another, and its record says which it used
    old_names: dict[str, str] = {}
    cautions: list[str] = []

    def name_of_code(setting: str, name: str, digest: Callable[[Any], str], code: object) -> str:
        try:
            return f"{name}-{digest(code)}"
        except NotComparable as error:
            cautions.append(
                f"Your {setting} cannot be compared with earlier or later versions of itself, so "
                f"this run is never reloaded or resumed: {error}"
            )
            return f"{name}-{NOT_COMPARABLE}-{secrets.token_hex(6)}"

    def name_of_keras(setting: str, value: object) -> object:
        if value is None or isinstance(value, str):
            return value
        name = getattr(value, "__name__", type(value).__name__)
        return name_of_code(setting, name, _keras_digest, value)

    initial_weights = None
    if not isinstance(settings.model, str):
        from tffdp.models.tasks.keras_functions import chosen_loss  # it loads Keras

        model, initial_weights, old_names["initial_weights"] = _built_model(experiment)
        old_names["model"] = f"custom-{_digest(architecture(model))}"
        values["model"] = name_of_code("model", "custom", model_digest, model)
        values["loss"] = chosen_loss(settings.loss, model, data)
    values["loss"] = name_of_keras("loss", values["loss"])
    if settings.metrics:
        values["metrics"] = [name_of_keras("metric", each) for each in settings.metrics]
    if not isinstance(settings.algorithm, str):
        name = settings.algorithm_name
        values["algorithm"] = name_of_code("algorithm", name, fingerprint, settings.algorithm)
    for setting, value in values.items():
        if callable(value):
            name = getattr(value, "__name__", type(value).__name__)
            values[setting] = name
            if setting != "callback":
                old_names[setting] = f"{name}-{_digest(value, first_release.shallow_form)}"
                values[setting] = name_of_code(setting, name, fingerprint, value)

    record = {
        "format": FORMAT,
        "data": data.name,
        **{name: plan_fields[name] for name in _SHOWN_FROM_PLAN},
        "schedule": plan.schedule_name,
        **values,
        "data_options": data.options,
        "data_fingerprint": data.fingerprint,
        "plan": plan_fields,
    }
    counted = _counted(record) | {"plan": _counted(plan_fields), "seed": None, "callback": None}
    record |= {"experiment": _digest(counted), "initial_weights": initial_weights}
    old_names = {name: old for name, old in old_names.items() if old != record[name]}
    return Identity(json.loads(json.dumps(record)), old_names, tuple(cautions))


def hooks_fingerprint(settings: Settings) -> str | None:
    """Of the user's functions that steer training, as they are now."""
    hooks = [
        v for name, v in vars(settings).items() if callable(v) and name not in ("model", "callback")
    ] + [settings.algorithm]
    try:
        return fingerprint(hooks)
    except NotComparable:  # then the run is never reloaded anyway
        return None


def source_digest(experiment: Experiment) -> str:
    """Of the files with the run's algorithm and mechanism, which a researcher may edit."""
    algorithm = experiment.settings.implementation
    classes = type(mechanism_of(experiment.plan)).__mro__
    ours = [each for each in classes if each.__module__ not in sys.stdlib_module_names]
    parts: list[Callable[..., Any]] = [algorithm.client_update, algorithm.server_update, *ours]
    files = [Path(inspect.getsourcefile(part) or "") for part in parts]
    return _digest([file.read_text("utf-8") for file in files if file.is_file()])


def is_code(recorded: object) -> bool:
    """Whether a setting in run.json names the user's code, which it does with a digest."""
    return isinstance(recorded, str) and bool(re.search(r"-[0-9a-f]{12,}$", recorded))


def as_folder_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text)


def _counted(values: Record) -> Record:
    """A newer setting counts only when it is used, so that adding one renames no folder."""
    return {
        name: value
        for name, value in values.items()
        if name in first_release.KEYS or name not in DEFAULTS or value != DEFAULTS[name]
    }


def _differences(there: Record, here: Record) -> list[str]:
    found = []
    for name, value in here.items():
        # A run that lacks a setting ran with its default.
        stored = there.get(name, None if name in first_release.KEYS else DEFAULTS.get(name))
        if isinstance(stored, dict) and isinstance(value, dict):
            if name == "data_options":  # it leaves out those that were not given
                value = dict.fromkeys(stored) | value
            found += _differences(stored, value)
        elif stored != value:
            found.append(f"{name} is {str(stored)[:60]} there and {str(value)[:60]} here")
    return list(dict.fromkeys(found))  # the plan repeats some settings


def _built_model(experiment: Experiment) -> tuple[keras.Model, str, str]:
    """The user's model, a digest of the weights that it comes with, and the first release's."""
    from tffdp.models import building  # only a user's own model needs TensorFlow here

    def digest(variables: list[keras.Variable]) -> str:
        return _digest([each.numpy() for each in variables], first_release.shallow_form)

    given, seed = experiment.settings.model, experiment.settings.seed
    model = building.as_keras_model(given, experiment.data, seed)
    if model is given or seed is not None:
        of_all = digest(model.weights)
        return model, of_all, of_all
    # With no seed, random weights differ at each call, and the checkpoint has those in use. Weights
    # that are the same in a second model were set by the user's function, and count.
    second = building.as_keras_model(given, experiment.data, None)
    pairs = zip(model.trainable_weights, second.trainable_weights, strict=True)
    fixed = [a for a, b in pairs if np.array_equal(a.numpy(), b.numpy()) and not _is_default(a)]
    frozen = model.non_trainable_weights
    return model, digest([*frozen, *fixed]), digest(frozen)


def _keras_digest(function: Any) -> str:
    """Of a loss or a metric, less its running totals and the number that Keras adds to its name."""
    if isinstance(function, type) or not hasattr(function, "get_config"):
        return fingerprint(function)
    attributes = {
        name: value
        for name, value in vars(function).items()
        if not (name.startswith("_") or type(value).__name__ == "Variable")
    }
    attributes |= {"name": re.sub(r"_\d+$", "", function.name), "fn": vars(function).get("fn")}
    private = [vars(function).get(name) for name in ("_fn", "_fn_kwargs", "_from_logits")]
    config = function.get_config() | {"name": None, "fn": None}
    return fingerprint([type(function), config, attributes, private])


def _is_default(variable: keras.Variable) -> bool:
    return bool(np.all(variable.numpy() == (1 if variable.name == "gamma" else 0)))


def model_digest(model: keras.Model) -> str:
    return model_fingerprint(model) or _digest(architecture(model))


def architecture(model: keras.Model) -> str:
    """The model's configuration, less the numbers that Keras appends to names and objects."""
    config = json.dumps(model.get_config(), default=lambda value: type(value).__name__)
    config = re.sub(r',? ?"shared_object_id": \d+', "", config)
    return type(model).__name__ + re.sub(r'_\d+"', '"', config)


def _digest(value: object, as_json: Callable[[Any], object] | None = None) -> str:
    text = json.dumps(value, sort_keys=True, default=as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
