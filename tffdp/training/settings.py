"""The keywords of `train` that are not the data's. Each is declared here, and nowhere else.

The defaults are those of the thesis recipe at client level.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Union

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
from tffdp.errors import UsageError, whole_number
from tffdp.privacy.display import format_epsilon
from tffdp.privacy.mechanisms import per_client
from tffdp.privacy.plan import MOST_ROUNDS, Plan, PrivacyOptions
from tffdp.training import reacting
from tffdp.training import setting_checks as checks
from tffdp.training.recipes import RECIPES

if TYPE_CHECKING:
    import keras

AnyModel = Union[str, "keras.Model", Callable[[], "keras.Model"]]

_count = whole(most=10**7)
_at_least_zero = positive(zero=True)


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
        "A fixed noise multiplier, instead of a budget. 0 is not private.", _at_least_zero
    )
    rounds: int = setting(
        "The length of the plan (default for train: the recipe's).",
        whole(most=MOST_ROUNDS),
        default=100,
        common=True,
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
        f"A bundle of defaults: {' or '.join(RECIPES)}. Default: thesis, a published recipe for "
        "thousands of clients. If you give only data and a budget, few clients get best.",
        choice(RECIPES),
        default="thesis",
        common=True,
    )
    model: AnyModel = setting(
        "A name such as mlp, linear or cnn. In Python, also a Keras 3 model or a function that "
        "returns one (default: the recipe's).",
        checks.model,
        default="thesis",
        parse=str,
        common=True,
    )
    loss: str | Callable | None = setting(
        "A Keras loss, by name or in Python as an object or function (default: the one that your "
        "model was compiled with, or else cross-entropy or squared error).",
        checks.loss,
        parse=str,
    )
    metrics: Sequence[str | Callable] | None = setting(
        "Keras metrics to log beside the usual ones, such as precision,recall.",
        checks.metrics,
        parse=lambda text: [name.strip() for name in text.split(",")],
    )
    class_weight: Mapping[int | str, float] | None = setting(
        "A constant weight for some classes, by name or number, such as ill=5. At example level "
        "the weights are divided by their maximum, and applied after clipping.",
        checks.class_weight,
        parse=checks.weights_by_name,
    )
    device: str = setting(
        "cpu, gpu or auto (the default), which takes a GPU if the run gains by one.",
        choice(("auto", "cpu", "gpu")),
        default="auto",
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
        checks.rule,
        parse=str,
    )
    max_epsilon: float | None = setting(
        "Stop before the round that would pass this ε.", _at_least_zero
    )
    stop_after: int | None = setting("End a longer plan at this round.", _count)
    patience: int | None = setting(
        "Stop after this many validations without a better loss.", _count
    )
    average_last: float = setting(
        "The model is the mean of this last share of the rounds' weights (default 0).",
        share,
        default=0.0,
    )
    eval_every: int = setting("The rounds between validations (default 5).", _count, default=5)
    log_test: bool = setting("Log test scores at each validation.", switch, default=False)
    callback: Callable[[int, keras.Model], dict[str, float] | None] | None = setting(
        "Your function of (round, model). A dict that it returns adds columns to the log.",
        function_of(2),
    )

    def last_round(self, plan: Plan) -> tuple[int, str]:
        """Where the run ends, as fixed before it starts, and why there."""
        ends = [(plan.rounds, "completed")]
        if self.stop_after is not None:
            last = whole_number("stop_after", self.stop_after, most=plan.rounds)
            ends.append((last, "stop_after"))
        if self.max_epsilon is not None:
            if plan.epsilon(1) > self.max_epsilon:
                raise UsageError(
                    f"The first round alone costs ε = {format_epsilon(plan.epsilon(1))}, more than "
                    f"max_epsilon {self.max_epsilon:g}. Raise the noise or the budget, or shrink "
                    "the cohort."
                )
            ends.append((plan.rounds_within(self.max_epsilon), "max_epsilon"))
        return min(ends, key=lambda end: end[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(RoundSettings, RunSettings):
    """All the settings of a run that are not in its plan."""
