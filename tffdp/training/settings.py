"""The keywords of `train` that are not the data's. Each is declared here, and nowhere else.

The defaults are those of the thesis recipe at client level.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Union

from tffdp.algorithms import ALGORITHMS, Algorithm, own
from tffdp.declarations import Overridable, choice, positive, setting, switch, whole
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
Weights = own.Weights

_count = whole(most=10**7)
_at_least_zero = positive(zero=True)
_below_one = positive(zero=True, below=1)
_BY_ROUND = "In Python, also a list, or a function of the round, counted from 0."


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
class ClientSettings(Overridable):
    """What a client's local training reads."""

    batch_size: int = setting("The examples in a local step (default 32).", _count, default=32)
    local_epochs: int = setting(
        "A client's passes over its data in a round (default 1).", _count, default=1
    )
    local_steps: int | None = setting("A client's steps in a round, instead of epochs.", _count)
    client_lr: float = setting(
        f"The clients' learning rate (default 0.01). {_BY_ROUND}",
        checks.learning_rate,
        default=0.01,
    )
    client_momentum: float = setting(
        "The clients' momentum, which restarts in each round (default 0).", _below_one, default=0.0
    )
    weight_decay: float = setting(
        "This times the weights is added to each gradient (default 0).", _at_least_zero, default=0.0
    )
    prox_mu: float = setting(
        "FedProx's pull toward the global weights (default 0.01).", _at_least_zero, default=0.0
    )
    effective_steps: float | None = setting("FedNova's common number of steps.", _at_least_zero)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerSettings(Overridable):
    """How updates are combined and applied."""

    transform_update: Callable[[Weights], Weights] | None = setting(
        "Your function of each client's update. The clip comes after it.", checks.function_of(1)
    )
    weighting: str = setting(
        "Of the clients' updates: uniform or size (default uniform).",
        choice(("uniform", "size")),
        default="uniform",
    )
    server_optimizer: str = setting(
        "sgd, momentum or adam (default momentum).",
        choice(("sgd", "momentum", "adam")),
        default="momentum",
    )
    server_lr: float = setting(
        f"The server's learning rate (default 1; 0.01 for adam). {_BY_ROUND}",
        checks.learning_rate,
        default=1.0,
    )
    server_momentum: float = setting(
        "The server's momentum, or Adam's first decay (default 0.9).", _below_one, default=0.9
    )
    server_decay: float = setting(
        "The share by which the server's rate falls, linearly, over the plan (default 0).",
        checks.share,
        default=0.0,
    )
    server_step: Callable[[Weights, Weights, int], Weights] | None = setting(
        "Your function of (weights, mean update, round), in place of the server's optimizer.",
        checks.function_of(3),
    )
    diagnostics: bool = setting(
        "Log figures of the raw updates, which are not private.", switch, default=False
    )

    def server_rate(self, plan: Plan, round_: int) -> float:
        return self.server_lr * (1 - self.server_decay * round_ / plan.rounds)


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
    algorithm: str | own.Algorithm = setting(
        f"One of {', '.join(ALGORITHMS)} (default fedavg). In Python, also a tffdp.Algorithm.",
        checks.algorithm,
        default="fedavg",
        parse=str,
    )
    client_dropout: float = setting(
        "The probability that a chosen client fails to report (default 0). It does not lower ε.",
        _below_one,
        default=0.0,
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
        checks.share,
        default=0.0,
    )
    eval_every: int = setting("The rounds between validations (default 5).", _count, default=5)
    log_test: bool = setting("Log test scores at each validation.", switch, default=False)
    callback: Callable[[int, keras.Model], dict[str, float] | None] | None = setting(
        "Your function of (round, model). A dict that it returns adds columns to the log.",
        checks.function_of(2),
    )

    @property
    def implementation(self) -> Algorithm:
        """The algorithm that `algorithm` stands for."""
        if isinstance(self.algorithm, str):
            return ALGORITHMS[self.algorithm]
        return own.for_the_core(self.algorithm)

    @property
    def algorithm_name(self) -> str:
        return self.algorithm if isinstance(self.algorithm, str) else type(self.algorithm).__name__

    def warm_up_rounds(self, plan: Plan) -> int:
        return self.implementation.warm_up_rounds(plan)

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
class Settings(ServerSettings, ClientSettings, RunSettings):
    """All the settings of a run that are not in its plan."""

    # The learning rates that change by round. Their own fields then hold the largest value.
    rate_schedules: Mapping[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)

    def with_rate_schedules(self, rounds: int) -> Self:
        """Evaluates each rate that is a function or a list. A function is called only here."""
        given = {name: getattr(self, name) for name in ("client_lr", "server_lr")}
        schedules = {
            name: checks.rate_by_round(name, rate, rounds)
            for name, rate in given.items()
            if not isinstance(rate, float)
        }
        largest: dict[str, Any] = {name: max(rates) for name, rates in schedules.items()}
        settings = dataclasses.replace(self, rate_schedules=schedules, **largest)
        return settings.with_defaults(server_decay=0.0) if "server_lr" in schedules else settings

    def in_round(self, round_: int) -> Self:
        rates: dict[str, Any] = {name: each[round_] for name, each in self.rate_schedules.items()}
        return dataclasses.replace(self, **rates) if rates else self
