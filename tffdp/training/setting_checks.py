"""The checks of the settings that are more than a number or a choice."""

from collections.abc import Mapping

from tffdp.declarations import function_of, positive
from tffdp.errors import UsageError, one_of
from tffdp.training import reacting

_at_least_zero = positive(zero=True)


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


def rule(name: str, value: object) -> object:
    if isinstance(value, str):
        return one_of("rule for react", value, reacting.RULES)
    return function_of(3)(name, value)


def model(name: str, value: object) -> object:
    """It is checked when it is built, which takes TensorFlow."""
    return value.strip().lower() if isinstance(value, str) else value
