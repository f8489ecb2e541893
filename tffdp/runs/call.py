"""The call that made a run, as run.json holds it: the keywords that were given, and a command."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

from tffdp import declarations
from tffdp.data import DataOptions, is_named
from tffdp.data.loading import FIRST_SPLIT_CONDITION
from tffdp.privacy.plan import Plan
from tffdp.runs.run import Record
from tffdp.training.experiment import Experiment, Request
from tffdp.training.settings import PlanOptions, Settings

Keywords = dict[str, Any]  # of `train`

_IN_MEMORY = ("dataframe", "arrays", "client-data")
_OFF_BY_DEFAULT = ("split_seed", "participation_seed", "per_client_noise")


def describe(request: Request, experiment: Experiment) -> Record:
    """The keys `given` and `command`. In `given`, None stands for code of the user's own."""
    planned = json.loads(experiment.plan.to_json())  # a function is a list of values here
    given: Keywords = {"recipe": experiment.settings.recipe}
    for name in sorted(request.options.given):
        given[name] = _as_json(planned.get(name, getattr(request.options, name)))
    for name in sorted(request.settings.given - {"callback", "device"}):  # they change no result
        given[name] = _as_json(getattr(request.settings, name))
    if given.get("unit") == "client":
        del given["unit"]
    command = _command(experiment, keywords_of(given), has_plan=request.plan is not None)
    return {"given": given | {"plan": True} if request.plan else given, "command": command}


def keywords_of(given: Record) -> Keywords:
    """What `describe` put under `given`, as it was given."""
    return {
        name: dict(value["items"]) if isinstance(value, dict) else value
        for name, value in given.items()
    }


def plan_keywords(plan: Plan) -> Keywords:
    """The keywords from which `train` makes this plan. None can say each client's own noise."""
    fields = json.loads(plan.to_json())
    keywords = declarations.picked(PlanOptions, fields) | {"noise": plan.noise_multiplier}
    if plan.batch_size is not None:
        keywords["batch_size"] = plan.batch_size
        keywords |= _local_work(plan)
    return {name: value for name, value in keywords.items() if value is not None}


def _local_work(plan: Plan) -> Keywords:
    if isinstance(plan.local_steps, tuple) and isinstance(plan.client_sizes, tuple):
        pairs = zip(plan.local_steps, plan.client_sizes, strict=True)
        epochs, *others = {steps / math.ceil(size / plan.batch_size) for steps, size in pairs}
        if not others and epochs.is_integer():
            return {"local_epochs": int(epochs)}
    return {"local_steps": plan.local_steps}


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):  # JSON would turn its keys into text
        value = {"items": list(value.items())}
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


def _command(experiment: Experiment, given: Keywords, *, has_plan: bool) -> str:
    """In flags where they can say it all, and otherwise with `like`. It names no folder."""
    data, plan = experiment.data, experiment.plan
    code = [name for name, value in given.items() if value is None]
    if code or data.name in _IN_MEMORY or data.options.get("test") in _IN_MEMORY:
        wanted = ["test"] * ("test" in data.options) + code
        if not is_named(data.name):
            wanted.insert(0, "data")
        return f"tffdp.train(like=RUN, {', '.join(f'{name}=...' for name in wanted)})"

    options = dict(data.options)
    is_pooled_by_hand = options.pop("pooled", False) != (
        experiment.settings.traits.pools_clients
    )
    has_other_split = options.pop("unit", plan.unit) != plan.unit
    has_other_split |= is_pooled_by_hand or FIRST_SPLIT_CONDITION in data.conditions
    keywords = (plan_keywords(plan) if has_plan else {}) | given
    is_sayable = not (has_other_split or (has_plan and plan.per_client_noise))
    flags = _flags(keywords | options) if is_sayable else None
    if flags is None:
        flags = ["--like", "RUN"]
        if "test" in options:
            flags += ["--test", str(options["test"])]
    return shlex.join(["tffdp", "train", "--data", data.name, *flags])


def _flags(keywords: Keywords) -> list[str] | None:
    """None if some value cannot be written as a flag."""
    declared = declarations.declarations(PlanOptions, Settings, DataOptions)
    parsers = {field.name: declaration.parse for field, declaration in declared}
    flags = []
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        if name in _OFF_BY_DEFAULT and not value:
            continue
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if not isinstance(value, str | int | float):
            parse = parsers.get(name)
            if parse in (None, int) or parse(text) != value:
                return None
        flags += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
    return flags
