"""Telling the user when a run will give, or has given, a poor model, and what to try."""

import math
from collections.abc import Iterator

import numpy as np

from tffdp.data import FederatedData
from tffdp.privacy import clipping
from tffdp.privacy.mechanisms import mechanism_of
from tffdp.runs.run import Run
from tffdp.training.experiment import Experiment

_BEST = "recipe='best' (--recipe best)"
# How far all of a run's noise may move each weight, before the model is lost in it.
_LINEAR_DRIFTS = {
    "linear": 10.0,
    "edges": 2.5,
    "edges-moments": 2.5,
    "logistic": 3.0,
    "ngram": 10.0,
}
_DEEP_DRIFT = 0.9
# Noise lengthens a deep model's updates. An adaptive clip follows them, and the noise follows it.
_DEEP_DRIFT_WITH_ADAPTIVE_CLIP = 0.2
_MOST_NOISE_OVER_SIGNAL = 0.1  # the signal of a round is one clip at most
_FAR_BELOW = 0.1
_OF_THE_SERVERS_OPTIMIZER = {"server_optimizer", "server_lr", "server_momentum", "server_decay"}


def unused_settings(experiment: Experiment) -> Iterator[str]:
    """A warning for each setting that another one leaves without effect."""
    plan, settings = experiment.plan, experiment.settings
    if settings.server_step:
        for name in sorted(settings.given & _OF_THE_SERVERS_OPTIMIZER):
            yield f"{name} has no effect, since server_step replaces the server's optimizer."
    if plan.unit == "client" and plan.participation_seed:
        yield "participation_seed has no effect on a client-level run, whose cohorts follow seed."


def before_training(experiment: Experiment) -> str | None:
    """A warning if noise will drown the model. It reads public quantities only."""
    plan, settings = experiment.plan, experiment.settings
    if not plan.noise_multiplier:
        return None
    rounds = settings.last_round(plan)[0]
    noise = mechanism_of(plan).total_noise() * math.sqrt(rounds / plan.rounds)
    if plan.unit == "client" and noise / rounds > _MOST_NOISE_OVER_SIGNAL:
        way_out = "Use more clients or a larger ε, or protect rows with unit='example'."
        if plan.trust == "local":  # a larger cohort takes part more often, and gains nothing
            way_out = "Use more clients, a larger ε or trust='distributed'."
        elif np.mean(plan.cohort_sizes) < plan.clients / 2:
            way_out = f"Use a larger cohort or less noise, or try {_BEST}."
        return (
            f"Noise will drown this model: {np.mean(plan.cohort_sizes):,.0f} clients a round are "
            f"too few to hide one among them at this noise, whatever the learning rate. {way_out}"
        )
    if settings.server_step or settings.server_optimizer == "adam":
        return None  # their steps are not proportional to the noise

    clip = np.mean([clipping.planned_clip(plan, t) for t in range(rounds)])
    rate = settings.server_lr * (1 - settings.server_decay / 2) / (1 - settings.server_momentum)
    rate_name = "server_lr"
    if plan.unit != "client":
        rate, rate_name = rate * settings.client_lr, "client_lr"
    drift = rate * clip * noise
    bearable = _DEEP_DRIFT_WITH_ADAPTIVE_CLIP if plan.clip == "adaptive" else _DEEP_DRIFT
    if isinstance(settings.model, str):
        bearable = _LINEAR_DRIFTS.get(settings.model, bearable)
    if drift <= bearable:
        return None
    lower_rate = getattr(settings, rate_name) * bearable / drift / 3
    return (
        f"Noise will probably drown this model: it moves each weight by about {drift:.2g} over the "
        f"run, and such a model bears about {bearable:g}. Use {_BEST} with its own rates and clip, "
        f"or {rate_name}={lower_rate:.1g}."
    )


def after_training(run: Run, data: FederatedData) -> str | None:
    """A warning if the run ended near chance, or far below its best validation score."""
    if run.record["stop_reason"] == "diverged":  # which has its own warning
        return None
    faults = list(
        _faults_of_accuracy(run, len(data.classes)) if data.classes else _faults_of_regression(run)
    )
    if not faults:
        return None
    way_out = f"Try {_BEST}, or lower learning rates."
    if run.record["recipe"] == "best":
        way_out = "Try more clients, a larger ε or another model. See if it learns with noise=0."
    return f"The run ended {' and '.join(faults)}. {way_out}"


def _faults_of_regression(run: Run) -> Iterator[str]:
    if (r2 := run.record.get("test_r2")) is not None and r2 <= 0:
        yield f"no better than a constant guess (R² {r2:.3g} on the test set)"


def _faults_of_accuracy(run: Run, classes: int) -> Iterator[str]:
    validated = run.metrics.set_index("round")["val_acc"].dropna()
    # On an imbalanced table, only balanced accuracy has a chance level of 1 / classes.
    name = "balanced_acc" if "test_balanced_acc" in run.record else "acc"
    last = run.record.get(f"test_{name}")
    if last is None and len(validated):
        last = validated.iloc[-1]
    chance = 1 / classes
    if last is not None and last < chance + min(0.1, 2 * chance):
        measure = "balanced accuracy" if name == "balanced_acc" else "accuracy"
        yield f"near chance ({measure} {last:.3f}, where guessing gives {chance:.3f})"
    if len(validated) and validated.iloc[-1] < validated.max() - _FAR_BELOW:
        yield (
            f"far below its best validation accuracy ({validated.iloc[-1]:.3f}, after "
            f"{validated.max():.3f} in round {validated.idxmax()})"
        )
