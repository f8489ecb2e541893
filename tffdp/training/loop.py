"""The one training loop: do a round, score it and log it."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import pickle
import sys
import time
import warnings
from pathlib import Path

import cloudpickle
import keras
import numpy as np
from tqdm import tqdm

from tffdp.algorithms.round import Engine, Job, Metrics, State, federated_round
from tffdp.backends import assembly
from tffdp.errors import UsageError
from tffdp.models import building, scoring
from tffdp.models.tasks.objective import Objective, objective_of
from tffdp.privacy.accounting.renyi_filter import RenyiFilter
from tffdp.privacy.display import format_epsilon
from tffdp.runs import folder
from tffdp.runs.checkpoint import AFRESH, Checkpoint
from tffdp.runs.log import COLUMNS, HEADER
from tffdp.runs.run import MODEL, Run
from tffdp.runs.writer import RunWriter
from tffdp.training import reporting
from tffdp.training.experiment import Experiment
from tffdp.training.reacting import Reaction

Row = dict[str, float]

_MOST_WEIGHT = 1e12


def model_of(experiment: Experiment, key: int) -> tuple[keras.Model, Objective]:
    """The whole model, which takes raw inputs, and what it is trained for."""
    data, settings = experiment.data, experiment.settings
    # A resumed run builds the same random layers again. The hash keeps them from telling the key.
    secret_seed = int(hashlib.sha256(str(key).encode()).hexdigest(), 16)
    model = building.build(settings.model, data, secret_seed if settings.seed is None else key)
    losses = {name: getattr(settings, name) for name in ("loss", "metrics", "class_weight")}
    return model, objective_of(model, data, is_named=isinstance(settings.model, str), **losses)


def job_of(experiment: Experiment, model: keras.Model, objective: Objective, key: int) -> Job:
    data, plan, settings = experiment.data, experiment.plan, experiment.settings
    device = "cpu" if settings.engine == "tff" else settings.device
    is_named = isinstance(settings.model, str)
    return assembly.job_for(model, objective, data, plan, settings, key, device, is_named=is_named)


def run(
    experiment: Experiment,
    model: keras.Model,
    job: Job,
    path: Path,
    earlier: Run | None,
    start: Checkpoint | None,
    *,
    progress: bool,
) -> None:
    """Starts a run in its locked folder, or goes on with the earlier one."""
    settings, start = experiment.settings, start or Checkpoint(job.key, job.first_state(), HEADER)
    if start.state.weights.shape != job.network.initial_weights.shape:
        raise UsageError(f"The checkpoint in {path} is another model's. {AFRESH}")
    record = reporting.first_record(experiment, job.network.device)
    if earlier:
        record |= {name: earlier.record[name] for name in ("experiment", "redone_rounds_differ")}
    budget = RenyiFilter(job.plan, experiment.last_round) if settings.react else None
    reaction = budget and Reaction(settings.react, budget, path / folder.CHOSEN_NOISE)
    statement = functools.partial(reporting.statement_of, experiment, budget and budget.order)
    with _engine(job, settings.engine) as do_round:
        writer = RunWriter(path, start, record, statement)
        _Loop(experiment, model, job, do_round, reaction, writer, start.state).run(progress)


def _engine(job: Job, name: str) -> contextlib.AbstractContextManager[Engine]:
    if name == "fast":
        return contextlib.nullcontext(functools.partial(federated_round, job))
    from tffdp.tff_engine.engine import running  # TFF takes seconds to load

    return running(job)


@dataclasses.dataclass
class _Loop:
    experiment: Experiment
    model: keras.Model
    job: Job
    do_round: Engine
    reaction: Reaction | None
    writer: RunWriter
    state: State

    def run(self, progress: bool) -> None:
        job, (last_round, planned_reason) = self.job, self.experiment.ending
        self.model.stop_training, reason, shown = False, None, {}
        with tqdm(
            desc=f"{self.writer.path.name} on the {job.network.device.upper()}",
            initial=self.state.round,
            total=last_round,
            unit="round",
            mininterval=0.2 if sys.stderr.isatty() else 2,
            disable=not progress,
        ) as bar:
            while not reason and self.state.round < last_round:
                if (row := self._round()) is None:
                    reason = "budget"
                    break
                label = (
                    "conditional ε" if job.data.conditions and job.plan.noise_multiplier else "ε"
                )
                shown[label] = format_epsilon(row["epsilon"], 3)
                shown |= {
                    n: f"{row[n]:#.3g}" for n in ("train_acc", "val_acc", "val_rmse") if n in row
                }
                bar.set_postfix(shown, refresh=False)
                bar.update()
                reason = self._reason_to_stop(row)
        building.save(self.model, self._weights(), job.data, self.writer.path / MODEL)
        self.writer.finish(self.state.round, reason or planned_reason, self._scores("test"))

    def _round(self) -> Row | None:
        """Does the next round and logs its row, unless the Rényi filter refuses it."""
        plan, before, started = self.job.plan, self.state, time.monotonic()
        planned_noise, epsilon = plan.noise_multipliers[before.round], plan.epsilons[before.round]
        noise: float | None = planned_noise
        if self.reaction:
            noise = self.reaction.noise(self.writer.log, self._weights())
            epsilon = plan.epsilon(self.experiment.last_round)
        if noise is None:
            return None
        after, metrics = self._watched_round(noise / planned_noise if self.reaction else 1.0)
        self.state = self._with_average(after)
        self.writer.note_release(before, self.state)

        row = {
            "round": after.round,
            "epsilon": epsilon,
            "sigma": noise,
            "clip": before.privacy.clip,
        }
        row |= metrics.of_mechanism | {"nonfinite_update": int(metrics.had_nonfinite_update)}
        row |= self._measurements(metrics, time.monotonic() - started)
        if callback := self.experiment.settings.callback:
            with building.holding(self.model, self._weights()):
                columns = callback(after.round, self.model) or {}
            if not isinstance(columns, dict) or columns.keys() & {*row, *COLUMNS}:
                raise UsageError(f"callback must return a dict of new columns, not {columns!r}.")
            row |= columns
        self.writer.log_row(row)
        return row

    def _watched_round(self, noise_factor: float) -> tuple[State, Metrics]:
        """In the first round, notices an algorithm that keeps something outside its states."""
        algorithm, before = self.job.settings.algorithm, None
        if not self.state.round:
            with contextlib.suppress(TypeError, pickle.PicklingError):
                before = cloudpickle.dumps(algorithm)
        result = self.do_round(self.state, noise_factor)
        if before and before != cloudpickle.dumps(algorithm):
            warnings.warn(
                f"{type(algorithm).__name__} changed itself or a value outside it. That is in no "
                "checkpoint, and ε does not hold if it passes one client's data to another or to "
                "the server. Use client.state or server.state.",
                stacklevel=1,
            )
        return result

    def _with_average(self, state: State) -> State:
        last_round = self.experiment.last_round
        count = (
            state.round - last_round + math.ceil(self.experiment.settings.average_last * last_round)
        )
        if count < 1:
            return state
        average = state.model_weights + (state.weights - state.model_weights) / count
        return dataclasses.replace(state, average=average)

    def _measurements(self, metrics: Metrics, seconds: float) -> Row:
        job, settings, done, row = self.job, self.experiment.settings, self.state.round, {}
        if examples := metrics.tally.examples:
            row["train_loss"] = metrics.tally.loss / examples
            if job.data.classes:  # rounded, since the exact fraction would tell the cohort's size
                row["train_acc"] = round(metrics.tally.correct / examples, 3)
        is_validated = done % settings.eval_every == 0 or done == self.experiment.last_round
        if is_validated and len(job.data.validation.rows):
            row |= self._scores("val")
        if is_validated and settings.log_test:
            row |= self._scores("test")
        if settings.diagnostics:
            figures = _of_raw_updates(job, metrics) | {"seconds": seconds}
            if is_validated:
                figures |= scoring.of_all_clients(job.network, self.state.model_weights, job.data)
            row |= {f"nonprivate_{name}": value for name, value in figures.items()}
        return row

    def _scores(self, part: str) -> Row:
        data = self.job.data
        clients = data.test if part == "test" else data.validation
        scores = scoring.score(self.job.network, self.state.model_weights, clients, data)
        return {f"{part}_{name}": value for name, value in scores.items()}

    def _weights(self) -> list[np.ndarray]:
        return self.job.network.layout.split(self.state.model_weights.copy())

    def _reason_to_stop(self, row: Row) -> str | None:
        # By the weights alone: the validation rows may be those of protected clients.
        if not abs(self.state.weights).max() < _MOST_WEIGHT:
            return "diverged"
        settings, is_early = self.experiment.settings, self.state.round < self.experiment.last_round
        if is_early and settings.patience and "val_loss" in row:
            # Rounds that leave the weights as they are say nothing about progress.
            warm_up = settings.warm_up_rounds(self.job.plan)
            losses = self.writer.log.frame()["val_loss"].iloc[warm_up:].dropna()
            if len(losses) and len(losses) - 1 - losses.argmin() == settings.patience:
                return "patience"
        return "callback" if is_early and self.model.stop_training else None


def _of_raw_updates(job: Job, metrics: Metrics) -> Row:
    weights, vectors_each_way = job.network.initial_weights, 1 + job.settings.traits.sends_unclipped
    figures: Row = {"cohort": metrics.cohort}
    figures["bytes"] = 2 * vectors_each_way * metrics.cohort * weights.nbytes
    if norms := metrics.raw_norms:
        scale = figures["update_scale"] = float(np.mean(np.square(metrics.raw_total / len(norms))))
        figures["update_variance"] = max(np.mean(np.square(norms)) / weights.size - scale, 0)
        figures["largest_update"] = max(norms)
        if not job.plan.is_dp_sgd:
            figures["share_clipped"] = metrics.clipped / metrics.cohort
    return figures
