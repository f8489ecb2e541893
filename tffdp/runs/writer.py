"""The files of a run while it trains: its checkpoint, log, record and statement."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import math
import platform
import re
import secrets
import sys
import time
import warnings
import zlib
from collections.abc import Mapping

import numpy as np

from tffdp.algorithms.round import Job, State
from tffdp.errors import UsageError
from tffdp.privacy import clipping
from tffdp.privacy.mechanisms.interface import PrivacyState
from tffdp.privacy.statement import statement
from tffdp.runs import folder, identity, own_data
from tffdp.runs.log import continued_logger
from tffdp.runs.lookup import Place
from tffdp.runs.run import CHECKPOINT, METRICS

_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 2.0
_MOST_SHARE_FOR_CHECKPOINTS = 0.02
_BYTES_WRITTEN_A_SECOND = 2e8  # a guess, until a checkpoint shows that the disk is slower
_BARE_SERVER_KEYS = ("momentum", "second_moment", "control")  # any other has a prefix
_EARLIER_ATTEMPT = (
    "What this run showed before it was interrupted. Some rounds were done again with the same "
    "noise, and may not have been the same computation. Never release both versions."
)


class RunWriter:
    """It must be made under the folder's lock. Nothing is written before `begin`."""

    def __init__(self, place: Place, job: Job, *, overwrite: bool) -> None:
        self.path, self._overwrite = place.path, overwrite
        self._record = place.identity.record | place.call | own_data.describe(place.experiment.data)
        self._filter_order: float | None = None
        self._source = identity.source_digest(place.experiment)
        earlier = None if overwrite else folder.stored_run(self.path)
        if earlier and place.identity.differences_from(earlier.record):
            raise UsageError(f"Another run has just taken {self.path}. {folder.WAY_OUT}")
        self.is_finished = bool(earlier and earlier.record["stop_reason"])

        privacy = PrivacyState(clipping.planned_clip(job.plan, 0))
        self.job, self.first_state = job, State(0, job.network.initial_weights, privacy)
        self._log_so_far = ""
        self._released: dict[int, int] = {}
        self._redone_rounds_differ = False
        self.resumes = bool(earlier and not self.is_finished)
        if earlier and self.resumes:
            # The first release's digest stays, so that the run groups with its other seeds.
            self._record["experiment"] = earlier.record.get("experiment")
            was_noted = earlier.record.get("redone_rounds_differ")
            self._redone_rounds_differ = bool(was_noted or place.unverified_code)
            self._resume()

    def begin(self, filter_order: float | None) -> None:
        self._filter_order = filter_order
        if self._overwrite:
            folder.remove(self.path)
        # In this order, so that no row is ever logged under a key that could be lost.
        self.write_record(self.first_state.round)
        self._write_checkpoint(self.first_state, self._log_so_far)
        self._log = continued_logger(self.path / METRICS, self.job.plan, self._log_so_far)
        self._saved_at, self._seconds_to_save = time.monotonic(), 0.0

    def note_release(self, state: State) -> None:
        """Called before anything of a round is shown. Done again, it must give the same model."""
        checksum = zlib.crc32(
            repr(state.privacy.clip).encode(), zlib.crc32(state.weights.tobytes())
        )
        if state.round not in self._released:
            folder.append_released(self.path, state.round, checksum)
        elif self._released[state.round] != checksum and not self._redone_rounds_differ:
            self._redone_rounds_differ = True
            self.write_record(state.round - 1)
            warnings.warn(
                f"Round {state.round} came out differently when it was done again, as it may with "
                "another release or machine. The guarantee leaves out the earlier attempt.",
                stacklevel=1,
            )

    def note_steering_by_callback(self, rounds: int) -> None:
        """The callback is no part of a run's identity, so such a run is comparable to no other."""
        if not self._record.get(identity.STEERED):
            self._record |= {identity.STEERED: True, "experiment": secrets.token_hex(6)}
            self.write_record(rounds)
            warnings.warn(
                "Your callback changed something that your other functions read, so this run is "
                "never reloaded or resumed.",
                stacklevel=1,
            )

    def log_row(self, round_number: int, row: Mapping[str, float]) -> None:
        self._log._append(round_number, row)

    def checkpoint_if_due(self, state: State) -> None:
        """Rounds after the last checkpoint that are lost are done again, bit for bit."""
        if self._is_checkpoint_due(state):
            started = time.monotonic()
            self._write_checkpoint(state, self._log.path.read_text(encoding="utf-8"))
            self.write_record(state.round)
            self._saved_at = time.monotonic()
            self._seconds_to_save = self._saved_at - started

    def finish(self, rounds: int, stop_reason: str, test_scores: Mapping[str, float]) -> None:
        self.write_record(rounds, stop_reason, test_scores)
        folder.remove(self.path, folder.FOR_RESUMING)

    def write_record(
        self,
        rounds: int,
        stop_reason: str | None = None,
        test_scores: Mapping[str, float] | None = None,
    ) -> None:
        """Any stop short of the last round may depend on the results, so all rounds are charged."""
        job = self.job
        charged = job.settings.last_round(job.plan)[0]
        figures = {
            "epsilon": job.plan.epsilon(charged),
            "test_acc": math.nan,
            "test_loss": math.nan,
        }
        figures |= test_scores or {}
        results = {
            "rounds": rounds,
            "stop_reason": stop_reason,
            **{name: value if math.isfinite(value) else None for name, value in figures.items()},
            "conditions": job.data.conditions,
            "redone_rounds_differ": self._redone_rounds_differ,
            "source": self._source,
            "device": job.network.device,
            "versions": _versions(job.settings.engine),
        }
        text = statement(
            job.plan,
            completed=rounds,
            charged=charged,
            seeded=job.settings.seed is not None,
            is_finished=stop_reason is not None,
            caveats=self._caveats(),
            conditions=job.data.conditions,
            filter_order=self._filter_order,
        )
        folder.write_record(self.path, self._record | results, text)

    def _resume(self) -> None:
        log, checkpoint = self.path / METRICS, folder.read_checkpoint(self.path)
        if checkpoint is None and self.job.settings.seed is None and log.exists():
            raise UsageError(f"{self.path} is unfinished and has no checkpoint. {folder.AFRESH}")
        if checkpoint is not None:
            state = state_from(checkpoint.arrays)
            if state.weights.shape != self.first_state.weights.shape:
                raise UsageError(f"{self.path / CHECKPOINT} is another model's. {folder.AFRESH}")
            self.job = dataclasses.replace(self.job, key=checkpoint.key)
            self.first_state, self._log_so_far = state, checkpoint.metrics
        self._released = folder.read_released(self.path)
        logged = log.read_bytes().count(b"\n") - 1 if log.exists() else 0
        redone = range(self.first_state.round + 1, logged + 1)
        if not self._released.keys() >= set(redone):  # the first release kept no checksums
            self._redone_rounds_differ = True

    def _is_checkpoint_due(self, state: State) -> bool:
        size = sum(array.nbytes for array in arrays_of(state).values())
        cost = max(self._seconds_to_save, size / _BYTES_WRITTEN_A_SECOND)
        pause = max(cost / _MOST_SHARE_FOR_CHECKPOINTS, _LEAST_SECONDS_BETWEEN_CHECKPOINTS)
        return time.monotonic() >= self._saved_at + pause

    def _write_checkpoint(self, state: State, log: str) -> None:
        folder.write_checkpoint(self.path, folder.Checkpoint(self.job.key, arrays_of(state), log))

    def _caveats(self) -> list[str]:
        settings, caveats = self.job.settings, list(self.job.data.caveats)
        if self._redone_rounds_differ:
            caveats.insert(0, _EARLIER_ATTEMPT)
        if any(callable(value) for name, value in vars(settings).items() if name != "model"):
            caveats.append(
                "Anything that your own functions keep, or read from the data. transform_update "
                "and react must use nothing but what they are given."
            )
        if not isinstance(settings.algorithm, str):
            caveats.append(
                f"Anything that your algorithm {settings.algorithm_name} lets out of a client but "
                "the update that it returns. ε holds only as long as a client's step shares "
                "nothing else with other clients or the server. A client's state is in the "
                "checkpoint, and the training scores that depend on it are not private."
            )
        if not isinstance(settings.model, str):
            caveats.append(
                "Your model's initial weights and fixed layers, such as any that were adapted to "
                "the data. They are treated as public."
            )
        return caveats


def arrays_of(state: State) -> dict[str, np.ndarray]:
    """The state under the checkpoint's keys, which stored runs rely on."""
    arrays = {
        "round": state.round,
        "weights": state.weights,
        "clip": state.privacy.clip,
        "noise": state.privacy.past_noise,
        "average": state.average,
    }
    for name, array in state.server.items():
        arrays[name if name in _BARE_SERVER_KEYS else f"server.{name}"] = array
    for client, own in state.clients.items():
        arrays |= {f"{name}_{client}": array for name, array in own.items()}
    return {name: np.asarray(value) for name, value in arrays.items() if value is not None}


def state_from(arrays: Mapping[str, np.ndarray]) -> State:
    server: dict[str, np.ndarray] = {}
    clients: dict[int, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        if key in _BARE_SERVER_KEYS or key.startswith("server."):
            name = key.removeprefix("server.").removeprefix("optimizer_")
            server["own_control" if name == "control" else name] = array
        elif of_client := re.fullmatch(r"(.+)_(\d+)", key):
            clients.setdefault(int(of_client[2]), {})[of_client[1]] = array
    privacy = PrivacyState(float(arrays["clip"]), arrays.get("noise"))
    round_, average = int(arrays["round"]), arrays.get("average")
    return State(round_, arrays["weights"], privacy, server, dict(clients), average)


def _versions(engine: str) -> dict[str, str]:
    framework = sys.modules["keras"].backend.backend()  # "tensorflow" or "jax"
    modules = ["tffdp", framework, "keras", "numpy"]
    if engine == "tff":
        modules.append("tensorflow_federated")
    return {name: sys.modules[name].__version__ for name in modules} | {
        "dp_accounting": importlib.metadata.version("dp-accounting"),
        "python": platform.python_version(),
    }
