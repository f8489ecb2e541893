"""The keywords of `train` that neither the data, the plan nor a round declares.

The defaults are those of the recipe `thesis` at client level. `best` replaces most of them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tffdp.algorithms.settings import RoundSettings
from tffdp.declarations import (
    Overridable,
    choice,
    function_of,
    positive,
    setting,
    share,
    switch,
    whole,
)
from tffdp.errors import UsageError, one_of, real_number
from tffdp.models import AnyModel
from tffdp.privacy import per_client
from tffdp.privacy.plan import MOST_ROUNDS, PrivacyOptions
from tffdp.training import reacting

RECIPES = ("best", "thesis")
_count = whole(most=10**7)


def _name_or_code(name: str, value: object) -> object:
    """The rest is checked when the model is built, which takes Keras."""
    if not (isinstance(value, str) or callable(value)):
        raise UsageError(f"{name} takes a name, a Keras object or a function, not {value!r}.")
    return value.strip() if isinstance(value, str) else value


def _model(name: str, value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else _name_or_code(name, value)


def _metrics(name: str, value: object) -> object:
    several = value if isinstance(value, list | tuple) else [value]
    return [_name_or_code(name, each) for each in several] or None


def _class_weight(name: str, value: object) -> object:
    if not isinstance(value, Mapping):
        raise UsageError(
            f"{name} must be a dict of constants, such as {{0: 1, 1: 5}}, not {value!r}. Weights "
            "that were worked out from the labels would not be covered by ε."
        )
    return {str(k): real_number(f"{name} of {k}", w, zero=True) for k, w in value.items()} or None


def _weights_by_name(text: str) -> dict[str, float]:
    pairs = (pair.rsplit("=", 1) for pair in text.split(","))
    return {name.strip(): float(weight) for name, weight in pairs}


def _rule(name: str, value: object) -> object:
    return (
        one_of(name, value, reacting.RULES)
        if isinstance(value, str)
        else function_of(3)(name, value)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(PrivacyOptions, Overridable):
    """What `train` makes a plan from, if it is given none."""

    epsilon: per_client.Budget | None = setting(
        "The budget, to which the noise is calibrated (default for train: 3). With "
        "per_client_noise it may be a dict by client, such as {'north': 1, 'south': 3}.",
        per_client.checked_budget,
        parse=per_client.parse_budget,
        common=True,
    )
    noise: float | None = setting(
        "A fixed noise multiplier, instead of a budget. 0 is not private.", positive(zero=True)
    )
    rounds: int = setting(
        "The length of the plan.", whole(most=MOST_ROUNDS), default=100, common=True
    )
    cohort: int | Sequence[int] | Callable[[int, int], int] | None = setting(
        "The clients in a round, on average (default: chosen for the population).",
        parse=int,
        common=True,
    )
    noise_ratio: float | None = setting(
        "The noise multiplier over the cohort. With a budget, it finds the smallest cohort.",
        positive(),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Overridable):
    """What is trained, when the run ends, and what it logs."""

    recipe: str = setting(
        "What fills in the settings that you leave out: best (the default) or thesis.",
        choice(RECIPES),
        default="best",
        common=True,
    )
    model: AnyModel = setting(
        "A name such as mlp, linear or cnn. In Python, also a Keras 3 model or a function that "
        "returns one (default: the recipe's).",
        _model,
        default="thesis",
        parse=str,
        common=True,
    )
    loss: str | Callable | None = setting(
        "A Keras loss, by name or in Python as an object or function (default: the one that your "
        "model was compiled with, or else cross-entropy or squared error).",
        _name_or_code,
        parse=str,
    )
    metrics: Sequence[str | Callable] | None = setting(
        "Keras metrics to log beside the usual ones, such as precision,recall.",
        _metrics,
        parse=lambda text: text.split(","),
    )
    class_weight: Mapping[Any, float] | None = setting(
        "A constant weight for some classes, by name or number, such as ill=5.",
        _class_weight,
        parse=_weights_by_name,
    )
    device: str = setting(
        "cpu, gpu or auto (the default).", choice(("auto", "cpu", "gpu")), default="auto"
    )
    engine: str = setting(
        "fast, or tff for TensorFlow Federated (default fast).",
        choice(("fast", "tff")),
        default="fast",
        common=True,
    )
    seed: int | None = setting(
        "Makes the run repeatable. Whoever knows it can remove the noise.",
        whole(least=0),
        common=True,
    )
    react: str | reacting.Rule | None = setting(
        "Chooses each round's noise during the run, within the budget: plateau. In Python, also "
        "your function of (log, weights, the noise that would spend the rest evenly).",
        _rule,
        parse=str,
    )
    max_epsilon: float | None = setting("Stop before the round that would pass this ε.", positive())
    stop_after: int | None = setting("End a longer plan at this round.", _count)
    patience: int | None = setting("Stop after so many validations without a better loss.", _count)
    average_last: float = setting(
        "The model is the mean of this last share of the rounds' weights.", share, default=0.0
    )
    eval_every: int = setting("The rounds between validations (default 5).", _count, default=5)
    log_test: bool = setting("Log test scores at each validation.", switch, default=False)
    callback: Callable[[int, Any], dict[str, float] | None] | None = setting(
        "Your function of (round, Keras model). A dict that it returns adds columns to the log, "
        "and model.stop_training = True ends the run.",
        function_of(2),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(RoundSettings, RunSettings, PlanOptions):
    """All the keywords of `train` but the data's. Once there is a plan, read its fields there."""
