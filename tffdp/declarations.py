"""Declaring a setting once, as a dataclass field.

The declaration gives the setting its check, its keyword, its flag and its help.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self, TypeVar

from tffdp.errors import UsageError, one_of, real_number, whole_number

Check = Callable[[str, Any], object]  # from a setting's name and value to the value to keep
Function = TypeVar("Function", bound=Callable[..., object])


@dataclasses.dataclass(frozen=True)
class Declaration:
    meaning: str
    check: Check | None
    parse: Callable[[str], object] | None
    is_common: bool


def setting(
    meaning: str,
    check: Check | None = None,
    *,
    default: object = None,
    parse: Callable[[str], object] | None = None,
    common: bool = False,
) -> Any:
    """A field of a subclass of `Declared`.

    Args:
        meaning: One sentence, for `help` and `--help`.
        check: Refuses a bad value. None is never checked, since it stands for "not given".
        parse: Reads the flag's text, if the field is not a plain int, float, bool or str.
            Without it, a field of any other type has no flag.
        common: Lists the flag among the first.
    """
    declaration = Declaration(meaning, check, parse, common)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared:
    """A group of settings, each checked when the group is made."""

    def __post_init__(self) -> None:
        for field, declaration in declarations(type(self)):
            value = getattr(self, field.name)
            if value is None:
                value = field.default
            elif declaration.check:
                value = declaration.check(field.name, value)
            object.__setattr__(self, field.name, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Overridable(Declared):
    """Settings that know which of them the user gave, so that a recipe can fill in the others."""

    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def of(cls, keywords: Mapping[str, object]) -> Self:
        """From the user's keywords. Those of other groups are passed over."""
        own = picked(cls, keywords)
        return cls(**own, given=frozenset(own))

    def with_defaults(self, **defaults: Any) -> Self:
        open_ones = {name: value for name, value in defaults.items() if name not in self.given}
        return dataclasses.replace(self, **open_ones)

    def changed(self, *groups: type[Declared]) -> set[str]:
        """The names in these groups whose values are not the declared defaults."""
        fields = (field for field, _ in declarations(*groups))
        return {field.name for field in fields if getattr(self, field.name) != field.default}


def declarations(*groups: type[Declared]) -> Iterator[tuple[dataclasses.Field, Declaration]]:
    """The groups' settings in order. One that several groups have comes once."""
    seen = set()
    for field in (field for group in groups for field in dataclasses.fields(group)):
        if "declaration" in field.metadata and field.name not in seen:
            seen.add(field.name)
            yield field, field.metadata["declaration"]


def names(*groups: type[Declared]) -> tuple[str, ...]:
    return tuple(field.name for field, _ in declarations(*groups))


def picked(group: type[Declared], keywords: Mapping[str, object]) -> dict[str, Any]:
    return {name: keywords[name] for name in names(group) if name in keywords}


def keywords_from(*groups: type[Declared]) -> Callable[[Function], Function]:
    """Spells out a function's `**keywords`, for `help` and for tab completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Keywords:"]
        for field, declaration in declarations(*groups):
            # The default is None, "not given": the value then used may depend on other settings.
            keyword = inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters.append(keyword.replace(annotation=field.type))
            text = f"{field.name}: {declaration.meaning}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def whole(*, least: int = 1, most: float = float("inf")) -> Check:
    return functools.partial(whole_number, least=least, most=most)


def positive(*, zero: bool = False, below: float = float("inf")) -> Check:
    return functools.partial(real_number, zero=zero, below=below)


def choice(choices: Collection[str]) -> Check:
    return functools.partial(one_of, choices=choices)


def switch(name: str, value: object) -> bool:
    if type(value).__name__ != "bool":  # NumPy's has the same name
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def share(name: str, value: object) -> float:
    if (share := real_number(name, value, zero=True)) > 1:
        raise UsageError(f"{name} must be from 0 to 1, not {share:g}.")
    return share


def takes(function: Callable, arguments: int) -> bool:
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
        if not takes(value, arguments):
            raise UsageError(
                f"{name} is called with {arguments} argument{'s' * (arguments > 1)}, but yours "
                f"takes {inspect.signature(value)}. help(tffdp.train) says what they are."
            )
        return value

    return check
