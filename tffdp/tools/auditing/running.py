"""`audit`: trains with canaries among the data, and scores each against the released models."""

import dataclasses
import importlib.util
import math
import os
import secrets
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tffdp import seeds
from tffdp.data import FederatedData
from tffdp.errors import UsageError, whole_number
from tffdp.models import layout
from tffdp.privacy import clipping, samplers
from tffdp.privacy.plan import Plan
from tffdp.runs.identity import identify
from tffdp.runs.lookup import Place
from tffdp.tools.auditing.result import Audit
from tffdp.training.experiment import Experiment, Request, resolve

_DEFAULT_CANARIES = 1000
_MIN_CANARIES = 40  # so that the coins leave some of each kind
_MAX_CANARIES = 100_000
_MIN_WEIGHTS = 1000  # with fewer, a random direction's score is not normal
_MAX_FLOATS = 2**29  # of the training data, and of all the rounds' models
_TIMES_THE_CLIP = 1000
_SCORED_AT_ONCE = 32


def audit(
    data: Any,
    plan: Plan | None = None,
    *,
    canaries: int | None = None,
    recipe: str = "thesis",
    progress: bool = True,
    **options: Any,
) -> Audit:
    """Runs what `train` would, with canaries in the places of some clients, and measures their ε.

    At example level they take the places of examples. No run folder is kept.

    Args:
        canaries: How many. A coin decides for each whether it is inserted or sends nothing. By
            default a third of the clients (or examples), and 1,000 at most.
        options: Any keyword of `train` that describes the data, the plan or the training.
    """
    experiment = resolve(Request.of(data, plan, options | {"recipe": recipe}))
    data, plan, settings = experiment.data, experiment.plan, experiment.settings
    if plan.unit == "person":
        raise UsageError("An audit does not support unit person: its canaries are clients or rows.")
    if data.task != "classification":
        raise UsageError(f"An audit's canaries are made for classification, not for {data.task}.")
    if not importlib.util.find_spec("tensorflow") or os.environ.get("KERAS_BACKEND") == "jax":
        raise UsageError("An audit's canaries need TensorFlow, and KERAS_BACKEND=tensorflow.")
    places = len(data.train) if plan.unit == "client" else len(data.train.rows)
    if places < _MIN_CANARIES:
        raise UsageError(f"An audit needs {_MIN_CANARIES} training {plan.unit}s, not {places}.")
    if canaries is None:
        canaries = int(np.clip(places // 3, _MIN_CANARIES, _DEFAULT_CANARIES))
    canaries = whole_number(
        "canaries", canaries, least=_MIN_CANARIES, most=min(places, _MAX_CANARIES)
    )
    if settings.callback or not settings.client_lr or not settings.server_lr:
        raise UsageError("An audit needs learning rates above 0, and takes no callback.")

    # The audit must know the cohorts. It keeps no model, so its seed need not be a secret.
    seed = secrets.randbits(31) if settings.seed is None else settings.seed
    random = seeds.generator(seed, seeds.Stream.CANARIES)
    key, is_inserted = int(random.integers(2**62)), random.random(canaries) < 0.5
    marks = np.zeros(places)
    numbers = np.arange(1, canaries + 1)
    hosts = random.choice(places, canaries, replace=False)
    marks[hosts] = np.where(is_inserted, numbers, -numbers)
    if plan.unit == "client":
        marks = np.repeat(marks, data.train.sizes)

    from tffdp.models import building
    from tffdp.tools.auditing.canaries import hosting, marked  # TensorFlow takes seconds to load
    from tffdp.training.loop import run_in_folder

    def weights_of(model: Any) -> np.ndarray:
        return layout.join([variable.numpy() for variable in model.trainable_variables])

    largest_clip = max(clipping.planned_clip(plan, t) for t in range(plan.rounds))
    clip = float(np.nan_to_num(largest_clip, posinf=1))
    length = _TIMES_THE_CLIP * clip / (settings.client_lr if plan.unit == "client" else 1)
    host = hosting(building.build(settings.model, data, seed), key, length)
    released = [weights_of(host)]
    _check_sizes(data, len(released[0]), settings.last_round(plan)[0])
    settings = dataclasses.replace(
        settings, seed=seed, model=host, callback=lambda _, m: released.append(weights_of(m))
    )
    audited = Experiment(marked(data, marks), plan, settings)
    with tempfile.TemporaryDirectory() as folder:
        place = Place(Path(folder, "audit"), audited, identify(audited))
        run = run_in_folder(place, progress=progress)
    if run.record["stop_reason"] == "diverged":
        warnings.warn("The audit leaves out the round that diverged.", stacklevel=2)
        released.pop()
    final, by_round = _cosines(np.array(released), key, canaries)
    if plan.trust != "central":  # the server knows each client's rounds, and so may the audit
        cohorts = [samplers.draw_cohort(plan, seed, t) for t in range(len(released) - 1)]
        took_part = np.array([np.isin(hosts, cohort) for cohort in cohorts]).reshape(-1, canaries)
        final = _cosines_in_own_rounds(np.array(released), key, took_part.T)
    return Audit(
        plan=plan,
        data=data.name,
        engine=settings.engine,
        claimed=run.epsilon,
        scores={"final": final, "by_round": by_round, "is_inserted": is_inserted},
        weights=len(released[0]),
        conditions=data.conditions,
    )


def _check_sizes(data: FederatedData, weights: int, rounds: int) -> None:
    if weights < _MIN_WEIGHTS:
        raise UsageError(
            f"An audit needs a model of {_MIN_WEIGHTS:,} weights or more, and this one has "
            f"{weights:,}. Try model mlp."
        )
    if max(weights * rounds, len(data.train.rows) * math.prod(data.shape)) > _MAX_FLOATS:
        raise UsageError(
            "An audit holds the training data and every round's model, each of 2 GiB at most. Use "
            "fewer clients or rounds, or a smaller model."
        )


def _cosines(released: np.ndarray, key: int, canaries: int) -> tuple[np.ndarray, np.ndarray]:
    """Each canary's cosine with the whole run's change, and its largest with one round's."""
    from tffdp.tools.auditing.canaries import direction

    changes = np.vstack([released[-1] - released[0], np.diff(released, axis=0)])
    changes /= np.maximum(np.linalg.norm(changes, axis=1, keepdims=True), 1e-30)
    numbers = range(1, canaries + 1)
    batches = (
        numbers[start : start + _SCORED_AT_ONCE] for start in range(0, canaries, _SCORED_AT_ONCE)
    )
    directions = (np.array([direction(changes.shape[1], key, j) for j in each]) for each in batches)
    cosines = np.vstack([each @ changes.T for each in directions]).astype(float)
    return cosines[:, 0], cosines[:, 1:].max(axis=1, initial=-1)


def _cosines_in_own_rounds(released: np.ndarray, key: int, took_part: np.ndarray) -> np.ndarray:
    """Each canary's cosine with the change in its own rounds. The others add only noise."""
    from tffdp.tools.auditing.canaries import direction

    changes, cosines = np.diff(released, axis=0), []
    for number, rounds in enumerate(took_part, start=1):
        change = changes[rounds].sum(axis=0)
        length = max(float(np.linalg.norm(change)), 1e-30)
        cosines.append(np.dot(direction(len(change), key, number), change) / length)
    return np.array(cosines, float)
