"""Running cells on a Ray cluster. A run folder travels as bytes, so no disk is shared."""

import contextlib
import json
import logging
import os
import re
import socket
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tffdp.data import FederatedData
from tffdp.errors import TrainingWarning, UsageError
from tffdp.paths import partial_path, write_whole
from tffdp.runs import folder
from tffdp.runs.code_digest import for_worker
from tffdp.runs.run import CHECKPOINT, METRICS, MODEL, RECORD, STATEMENT
from tffdp.tools.sweeps.cells import Cell, Outcome, describe_error, train_cell, with_features

try:
    import ray
except ImportError:
    raise UsageError('A sweep on Ray needs Ray. Install it: pip install "ray>=2.61"') from None

Files = dict[str, bytes]

# In the order that is safe to write.
_FILES = (*folder.FOR_RESUMING, METRICS, MODEL, STATEMENT, RECORD)
_RETRIES = 3  # after which the cell itself is the likely cause, as by using too much memory
_SECONDS_TO_CONNECT = 5
# Ray leaves a card in sight of a task that reserves none, and Keras would take all of its memory.
_WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}


def checked_address(address: str) -> str:
    """Refuses a wrong address at once, since Ray would keep trying it for minutes."""
    address = str(address).strip()
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if not parts and address != "auto":
        raise UsageError(f"ray must be the head node's HOST:PORT, or auto, not {address!r}.")
    if parts and ray.is_initialized():
        if address != ray.get_runtime_context().gcs_address:
            raise UsageError("This process is on another Ray cluster. Give auto to use that one.")
    elif parts:
        try:
            socket.create_connection((parts[1], int(parts[2])), _SECONDS_TO_CONNECT).close()
        except (OSError, OverflowError, UnicodeError) as error:
            raise UsageError(f"No Ray cluster answers at {address}: {error}.") from None
    return address


def train_cells(
    address: str, cells: list[Cell], for_gpu: set[Cell], overwrite: bool
) -> Generator[tuple[Cell, Outcome], None, None]:
    """Yields each cell as its run folder comes back. Those in `for_gpu` get a card, if any."""
    with _connected(address):
        has_gpu = ray.cluster_resources().get("GPU", 0) >= 1
        if not has_gpu and any(cell.settings.device == "gpu" for cell in cells):
            raise UsageError(  # or they would wait for ever
                "device is gpu, but the Ray cluster has no GPU. Leave device out, or add a node "
                "that has one."
            )
        on_cpu, on_gpu = _task(has_card=False), _task(has_card=True)
        stored = _stored_once(cells)
        pending: dict[Any, Cell] = {}
        try:
            for cell in cells:
                start = {} if overwrite else _read(cell.path)
                try:
                    options: Any = for_worker(cell.options)  # it arrives as the dictionary
                    task = on_gpu if has_gpu and cell in for_gpu else on_cpu
                    pending[task.remote(*stored[cell.data], options, start)] = cell
                except TypeError as error:  # a function of the user's that cannot be pickled
                    yield cell, Outcome(describe_error(error))
            while pending:
                (done,), _ = ray.wait(list(pending))
                cell = pending.pop(done)
                yield cell, _receive(done, cell, overwrite)
        finally:
            for waiting in pending:
                ray.cancel(waiting)


def _task(*, has_card: bool) -> Any:
    """The variables are set as a worker starts, since unpacking a Keras model already uses them."""
    import keras

    variables = {"KERAS_BACKEND": keras.backend.backend()} | ({} if has_card else _WITHOUT_GPU)
    return ray.remote(
        num_cpus=1,
        num_gpus=int(has_card),
        max_calls=int(has_card),  # only the end of its process frees a card; 0 sets no limit
        max_retries=_RETRIES,
        runtime_env={"env_vars": variables},
    )(_on_worker)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller's connection is the caller's to close
        yield
        return
    try:
        try:
            # What an attempt prints before it is lost must not reach the output either.
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise UsageError(
                f"Cannot join the Ray cluster at {address}: {describe_error(error)} Run the sweep "
                "on one of its nodes."
            ) from None
        yield
    finally:
        ray.shutdown()


def _stored_once(cells: list[Cell]) -> dict[FederatedData, tuple[Any, Any]]:
    """Puts each split in Ray's object store. The examples go separately, since folds share them."""
    examples, stored = {}, {}
    for data in dict.fromkeys(cell.data for cell in cells):
        features = data.train.features
        if id(features) not in examples:
            examples[id(features)] = ray.put(np.asarray(features))
        stored[data] = ray.put(with_features(data, np.empty(0))), examples[id(features)]
    return stored


def _on_worker(
    split: FederatedData, features: np.ndarray, options: dict[str, Any], start: Files
) -> tuple[Files, Outcome]:
    """Trains in a scratch folder, and returns it whole.

    So an attempt that is lost has released nothing, and a retry with fresh noise costs no more ε.
    """
    for name in ("LOKY_MAX_CPU_COUNT", "TF_NUM_INTRAOP_THREADS"):  # Ray counts a cell as one core
        os.environ.setdefault(name, "1")
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in start.items():
            Path(scratch, name).write_bytes(content)
        data = with_features(split, features)
        error, warned = train_cell(data, options, Path(scratch), overwrite=False)
        # A library's own class of warning might not survive pickling.
        ours = tuple(each for each in warned if type(each) in (UserWarning, TrainingWarning))
        return _read(Path(scratch)), Outcome(error, ours)


def _receive(result: Any, cell: Cell, overwrite: bool) -> Outcome:
    try:
        files, outcome = ray.get(result)
        if RECORD in files:
            _write(files, cell, overwrite)
            if not cell.matcher.new[1].cautions:  # code that cannot be compared never matches
                cell.place()  # refuses another run, as from a worker with other code
    except (ray.exceptions.RayError, UsageError) as failure:
        return Outcome(describe_error(getattr(failure, "cause", None) or failure))
    return outcome


def _read(path: Path) -> Files:
    return {name: (path / name).read_bytes() for name in _FILES if (path / name).exists()}


def _write(files: Files, cell: Cell, overwrite: bool) -> None:
    if not cell.path.exists():  # with no checkpoint to fall back on, it must appear in one step
        with folder.locked(partial := partial_path(cell.path)):
            _fill(partial, files)
            partial.rename(cell.path)
        return
    with folder.locked(cell.path):
        if overwrite:
            folder.remove(cell.path)
        elif cell.place().finished_run:  # by another process, just now
            return
        _fill(cell.path, files)


def _fill(path: Path, files: Files) -> None:
    # Until the last file is whole, the folder is an unfinished run like any other.
    unfinished = json.loads(files[RECORD]) | {"stop_reason": None}
    write_whole(path / RECORD, json.dumps(unfinished).encode())
    for name in filter(files.__contains__, _FILES):
        write_whole(path / name, files[name], is_secret=name == CHECKPOINT)
    folder.remove(path, tuple(name for name in _FILES if name not in files))
