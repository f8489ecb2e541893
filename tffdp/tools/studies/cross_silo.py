"""A few silos that protect each record: Banse, Kreischer and Oliva i Jurgens 2024.

The paper is arXiv:2402.02230.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import tffdp
from tffdp.analysis.tables import escape_markdown
from tffdp.data import files
from tffdp.tools.studies import report, running
from tffdp.tools.studies.running import NO_PRIVACY, Keywords, Source

DATA = "mnist"
CLIENTS = (1, 5, 10)
PUBLISHED_RUNS = [f"clients={n}" for n in CLIENTS] + [f"even split of {e}" for e in (10, 50, 100)]
PUBLISHED = {  # the accuracy of each of those runs, for each part of the study
    "images": (0.9885, 0.9696, 0.9575, 0.7534, 0.7525, 0.7441),
    "writers": (0.9826, 0.9414, 0.8760, 0.1326, 0.1882, 0.2264),
    "acute-inflammations": (1.0, 1.0, 1.0, 0.375, 0.542, 0.292),
}
PUBLISHED_IMAGES = {"images": ("mnist", "MNIST"), "writers": ("emnist", "FEMNIST")}
PAPER: Keywords = {"weighting": "size", "server_optimizer": "sgd", "client_lr": 0.01}
STEP_FACTOR = 30  # times the paper's learning rate, in the run that explains its plateau
PLATEAU, LONGER_STEP = "even split of 10", "even split of 10, longer step"


class Scale(NamedTuple):
    rounds: int
    images: Keywords
    tables: Keywords
    image_seeds: int
    table_seeds: int
    epsilons: tuple[int, ...] = (10, 50, 100)
    parts: tuple[str, ...] = ("images", "writers", "acute-inflammations", "breast-cancer")
    image_runs: tuple[str, ...] | None = None  # the only ones, if not all


_IMAGES = {"model": "cnn", "batch_size": 128}
_TABLES = {"model": "logistic", "batch_size": 8, "local_epochs": 100}
SCALES = {
    "quick": Scale(
        rounds=3,
        images=_IMAGES | {"model": "logistic", "local_steps": 5, "client_lr": 0.3},
        tables=_TABLES | {"local_epochs": 1, "client_lr": 0.3},
        image_seeds=1,
        table_seeds=1,
        epsilons=(10, 100),
    ),
    "standard": Scale(
        rounds=30,
        images=_IMAGES | {"model": "logistic"},
        tables=_TABLES | {"local_epochs": 1, "client_lr": 0.1},
        image_seeds=1,
        table_seeds=2,
    ),
    "main": Scale(
        rounds=30,
        images=_IMAGES,
        tables=_TABLES,
        image_seeds=1,
        table_seeds=3,
        parts=("images", "acute-inflammations"),
        image_runs=("clients=10", PLATEAU, LONGER_STEP, "recipe best"),
    ),
    "paper": Scale(rounds=30, images=_IMAGES, tables=_TABLES, image_seeds=3, table_seeds=3),
}


def silos(source: Source, count: int, *, by_writer: bool) -> tffdp.FederatedData:
    if not by_writer:
        return tffdp.load(source, clients=count, partition="iid", unit="example", val_fraction=0)
    writers = tffdp.load(source, unit="example", val_fraction=0)
    groups = [range(first, len(writers.train), count) for first in range(count)]
    return running.merge_clients(writers, groups)


def even_split_noise(data: tffdp.FederatedData, epsilon: float, settings: Keywords) -> float:
    """The noise multiplier at which one round costs `epsilon` / rounds, at the whole δ.

    Rounds compose far better than by adding up, so such a run costs much less than `epsilon`.
    """
    names = ("unit", "delta", "batch_size", "local_epochs", "local_steps")
    same = {name: settings.get(name) for name in names}
    one_round = tffdp.calibrate(data, epsilon=epsilon / settings["rounds"], rounds=1, **same)
    return one_round.noise_multiplier


def request(part: str, source: Source, scale: Scale) -> Keywords:
    splits = {count: silos(source, count, by_writer=part == "writers") for count in CLIENTS}
    ten = splits[10]
    settings = PAPER | (scale.images if ten.is_image else scale.tables) | {"rounds": scale.rounds}
    guarantee = {"unit": "example", "delta": 1 / (2 * len(ten.train.rows))}
    private = settings | guarantee | {"data": ten, "clip": 1.2}

    cases = {}
    for count, data in splits.items():
        cases[f"clients={count}"] = settings | NO_PRIVACY | {"data": data}
    for epsilon in scale.epsilons:
        noise = even_split_noise(ten, epsilon, private)
        cases[f"even split of {epsilon}"] = private | {"noise": noise}
    for epsilon in scale.epsilons:
        cases[f"whole run at {epsilon}"] = private | {"epsilon": epsilon}
    if part == "images":
        longer_step = {"client_lr": STEP_FACTOR * settings["client_lr"]}
        cases["clipped, no noise"] = private | {"noise": 0}
        cases[LONGER_STEP] = cases[PLATEAU] | longer_step
    if not ten.is_image:
        cases["whole run at 0.1"] = private | {"epsilon": 0.1}
    best = {"data": ten, "recipe": "best", "epsilon": 10, "accountant": "rdp"}
    cases["recipe best"] = guarantee | best | {"rounds": scale.rounds}
    if ten.is_image and scale.image_runs:
        cases = {name: cases[name] for name in scale.image_runs}
    return {
        "cases": [case | {"name": name} for name, case in cases.items()],
        "seeds": range(scale.image_seeds if ten.is_image else scale.table_seeds),
        "log_test": True,
        "eval_every": max(scale.rounds // 10, 1),
    }


def _source_of(part: str, images: Source, scale_name: str) -> Source | None:
    if part == "writers":
        emnist = "emnist" if scale_name == "paper" else None
        femnist_sample = files.find("femnist", "emnist_subset300.sqlite.lzma")
        return running.first_available(emnist, femnist_sample, "mnist-writers")
    return images if part == "images" else running.first_available(part)


def run(out: Path, source: str, scale_name: str, engine: str) -> str:
    scale = SCALES[scale_name]
    paragraphs = [
        f"# Privacy for each record, in 1, 5 and 10 silos ({scale_name} scale)",
        report.HOW_TO_READ,
        "Private runs have 10 clients and δ = 1/(2 x records). The paper gives each round an even "
        "share of ε, which costs far less than its label. Calibrating the whole run spends it all.",
    ]
    requests = {}
    for part in scale.parts:
        if found := _source_of(part, source, scale_name):
            requests[part] = request(part, found, scale)
        else:
            paragraphs.append(f"**Not run: no data for {part} could be had.**")
    for part, sweep in running.run_all(out, requests, scale_name).items():
        paragraphs += _section(out, part, sweep)
    return report.document(*paragraphs)


def _section(out: Path, part: str, sweep: tffdp.Sweep) -> Iterator[str]:
    record = report.first_run(sweep).record
    by_writer = ", split by writer" if part == "writers" else ""
    title = f"{record['data']}{by_writer}, {record['model']}"
    yield f"## {escape_markdown(title)}, {record['rounds']} rounds at rate {record['client_lr']:g}"
    heading = "Published"
    if part in PUBLISHED_IMAGES:
        name, data_title = PUBLISHED_IMAGES[part]
        heading = f"Published, CNN on {data_title}"
        yield report.stand_in_notice(record["data"], name, data_title)

    cases = report.by_case(sweep.runs)
    accuracies = [f"{accuracy:.4f}" for accuracy in PUBLISHED.get(part, ())]
    published = dict(zip(PUBLISHED_RUNS, accuracies, strict=False))
    rows = [
        [case, report.epsilon(runs), report.accuracy(runs), published.get(case)]
        for case, runs in cases.items()
    ]
    yield report.table(["Run", "True ε", "Test accuracy", heading], rows, sweep.runs)
    if part == "images":
        yield _plateau(cases)

    logs = report.logs(sweep).query("case != 'recipe best'").assign(kind="Even split of ε")
    logs.loc[logs.case.str.startswith("clients"), "kind"] = "No privacy"
    logs.loc[logs.case.str.startswith("whole"), "kind"] = "Whole run"
    figure = report.curves(logs, report.TEST_SCORES, title=title, panel="kind", names_epsilon=True)
    yield report.saved(figure, out, part)


def _plateau(cases: dict[str, pd.DataFrame]) -> str:
    base = cases[PLATEAU].test_acc.mean()
    by_step = cases[LONGER_STEP].test_acc.mean() - base
    text = (
        f"The plateau: from the {PLATEAU}, a step {STEP_FACTOR} times as long changes the accuracy "
        f"by {by_step:+.4f}, at the same ε."
    )
    if (without_noise := cases.get("clipped, no noise")) is not None:
        text += f" Removing all noise changes it by {without_noise.test_acc.mean() - base:+.4f}."
    return text
