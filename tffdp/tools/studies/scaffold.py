"""DP-SCAFFOLD on heterogeneous clients: Noble, Bellet and Dieuleveut 2022 (arXiv:2111.09278).

As in the paper, clients are called users, K is the number of local steps and η₀ the base rate.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import tffdp
from tffdp.analysis.tables import escape_markdown
from tffdp.data import files
from tffdp.privacy.display import format_epsilon
from tffdp.tools.studies import report, running
from tffdp.tools.studies.running import NO_PRIVACY, Keywords

DATA = "mnist"
SAMPLING_RATE = 0.2  # of the users in a round, and of a user's records in a step
FEDAVG, SCAFFOLD, FEDSGD = "DP-FedAvg", "DP-SCAFFOLD-warm", "DP-FedSGD"
ALGORITHMS = {FEDAVG: "fedavg", SCAFFOLD: "scaffold-warm"}
# Log loss gaps after 400 rounds at K = 50, read off the paper's figures.
PUBLISHED = {
    "synthetic:0,0": {FEDAVG: "-0.48", SCAFFOLD: "-0.70"},
    "synthetic:1,1": {FEDAVG: "-0.29", SCAFFOLD: "-0.66"},
    "synthetic:5,5": {FEDAVG: "-0.07", SCAFFOLD: "-0.41"},
}
OPTIMUM = {"algorithm": "centralised", "batch_size": 512, "client_momentum": 0.9, "server_decay": 1}
CNN = NO_PRIVACY | {"model": "cnn-cifar", "clients": 5, "partition": "iid", "val_fraction": 0}
CNN |= {"local_steps": 3, "batch_size": 16, "client_lr": 0.02}
CNN |= {"server_optimizer": "adam", "server_lr": 0.002, "server_decay": 0.8}
_FAMILIES = {  # each one's model, and the name and title of its published data
    "synthetic": ("Logistic regression", None),
    "logistic": ("Logistic regression", ("emnist-balanced", "EMNIST-Balanced")),
    "hidden-pca": ("One hidden layer after PCA", ("mnist", "MNIST")),
    "hidden": ("One hidden layer", ("mnist", "MNIST")),
}
_IMAGE_PROBLEMS = {  # the users, the training records of each, the model and its PCA
    "hidden-pca": (60, 800, "hidden", 60),
    "logistic": (40, 2000, "linear", None),
    "hidden": (60, 800, "hidden", None),
}
_PAPERS_STEPS = 50
_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)  # that tuning may reach
_METRICS = {
    "test_acc": "Test accuracy",
    "gap": "log₁₀(F − F*)",
    "nonprivate_largest_update": "Largest ‖y − x‖",
    "nonprivate_gradient_dissimilarity": "Gradient dissimilarity",
}
_ORDERS = range(2, 101)  # of the Rényi divergence


class Scale(NamedTuple):
    rounds: int
    steps: tuple[int, ...]  # K
    evaluations: int
    seeds: int
    rates: tuple[float, ...]  # the η₀ that tuning starts with
    tuning: tuple[int, int, int]  # folds, rounds and K. One fold is a fifth of the records
    optimum_epochs: int
    synthetic_sets: int = 3
    image_families: tuple[str, ...] = ("hidden-pca", "logistic", "hidden")
    similarities: tuple[float, ...] = (0.1,)
    full_k_rounds: int = 0  # of further runs at K = 50 and 100
    cnn: tuple[int, int] | None = None  # rounds and seeds


SCALES = {
    "quick": Scale(
        rounds=60,
        steps=(1,),
        evaluations=3,
        seeds=1,
        rates=(1, 3),
        tuning=(2, 25, 1),
        optimum_epochs=1,
        synthetic_sets=1,
        image_families=("hidden-pca",),
        cnn=(1, 1),
    ),
    "standard": Scale(
        rounds=120,
        steps=(2,),
        evaluations=5,
        seeds=3,
        rates=(0.3, 1, 3),
        tuning=(5, 60, 1),
        optimum_epochs=10,
        image_families=("hidden-pca", "logistic"),
        full_k_rounds=40,
        cnn=(36, 2),
    ),
    "main": Scale(
        rounds=400,
        steps=(50,),
        evaluations=20,
        seeds=3,
        rates=(0.3, 1),
        tuning=(1, 400, 5),  # a round goes as far at any K, and gets the same noise
        optimum_epochs=100,
        image_families=("logistic",),
    ),
    "paper": Scale(
        rounds=400,
        steps=(50, 100),
        evaluations=40,
        seeds=3,
        rates=(0.1, 0.3, 1, 3),
        tuning=(5, 400, 50),
        optimum_epochs=100,
        similarities=(0, 0.1, 1),
        cnn=(2000, 3),
    ),
}


class Problem(NamedTuple):
    family: str
    split: str
    model: str
    sigma: float
    is_tuned: bool  # if not, it takes the rates of the problem before it
    source: str | Path
    load_options: Keywords

    @property
    def folder(self) -> str:
        return f"{self.family}/{self.split.replace(':', '-').replace(',', '-')}"


class Result(NamedTuple):
    problem: Problem
    data: tffdp.FederatedData
    sweeps: dict[str, tffdp.Sweep]

    @property
    def optimum(self) -> float:
        return float(self.sweeps["optimum"].runs.nonprivate_full_train_loss.iloc[0])

    def with_gap(self, frame: pd.DataFrame) -> pd.DataFrame:
        gap = frame.nonprivate_full_train_loss - self.optimum
        return frame.assign(gap=np.log10(gap.where(gap > 0)), split=self.problem.split)


def problems(source: str, scale: Scale) -> Iterator[Problem]:
    has_papers_work = scale.steps[0] >= _PAPERS_STEPS
    for split in ("synthetic:5,5", "synthetic:1,1", "synthetic:0,0")[: scale.synthetic_sets]:
        is_tuned = has_papers_work or split == "synthetic:5,5"
        yield Problem("synthetic", split, "logistic", 60, is_tuned, split, {})
    for family in scale.image_families:
        users, records, model, pca = _IMAGE_PROBLEMS[family]
        images: running.Source = source
        reading: Keywords = {}
        if family == "logistic" and has_papers_work:  # the paper's has letters as well as digits
            if running.is_tff_database(source):
                reading = {"only_digits": False}
            else:
                images = running.first_available("emnist-balanced") or source
        available = len(tffdp.load(images, **reading, val_fraction=0).train.rows)
        options = {"clients": users, "examples_per_client": min(records, available // users)}
        for similarity in scale.similarities:
            split = f"similarity:{similarity}"
            load_options = reading | options | {"partition": split, "pca": pca}
            yield Problem(family, split, model, 30, True, images, load_options)


def case(problem: Problem, name: str, rate: float, steps: int) -> Keywords:
    """Below K = 50, σ falls with √K, so that a round has the paper's noise."""
    sigma = problem.sigma
    if name != FEDSGD:
        sigma *= math.sqrt(min(steps, _PAPERS_STEPS) / _PAPERS_STEPS)
    return {
        "name": f"{name}, K={steps}, rate={rate:g}",
        "algorithm": ALGORITHMS.get(name, "fedavg"),
        "local_steps": steps,
        "client_lr": round(rate / (SAMPLING_RATE * steps), 6),
        "noise": round(2 * sigma, 4),  # the paper adds 2Cσ to the sum
    }


def requests(
    problem: Problem, data: tffdp.FederatedData, scale: Scale, rates: dict[str, float]
) -> dict[str, Keywords]:
    """The problem's sweeps, by folder. `rates` holds each algorithm's η₀."""
    users, records = len(data.train), int(data.train.sizes[0])
    guarantee = {"unit": "example", "delta": 1 / (users * records)}
    private = guarantee | {"model": problem.model, "clip": 1}
    private["cohort"] = round(SAMPLING_RATE * users)
    private["batch_size"] = math.ceil(SAMPLING_RATE * records)

    def comparison(rounds: int, steps: tuple[int, ...], seeds: int) -> Keywords:
        cases = [case(problem, name, rates[name], k) for k in steps for name in ALGORITHMS]
        if steps[0] >= _PAPERS_STEPS:
            cases.append(case(problem, FEDSGD, rates[FEDAVG], round(1 / SAMPLING_RATE)))
        logged = {"diagnostics": True, "log_test": True, "eval_every": rounds // scale.evaluations}
        runs = {"data": data, "cases": cases, "rounds": rounds, "seeds": range(seeds)}
        return private | logged | runs

    optimum = OPTIMUM | {"data": data, "model": problem.model, "seed": 0, "diagnostics": True}
    optimum["rounds"] = optimum["eval_every"] = scale.optimum_epochs
    optimum["client_lr"] = 0.2 if problem.model == "hidden" else 3
    found = {"optimum": optimum, "runs": comparison(scale.rounds, scale.steps, scale.seeds)}
    if problem.is_tuned:
        folds, rounds, steps = scale.tuning
        cases = [case(problem, name, rate, steps) for name in ALGORITHMS for rate in scale.rates]
        tuning: Keywords = {"cases": cases, "rounds": rounds, "eval_every": rounds}
        tuning |= {"folds": folds} if folds > 1 else {"val_fraction": 0.2}
        found["tuning"] = private | tuning | {"data": problem.source, **problem.load_options}
        found["tuning"]["seed"] = 100
        best = {"recipe": "best", "epsilon": 0.3, "rounds": scale.rounds // 4, "seed": 0}
        found["best"] = guarantee | best | {"data": data}
        if scale.full_k_rounds and problem.family == "synthetic":
            found["full-k"] = comparison(scale.full_k_rounds, (50, 100), 1)
    return found


def tune(
    folder: Path, problem: Problem, request: Keywords, scale: Scale
) -> tuple[tffdp.Sweep, dict[str, float]]:
    """Each algorithm's η₀ of least validation loss, on a grid that widens until it is inside."""
    grids = {name: set(scale.rates) for name in ALGORITHMS}
    while True:
        tried = [(name, rate) for name, grid in grids.items() for rate in sorted(grid)]
        cases = [case(problem, name, rate, scale.tuning[2]) for name, rate in tried]
        with warnings.catch_warnings():  # of the wider grid, when a study is run again
            warnings.filterwarnings("ignore", "The folder also holds runs")
            sweep = running.run_one(folder, request | {"cases": cases})
        losses = dict(zip(tried, sweep.table.val_loss.fillna(math.inf), strict=True))
        best = {name: min((losses[name, rate], rate) for rate in grids[name])[1] for name in grids}
        for name, rate in best.items():
            place = _RATES.index(rate)
            grids[name].update(_RATES[max(place - 1, 0) : place + 2])
        if sum(map(len, grids.values())) == len(tried):
            return sweep, best


def run(out: Path, source: str, scale_name: str, engine: str) -> str:
    scale = SCALES[scale_name]
    results = []
    rates = dict.fromkeys(ALGORITHMS, 1.0)  # until they are tuned
    drafts = _cnn_request(scale_name)
    for problem in problems(source, scale):
        data = tffdp.load(problem.source, **problem.load_options, unit="example", val_fraction=0)
        results.append(Result(problem, data, {}))
        for name, request in requests(problem, data, scale, rates).items():
            drafts[f"{problem.folder}/{name}"] = request
    untuned = [name for name in drafts if name.endswith(("/runs", "/full-k"))]
    running.check_all(out, drafts, scale_name, drafts=untuned)

    for problem, data, sweeps in results:
        if problem.is_tuned:
            folder = f"{problem.folder}/tuning"
            sweeps["tuning"], rates = tune(out / folder, problem, drafts[folder], scale)
        for name, request in requests(problem, data, scale, rates).items():
            if name != "tuning":
                sweeps[name] = running.run_one(out / problem.folder / name, request)
    cnn = running.run_one(out / "cnn", drafts["cnn"]) if "cnn" in drafts else None

    paragraphs = [
        f"# DP-SCAFFOLD against DP-FedAvg ({scale_name} scale)",
        report.HOW_TO_READ,
        "ε protects one record, even from the server, at δ = 1/records. The paper's bound is its "
        "own formula at each run's settings, for a replaced record and toward a third party. The "
        "gap is log₁₀(F − F\\*) on the training data, where F\\* is the loss of centralised "
        "training. The published gaps are read off figures, after 400 rounds at K = 50.",
    ]
    for _, family in itertools.groupby(results, lambda result: result.problem.family):
        paragraphs += _family_section(out, list(family)[::-1])
    return report.document(*paragraphs, *(_cnn_section(cnn) if scale.cnn else ()))


def _cnn_request(scale_name: str) -> dict[str, Keywords]:
    sample = files.find("cifar10", "data_batch_1_first4000.bin")
    sources: dict[str, list[running.Source | None]] = {
        "quick": [sample],
        "standard": [sample, "cifar10"],
        "paper": ["cifar10", sample],
    }
    length = SCALES[scale_name].cnn
    if length is None or (source := running.first_available(*sources[scale_name])) is None:
        return {}
    rounds, seeds = length
    return {"cnn": CNN | {"data": source, "rounds": rounds, "seeds": range(seeds)}}


def paper_bound(*, users: int, records: int, sigma: float, rounds: int, steps: int) -> float:
    """The ε that the paper claims toward a third party, at δ = 1/(users x records).

    It is very loose, and only for comparison: a run's own ε comes from its plan.
    """
    step = _subsampled(lambda order: order / (2 * sigma**2 * SAMPLING_RATE * users))
    round_ = _subsampled(lambda order: steps * step(order))
    return min(rounds * round_(a) + math.log(users * records) / (a - 1) for a in _ORDERS)


def _subsampled(divergence: Callable[[int], float]) -> Callable[[int], float]:
    """Wang, Balle and Kasiviswanathan 2019, Theorem 9: sampling without replacement."""
    at = {order: divergence(order) for order in _ORDERS}
    log_factors = {j: math.log(2) + (j - 1) * at[j] for j in _ORDERS}
    log_factors[2] = at[2] + math.log(min(-4 * math.expm1(-at[2]), 2))

    def amplified(order: int) -> float:
        log_terms = (
            j * math.log(SAMPLING_RATE) + math.log(math.comb(order, j)) + log_factors[j]
            for j in range(2, order + 1)
        )
        return float(special.logsumexp([0, *log_terms])) / (order - 1)

    return amplified


def _family_section(out: Path, results: list[Result]) -> Iterator[str]:
    family, data = results[0].problem.family, results[0].data
    model, published_data = _FAMILIES[family]
    title = f"{model} on {data.name if published_data else 'synthetic data'}"
    yield f"## {escape_markdown(title)}: {len(data.train)} users of {data.train.sizes[0]:,} records"
    if published_data:
        yield report.stand_in_notice(data.name, *published_data)

    for kind, file in (("runs", family), ("full-k", f"{family}-full-k")):
        found = [result for result in results if kind in result.sweeps]
        if not found:
            continue
        yield _comparison_table(found, kind)
        logs = pd.concat(result.with_gap(report.logs(result.sweeps[kind])) for result in found)
        logs["case"] = logs.case.str.replace(r", rate.*", "", regex=True)
        if len(found) > 1:
            figure = report.curves(logs, _METRICS, title=title, panel="split")
        else:
            figure = report.curves(logs, _METRICS, title=f"{title} ({found[0].problem.split})")
        yield report.saved(figure, out, file)

    for problem, _, sweeps in results:
        if problem.is_tuned:
            runs = sweeps["tuning"].runs
            held_out = f"{runs.fold.nunique()} folds" if "fold" in runs else "a fifth held out"
            yield (
                f"Tuning on {problem.split}, with {held_out} and {runs.rounds_done.max():.0f} "
                "rounds. The rate η₀ of least loss is chosen."
            )
            rows = [
                [name, report.epsilon(folds), report.mean_and_std(folds.val_loss)]
                for name, folds in report.by_case(runs).items()
            ]
            yield report.table(["Run", "ε", "Validation loss (± over any folds)"], rows, runs)


def _comparison_table(results: list[Result], kind: str) -> str:
    headings = ["Split", "Run", "Rounds", "ε", "Paper's bound", "Test accuracy"]
    headings += ["F*", "Gap", "Published gap"]
    rows = []
    for result in results:
        split, clients = result.problem.split, result.data.train
        for name, runs in report.by_case(result.with_gap(result.sweeps[kind].runs)).items():
            rounds = int(runs.rounds_done.max())
            bound = paper_bound(
                users=len(clients),
                records=int(clients.sizes[0]),
                sigma=runs.noise.iloc[0] / 2,
                rounds=rounds,
                steps=int(runs.local_steps.iloc[0]),
            )
            published = PUBLISHED.get(split, {}).get(name.split(",")[0])
            gap = [f"{result.optimum:.3f}", report.mean_and_std(runs.gap, 2), published]
            epsilons = [report.epsilon(runs), format_epsilon(bound, 2)]
            rows.append([split, name, rounds, *epsilons, report.accuracy(runs), *gap])
        if kind == "runs" and (best := result.sweeps.get("best")):
            record = report.first_run(best).record
            row = [split, f"recipe best ({record['model']}, every user)", record["rounds"]]
            rows.append([*row, report.epsilon(best.runs), None, report.accuracy(best.runs)])
    return report.table(headings, rows, *(result.sweeps[kind].runs for result in results))


def _cnn_section(sweep: tffdp.Sweep | None) -> Iterator[str]:
    yield "## The CNN, without noise"
    if sweep is None:
        yield "Not run: CIFAR-10 is not on this machine, and the quick scale does not download it."
        return
    record = report.first_run(sweep).record
    yield report.stand_in_notice(record["data"], "cifar10", "CIFAR-10")
    row = [record["data"], record["clients"], record["rounds"]]
    row += [report.epsilon(sweep.runs), report.accuracy(sweep.runs)]
    yield report.table(["Data", "Clients", "Rounds", "ε", "Held-out accuracy"], [row])
