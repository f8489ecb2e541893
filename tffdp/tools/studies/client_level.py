"""Client-level privacy on MNIST in shards: Geyer, Klein and Nabi 2017 (arXiv:1712.07557)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import tffdp
from tffdp.analysis.tables import escape_markdown
from tffdp.tools.studies import report, running
from tffdp.tools.studies.running import Keywords

DATA = "mnist"
EPSILON = 8


class Published(NamedTuple):
    accuracy: str  # † marks what is recalled, and was not checked against the paper
    rounds: int
    updates: int
    delta: float = 1e-3


PUBLISHED_WITHOUT_PRIVACY = Published("0.97†", 380, 38_000)
PUBLISHED = {  # by the number of clients
    100: Published("0.78", 11, 550),
    1000: Published("0.92", 54, 11_880, 1e-5),
    10_000: Published("0.96†", 412, 209_500, 1e-6),
}
PAPER: Keywords = {"batch_size": 60, "local_steps": 40, "client_lr": 0.1, "server_optimizer": "sgd"}
NO_PRIVACY: Keywords = {"epsilon": None, **running.NO_PRIVACY}
# Chosen on 6,000 training images that were held out for it.
_FEW: Keywords = {"rounds": 16, "cohort": 70, "batch_size": 60, "clip": 0.7, "server_lr": 2}
_MANY: Keywords = {"rounds": 60, "cohort": 220, "batch_size": 10, "clip": 0.3, "server_lr": 6}
_FEW |= {"server_momentum": 0, "server_decay": 0.8}
_MANY |= {"server_momentum": 0.6, "server_decay": 1}
TUNED = {100: _FEW, 1000: _MANY, 10_000: _MANY}


class Scale(NamedTuple):
    model: str
    examples_per_client: int
    max_updates: int  # client updates in a run: its rounds are cut to fit
    max_examples: int  # processed in a run at the paper's settings: its batches are cut to fit
    seeds: tuple[int, int, int]  # for each number of clients
    clients_alone: int
    # If given, only these numbers of clients get the paper's settings, and none of those is cut.
    as_published_for: tuple[int, ...] = ()


SCALES = {
    "quick": Scale("logistic", 20, 2000, 40_000, (1, 1, 1), 3),
    "standard": Scale("mlp-600", 600, 13_200, 400_000, (3, 2, 1), 10),
    "main": Scale("mlp-600", 600, 38_000, 10**12, (3, 2, 1), 10, as_published_for=(100, 1000)),
    "paper": Scale("mlp-600", 600, 10**9, 10**12, (3, 3, 3), 100),
}


def requests(source: str, scale: Scale, engine: str) -> dict[str, Keywords]:
    found: dict[str, Keywords] = {}
    for clients, seeds in zip(PUBLISHED, scale.seeds, strict=True):
        data = tffdp.load(
            source,
            clients=clients,
            partition="shards:2",
            examples_per_client=scale.examples_per_client,
            val_fraction=0,
        )
        found[f"k{clients}"] = {
            "data": data,
            "cases": _private_cases(clients, scale),
            "seeds": range(seeds),
            "model": scale.model,
            "epsilon": EPSILON,
            "delta": PUBLISHED[clients].delta,
            "engine": engine,
            "log_test": True,
            "eval_every": 2 if clients == 100 else 5,
        }

    hundred = found["k100"]
    private = hundred["cases"][0]
    plain = _as_published(PUBLISHED_WITHOUT_PRIVACY, scale) | {"name": "no privacy"}
    runs = {"cases": [plain | NO_PRIVACY], "seeds": range(min(scale.seeds)), "eval_every": 10}
    found["no-privacy"] = hundred | runs

    cohorts = np.linspace(25, 75, private["rounds"]).round()
    constant = private | {"name": "constant", "cohort": 50}
    growing = private | {"name": "growing", "cohort": cohorts, "schedule": np.sqrt(cohorts / 50)}
    found["cohorts"] = hundred | {"cases": [constant, growing]}

    diagnosed = {"seeds": [0], "diagnostics": True, "eval_every": 1000, "engine": "fast"}
    without_noise = private | {"name": "no privacy"} | NO_PRIVACY
    found["updates"] = hundred | diagnosed | {"cases": [without_noise, private]}

    alone = [
        {"name": f"client{client}", "data": running.merge_clients(hundred["data"], [[client]])}
        for client in range(scale.clients_alone)
    ]
    local = {"model": scale.model, "rounds": 3, "seed": 0, "engine": engine}
    found["alone"] = PAPER | NO_PRIVACY | local | {"cases": alone}
    return found


def _private_cases(clients: int, scale: Scale) -> list[Keywords]:
    # The private median starts at 0.1, and 11 rounds are too few for it to find the real one.
    clip = 1 if clients == 100 else "adaptive"
    published = _as_published(PUBLISHED[clients], scale) | {"name": "as published", "clip": clip}

    tuned: Keywords = TUNED[clients] | {"name": "tuned", "local_steps": 10, "client_lr": 0.1}
    tuned["accountant"] = "pld"
    tuned["rounds"] = min(tuned["rounds"], scale.max_updates // tuned["cohort"])

    best: Keywords = {"name": "recipe best", "recipe": "best", "model": "edges"}
    # The recipe would take 40 updates from each client, each at a quarter of the cost.
    if 10 * clients > scale.max_updates:
        best |= {"cohort": min(clients, 800), "rounds": 4 * scale.max_updates // 800}
    if scale.as_published_for and clients not in scale.as_published_for:
        return [tuned, best]
    return [published, tuned, best]


def _as_published(paper: Published, scale: Scale) -> Keywords:
    """The paper's settings, with the rounds and the local work cut to fit the scale."""
    cohort = paper.updates // paper.rounds
    rounds = min(paper.rounds, scale.max_updates // cohort)
    case = PAPER | {"cohort": cohort, "rounds": rounds}
    examples_per_update = scale.max_examples // (cohort * rounds)
    if examples_per_update < PAPER["local_steps"] * PAPER["batch_size"]:
        case |= {"local_steps": 10, "batch_size": min(max(examples_per_update // 10, 1), 60)}
    return case


def run(out: Path, source: str, scale_name: str, engine: str) -> str:
    scale = SCALES[scale_name]
    asked = requests(source, scale, engine)
    sweeps = running.run_all(out, asked, scale_name)
    populations = [sweeps[name] for name in ("no-privacy", "k100", "k1000", "k10000")]
    alone = sweeps["alone"].runs.test_acc

    name = asked["k100"]["data"].name
    about = f"{name} in shards, {scale.model}"
    logs = pd.concat(
        report.logs(sweep).assign(k=f"K = {report.first_run(sweep).plan.clients:,}")
        for sweep in populations
    )
    accuracy = {"test_acc": "Test accuracy"}
    accuracy_plot = report.curves(
        logs, accuracy, title=f"{about}; best uses edges", panel="k", log=("round",)
    )
    delta_plot = report.curves(
        _deltas(), {"delta": "δ spent"}, title=f"δ at ε = {EPSILON}", log=("round", "delta")
    )
    title = f"{about}, K = 100"
    privacy = {"epsilon": "ε spent", "sigma": "Noise multiplier σ"}
    cohort_plot = report.curves(report.logs(sweeps["cohorts"]), accuracy | privacy, title=title)
    diagnostics = {
        "nonprivate_update_variance": "Variance between clients",
        "nonprivate_update_scale": "Update scale",
    }
    update_plot = report.curves(report.logs(sweeps["updates"]), diagnostics, title=title)

    is_cut = scale_name in ("quick", "standard")
    cuts = ", and at this scale less work for each client" if is_cut else ""
    return report.document(
        f"# Client-level privacy on {escape_markdown(name)} ({scale_name} scale)",
        report.stand_in_notice(name, DATA, "MNIST"),
        f"K clients hold two shards each, {scale.examples_per_client} examples in all. Where "
        "there are too few examples they are repeated, which flatters the larger populations.",
        report.HOW_TO_READ,
        "## Accuracy, rounds and communication",
        _table(populations, with_published=True),
        "† Recalled, and not checked against the paper, as are its rounds and updates. "
        f'"As published" has a private clip where the paper takes an exact median{cuts}.',
        report.saved(accuracy_plot, out, "accuracy"),
        f"Each of {len(alone)} clients, training alone with no noise, reaches "
        f"{alone.mean():.4f} on average and {alone.max():.4f} at best.",
        "## δ by round",
        f"The published cohorts and rounds, with the least noise that keeps to ε = {EPSILON}.",
        report.saved(delta_plot, out, "delta"),
        "## A growing cohort against a constant one",
        "The cohort grows from 25 to 75 of 100 clients, with σ² in proportion to it.",
        _table([sweeps["cohorts"]], with_published=False),
        report.saved(cohort_plot, out, "cohorts"),
        "## Variance and scale of the updates",
        "These are read from raw updates, on the fast engine, and are not private.",
        report.saved(update_plot, out, "updates"),
    )


def _table(sweeps: list[tffdp.Sweep], *, with_published: bool) -> str:
    headings = ["K", "Run", "Model", "ε", "δ", "Test accuracy", "Rounds", "Client updates"]
    headings += ["Local steps x batch", "Published accuracy; rounds; updates"]
    rows = []
    for sweep in sweeps:
        for case, runs in report.by_case(sweep.runs).items():
            first = report.first_run(sweep, runs)
            plan, record = first.plan, first.record
            is_private = case != "no privacy"
            paper = PUBLISHED[plan.clients] if is_private else PUBLISHED_WITHOUT_PRIVACY
            delta = f"{plan.delta:g}" if is_private else None
            local_work = f"{record['local_steps']} x {record['batch_size']}"
            published = f"{paper.accuracy}; {paper.rounds}; {paper.updates:,}"

            row = [plan.clients, case, record["model"], report.epsilon(runs), delta]
            row += [report.accuracy(runs), plan.rounds, sum(plan.cohort_sizes), local_work]
            rows.append([*row, published if with_published else None])
    return report.table(headings, rows, *(sweep.runs for sweep in sweeps))


def _deltas() -> pd.DataFrame:
    """δ after each round of the published plans. It depends on no data."""
    frames = []
    for clients, paper in PUBLISHED.items():
        cohort = paper.updates // paper.rounds
        plan = tffdp.calibrate(
            clients, epsilon=EPSILON, rounds=paper.rounds, cohort=cohort, delta=paper.delta
        )
        case = f"K = {clients:,}, σ = {plan.noise_multiplier:.2f}"
        spent = {"round": range(1, paper.rounds + 1), "delta": plan.deltas(EPSILON), "case": case}
        frames.append(pd.DataFrame(spent).query("delta > 1e-12"))
    return pd.concat(frames)
