"""The one training loop: do a round, score it, log it, and now and then write a checkpoint."""

import contextlib
import dataclasses
import functools
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager

import keras
import numpy as np
from tqdm import tqdm

from tffdp import seeds
from tffdp.algorithms.round import Engine, Job, Metrics, State, federated_round
from tffdp.backends import assembly
from tffdp.errors import UsageError
from tffdp.models import building, scoring
from tffdp.models.tasks.objective import objective_of
from tffdp.privacy.display import format_epsilon
from tffdp.runs import folder, identity
from tffdp.runs.log import COLUMNS
from tffdp.runs.lookup import Place
from tffdp.runs.run import MODEL, Run, load_run, read_metrics
from tffdp.runs.writer import RunWriter
from tffdp.training.experiment import Experiment
from tffdp.training.reacting import Reaction

Row = dict[str, float]

_MOST_WEIGHT = 1e12


def run_in_folder(place: Place, *, overwrite: bool = False, progress: bool = True) -> Run:
    """Starts or resumes a run. All checks come before any writing."""
    model, job = assemble(place.experiment)
    running = _running_here
    if job.settings.engine == "tff":
        from tffdp.tff_engine.engine import running

    with folder.locked(place.path):
        writer = RunWriter(place, job, overwrite=overwrite)
        if not writer.is_finished:  # another process may just have finished it
            _Loop(model, writer).run(running(writer.job), progress)
    return load_run(place.path)


def assemble(experiment: Experiment) -> tuple[keras.Model, Job]:
    """The whole model, which takes raw inputs, and the job that trains it."""
    data, plan, settings = experiment.data, experiment.plan, experiment.settings
    model = building.build(settings.model, data, settings.seed)
    is_named = isinstance(settings.model, str)
    objective = objective_of(
        model,
        data,
        is_named=is_named,
        loss=settings.loss,
        metrics=settings.metrics,
        class_weight=settings.class_weight,
    )
    device = "cpu" if settings.engine == "tff" else settings.device
    key = seeds.key_from(settings.seed)
    job = assembly.job_for(model, objective, data, plan, settings, key, device, is_named=is_named)
    return model, job


def _running_here(job: Job) -> AbstractContextManager[Engine]:
    return contextlib.nullcontext(functools.partial(federated_round, job))


class _Loop:
    def __init__(self, model: keras.Model, writer: RunWriter) -> None:
        self.model, self.writer = model, writer
        self.job, self.state, self.path = writer.job, writer.first_state, writer.path
        plan, settings = self.job.plan, self.job.settings
        self.last_round, self.planned_reason = settings.last_round(plan)
        self.has_warned = False
        self.reaction = None
        if settings.react:
            self.reaction = Reaction(
                settings.react, plan, self.last_round, self.path, resumes=writer.resumes
            )
        writer.begin(filter_order=self.reaction.filter.order if self.reaction else None)

    def run(self, running: AbstractContextManager[Engine], progress: bool) -> None:
        try:
            with running as engine:
                stop_reason = self._train(engine, progress)
        except KeyboardInterrupt:
            self.writer.write_record(self.state.round)
            raise
        weights = self.job.network.layout.split(self.state.model_weights)
        building.save(self.model, weights, self.job.data, self.path / MODEL)
        self.writer.finish(self.state.round, stop_reason, self._score("test"))
        if stop_reason == "budget":
            warnings.warn(
                f"The run ends after round {self.state.round}: react asked for less noise than the "
                "budget had left.",
                stacklevel=1,
            )
        if lost := (read_metrics(self.path).filter(["released"]) == 0).to_numpy().sum():
            warnings.warn(
                f"{lost:,} of {self.state.round:,} rounds had fewer than min_survivors clients. "
                "They released nothing, and are still charged.",
                stacklevel=1,
            )
        if stop_reason == "diverged":
            warnings.warn(
                f"The run diverged in round {self.state.round}. Lower client_lr or server_lr.",
                stacklevel=1,
            )

    def _train(self, engine: Engine, progress: bool) -> str:
        """Does the rounds that are left, and returns why it stopped."""
        shown = {}
        with tqdm(
            desc=f"{self.path.name} on the {self.job.network.device.upper()}",
            initial=self.state.round,
            total=self.last_round,
            unit="round",
            mininterval=0.2 if sys.stderr.isatty() else 2,
            disable=not progress,
        ) as bar:
            while self.state.round < self.last_round:
                row = self._round(engine)
                if row is None:
                    return "budget"
                is_conditional = self.job.data.conditions and row["epsilon"] < math.inf
                shown["conditional ε" if is_conditional else "ε"] = format_epsilon(
                    row["epsilon"], 3
                )
                for name in [name for name in ("train_acc", "val_acc", "val_rmse") if name in row]:
                    shown[name] = f"{row[name]:#.3g}"
                bar.set_postfix(shown, refresh=False)
                bar.update()
                if reason := self._reason_to_stop(row):
                    return reason
                self.writer.checkpoint_if_due(self.state)
        return self.planned_reason

    def _round(self, engine: Engine) -> Row | None:
        """Does the next round and logs its row, unless the Rényi filter refuses it."""
        plan, before, started = self.job.plan, self.state, time.monotonic()
        noise, epsilon = plan.noise_multipliers[before.round], plan.epsilons[before.round]
        factor = 1.0
        if self.reaction:
            weights = self.job.network.layout.split(before.model_weights.copy())
            chosen = self.reaction.noise(before.round, weights)
            if chosen is None:
                return None
            factor, noise, epsilon = chosen / noise, chosen, plan.epsilon(self.last_round)
        with self._watching_algorithm():
            after, metrics = engine(before, factor)
        self.state = self._with_average(after)
        self.writer.note_release(self.state)
        row = {"epsilon": epsilon, "sigma": noise, "clip": before.privacy.clip}
        row |= metrics.of_mechanism | self._training_columns(metrics)
        row |= self._other_columns(metrics, time.monotonic() - started)
        row |= self._callback_columns(row)
        self.writer.log_row(self.state.round, row)
        return row

    @contextlib.contextmanager
    def _watching_algorithm(self) -> Iterator[None]:
        """In the first round, notices a user's algorithm that keeps something outside a state."""
        settings = self.job.settings
        is_watched = self.state is self.writer.first_state and not isinstance(
            settings.algorithm, str
        )
        before = is_watched and identity.hooks_fingerprint(settings)
        yield
        if is_watched and before != identity.hooks_fingerprint(settings):
            warnings.warn(
                f"{settings.algorithm_name} changed itself or a value outside it. That is in no "
                "checkpoint, and ε does not hold if it passes one client's data to another or to "
                "the server. Use client.state or server.state.",
                stacklevel=1,
            )

    def _with_average(self, state: State) -> State:
        window = math.ceil(self.job.settings.average_last * self.last_round)
        count = state.round - (self.last_round - window)
        if count < 1:
            return state
        average = state.model_weights + (state.weights - state.model_weights) / count
        return dataclasses.replace(state, average=average)

    def _training_columns(self, metrics: Metrics) -> Row:
        row: Row = {"nonfinite_update": int(metrics.had_nonfinite_update)}
        if metrics.had_nonfinite_update and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"An update in round {self.state.round} was not finite, and counted as zero. The "
                "column nonfinite_update marks such rounds. A lower client_lr may help.",
                stacklevel=1,
            )
        if examples := metrics.tally.examples:
            if self.job.network.objective.task.has_classes:
                # Rounded, since the exact fraction would give the cohort's size away.
                row["train_acc"] = round(metrics.tally.correct / examples, 3)
            row["train_loss"] = metrics.tally.loss / examples
        return row

    def _other_columns(self, metrics: Metrics, seconds: float) -> Row:
        job, settings, done = self.job, self.job.settings, self.state.round
        is_evaluated = done % settings.eval_every == 0 or done == self.last_round
        row: Row = {}
        if is_evaluated and len(job.data.validation.rows):
            row |= self._score("val")
        if is_evaluated and settings.log_test:
            row |= self._score("test")
        if settings.diagnostics:
            figures = _of_updates(job, metrics, seconds)
            if is_evaluated:
                figures |= scoring.of_all_clients(job.network, self.state.model_weights, job.data)
            row |= {f"nonprivate_{name}": value for name, value in figures.items()}
        return row

    def _callback_columns(self, row: Row) -> Row:
        if not (callback := self.job.settings.callback):
            return {}
        before = identity.hooks_fingerprint(self.job.settings)
        with building.holding(self.model, self.job.network.layout.split(self.state.model_weights)):
            columns = callback(self.state.round, self.model) or {}
        if before != identity.hooks_fingerprint(self.job.settings):
            self.writer.note_steering_by_callback(self.state.round)
        if not isinstance(columns, dict) or columns.keys() & {*row, *COLUMNS}:
            raise UsageError(f"callback must return a dict of new columns, not {columns!r}.")
        return columns

    def _score(self, prefix: str) -> Row:
        data = self.job.data
        clients = data.test if prefix == "test" else data.validation
        scores = scoring.score(self.job.network, self.state.model_weights, clients, data)
        return {f"{prefix}_{name}": value for name, value in scores.items()}

    def _reason_to_stop(self, row: Row) -> str | None:
        # By the weights alone: the validation rows may be those of protected clients.
        if not abs(self.state.weights).max() < _MOST_WEIGHT:
            return "diverged"
        settings = self.job.settings
        if settings.patience and "val_loss" in row and self.state.round < self.last_round:
            # Rounds that leave the weights as they are say nothing about progress.
            warm_up = settings.warm_up_rounds(self.job.plan)
            losses = read_metrics(self.path)["val_loss"].iloc[warm_up:].dropna()
            if len(losses) and len(losses) - 1 - losses.argmin() == settings.patience:
                return "patience"
        return None


def _of_updates(job: Job, metrics: Metrics, seconds: float) -> dict[str, float]:
    """Diagnostics of the round's raw updates."""
    size = job.network.layout.size
    vectors_each_way = 2 if job.algorithm.traits.sends_unclipped else 1
    figures = {
        "cohort": metrics.cohort,
        "seconds": seconds,
        "bytes": 2 * vectors_each_way * metrics.cohort * job.network.initial_weights.nbytes,
    }
    if metrics.raw_norms:
        norms = np.array(metrics.raw_norms)
        scale = float(np.mean(np.square(metrics.raw_total / len(norms))))
        figures["update_scale"] = scale
        figures["update_variance"] = max(np.mean(norms**2) / size - scale, 0)
        figures["largest_update"] = norms.max()
        if job.plan.unit == "client":
            figures["share_clipped"] = metrics.clipped / metrics.cohort
    return figures
