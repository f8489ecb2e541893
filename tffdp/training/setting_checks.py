"""The checks of the settings that are more than a number or a choice."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tffdp.algorithms import ALGORITHMS, own
from tffdp.declarations import Check, positive
from tffdp.errors import UsageError, one_of, real_number
from tffdp.training import reacting

_at_least_zero = positive(zero=True)


def share(name: str, value: object) -> float:
    if (share := real_number(name, value, zero=True)) > 1:
        raise UsageError(f"{name} must be from 0 to 1, not {share:g}.")
    return share


def _takes(function: Callable, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # some functions written in C have no signature
        pass
    return True


def function_of(arguments: int) -> Check:
    def check(name: str, value: object) -> object:
        if not callable(value):
            raise UsageError(f"{name} must be a function, not {value!r}.")
        if not _takes(value, arguments):
            raise UsageError(
                f"{name} is called with {arguments} argument{'s' * (arguments > 1)}, but yours "
                f"takes {inspect.signature(value)}. help(tffdp.train) says what they are."
            )
        return value

    return check


def learning_rate(name: str, value: object) -> object:
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(_at_least_zero(name, each) for each in value)
    if callable(value):
        return value if _takes(value, 1) else function_of(2)(name, value)
    return _at_least_zero(name, value)


def rate_by_round(name: str, rate: Callable | Sequence[float], rounds: int) -> tuple[float, ...]:
    if not callable(rate):
        if len(rate) != rounds:
            raise UsageError(f"{name} has {len(rate):,} values, for {rounds:,} rounds.")
        return tuple(rate)
    after, rates = () if _takes(rate, 1) else (rounds,), []
    for t in range(rounds):
        try:
            rates.append(real_number(f"{name} in round {t}", float(rate(t, *after)), zero=True))
        except (ArithmeticError, TypeError) as error:
            raise UsageError(f"{name} fails in round {t}, counted from 0: {error}.") from error
    return tuple(rates)


def loss(name: str, value: object) -> object:
    if isinstance(value, str):
        return value.strip()
    if not callable(value):
        raise UsageError(f"{name} must be a Keras loss, its name or a function, not {value!r}.")
    return value


def metrics(name: str, value: object) -> object:
    several = value if isinstance(value, list | tuple) else [value]
    for each in several:
        if not (isinstance(each, str) or callable(each)):
            raise UsageError(f"{name} must be a list of Keras metrics or names, not {value!r}.")
    return list(several) or None


def class_weight(name: str, value: object) -> object:
    if not isinstance(value, Mapping):
        raise UsageError(
            f"{name} must be a dict of constants, such as {{0: 1, 1: 5}}, not {value!r}. Weights "
            "that were worked out from the labels would not be covered by ε."
        )
    weights = {str(key): _at_least_zero(f"The weight of {key}", w) for key, w in value.items()}
    return dict(sorted(weights.items())) or None


def weights_by_name(text: str) -> object:
    try:
        pairs = [pair.rsplit("=", 1) for pair in text.split(",")]
        return {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        return text  # for the check to refuse


def algorithm(name: str, value: object) -> object:
    if isinstance(value, type) and issubclass(value, own.Algorithm):
        raise UsageError(f"Give an instance as {name}, such as {value.__name__}(), not the class.")
    if not isinstance(value, own.Algorithm):
        return one_of(name, value, ALGORITHMS)
    function_of(1)("client_update", value.client_update)
    function_of(2)("server_update", value.server_update)
    kind, base = type(value), own.Algorithm
    if (kind.client_update, kind.server_update) == (base.client_update, base.server_update):
        raise UsageError(f"{kind.__name__} must define client_update, server_update or both.")
    return value


def rule(name: str, value: object) -> object:
    if isinstance(value, str):
        return one_of("rule for react", value, reacting.RULES)
    return function_of(3)(name, value)


def model(name: str, value: object) -> object:
    """It is checked when it is built, which takes TensorFlow."""
    return value.strip().lower() if isinstance(value, str) else value
