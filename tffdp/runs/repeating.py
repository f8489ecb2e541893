"""`train(like=RUN)`: the call that made a run, with some of its settings changed.

Only what the first caller gave is given again. What a recipe or a calibration chose is chosen
anew, so that the noise and the learning rates follow a changed budget.
"""

import math
import sys
import warnings
from collections.abc import Collection, Mapping

from tffdp import declarations
from tffdp.algorithms import ALGORITHMS
from tffdp.data import DataOptions, FederatedData, is_named
from tffdp.errors import UsageError, one_of
from tffdp.privacy.display import format_epsilon
from tffdp.privacy.plan import Plan
from tffdp.runs import call, first_release, own_data
from tffdp.runs.call import Keywords
from tffdp.runs.run import Run
from tffdp.training import reacting
from tffdp.training.experiment import KEYWORDS, Request, resolve
from tffdp.training.settings import PlanOptions, Settings

_CLIPPING = {"clip", "count_noise"}  # these may change a plan, since ε does not depend on them
_LOCAL_WORK = ("batch_size", "local_epochs", "local_steps")  # in the plan, but not at client level
_OLD_SETTINGS = [
    name
    for name in declarations.names(Settings)
    if name in {*first_release.KEYS, "react"} and name != "callback"
]
# A changed setting takes the place of these, which would contradict it.
_REPLACES = {
    "epsilon": ("noise",),
    "noise": ("epsilon", "noise_ratio"),
    "cohort": ("noise_ratio",),
    "noise_ratio": ("cohort",),
    "unit": ("cohort", "noise_ratio", "sampler", "clip", "count_noise"),
    "trust": ("sampler", "noise_ratio", "bits", "min_survivors", "dimension"),
    "mechanism": ("sampler", "bands"),
    "clip": ("count_noise",),
    "algorithm": tuple(name for each in ALGORITHMS.values() for name in each.traits.own_settings),
    "local_epochs": ("local_steps",),
    "local_steps": ("local_epochs",),
    "server_optimizer": ("server_momentum",),
    "folds": ("val_fraction",),
    "val_fraction": ("folds", "fold"),
    "test": ("test_fraction",),
    "test_fraction": ("test",),
}
# What `load` fills in for one source, and may not suit another.
_FILLED_IN = {"test_fraction": 0.2, "partition": "iid", "standardize": False}


def arguments(
    run: Run, source: object, plan: Plan | None, changes: Mapping[str, object]
) -> tuple[FederatedData, Plan | None, Keywords]:
    """The data, plan and keywords for `train`. A change to None takes the run's setting away."""
    given = _checked(run, changes)
    changed = {
        name: value
        for name, value in given.items()
        if not (isinstance(value, str) and value == run.record.get(name))
    }
    data, is_same_data = _data(run, source, changed)
    if run.record.get("given"):
        keywords = call.keywords_of(run.record["given"])
    else:
        keywords = _inferred(run, data if is_same_data else _own_data(run, source, changed) or data)

    had_plan = keywords.pop("plan", False)
    if plan is not None:
        keywords = _without(keywords, _planned(run.plan))
    elif had_plan and is_same_data and not changed.keys() & (_planned(run.plan) - _CLIPPING):
        plan, keywords = _under_plan(run.plan, keywords)
    elif had_plan:
        keywords = _without(keywords, _planned(run.plan)) | _at_equal_epsilon(run, changed)
    if plan is None and "noise" in changed and is_same_data:
        keywords["cohort"] = run.plan.cohort  # which may have been chosen for the budget
    if keywords.get("clip") == "none" and (changed.get("epsilon") or changed.get("noise")):
        del keywords["clip"]
    if keywords.get("clip") == "adaptive" and "trust" in changed:
        del keywords["clip"]

    keywords |= _with_what_they_replace(changed) | given
    if not isinstance(source, FederatedData):  # otherwise `train` says that it is too late for them
        keywords = _without(keywords, set(declarations.names(DataOptions)) - {"unit"})
    return data, plan, keywords


def _checked(run: Run, changes: Mapping[str, object]) -> Keywords:
    """Bad values and missing code are reported before any data is loaded."""
    changed = {one_of("setting", name, KEYWORDS): value for name, value in changes.items()}
    PlanOptions.of(changed)
    Settings.of(changed)
    if missing := [name for name in _code_of(run) if name not in changed]:
        raise UsageError(
            f"{run.path} was trained with code of your own, which it does not hold. Give it in "
            f"Python: tffdp.train(like=..., {', '.join(f'{name}=...' for name in missing)})."
        )
    if run.record.get("callback") and "callback" not in changed:
        warnings.warn(f"{run.path} does not hold its callback, which is left out.", stacklevel=4)
    # Without its budget, a run would get the default one.
    return _without(changed, [name for name in ("epsilon", "noise") if changed.get(name) is None])


def _code_of(run: Run) -> list[str]:
    """The settings that were the user's own code."""
    record = run.record
    if record.get("given"):
        return [name for name, value in record["given"].items() if value is None]
    code = [name for name in ("transform_update", "server_step") if record[name]]
    if record["model"].startswith("custom-"):
        code.append("model")
    if record["react"] and record["react"] not in reacting.RULES:
        code.append("react")
    return code


def _data(run: Run, source: object, changed: Keywords) -> tuple[FederatedData, bool]:
    """The data to train on, and whether it is the run's own."""
    name, options = run.record["data"], run.record["data_options"]
    changes = declarations.picked(DataOptions, _with_what_they_replace(changed))
    should_be_same = changed.keys() & changes.keys() <= {"test"} & options.keys()
    if is_named(name) and source is not None and not _names(source, name):
        changes = {n: None for n, value in _FILLED_IN.items() if options.get(n) == value} | changes
    loaded = own_data.loaded_like(run, source, changes)
    same = own_data.as_trained(run, loaded) if should_be_same else None
    if should_be_same and same is None and loaded.name == name:
        warnings.warn(
            f"This {name} is not the data that {run.path} was trained on: the examples or their "
            "split differ.",
            stacklevel=4,
        )
    data = same or loaded
    return data.pooled() if _was_pooled_by_hand(run) else data, same is not None


def _names(source: object, name: str) -> bool:
    return isinstance(source, str) and source == name


def _was_pooled_by_hand(run: Run) -> bool:
    algorithm = ALGORITHMS.get(run.record["algorithm"])
    is_pooled = run.record["data_options"].get("pooled", False)
    return is_pooled and not (algorithm and algorithm.traits.pools_clients)


def _own_data(run: Run, source: object, changed: Keywords) -> FederatedData | None:
    if is_named(run.record["data"]):
        source = None
    try:
        return own_data.data_of(run, source, changed.get("test"))
    except UsageError:
        return None


def _inferred(run: Run, data: FederatedData) -> Keywords:
    """For an older folder, which does not say what was given: all that its recipe would not set."""
    record, code, stored_plan = run.record, _code_of(run), run.plan
    stored = {name: record[name] for name in _OLD_SETTINGS if name not in code}
    stand_ins = dict.fromkeys(code, lambda: None)  # a recipe asks only whether there is code

    def gives_the_run(keywords: Keywords) -> bool:
        try:
            request = Request.of(data, *_under_plan(stored_plan, keywords | stand_ins))
            settings = resolve(request).settings
        except UsageError:
            return False
        return all(getattr(settings, name) == value for name, value in stored.items())

    keywords = _without(stored, {"local_epochs", "local_steps"})
    if not gives_the_run(keywords):
        work = "local_steps" if stored["local_steps"] else "local_epochs"
        keywords[work] = stored[work]
    for name in [name for name in keywords if name != "recipe"]:
        if keywords[name] is None or gives_the_run(_without(keywords, {name})):
            del keywords[name]
    return keywords | {"plan": True}


def _planned(plan: Plan) -> set[str]:
    """The keywords that a plan stands in for."""
    return {*declarations.names(PlanOptions), *(_LOCAL_WORK if plan.batch_size else ())}


def _under_plan(plan: Plan, keywords: Keywords) -> tuple[Plan | None, Keywords]:
    if plan.batch_size and "local_epochs" in keywords:  # `train` takes no such plan beside it
        return None, call.plan_keywords(plan) | keywords
    return plan, keywords


def _at_equal_epsilon(run: Run, changed: Keywords) -> Keywords:
    """A plan does not say whether its noise or its ε was chosen, and keeping ε is the safer."""
    keywords = _without(call.plan_keywords(run.plan), {"dimension"})  # which follows the model
    epsilon = run.plan.epsilon()
    if epsilon == math.inf or changed.keys() & {"epsilon", "noise"}:
        return keywords
    if run.plan.per_client_noise:
        raise UsageError(
            f"This change needs a new plan, and the clients of {run.path} may each have had a "
            "budget of their own. Give epsilon too."
        )
    print(f"Calibrating to the ε of {run.path}, {format_epsilon(epsilon)}.", file=sys.stderr)
    return _without(keywords, {"noise"}) | {"epsilon": epsilon}


def _with_what_they_replace(changed: Keywords) -> Keywords:
    given = (name for name, value in changed.items() if value is not None)
    return {other: None for name in given for other in _REPLACES.get(name, ())} | changed


def _without(keywords: Keywords, names: Collection[str]) -> Keywords:
    return {name: value for name, value in keywords.items() if name not in names}
