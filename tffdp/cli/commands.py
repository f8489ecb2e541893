"""The subcommands."""

import argparse
import codecs
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tffdp
from tffdp import declarations
from tffdp.cli import flags
from tffdp.paths import check_writable, typed_path
from tffdp.privacy.plan import PrivacyOptions
from tffdp.privacy.statement import delta_warning
from tffdp.runs import own_data
from tffdp.runs.run import with_model
from tffdp.tools import studies
from tffdp.tools.app.server import serve

# These need the clients' sizes, or have no effect on ε.
_NOT_FOR_PLANNING = {"unit", "clip", "count_noise", "participation_seed", "per_client_noise"}
_SPELLINGS = str.maketrans({"ε": "epsilon", "δ": "delta", "σ": "sigma", "±": "+/-", "≤": "<="})


def train(**options: Any) -> None:
    run = tffdp.train(**options)
    files = "The log, the model and" if run.model_path.exists() else "The log and"
    print(f"{run.plan}\n\n{run}\n{files} the privacy statement are in {run.path}")


def audit(data: str, out: str | None = None, overwrite: bool = False, **options: Any) -> None:
    if out:
        _check_free(out, "audit", overwrite)
    found = tffdp.audit(data, **options)
    print(found)
    if out:
        print(f"\nThe figures and the plot are in {found.save(out)[0].parent}")
    if found.verdict != "consistent":
        sys.exit(1)


def attack(
    run: str,
    data: str | None = None,
    test: str | None = None,
    out: str | None = None,
    overwrite: bool = False,
) -> None:
    from tffdp.tools.attack import check_outside  # matplotlib takes a second to load

    attacked = with_model(run)
    own = own_data.data_of(attacked, data, test)
    if out:
        check_outside(attacked, typed_path(out))
        _check_free(out, "attack", overwrite)
    found = tffdp.attack(attacked, own)
    print(found)
    if out:
        print(f"\nThe curve and the plot are in {found.save(out)[0].parent}")


def epsilon(noise: float, as_json: bool = False, **fields: Any) -> None:
    _show(tffdp.Plan(noise_multiplier=noise, **fields), as_json)


def calibrate(clients: int, as_json: bool = False, **options: Any) -> None:
    _show(tffdp.calibrate(clients, **options), as_json)


def compare(paths: list[str], out: str, label: Sequence[str] = (), **style: Any) -> None:
    comparison = tffdp.compare(*paths, labels=_labels(label))
    comparison.save(out, **style)
    print(f"{comparison}\n\nThe tables and plots are in {out}")


def report(paths: list[str], label: Sequence[str] = (), **options: Any) -> None:
    print(tffdp.report(*paths, labels=_labels(label), **options))


def explain(run: str, **options: Any) -> None:
    explanation = tffdp.explain(run, **options)
    print(f"{explanation}\n\nThe plots and the values are in {explanation.path}")


def app(**options: Any) -> None:
    serve(**options)


def sweep(file: str, out: str, **options: Any) -> None:
    if not file.lower().endswith(".toml"):
        raise tffdp.UsageError(f"A sweep is described in a .toml file, which {file} is not.")
    result = tffdp.sweep(file, out=out, **options)
    result.save(out)
    print(f"{result}\n\nThe runs, tables and plots are in {out}")
    if result.failures:
        sys.exit(1)


def reproduce(study: str, out: str, **options: Any) -> None:
    print(f"{studies.reproduce(study, out=out, **options)}\nThe runs and plots are in {out}")


def _check_free(out: str, result: str, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(typed_path(out) / f"{result}.json"):
        raise tffdp.UsageError(
            f"{out} holds an {result}. Choose another folder, or give --overwrite."
        )
    check_writable(typed_path(out))


def _labels(pairs: Sequence[str]) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs):
        raise tffdp.UsageError("Write each --label as OLD=NEW.")
    return dict(pair.split("=", 1) for pair in pairs) or None


def _show(plan: tffdp.Plan, as_json: bool) -> None:
    if warning := delta_warning(plan):
        warnings.warn(warning, stacklevel=1)
    names = ("delta", "cohort", "noise_multiplier", "rounds", "accountant", "clients", "schedule")
    figures = {"epsilon": None if plan.epsilon() == math.inf else plan.epsilon()}
    print(json.dumps(figures | {name: getattr(plan, name) for name in names}) if as_json else plan)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise tffdp.UsageError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tffdp", description="Differentially private federated learning.")
    parser.add_argument("--version", action="version", version=tffdp.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., None], text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            function.__name__, help=text, description=text, allow_abbrev=False
        )
        sub.set_defaults(function=function)
        return sub

    sub = command(train, "Train a model, and write a run folder.")
    sub.usage = "tffdp train --data DATA [flags]\n       tffdp train --like RUN [flags]"
    common = flags.add_those_of_a_run(sub, needs_data=False)
    common.add_argument("--like", metavar="RUN", help="Repeat this run. Other flags change it.")
    common.add_argument("--out", help="The run folder (under runs/, named from its settings).")
    sub.add_argument("--root", help="where a run with no --out goes (runs)")
    sub.add_argument("--overwrite", action="store_true", help="replace the run in that folder")

    sub = command(audit, "Train with canaries, and measure ε against what is claimed.")
    sub.usage = "tffdp audit --data DATA [flags]"
    sub.add_argument("--canaries", type=int, metavar="N", help="a third of the clients, to 1,000")
    sub.add_argument("--out", help="a folder for audit.json and the plot")
    sub.add_argument("--overwrite", action="store_true", help="replace the audit in that folder")
    flags.add_those_of_a_run(sub)

    sub = command(attack, "Try to tell from a run's model who was in its training data.")
    flags.add_finished_run(sub)
    sub.add_argument("--out", help="a folder for attack.json and the plot")
    sub.add_argument("--overwrite", action="store_true", help="replace the attack in that folder")

    for function, text, required, optional in (
        (epsilon, "Compute a plan's ε.", ("noise", "cohort"), ()),
        (calibrate, "Find the plan that spends a budget.", ("epsilon",), ("cohort", "noise_ratio")),
    ):
        sub = command(function, text)
        sub.add_argument("--clients", type=int, required=True, metavar="N", help="The population.")
        shared = set(declarations.names(PrivacyOptions)) - _NOT_FOR_PLANNING
        flags.add_some(sub, ("rounds", *required), (*optional, *shared))
        sub.add_argument("--json", dest="as_json", action="store_true", help="print one object")

    sub = command(compare, "Tabulate and plot runs, from their CSV files.")
    flags.add_logs(sub)
    sub.add_argument("--out", required=True, help="the folder for summary.csv and the plots")
    drawn = "draw only this kind, or this column of the logs"
    sub.add_argument("--plot", dest="kinds", action="append", metavar="KIND", help=drawn)
    sub.add_argument("--width", type=float, help="of each plot, in inches")
    sub.add_argument("--font-size", type=float, help="in points")

    sub = command(report, "Write the tables, plots, settings and statements as HTML and PDF.")
    flags.add_logs(sub)
    sub.add_argument("--out", help="the folder for report.html and report.pdf (report)")

    sub = command(explain, "Explain a run's model with SHAP, beside one that is not private.")
    flags.add_finished_run(sub)
    sub.add_argument("--against", metavar="RUN", help="the other run (a twin with no noise)")
    sub.add_argument("--examples", type=int, metavar="N", help="test examples to explain (20)")
    sub.add_argument("--out", help="the folder for the results (under explanations/)")
    flags.add_progress(sub)

    sub = command(app, "Serve a local page to compare runs, plan a budget and start a run.")
    sub.add_argument("folder", nargs="?", metavar="FOLDER", help="of runs (runs)")
    sub.add_argument("--port", type=int, metavar="N", help="on 127.0.0.1 (8501)")
    sub.add_argument("--all-interfaces", action="store_true", help="for use in a container")

    sub = command(sweep, "Train a grid of settings, and tabulate the results.")
    sub.add_argument("file", metavar="FILE.toml", help="fixed settings, then [grid] or [[cases]]")
    sub.add_argument("--out", required=True, help="the folder for the runs, tables and plots")
    sub.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    sub.add_argument("--overwrite", action="store_true", help="replace runs of other settings")
    flags.add_progress(sub)

    sub = command(reproduce, "Rerun a published study.")
    sub.add_argument("study", help=", ".join(studies.STUDIES))
    sub.add_argument("--out", required=True, help="the folder for its runs, tables and plots")
    sub.add_argument("--data", help="instead of the study's own data")
    sub.add_argument("--scale", help=f"{', '.join(studies.SCALES)} (standard)")
    flags.add_some(sub, (), ("engine",))
    return parser


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Writes ε as epsilon where the output's encoding lacks it, as in a pipe on Windows."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end].translate(_SPELLINGS)
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


def main(arguments: Sequence[str] | None = None) -> int:
    codecs.register_error("tffdp", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="tffdp")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"Warning: {message}", file=sys.stderr
        )
        try:
            parsed = vars(_parser().parse_args(arguments))
            options = {name: value for name, value in parsed.items() if value is not None}
            options.pop("function")(**options)
        except tffdp.UsageError as error:
            print(f"tffdp: {error}", file=sys.stderr)
            return 2
        except MemoryError:
            print("tffdp: Out of memory. Use less data, or a smaller model.", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("\nInterrupted. Give the same command again to go on.", file=sys.stderr)
            return 130
    return 0
