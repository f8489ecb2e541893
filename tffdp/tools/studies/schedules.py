"""Noise schedules on federated EMNIST: a thesis that extends TFF's tutorial on privacy."""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import tffdp
from tffdp.analysis.tables import escape_markdown
from tffdp.data import conversion
from tffdp.paths import typed_path
from tffdp.tools.studies import report, running
from tffdp.tools.sweeps.results import largest_epsilon

DATA = "emnist"


class Published(NamedTuple):
    rounds: int
    accuracy: float
    loss: float
    epsilon: float


class Counts(NamedTuple):
    clients: int  # with those held out for validation, as are the training examples
    training_examples: int
    test_examples: int


PUBLISHED = {
    "flat": Published(135, 0.8126, 0.5950, 3.282),
    "step5_low_to_high": Published(80, 0.7721, 0.7806, 2.441),
    "step5_high_to_low": Published(140, 0.7850, 0.7040, 2.411),
}
TFF_EDITION = Counts(3383, 341_873, 40_832)
SEEDS = {"quick": 1, "standard": 3, "main": 3, "paper": 3}
_LEAF_WRITER_ID = re.compile(r"f\d{4}_\d{2}")


def run(out: Path, source: str, scale: str, engine: str) -> str:
    available = tffdp.load(source)
    data = as_many_writers_as_tff(source, available)
    seeds = SEEDS[scale]
    shrink = 10 if scale == "quick" else 1
    cohort = tffdp.calibrate(data, epsilon=3, rounds=100 // shrink).cohort

    as_published: running.Keywords = {
        "cases": [
            {"name": schedule, "schedule": schedule, "stop_after": thesis.rounds // shrink}
            for schedule, thesis in PUBLISHED.items()
        ],
        "cohort": min(95, len(data.train)),
        "noise": 0.95,
        "rounds": 150 // shrink,
    }
    requests: dict[str, running.Keywords] = {"published": as_published | {"seed": 0}}
    if seeds > 1:  # apart, since published/SCHEDULE is itself the run folder of seed 0
        requests["published-more-seeds"] = as_published | {"seeds": range(1, seeds)}
    requests["equal-epsilon"] = {
        "grid": {"schedule": tffdp.SCHEDULES},
        "seeds": range(seeds),
        "epsilon": 3,
        "cohort": cohort,
        "rounds": 100 // shrink,
    }
    for request in requests.values():
        request.update(data=data, engine=engine)
    running.check_all(out, requests, scale)
    *published, equal_epsilon = (
        running.without_failures(tffdp.sweep(**request, out=out / name))
        for name, request in requests.items()
    )

    labels = {f"published/{schedule}": schedule for schedule in PUBLISHED} if seeds > 1 else None
    with warnings.catch_warnings(action="ignore"):  # the report says that their ε differ
        tffdp.compare(published, labels=labels).save(out / "plots" / "published")
    comparison = tffdp.compare(equal_epsilon)
    comparison.save(out / "plots" / "equal-epsilon")
    about_seeds = "Each has one seed."
    if seeds > 1:
        about_seeds = f"Our scores are the mean ± the standard deviation over {seeds} seeds."
    return report.document(
        f"# Noise schedules on {escape_markdown(data.name)}, {len(data.train):,} training clients "
        f"({scale} scale)",
        *about_the_data(data, available),
        "## The published runs",
        "The published figures are on TFF's federated EMNIST. These runs differ in ε and in "
        f"length, so they do not rank the schedules. {about_seeds}",
        _beside_the_published(pd.concat(sweep.runs for sweep in published)),
        f"## All six schedules at ε = 3, with a cohort of {cohort}",
        comparison.to_markdown().rstrip(),
    )


def has_more_writers_than_tff(source: str) -> bool:
    return (
        running.is_tff_database(source)
        and _counts(tffdp.load(source)).clients > TFF_EDITION.clients
    )


def as_many_writers_as_tff(source: str, available: tffdp.FederatedData) -> tffdp.FederatedData:
    """3,383 writers of a database that has more, tested on their own test images as in TFF."""
    if not has_more_writers_than_tff(source):
        return available
    data = tffdp.load(source, clients=TFF_EDITION.clients)
    # `load` pools the test images of every writer, so their writers are read from the source.
    examples = conversion.read_database(typed_path(source))
    writer_of_row = np.array(examples.ids)[examples.owners]
    left_out = _client_ids(available) - _client_ids(data)
    rows = data.test.rows[~np.isin(writer_of_row[data.test.rows], list(left_out))]
    test = dataclasses.replace(data.test, rows=rows, offsets=np.array([0, len(rows)]))
    return dataclasses.replace(data, test=test, options=data.options | {"test_writers": "chosen"})


def _client_ids(data: tffdp.FederatedData) -> set[str]:
    return {*data.train.ids, *data.validation.ids}


def _counts(data: tffdp.FederatedData) -> Counts:
    training_examples = len(data.train.rows) + len(data.validation.rows)
    return Counts(len(_client_ids(data)), training_examples, len(data.test.rows))


def about_the_data(data: tffdp.FederatedData, available: tffdp.FederatedData) -> Iterator[str]:
    counts = _counts(data)
    if counts != TFF_EDITION:
        name = escape_markdown(data.name)
        yield f"**{name} stands in for TFF's federated EMNIST: these are not EMNIST results.**"
    yield "## The data"
    if all(_LEAF_WRITER_ID.fullmatch(client) for client in _client_ids(data)):
        yield "The clients have the ids of writers in LEAF's FEMNIST, the source of TFF's edition."
    rows = [["This study", *counts], ["TFF's edition", *TFF_EDITION]]
    if data is not available:
        rows.insert(0, ["The whole file", *_counts(available)])
        yield (
            f"The file has {_counts(available).clients:,} writers. The study takes "
            f"{counts.clients:,} of them at random, as many as TFF's edition has, and tests on "
            "those writers' test images only. The writers, and the division of their images into "
            "training and test sets, are therefore not TFF's."
        )
    yield report.table(["Data", "Clients", "Training examples", "Test examples"], rows)
    yield (
        f"Of the study's training examples, {len(data.validation.rows):,} are held out for "
        f"validation. That leaves {len(data.train.rows):,} with {len(data.train):,} clients."
    )
    yield from map(escape_markdown, data.caveats)


def _beside_the_published(all_runs: pd.DataFrame) -> str:
    headings = ["Run", "Rounds", "ε", "Published ε", "Test accuracy", "Published accuracy"]
    headings += ["Test loss", "Published loss"]
    rows = []
    for schedule, runs in report.by_case(all_runs).items():
        thesis = PUBLISHED[schedule]
        epsilons = [largest_epsilon(runs, decimals=3), thesis.epsilon]
        accuracies = [report.accuracy(runs), f"{thesis.accuracy:.4f}"]
        losses = [report.mean_and_std(runs.test_loss), f"{thesis.loss:.4f}"]
        rows.append([schedule, int(runs.rounds_done.max()), *epsilons, *accuracies, *losses])
    return report.table(headings, rows, all_runs)
