"""The one training loop: sample, step, score, log, checkpoint."""

import dataclasses
import importlib.metadata
import io
import math
import platform
import sys
import time
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from tffdp import seeds
from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.privacy import mechanism
from tffdp.privacy.plan import Plan, draw_cohort
from tffdp.privacy.statement import statement
from tffdp.runs import folder
from tffdp.runs.log import COLUMNS, continued_logger
from tffdp.runs.run import CHECKPOINT, METRICS, MODEL, Run, load_run
from tffdp.training import fast_engine, identity, models, scores
from tffdp.training.assembly import assemble
from tffdp.training.settings import Settings
from tffdp.training.state import Engine, Job, Report, State

_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 2.0
_MOST_SHARE_FOR_CHECKPOINTS = 0.02
_MOST_WEIGHT = 1e12
_MOST_CONTROL_BYTES = 4 * 2**30


def run_in_folder(
    path: Path,
    overwrite: bool,
    record: dict[str, Any],
    data: FederatedData,
    plan: Plan,
    model: Any,
    settings: Settings,
    progress: bool,
) -> Run:
    """Starts or resumes the run that `record` describes. All checks come before any writing."""
    whole, network, prepared = assemble(model, data, settings.seed)
    if (
        settings.uses_controls
        and plan.clients * network.initial_weights.nbytes > _MOST_CONTROL_BYTES
    ):
        raise UsageError(
            "SCAFFOLD keeps a copy of the weights for each client, which here is over 4 GiB. Use "
            "fewer clients or a smaller model."
        )
    running = fast_engine.running
    if settings.engine == "tff":
        from tffdp.training.federated.engine import running

    with folder.locked(path):
        earlier = None if overwrite else folder.earlier_run(path, identity.compared(record))
        if earlier and earlier.record["stop_reason"]:  # another process has just finished it
            return earlier
        checkpoint = folder.read_checkpoint(path) if earlier else None
        if checkpoint is None:
            if earlier and settings.seed is None and (path / METRICS).exists():
                raise UsageError(
                    f"{path} is unfinished and its checkpoint is gone. --overwrite "
                    "(overwrite=True) starts it afresh, which spends its ε again."
                )
            folder.remove(path)
            first = State(0, network.initial_weights, float(mechanism.clips(plan)[0]), {})
            checkpoint = folder.Checkpoint(seeds.key_from(settings.seed), first.to_arrays(), "")
        job = Job(prepared, plan, settings, network, checkpoint.key)
        _Loop(job, whole, path, record, checkpoint).run(running(job), progress)
    return load_run(path)


class _Loop:
    def __init__(
        self,
        job: Job,
        model: Any,
        path: Path,
        record: dict[str, Any],
        checkpoint: folder.Checkpoint,
    ) -> None:
        self.job, self.model, self.path, self.record = job, model, path, record
        self.state = State.from_arrays(checkpoint.arrays)
        self.last_round, self.planned_reason = job.settings.last_round(job.plan)
        self.validation_losses: list[float] = []
        if checkpoint.metrics:
            rows = pd.read_csv(io.StringIO(checkpoint.metrics), float_precision="round_trip")
            self.validation_losses = rows["val_loss"].dropna().tolist()
        self.has_warned = False
        # In this order, so that no row is ever logged under a key that could be lost.
        self._write_record(None, {})
        folder.write_checkpoint(path, checkpoint)
        self.log = continued_logger(path / METRICS, job.plan, checkpoint.metrics)

    def run(self, running: AbstractContextManager[Engine], progress: bool) -> None:
        try:
            with running as engine:
                stop_reason = self._train(engine, progress)
        except KeyboardInterrupt:
            self._write_record(None, {})
            raise
        job = self.job
        weights = job.network.split(self.state.model_weights)
        models.save(self.model, weights, job.data, self.path / MODEL)
        self._write_record(stop_reason, self._score("test"))
        folder.remove(self.path, (CHECKPOINT,))
        if stop_reason == "diverged":
            warnings.warn(
                f"The run diverged in round {self.state.round}. Lower client_lr or server_lr.",
                stacklevel=1,
            )

    def _train(self, engine: Engine, progress: bool) -> str:
        job, shown = self.job, {}
        next_checkpoint = time.monotonic() + _LEAST_SECONDS_BETWEEN_CHECKPOINTS
        with tqdm(
            desc=self.path.name,
            initial=self.state.round,
            total=self.last_round,
            unit="round",
            mininterval=0.2 if sys.stderr.isatty() else 2,
            disable=not progress,
        ) as bar:
            while self.state.round < self.last_round:
                before, started = self.state, time.monotonic()
                after, report = engine(before, draw_cohort(job.plan, job.key, before.round))
                self.state = self._averaged(after)
                row = self._row(before, report, time.monotonic() - started)
                self.log.write(self.state.round, **row)
                shown["ε"] = f"{job.plan.epsilons[before.round]:.3f}"
                shown |= {
                    name: f"{row[name]:.3f}" for name in ("train_acc", "val_acc") if name in row
                }
                bar.set_postfix(shown, refresh=False)
                bar.update()
                if reason := self._reason_to_stop(row):
                    return reason
                if time.monotonic() >= next_checkpoint:
                    next_checkpoint = self._checkpoint()
        return self.planned_reason

    def _averaged(self, state: State) -> State:
        window = math.ceil(self.job.settings.average_last * self.last_round)
        count = state.round - (self.last_round - window)
        if count < 1:
            return state
        average = state.recall("average") + (state.weights - state.recall("average")) / count
        return dataclasses.replace(state, memory=state.memory | {"average": average})

    def _row(self, before: State, report: Report, seconds: float) -> dict[str, float]:
        job, settings, state = self.job, self.job.settings, self.state
        row = {"clip": before.clip, "nonfinite_update": int(report.had_nonfinite_update)}
        if report.had_nonfinite_update and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"An update in round {state.round} was not finite, and counted as zero. The column "
                "nonfinite_update marks such rounds. A lower client_lr may help.",
                stacklevel=1,
            )
        if examples := report.tally.examples:
            # Rounded, since the exact fraction would give the cohort's size away.
            row["train_acc"] = round(report.tally.correct / examples, 3)
            row["train_loss"] = report.tally.loss / examples
        is_evaluated = state.round % settings.eval_every == 0 or state.round == self.last_round
        if is_evaluated and len(job.data.validation.rows):
            row |= self._score("val")
        if is_evaluated and settings.log_test:
            row |= self._score("test")
        if settings.diagnostics:
            row |= scores.diagnostics(
                job, before, state, report, seconds, is_evaluated=is_evaluated
            )
        if settings.callback:
            with models.holding(self.model, job.network.split(state.model_weights)):
                columns = settings.callback(state.round, self.model) or {}
            if not isinstance(columns, dict) or columns.keys() & {*row, *COLUMNS}:
                raise UsageError(f"callback must return a dict of new columns, not {columns!r}.")
            row |= columns
        return row

    def _score(self, prefix: str) -> dict[str, float]:
        data = self.job.data
        clients = data.test if prefix == "test" else data.validation
        found = scores.score(
            self.job.network, self.state.model_weights, clients, table=not data.is_image
        )
        return {f"{prefix}_{name}": value for name, value in found.items()}

    def _reason_to_stop(self, row: dict[str, float]) -> str | None:
        # By the weights alone: the validation rows may be those of protected clients.
        if not np.abs(self.state.weights).max() < _MOST_WEIGHT:
            return "diverged"
        if not math.isnan(row.get("val_loss", math.nan)) and self.state.round < self.last_round:
            self.validation_losses.append(row["val_loss"])
            # Rounds that leave the weights as they are say nothing about progress.
            frozen = self.job.settings.warm_rounds(self.job.plan) // self.job.settings.eval_every
            losses = self.validation_losses[frozen:]
            if losses and len(losses) - 1 - np.argmin(losses) == self.job.settings.patience:
                return "patience"
        return None

    def _checkpoint(self) -> float:
        """Saves the state, and says when to do so next. Lost rounds are redone bit for bit."""
        started = time.monotonic()
        metrics = self.log.path.read_text(encoding="utf-8")
        checkpoint = folder.Checkpoint(self.job.key, self.state.to_arrays(), metrics)
        folder.write_checkpoint(self.path, checkpoint)
        self._write_record(None, {})
        pause = (time.monotonic() - started) / _MOST_SHARE_FOR_CHECKPOINTS
        return time.monotonic() + max(pause, _LEAST_SECONDS_BETWEEN_CHECKPOINTS)

    def _write_record(self, stop_reason: str | None, test_scores: dict[str, float]) -> None:
        """Any stop short of the last round may depend on results, so all rounds are charged."""
        job = self.job
        figures = {"epsilon": job.plan.epsilon(self.last_round), "test_acc": math.nan}
        figures |= {"test_loss": math.nan} | test_scores
        results = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        record = self.record | {"rounds": self.state.round, "stop_reason": stop_reason} | results
        record["versions"] = _versions(job.settings)
        caveats = list(job.data.caveats)
        if job.settings.transform_update or job.settings.server_step or job.settings.callback:
            caveats.append(
                "Anything that your own functions keep, or read from the data. transform_update "
                "must use nothing but the one update that it is given."
            )
        if self.record["model"].startswith("custom-"):
            caveats.append(
                "Your model's initial weights and fixed layers, such as any that were adapted to "
                "the data. They are treated as public."
            )
        text = statement(
            job.plan,
            completed=self.state.round,
            charged=self.last_round,
            seeded=job.settings.seed is not None,
            caveats=caveats,
            is_fitted=bool(job.data.preprocessing or job.data.columns),
        )
        folder.write_record(self.path, record, text)


def _versions(settings: Settings) -> dict[str, str]:
    modules = ["tffdp", "tensorflow", "keras", "numpy"]
    modules += ["tensorflow_federated"] if settings.engine == "tff" else []
    versions = {name: sys.modules[name].__version__ for name in modules}
    return versions | {
        "dp_accounting": importlib.metadata.version("dp-accounting"),
        "python": platform.python_version(),
    }
