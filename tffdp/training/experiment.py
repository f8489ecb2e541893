"""From what the caller asked for to an experiment: data, a plan and settings that go together."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from tffdp import declarations, tff_engine
from tffdp.algorithms import checks
from tffdp.data import DataOptions, FederatedData, load_with
from tffdp.errors import UsageError, one_of
from tffdp.privacy import calibration
from tffdp.privacy.mechanisms import distributed
from tffdp.privacy.plan import Plan, protects_clients
from tffdp.training.recipes import RECIPES
from tffdp.training.settings import PlanOptions, Settings

KEYWORDS = declarations.names(PlanOptions, Settings, DataOptions)
DEFAULT_EPSILON = 3.0
_DEFAULT_COHORT = 100  # with a fixed noise
_SHARE_OF_ROUNDS_LOST = 0.01  # to dropouts, by the default min_survivors
_IN_A_PLAIN_CALL = {"epsilon", "delta", "seed", "engine", "callback", "device", "metrics"}
_PLANNED_AT_EXAMPLE_LEVEL = ("batch_size", "local_epochs", "local_steps")


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `train`, each checked alone, before any recipe fills the gaps."""

    data: FederatedData
    plan: Plan | None
    options: PlanOptions
    settings: Settings

    @classmethod
    def of(cls, source: object, plan: Plan | None, keywords: Mapping[str, object]) -> "Request":
        """A bad value is reported before any data is loaded. None stands for "not given"."""
        named = {one_of("setting", name, KEYWORDS): value for name, value in keywords.items()}
        given = {name: value for name, value in named.items() if value is not None}
        options, settings = PlanOptions.of(given), Settings.of(given)
        if {"local_epochs", "local_steps"} <= settings.given:
            raise UsageError("Give local_epochs or local_steps, not both.")
        if plan is not None:
            if not isinstance(plan, Plan):
                raise UsageError(f"plan must come from tffdp.calibrate or tffdp.Plan: {plan!r}.")
            options = options.with_defaults(unit=plan.unit)
        if isinstance(options.epsilon, Mapping) and not options.per_client_noise:
            raise UsageError(calibration.BUDGETS_NEED_NOISE_BY_CLIENT)

        for_data = declarations.picked(DataOptions, given | {"unit": options.unit})
        if not isinstance(source, FederatedData):
            source = load_with(source, DataOptions(**for_data))
        elif misplaced := [name for name in for_data if name != "unit"]:
            raise UsageError(
                f"The data is already loaded: give {', '.join(misplaced)} to tffdp.load."
            )
        data = source.pooled() if settings.traits.pools_clients else source
        return cls(data._for_unit(options.unit), plan, options, settings)

    @property
    def is_plain(self) -> bool:
        """Whether the caller left all of the training to the kit."""
        given = self.options.given | self.settings.given
        is_at_client_level = self.options.unit == "client"
        return self.plan is None and is_at_client_level and given - {"unit"} <= _IN_A_PLAIN_CALL

    def assuming(self, **defaults: str) -> "Request":
        """This request with these settings, unless it gives them itself."""
        settings = self.settings.with_defaults(**defaults)
        settings = dataclasses.replace(settings, given=settings.given.union(defaults))
        return dataclasses.replace(self, settings=settings)


@dataclasses.dataclass(frozen=True)
class Experiment:
    data: FederatedData
    plan: Plan
    settings: Settings
    notices: tuple[str, ...] = ()  # of what was chosen for the caller


def resolve(request: Request) -> Experiment:
    """Applies the recipe, makes the plan, and refuses what does not go together."""
    data, notices = request.data, []
    if request.is_plain and data.task != "classification":
        request = request.assuming(recipe="best")
        notices.append("Using the recipe best: the thesis recipe was made for classification.")
    elif request.is_plain and _has_too_few_clients_for_thesis(request):
        request = request.assuming(recipe="best")
        notices.append(
            f"Using the recipe best: with {len(data.train):,} clients, noise would drown the "
            "thesis recipe. To use that all the same, give recipe='thesis' (--recipe thesis)."
        )
    recipe = RECIPES[request.settings.recipe]
    options, settings = recipe.before_plan(data, request.options, request.settings)
    settings = _with_optimizer_defaults(settings.with_defaults(**settings.traits.defaults))
    if request.plan is None:
        plan = _new_plan(data, options, settings)
        is_cohort_free = options.cohort is options.noise_ratio is options.noise is None
        if is_cohort_free and protects_clients(plan):
            notices.append(calibration.cohort_notice(plan))
    else:
        plan = _given_plan(request.plan, request)
        if plan.trust == "distributed":
            plan = distributed.fitted_to(plan, _weights_of_model(data, settings))
    settings = recipe.after_plan(data, plan, settings).with_rate_schedules(plan.rounds)
    if plan.batch_size is not None:
        settings = dataclasses.replace(settings, batch_size=plan.batch_size)

    checks.check(plan, settings, settings.last_round(plan)[0])
    _check_privacy(data, plan, settings)
    if settings.engine == "tff":
        tff_engine.check_supported(plan, settings, data.task, settings.device)
    return Experiment(data, plan, settings, tuple(notices))


def _has_too_few_clients_for_thesis(request: Request) -> bool:
    """Whether even a cohort of everyone has more noise for each client than the thesis had."""
    options = request.options
    draft = calibration.draft_plan(
        len(request.data.train), rounds=options.rounds, delta=options.delta
    )
    assert not isinstance(options.epsilon, Mapping)
    ratio = calibration.least_noise_ratio(draft, options.epsilon or DEFAULT_EPSILON)
    return ratio > calibration.DEFAULT_NOISE_RATIO


def _with_optimizer_defaults(settings: Settings) -> Settings:
    if "server_momentum" in settings.given:
        settings = settings.with_defaults(server_optimizer="momentum")
    if settings.server_optimizer == "sgd":
        settings = settings.with_defaults(server_momentum=0.0)
        if settings.server_momentum:
            raise UsageError(
                "Server optimizer sgd has no momentum. Use momentum, or leave server_momentum out."
            )
    if settings.server_optimizer == "adam":  # its steps are about server_lr in every weight
        settings = settings.with_defaults(server_lr=0.01)
    return settings


def _new_plan(data: FederatedData, options: PlanOptions, settings: Settings) -> Plan:
    is_pooled = settings.traits.pools_clients and options.unit == "client"
    if is_pooled and options.epsilon is None:
        options = options.with_defaults(noise=0, clip="none")
    if options.noise is not None and options.epsilon is not None:
        raise UsageError(
            "Give epsilon (to find the noise) or noise, not both. To stop a run of fixed noise at "
            "a budget, use max_epsilon."
        )
    shared = [field.name for field in dataclasses.fields(Plan) if hasattr(options, field.name)]
    fields = {name: getattr(options, name) for name in shared if name != "count_noise"}
    if options.unit != "client":
        fields |= {name: getattr(settings, name) for name in _PLANNED_AT_EXAMPLE_LEVEL}
    if options.trust == "distributed":
        weights = _weights_of_model(data, settings)
        if weights > distributed.padded(options.dimension or weights):
            raise UsageError(f"The model has {weights:,} weights, more than dimension.")
        fields["dimension"] = options.dimension or weights

    plan = _with_noise(data, options, settings, fields)
    dropout = settings.client_dropout
    if plan.trust == "distributed" and dropout and plan.min_survivors is None:
        cohort = plan.cohort_sizes[0]
        usual = max(int(stats.binom.ppf(_SHARE_OF_ROUNDS_LOST, cohort, 1 - dropout)), 1)
        options = dataclasses.replace(options, cohort=cohort, noise_ratio=None)
        plan = _with_noise(
            data, options, settings, fields | {"cohort": cohort, "min_survivors": usual}
        )
    if options.count_noise is None:
        return plan
    return dataclasses.replace(plan, count_noise=options.count_noise)


def _with_noise(
    data: FederatedData, options: PlanOptions, settings: Settings, fields: dict[str, Any]
) -> Plan:
    """The plan of these fields, with the noise that was given or that spends the budget."""
    if options.noise is None:
        return calibration.spend(
            calibration.draft_plan(data.train, **fields),
            options.epsilon or DEFAULT_EPSILON,
            options.noise_ratio,
            has_cohort=options.cohort is not None,
            most_updates=RECIPES[settings.recipe].most_updates(data, settings),
        )
    if options.noise_ratio is not None:
        if options.cohort is not None:
            raise UsageError("Give a cohort or a noise ratio, not both.")
        fields = fields | {"cohort": round(options.noise / options.noise_ratio)}
    elif options.cohort is None and options.unit == "client":
        fields = fields | {"cohort": min(_DEFAULT_COHORT, len(data.train))}
    return calibration.draft_plan(data.train, noise_multiplier=options.noise, **fields)


def _weights_of_model(data: FederatedData, settings: Settings) -> int:
    """How many are trained. The cost of rounding them is part of ε under distributed trust."""
    from tffdp.models import building  # it takes seconds to load, and no other plan needs it

    model = building.build(settings.model, data, settings.seed)
    return sum(math.prod(variable.shape) for variable in model.trainable_variables)


def _given_plan(plan: Plan, request: Request) -> Plan:
    data = request.data
    given = {name: getattr(request.options, name) for name in sorted(request.options.given)}
    if plan.unit != "client":
        planned = request.settings.given.intersection(_PLANNED_AT_EXAMPLE_LEVEL)
        given |= {name: getattr(request.settings, name) for name in planned}
    # These two may change a plan, since ε does not depend on them.
    clipping = {name: given.pop(name) for name in ("clip", "count_noise") if name in given}
    for name, value in given.items():
        if not np.array_equal(value, np.array(getattr(plan, name, None))):
            raise UsageError(f"The plan already fixes {name}. Leave it out, or make another plan.")
    if plan.clients != len(data.train):
        raise UsageError(
            f"The plan is for {plan.clients:,} clients, but {data.name} has {len(data.train):,} "
            "training clients. Calibrate on this data."
        )
    of_data = calibration.public_fields(data.train, plan)
    if "client_sizes" in of_data and np.not_equal(of_data["client_sizes"], plan.client_sizes).any():
        raise UsageError("The plan's client sizes are not this data's. Calibrate on this data.")
    if not set(of_data.get("overlaps") or ()) <= set(plan.overlaps or ()):
        raise UsageError(
            "This data has persons who are with several clients, and the plan does not charge "
            "them for all. Calibrate on this data."
        )
    if plan.client_ids and plan.client_ids != of_data["client_ids"]:
        raise UsageError("The plan's client ids are not this data's. Calibrate on this data.")
    if plan.per_client_noise and not plan.client_ids:  # or the statement would list their places
        plan = dataclasses.replace(plan, client_ids=of_data["client_ids"])
    return dataclasses.replace(plan, **clipping) if clipping else plan


def _check_privacy(data: FederatedData, plan: Plan, settings: Settings) -> None:
    if settings.class_weight and plan.unit == "person":
        raise UsageError("class_weight is not for unit person: a person has no one class.")
    if settings.weighting == "size" and plan.unit == "client" and plan.clip != "none":
        raise UsageError(
            "Weighting by size would let a large client pass the clip. At client level it needs "
            "noise 0 and clip none."
        )
    rows = data.train.rows
    if plan.unit == "example" and plan.noise_multiplier and len(np.unique(rows)) < len(rows):
        raise UsageError(
            "This data repeats examples, which voids an example-level guarantee. Load it with "
            "fewer clients or examples_per_client."
        )
    if settings.react:
        if plan.trust != "central":
            raise UsageError(f"Trust {plan.trust} does not cover react. Leave react out.")
        is_covered = (plan.unit, plan.accountant, plan.mechanism) == (
            "client",
            "rdp",
            "independent",
        )
        if not (is_covered and plan.sampler in ("poisson", "fixed") and plan.epsilon() < np.inf):
            raise UsageError(
                "react needs a Rényi filter, which covers only private client-level plans with "
                "accountant rdp, independent noise and sampled cohorts."
            )
        _check_steering("react", data, plan)
    if settings.patience:
        _check_steering("patience", data, plan)


def _check_steering(name: str, data: FederatedData, plan: Plan) -> None:
    """A setting that steers the run by validation scores needs some that no guarantee covers."""
    if not len(data.validation.rows):
        raise UsageError(f"{name} needs validation data. Set val_fraction above 0.")
    if protects_clients(plan) and set(data.validation.ids) & set(data.train.ids):
        raise UsageError(
            f"{name} would steer the run by un-noised rows of the protected clients, since with "
            "under 50 clients validation holds out rows of each. Use a schedule or stop_after."
        )
