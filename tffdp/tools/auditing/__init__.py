"""`audit`: trains with canaries among the data, and scores each against the released models."""

import dataclasses
import math
import secrets
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tffdp import paths, quiet, seeds
from tffdp.errors import UsageError, whole_number
from tffdp.privacy.plan import Plan
from tffdp.privacy.samplers import sampler_of
from tffdp.tools.auditing.result import Audit
from tffdp.tools.findings import Folder, check_unused
from tffdp.training.experiment import Experiment
from tffdp.training.train import run_experiment

_MIN_CANARIES = 40  # so that the coins leave some of each kind
_MIN_WEIGHTS = 1000  # with fewer, a random direction's score is not normal
_MAX_FLOATS = 2**29  # of the training data, and of all the rounds' models
_TIMES_THE_CLIP = 1000


def audit(
    data: Any,
    plan: Plan | None = None,
    *,
    canaries: int | None = None,
    out: Folder | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Audit:
    """Runs what `train` would, with canaries in the places of some clients, and measures their ε.

    At example level they take the places of examples. No run folder is kept.

    Args:
        canaries: How many. A coin decides for each whether it is inserted or sends nothing. By
            default a third of the clients (or examples), and 1,000 at most.
        out: A folder for the figures and the plot.
        overwrite: Replace an earlier audit in that folder.
        options: Any keyword of `train` that describes the data, the plan or the training.
    """
    if out:
        check_unused(paths.typed_path(out), "audit", overwrite)
    experiment = Experiment.of(data, plan, options)
    data, plan, settings = experiment.data, experiment.plan, experiment.settings
    if plan.is_by_person or data.task != "classification":
        raise UsageError("An audit is for classification, and does not support unit person.")
    if settings.callback or not settings.client_lr or not settings.server_lr:
        raise UsageError("An audit needs learning rates above 0, and takes no callback.")
    places = len(data.train.rows) if plan.is_dp_sgd else len(data.train)
    if places < _MIN_CANARIES:
        raise UsageError(f"An audit needs {_MIN_CANARIES} training {plan.unit}s, not {places}.")
    canaries = np.clip(places // 3, _MIN_CANARIES, 1000) if canaries is None else canaries
    count = whole_number("canaries", canaries, least=_MIN_CANARIES, most=min(places, 100_000))

    # The audit must know the cohorts. It keeps no model, so its seed need not be a secret.
    seed = secrets.randbits(31) if settings.seed is None else settings.seed
    random = seeds.generator(seed, seeds.Stream.CANARIES)
    key, is_inserted = int(random.integers(2**62)), random.random(count) < 0.5
    hosts, marks = random.choice(places, count, replace=False), np.zeros(places)
    marks[hosts] = np.arange(1, count + 1) * np.where(is_inserted, 1, -1)

    quiet.load_keras()  # only now, since it takes seconds
    from tffdp.models import building
    from tffdp.tools.auditing import canaries as planted

    clip = float(np.nan_to_num(max(map(plan.clip_in, range(plan.rounds))), posinf=1))
    length = _TIMES_THE_CLIP * clip / (1 if plan.is_dp_sgd else settings.client_lr)
    host = planted.hosting(building.build(settings.model, data, seed), key, length)
    released = [planted.weights_of(host)]
    weights, inputs = len(released[0]), len(data.train.rows) * math.prod(data.shape)
    if weights < _MIN_WEIGHTS or max(weights * experiment.last_round, inputs) > _MAX_FLOATS:
        raise UsageError(
            f"An audit needs a model of {_MIN_WEIGHTS:,} weights or more, such as mlp, and holds "
            f"the data and all rounds' models, each 2 GiB at most. This model has {weights:,}."
        )

    def watch(round_: int, model: Any) -> None:
        released.append(planted.weights_of(model))

    watched = dataclasses.replace(settings, seed=seed, model=host, callback=watch)
    marked = planted.marked(data, marks if plan.is_dp_sgd else np.repeat(marks, data.train.sizes))
    audited = dataclasses.replace(experiment, data=marked, settings=watched)
    with tempfile.TemporaryDirectory() as folder:
        run = run_experiment(audited, Path(folder, "audit"), progress=progress)
    if run.record["stop_reason"] == "diverged":
        released.pop()

    is_counted = np.ones((count, len(released) - 1), bool)
    if plan.trust != "central":  # the server knows each client's rounds, and so may the audit
        for round_, column in enumerate(is_counted.T):
            column[:] = np.isin(hosts, sampler_of(plan).cohort(seed, round_))
    scores = planted.scores(np.diff(released, axis=0), key, is_counted)
    title = f"{count:,} canary {plan.unit}s in {data.name}; {plan.rounds:,}-round plan, "
    title += f"{plan.noise_name}, {settings.engine} engine, δ = {plan.delta:g}"
    result = Audit(title, run, data.conditions, scores.assign(is_inserted=is_inserted))
    if out:
        result.save(out)
    return result
