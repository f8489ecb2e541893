"""How best to spend one budget: schedules, noise that reacts and correlated noise, at equal ε."""

import contextlib
import io
import itertools
import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import tffdp
from tffdp.analysis import drawing
from tffdp.analysis.summary import over_seeds
from tffdp.analysis.tables import as_csv, escape_markdown, format_mean
from tffdp.privacy.display import MARK
from tffdp.tools.studies import report, running
from tffdp.tools.studies.running import Keywords
from tffdp.tools.studies.schedules import TFF_EDITION, has_more_writers_than_tff
from tffdp.tools.sweeps.results import conditional_notes

STAND_INS = ("mnist", "mnist-writers")
DATA = " and ".join(STAND_INS)
BASELINE = "flat"
CYCLIC: dict[str, Keywords] = {  # the methods that take clients in a cyclic order
    "flat cyclic": {"sampler": "cyclic"},
    "tree": {"mechanism": "tree"},
    "toeplitz": {"mechanism": "toeplitz"},
}
_SETTING = ["data", "recipe", "epsilon"]  # methods are compared where these are equal
_COHORTS = {"thesis": (32, 25), "best": (10, 100)}  # one in so many clients, and at least so many
_MAX_TUNING_STEPS = 8
_DROWNED_BELOW = 0.75  # of the baseline's score
_MIN_DISCARDED_RATES = 2  # that tuning tries for each case


class Scale(NamedTuple):
    rounds: int
    budgets: tuple[int, ...]
    recipes: tuple[str, ...]
    seeds: int
    ranges: tuple[float, ...] = (1.6, 3)  # a schedule's highest noise over its lowest
    rate_step: float = 2  # between the server rates that tuning tries


class Trial(NamedTuple):
    rate: float  # the server's
    score: float


SCALES = {
    "quick": Scale(5, (3,), ("thesis",), 2),
    "standard": Scale(40, (1, 3, 8), ("best", "thesis"), 5),
    "main": Scale(100, (3,), ("best", "thesis"), 5, ranges=(1.6,), rate_step=math.sqrt(2)),
    "paper": Scale(100, (1, 3, 8), ("best", "thesis"), 10),
}


def methods(scale: Scale) -> dict[str, Keywords]:
    schedules = {
        f"{schedule} {high}": {"schedule": f"{schedule}:1,{high}"}
        for high in scale.ranges
        for schedule in tffdp.SCHEDULES[1:]
    }
    return {BASELINE: {}, **schedules, "plateau": {"react": "plateau", "eval_every": 4}, **CYCLIC}


def cohort_for_cycle(clients: int, cohort: int, rounds: int) -> int:
    """The cohort near `cohort` at which nearly all clients take part equally often.

    Otherwise a few take part once more than the rest, and set the noise for all.
    """
    participations = max(round(rounds * cohort / clients), 1)
    return max(participations * clients // rounds, 1)


def run(out: Path, source: str, scale_name: str, engine: str) -> str:
    scale = SCALES[scale_name]
    rounds, seeds = scale.rounds, scale.seeds
    # The Rényi filter of `plateau` needs RDP, so every method is accounted by it.
    fixed = {"rounds": rounds, "eval_every": rounds, "accountant": "rdp", "engine": engine}
    writers = {"clients": TFF_EDITION.clients} if has_more_writers_than_tff(source) else {}
    sources = STAND_INS if source == DATA else [source]
    loaded = {name: tffdp.load(name, **writers) for name in sources}

    cases: dict[str, Keywords] = {}
    method_of = {}
    for (name, data), recipe, epsilon in itertools.product(
        loaded.items(), scale.recipes, scale.budgets
    ):
        divisor, smallest = _COHORTS[recipe]
        cohort = min(max(len(data.train) // divisor, smallest), len(data.train))
        setting = {"data": name, "recipe": recipe, "epsilon": epsilon, "cohort": cohort}
        for method, options in methods(scale).items():
            label = f"{data.name} {recipe} {epsilon} {method}"
            case = setting | options
            if method in CYCLIC:
                case["cohort"] = cohort_for_cycle(len(data.train), cohort, rounds)
                label += f" with {case['cohort']}"
            cases[label], method_of[label] = case, method
    named = [{"name": label} | case for label, case in cases.items()]
    draft = fixed | writers | {"cases": named, "seeds": range(seeds + _MIN_DISCARDED_RATES)}
    running.check_all(out, {"runs": draft}, scale_name, drafts=["runs"])

    # In each setting the baseline comes first, and the other methods start from its rate.
    for label, case in tqdm(cases.items(), desc="tuning", mininterval=2):
        options = fixed | case | {"data": loaded[case["data"]], "root": out / "runs"}
        if method_of[label] == BASELINE:
            baseline = tuned = tune(_scorer(options), scale.rate_step, Trial(1.0, 0.0))
        else:
            tuned = tune(_scorer(options), scale.rate_step, baseline)
        case["server_lr"] = tuned.rate

    shared = fixed | writers | {"seeds": [*range(seeds)]}
    (out / "sweep.toml").write_text(_toml(shared, cases), "utf-8")
    with warnings.catch_warnings(action="ignore"):  # that the folder holds the discarded rates
        runs = running.run_one(out / "runs", {"data": out / "sweep.toml"}).runs
    table = paired_differences(runs.assign(way=runs.case.map(method_of)))
    (out / "table.csv").write_text(as_csv(table), encoding="utf-8")

    table["data"] = table.data.map({name: data.name for name, data in loaded.items()})
    return report.document(
        f"# Methods of spending a budget, in {rounds} rounds ({scale_name} scale)",
        *(
            report.stand_in_notice(name, "emnist", "federated EMNIST")
            for name in table.data.unique()
        ),
        f"Each method has the same ε, at δ = 1e-5, and its own server rate. The row `flat` is test "
        f"accuracy, ± its standard deviation over {seeds} seeds. The others are points gained "
        "over `flat`, ± half the 95% paired interval. † marks an interval that leaves 0 out, as "
        "about one in twenty does by chance. A number after a schedule is its highest noise over "
        "its lowest, and `flat cyclic` has the cyclic sampler. No ε covers the tuning.",
        report.saved(_plot(table), out, "differences"),
        *(_section(rows) for _, rows in table.groupby(["data", "recipe"], sort=False)),
    )


def tune(score_at: Callable[[float], float], step: float, baseline: Trial) -> Trial:
    """The power of `step` that scores better than both its neighbours, from the baseline's rate on.

    Where noise has drowned the model, scores differ by chance. So it goes on to lower rates until
    one has most of the baseline's score.
    """
    best = round(math.log(baseline.rate, step))
    trials: dict[int, Trial] = {}
    for _ in range(_MAX_TUNING_STEPS):
        wanted = [power for power in (best, best - 1, best + 1) if power not in trials]
        if not wanted and trials[best].score >= _DROWNED_BELOW * baseline.score:
            break
        for power in wanted or [min(trials) - 1]:
            rate = round(step**power, 10)
            trials[power] = Trial(rate, score_at(rate))
        best = max(trials, key=lambda power: trials[power].score)
    return trials[best]


def _scorer(options: Keywords) -> Callable[[float], float]:
    def validation_accuracy(rate: float) -> float:
        with (
            warnings.catch_warnings(action="ignore"),  # a rate that diverges simply loses
            contextlib.redirect_stderr(io.StringIO()),  # the sweep says what it reloaded
        ):
            run = tffdp.train(seed=0, server_lr=rate, progress=False, **options)
        return run.metrics["val_acc"].fillna(0).iloc[-1]

    return validation_accuracy


def paired_differences(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each setting and method (`way`): its test accuracy, and its gain over the baseline.

    Runs of one seed share their cohorts and draws, so they are paired. The gain is in points, and
    `margin` is half the width of its 95% t interval.
    """
    pair = [*_SETTING, "seed"]
    baseline = runs[runs.way == BASELINE].set_index(pair).test_acc.rename("baseline")
    runs = runs.join(baseline, on=pair)
    runs["gain"] = 100 * (runs.test_acc - runs.baseline)

    keys = [*_SETTING, "way", "server_lr"]
    table = over_seeds(runs, keys, ["test_acc", "gain"])
    groups = runs.groupby(keys, sort=False)
    table["epsilon_spent"] = groups.epsilon_spent.max().to_numpy()
    table["margin"] = table.gain_high - table.gain
    table = table[[*keys, "epsilon_spent", "seeds", "test_acc", "test_acc_std", "gain", "margin"]]
    if "conditions" in runs:
        return table.assign(conditions=groups.conditions.first().to_numpy())
    return table


def _section(table: pd.DataFrame) -> str:
    """The table of one data set and recipe, with a column for each budget."""
    rows: dict[str, list[str]] = {}
    for row in table.itertuples():
        if row.way == BASELINE:
            cell = format_mean(row.test_acc, row.test_acc_std)
        else:
            cell = f"{row.gain:+.2f} ± {row.margin:.2f}"
            cell += "†" if abs(row.gain) > row.margin else ""
        rows.setdefault(row.way, [row.way]).append(cell)
    mark = MARK if conditional_notes(table) else ""
    headings = ["Method", *(f"ε = {budget}{mark}" for budget in table.epsilon.unique())]
    title = escape_markdown(f"{table.data.iloc[0]}, recipe {table.recipe.iloc[0]}")
    return f"## {title}\n\n{report.table(headings, rows.values(), table)}"


@drawing.plot_style()
def _plot(table: pd.DataFrame) -> Figure:
    """A panel for each data set and recipe, with a row for each method and a colour for each ε."""
    table = table[table.way != BASELINE]
    methods, budgets = list(table.way.unique()), list(table.epsilon.unique())
    styles = [drawing.line_style(index) | {"linestyle": ""} for index in range(len(budgets))]
    figure = drawing.new_figure(report.WIDTH, 0.8 + 4 * table.data.nunique())
    axes = figure.subplots(table.data.nunique(), table.recipe.nunique(), sharey=True, squeeze=False)
    panels = table.groupby(["data", "recipe"], sort=False)
    for ax, ((data, recipe), panel) in zip(axes.flat, panels, strict=True):
        for index, (_, rows) in enumerate(panel.groupby("epsilon", sort=False)):
            heights = rows.way.map(methods.index) + 0.25 * (index - (len(budgets) - 1) / 2)
            ax.errorbar(rows.gain, heights, xerr=rows.margin, markersize=3, **styles[index])
        ax.axvline(0, color="0.2", linewidth=0.8)
        for stripe in range(0, len(methods), 2):
            ax.axhspan(stripe - 0.5, stripe + 0.5, color="0.95", zorder=0)
        ax.grid(visible=False)
        ax.set_yticks(range(len(methods)), methods)
        ax.set_ylim(len(methods) - 0.5, -0.5)
        ax.set_title(f"{data}, recipe {recipe}", **drawing.AS_TYPED)
        ax.set_xlabel(f"Test accuracy less that of {BASELINE}, in points")
    figure.suptitle(f"Gain over flat noise: 95% intervals over {table.seeds.min()} paired seeds")
    legend = {f"ε = {budget}": style for budget, style in zip(budgets, styles, strict=True)}
    drawing.add_legend(figure, legend, " ".join(conditional_notes(table)))
    return figure


def _toml(fixed: Keywords, cases: dict[str, Keywords]) -> str:
    def assignments(settings: Keywords) -> list[str]:
        return [
            f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()
        ]

    lines = [*assignments(fixed), "cases = ["]
    for label, case in cases.items():
        lines.append("  {" + ", ".join(assignments({"name": label} | case)) + "},")
    return "\n".join([*lines, "]", ""])
