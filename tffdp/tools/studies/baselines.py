"""Centralised against federated against private training on MNIST: Siddiqui 2024."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import fft
from sklearn.metrics import ConfusionMatrixDisplay, confusion_matrix

import tffdp
from tffdp.analysis import drawing
from tffdp.analysis.tables import as_csv, escape_markdown
from tffdp.privacy.display import format_epsilon
from tffdp.tools.studies import report, running
from tffdp.tools.studies.running import NO_PRIVACY, Keywords
from tffdp.tools.sweeps.grid import as_text

DATA = "mnist"
EPSILON = 8.76
PUBLISHED = {"centralised": 0.9785, "federated": 0.9712, "private": 0.9543}
ABLATIONS: dict[str, list[float | str]] = {
    "noise": [0.5, 1, 2, 5],
    "clients": [3, 5, 7, 10],
    "rounds": [50, 100, 150, 200],
    "partition": ["dirichlet:0.1", "dirichlet:0.5", "dirichlet:1", "iid"],
}
SGD = {"client_momentum": 0.9, "weight_decay": 1e-4, "weighting": "size", "server_optimizer": "sgd"}
PAPER = SGD | {"rounds": 100, "local_epochs": 5, "batch_size": 32, "client_lr": 0.01}
PRIVATE = {"unit": "example", "noise": 1, "clip": 1}
# With one step a round, the momentum is the server's. TUNED was chosen on validation rows.
ONE_STEP = {"local_steps": 1, "server_momentum": 0.9, "server_decay": 1}
TUNED = ONE_STEP | {"unit": "example", "epsilon": EPSILON, "accountant": "pld", "clip": 0.1}
TUNED |= {"rounds": 240, "batch_size": 1600, "client_lr": 37, "eval_every": 20}
_MAX_CLASSES_WITH_COUNTS = 12  # in a confusion matrix


class Scale(NamedTuple):
    model: str
    centralised: Keywords
    federated: Keywords
    private: Keywords
    ablated: Keywords  # the private run that the ablations and the folds start from
    seeds: int
    folds: int = 5
    ablation_values: int = 4
    stated_seeds: int = 0  # of the private run at the study's own settings


_BRIEF = SGD | {"rounds": 3, "batch_size": 256, "local_steps": 20, "client_lr": 0.1}
_STANDARD = Scale(
    model="mlp-512",
    centralised=SGD | {"rounds": 6, "batch_size": 128, "client_lr": 0.03, "server_decay": 0.8},
    federated=SGD | {"rounds": 7, "batch_size": 128, "client_lr": 0.08},
    private=TUNED,
    ablated=ONE_STEP | {"rounds": 50, "batch_size": 128, "client_lr": 0.6},
    seeds=2,
)
SCALES = {
    "quick": Scale(
        model="logistic",
        centralised=_BRIEF,
        federated=_BRIEF,
        private=TUNED | {"rounds": 30, "batch_size": 400, "client_lr": 10, "accountant": "rdp"},
        ablated=ONE_STEP | {"rounds": 20, "batch_size": 64, "client_lr": 0.5},
        seeds=1,
        folds=2,
        ablation_values=2,
    ),
    "standard": _STANDARD,
    "main": _STANDARD._replace(stated_seeds=1),
    "paper": Scale(
        "mlp-512", PAPER | {"local_epochs": 1}, PAPER, TUNED, PAPER, seeds=3, stated_seeds=3
    ),
}


# Handwriting is smooth, so the fine detail in a first layer's update is nearly all noise. The
# filter is fixed and sees only noised gradients, so it costs no ε. Stored runs are recognised by
# this function's code and docstring: an edit to either makes them other runs.
def low_pass(update: list[np.ndarray], *, shape: tuple[int, ...], keep: int) -> list[np.ndarray]:
    """Keeps the lowest `keep` x `keep` frequencies of each unit's picture of `shape`."""
    kernel, *rest = update
    height, width = shape[:2]
    rows = _projection(height, keep) @ kernel.reshape(height, -1)
    smooth = _projection(width, keep) @ rows.reshape(height, width, -1)
    return [smooth.reshape(kernel.shape), *rest]


def _projection(size: int, keep: int) -> np.ndarray:
    waves = fft.dct(np.eye(size, dtype=np.float32), norm="ortho", axis=0)[:keep]
    return waves.T @ waves


def requests(source: str, data: tffdp.FederatedData, scale: Scale) -> dict[str, Keywords]:
    smooth = functools.partial(low_pass, shape=data.shape, keep=9)
    centralised = scale.centralised | {"name": "centralised", "algorithm": "centralised"}
    federated = scale.federated | NO_PRIVACY | {"name": "federated", "eval_every": 1}
    private: Keywords = scale.private | {"name": "private", "transform_update": smooth}
    best = {
        "name": "recipe best",
        "recipe": "best",
        "model": "edges",
        "unit": "example",
        "epsilon": EPSILON,
        "rounds": min(private["rounds"], 200),
        "eval_every": 20,
    }
    three = [centralised, federated, private]

    shared = {"data": source, "model": scale.model, "clients": 5, "partition": "iid"}
    tested = shared | {"val_fraction": 0, "log_test": True}
    ablated = shared | PRIVATE | scale.ablated | {"seed": 0, "eval_every": 1000}
    found = {
        "iid": tested | {"cases": [*three, best], "seeds": range(scale.seeds)},
        "dirichlet": tested | {"cases": [federated, best], "partition": "dirichlet:0.5", "seed": 0},
        "costs": tested | {"cases": three, "stop_after": 1, "diagnostics": True, "seed": 0},
        "folds": ablated | {"folds": scale.folds},
    }
    if scale.stated_seeds:
        stated = PAPER | PRIVATE | {"name": "stated settings", "eval_every": 5}
        found["stated"] = tested | {"cases": [stated], "seeds": range(scale.stated_seeds)}
    for name, values in ABLATIONS.items():
        grid = {name: values[: scale.ablation_values]}
        found[f"ablations/{name}"] = ablated | {name: None, "grid": grid, "val_fraction": 0}
    return found


def run(out: Path, source: str, scale_name: str, engine: str) -> str:
    scale = SCALES[scale_name]
    data = tffdp.load(source, clients=5, partition="iid", val_fraction=0)
    if not data.is_image:
        raise tffdp.UsageError(f"The study baselines is for images, which {data.name} is not.")
    sweeps = running.run_all(out, requests(source, data, scale), scale_name)
    iid, folds = sweeps["iid"], sweeps["folds"].runs
    ablations = {name: sweeps[f"ablations/{name}"].runs for name in ABLATIONS}

    about = f"{data.name}, {scale.model}"
    on_iid = [sweeps[name] for name in ("iid", "stated") if name in sweeps]
    logs = pd.concat(map(report.logs, on_iid), ignore_index=True)
    logs["progress"] = 100 * logs["round"] / logs.groupby("case")["round"].transform("max")
    x = ("progress", "Per cent of the run")
    curves = report.curves(logs, report.TEST_SCORES, x=x, title=f"{about}, IID; best uses edges")
    return report.document(
        f"# Centralised, federated and private training on {escape_markdown(data.name)} "
        f"({scale_name} scale)",
        report.stand_in_notice(data.name, DATA, "MNIST"),
        f"Five clients train `{scale.model}`; the recipe `best` trains `edges`. ε protects one "
        f"example, at δ = 1e-5. {report.HOW_TO_READ}",
        "## Accuracy",
        _accuracy_table(pd.concat(sweep.runs for sweep in on_iid), sweeps["dirichlet"].runs),
        f"The published private figure is a claim, at ε = {EPSILON}: its code adds no noise. Its "
        f"settings cost ε = {_paper_epsilon(12_000)} with 12,000 examples a client, and "
        f"{_paper_epsilon(9600)} with 9,600. The run `private` has settings of our own, "
        "and smooths the first layer's noised updates.",
        report.saved(curves, out, "accuracy"),
        report.saved(_confusion_matrices(out, iid, data), out, "confusion"),
        "## Time and bytes",
        "These are of the first round, on this machine. Bytes are float32 weights, sent both ways.",
        _cost_table(sweeps["costs"].runs, iid.runs),
        "## Ablations",
        f"Each changes one setting of a private run: {scale.ablated['rounds']} rounds on 5 IID "
        f"clients, with z = 1, C = 1 and batches of {scale.ablated['batch_size']}.",
        _ablation_table(ablations),
        report.saved(_bars(ablations, f"Ablations on {about}, one seed"), out, "ablations"),
        "## Cross-validation",
        f"The same run, over {scale.folds} folds of each client's rows:",
        report.table(
            ["ε of each fold", "Validation accuracy, ± over folds"],
            [[report.epsilon(folds), report.mean_and_std(folds.val_acc)]],
            folds,
        ),
    )


def _paper_epsilon(examples: int) -> str:
    plan = tffdp.Plan(
        unit="example",
        clients=5,
        cohort=5,
        noise_multiplier=1,
        rounds=100,
        client_sizes=examples,
        batch_size=32,
        local_steps=5 * examples // 32,
    )
    return format_epsilon(plan.epsilon(), 3)


def _accuracy_table(iid: pd.DataFrame, dirichlet: pd.DataFrame) -> str:
    rows = []
    for split, all_runs in {"IID": iid, "Dirichlet(0.5)": dirichlet}.items():
        for case, runs in report.by_case(all_runs).items():
            rounds = int(runs.rounds_done.max())
            published = PUBLISHED.get(case) if split == "IID" else None
            rows.append(
                [split, case, rounds, report.epsilon(runs), report.accuracy(runs), published]
            )
    headings = ["Split", "Run", "Rounds", "True ε", "Test accuracy", "Published"]
    return report.table(headings, rows, iid, dirichlet)


def _cost_table(first_rounds: pd.DataFrame, whole_runs: pd.DataFrame) -> str:
    rounds = whole_runs.groupby("case").rounds_done.max()
    rows = []
    for run in first_rounds.itertuples():
        megabytes = 0 if run.case == "centralised" else run.nonprivate_bytes / 1e6
        total = megabytes * rounds[run.case]
        rows.append(
            [run.case, f"{run.nonprivate_seconds:.2f}", f"{megabytes:.1f}", f"{total:,.0f}"]
        )
    return report.table(["Run", "Seconds a round", "MB a round", "MB in all"], rows)


def _ablation_table(ablations: Mapping[str, pd.DataFrame]) -> str:
    rows = []
    for setting, all_runs in ablations.items():
        for value, runs in all_runs.groupby(setting, sort=False):
            rows.append([setting, as_text(value), report.epsilon(runs), report.accuracy(runs)])
    return report.table(["Setting", "Value", "True ε", "Test accuracy"], rows, *ablations.values())


@drawing.plot_style()
def _bars(ablations: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """A panel for each setting, with the test accuracy of the runs that vary it."""
    figure = drawing.new_figure(report.WIDTH, 2.8)
    axes = figure.subplots(1, len(ablations), sharey=True)
    for ax, (setting, runs) in zip(axes, ablations.items(), strict=True):
        names = [as_text(value).replace("dirichlet:", "α=") for value in runs[setting]]
        ax.bar_label(ax.bar(names, runs.test_acc), fmt="%.3f", fontsize="x-small")
        ax.set_xlabel(setting)
        ax.grid(visible=False)
    axes[0].set(ylim=(0, 1), ylabel="Test accuracy")
    figure.suptitle(title, **drawing.AS_TYPED)
    return figure


def _confusion_matrices(out: Path, sweep: tffdp.Sweep, data: tffdp.FederatedData) -> Figure:
    """Writes the test confusion matrix of each published run's first seed, and draws them."""
    inputs, labels = data.test[0]
    cases = report.by_case(sweep.runs)
    matrices = {}
    for name in PUBLISHED:
        predicted = report.first_run(sweep, cases[name]).predict(inputs, data=data)
        matrices[name] = confusion_matrix(
            np.take(data.classes, labels), predicted, labels=data.classes
        )
        table = pd.DataFrame(matrices[name], data.classes, data.classes).reset_index(names="")
        (out / f"confusion_{name}.csv").write_text(as_csv(table), encoding="utf-8")
    return _draw_confusion(matrices, data)


@drawing.plot_style()
def _draw_confusion(matrices: Mapping[str, np.ndarray], data: tffdp.FederatedData) -> Figure:
    """A panel for each matrix. The colours show the mistakes, on one scale."""
    mistakes = {name: counts - np.diag(np.diag(counts)) for name, counts in matrices.items()}
    darkest = 1.6 * max(1, *(counts.max() for counts in mistakes.values()))
    figure = drawing.new_figure(3.2 * len(matrices), 3.7)
    for ax, (name, counts) in zip(figure.subplots(1, len(matrices)), matrices.items(), strict=True):
        display = ConfusionMatrixDisplay(counts, display_labels=data.classes).plot(
            include_values=len(counts) <= _MAX_CLASSES_WITH_COUNTS,
            values_format="d",
            cmap="Blues",
            colorbar=False,
            ax=ax,
            text_kw={"fontsize": 6, "color": "black"},
        )
        display.im_.set(data=mistakes[name], clim=(0, darkest))
        ax.set_title(name)
        ax.grid(visible=False)
    title = f"Test examples of {data.name} by true and predicted class; mistakes are shaded"
    figure.suptitle(title, **drawing.AS_TYPED)
    return figure
