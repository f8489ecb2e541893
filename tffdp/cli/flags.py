"""The flags, made from the settings' declarations. The library checks their values."""

import argparse
import dataclasses
from collections.abc import Callable, Collection

from tffdp.algorithms.settings import ClientSettings, RoundSettings, ServerSettings
from tffdp.data import NAMES, DataOptions
from tffdp.declarations import Declaration, declarations
from tffdp.training.settings import PlanOptions, RunSettings

_GROUPS = {
    "privacy": PlanOptions,
    "data": DataOptions,
    "the run": RunSettings,
    "the clients": ClientSettings,
    "the server": ServerSettings,
    "the algorithm": RoundSettings,
}
_PLAIN_TYPES: dict[str, Callable[[str], object]] = {
    "int": int,
    "float": float,
    "str": str,
    "bool": bool,
}


def add_those_of_a_run(
    parser: argparse.ArgumentParser, *, needs_data: bool = True
) -> argparse._ArgumentGroup:
    """Returns the first group, that of the common flags."""
    common = parser.add_argument_group("common flags")
    common.add_argument(
        "--data", required=needs_data, help=f"A path, or one of {', '.join(NAMES)}."
    )
    done = set()
    for title, settings in _GROUPS.items():
        group = parser.add_argument_group(title)
        for field, declaration in declarations(settings):
            if field.name not in done:
                done.add(field.name)
                _add(common if declaration.is_common else group, field, declaration)
    add_progress(parser)
    return common


def add_some(
    parser: argparse.ArgumentParser, required: Collection[str], optional: Collection[str]
) -> None:
    for field, declaration in declarations(*_GROUPS.values()):
        if field.name in (*required, *optional):
            _add(parser, field, declaration, required=field.name in required)


def add_finished_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("--data", metavar="PATH", help="the run's data, if it came from a path")
    parser.add_argument("--test", metavar="PATH", help="the run's own test set, if it had one")


def add_logs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="runs, folders of them, or CSV files"
    )
    parser.add_argument("--label", action="append", metavar="OLD=NEW", help="rename a run")


def add_progress(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, help="show a bar (on)")


def _add(
    group: argparse._ActionsContainer,
    field: dataclasses.Field,
    declaration: Declaration,
    *,
    required: bool = False,
) -> None:
    annotation = getattr(field.type, "__name__", str(field.type))
    parse = declaration.parse or _PLAIN_TYPES.get(annotation.removesuffix(" | None"))
    flag, text = "--" + field.name.replace("_", "-"), declaration.meaning.replace("%", "%%")
    if parse is bool:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
    elif parse:  # a setting that takes only a function has no flag
        metavar = (
            "N" if parse is int else "X" if parse is float else "TEXT" if parse is str else "VALUE"
        )
        group.add_argument(flag, type=parse, help=text, required=required, metavar=metavar)
