"""Running cells on a Ray cluster. A run folder travels as bytes, so no disk is shared."""

import contextlib
import logging
import os
import socket
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tffdp.errors import UsageError, first_line, require_library
from tffdp.paths import write_whole
from tffdp.runs import checkpoint, folder
from tffdp.tools.sweeps import cells
from tffdp.tools.sweeps.grid import Cell

Files = dict[str, bytes]

_RETRIES = 3  # after which the cell itself is the likely cause, as by using too much memory
_SECONDS_TO_CONNECT = 5
# Ray leaves a card in sight of a task that reserves none, and Keras would take all of its memory.
_WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}


def train(address: str, gains: dict[Cell, bool], overwrite: bool) -> Iterator[tuple[Cell, Any]]:
    """Yields each cell with its outcome, as its folder comes back. `gains` is by a GPU."""
    require_library("ray", extra="ray")
    import keras
    import ray

    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():  # else the connection is the caller's to close
            cleanup.callback(ray.shutdown)
            try:
                if address != "auto":  # Ray would keep trying a wrong address for minutes
                    host, port = str(address).rsplit(":", 1)
                    socket.create_connection((host.strip("[]"), port), _SECONDS_TO_CONNECT).close()
                # What an attempt prints before it is lost must not reach the output either.
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                advice = "Give its head's HOST:PORT or auto, on one of its nodes"
                raise UsageError(f"Cannot join Ray at {address}. {advice}: {error}") from None
        elif address not in ("auto", ray.get_runtime_context().gcs_address):
            raise UsageError("This process is on another Ray cluster. Give auto to use that one.")
        has_gpu = ray.cluster_resources().get("GPU", 0) >= 1
        if not has_gpu and any(cell.keywords.get("device") == "gpu" for cell in gains):
            raise UsageError("device is gpu, but the Ray cluster has no GPU.")

        stored, pending = ray.put([cell.experiment for cell in gains]), {}  # they share their data
        cleanup.callback(lambda: [ray.cancel(task) for task in pending])
        for index, cell in enumerate(gains):
            device, engine = cell.experiment.settings.device, cell.experiment.settings.engine
            card = int(
                device == "gpu"
                or (has_gpu and gains[cell] and (device, engine) == ("auto", "fast"))
            )
            # A worker gets these as it starts, since unpacking a Keras model already reads them.
            variables = {"KERAS_BACKEND": keras.backend.backend()} | ({} if card else _WITHOUT_GPU)
            # Only the end of its process frees a card, and max_calls=0 sets no limit.
            needs = {"num_gpus": card, "max_calls": card, "runtime_env": {"env_vars": variables}}
            task = ray.remote(num_cpus=1, max_retries=_RETRIES, **needs)(_on_worker)
            pending[task.remote(stored, index, {} if overwrite else _read(cell.path))] = cell
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                files, outcome = ray.get(done)
                _write(files, pending[done].path, overwrite)
            except (ray.exceptions.RayError, UsageError, OSError) as error:
                outcome = first_line(getattr(error, "cause", None) or error), {}
            yield pending.pop(done), outcome


def _on_worker(experiments: list[Any], index: int, start: Files) -> tuple[Files, cells.Outcome]:
    """Trains in a scratch folder, and returns it whole.

    So an attempt that is lost has released nothing, and a retry with fresh noise costs no more ε.
    """
    for name in ("LOKY_MAX_CPU_COUNT", "TF_NUM_INTRAOP_THREADS"):  # Ray counts a cell as one core
        os.environ.setdefault(name, "1")
    with tempfile.TemporaryDirectory() as scratch:
        _write(start, Path(scratch), overwrite=False)
        outcome = cells.train(experiments[index], Path(scratch), overwrite=False)
        return _read(Path(scratch)), outcome


def _read(path: Path) -> Files:
    return {name: (path / name).read_bytes() for name in folder.FILES if (path / name).exists()}


def _write(files: Files, path: Path, overwrite: bool) -> None:
    # With no checkpoint to fall back on, a new folder must appear in one step.
    target = path if path.exists() else path.with_name(f".{uuid.uuid4().hex}")
    with folder.locked(target):
        if overwrite and files and folder.stored_run(target):
            folder.clear(target)
        for name in reversed(files):  # the record is last, since it calls the run finished
            write_whole(
                target / name, files[name], 0o600 if name == checkpoint.CHECKPOINT else 0o666
            )
        if files and checkpoint.CHECKPOINT not in files:
            folder.forget_secrets(target)
    target.rename(path)  # with its lock closed, since Windows moves no folder with an open file
