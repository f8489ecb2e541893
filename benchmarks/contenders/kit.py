"""tffdp, through the public `train`: whole rounds, with their log and checkpoints."""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tffdp
from benchmarks.task import CLIENT_LR, Examples, Task, Trace, change, initial_weights
from tffdp.data import Clients
from tffdp.models import architectures
from tffdp.models.architectures import ARCHITECTURES
from tffdp.runs.writer import RunWriter

# isort: split
import keras  # after tffdp, which sets TensorFlow's options

_TOKENS = 90


def run(task: Task) -> Trace:
    """Only a run of one round reports its update: a callback would slow the timed rounds."""
    data, model, stamps = data_of(task), model_of(task), []
    write = RunWriter.log_row

    def write_and_stamp(*args: Any, **values: Any) -> None:
        write(*args, **values)
        stamps.append(time.monotonic())

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(RunWriter, "log_row", write_and_stamp),
    ):
        result = tffdp.train(data, model=model, out=out, seed=0, progress=False, **options_of(task))
        if len(stamps) != task.rounds or result.metrics["nonfinite_update"].any():
            raise RuntimeError(f"The run diverged, and logged {len(stamps)} rounds.")
        trace = Trace(stamps=stamps, update=None)
        if task.rounds == 1:
            trained = keras.saving.load_model(Path(out, "model.keras"))
            trace.update = change(model.get_weights(), trained.get_weights())
        if task.sampler == "poisson":
            cohorts = tffdp.cohorts(result.plan, seed=0)
            trace.round_sizes = [int(data.train.sizes[clients].sum()) for clients in cohorts]
    return trace


def options_of(task: Task) -> dict[str, Any]:
    options = {name: getattr(task, name) for name in ("unit", "rounds", "noise", "batch_size")}
    options |= {"client_lr": CLIENT_LR, "server_optimizer": "sgd", "engine": task.mode or "fast"}
    options |= {"recipe": "thesis", "device": task.device}
    if task.unit == "example":
        return options | {"local_steps": task.local_steps, "clip": task.clip}
    options |= {"cohort": task.cohort, "sampler": task.sampler, "clip": "adaptive"}
    return options | {"count_noise": task.count_noise if task.noise else None}


def model_of(task: Task) -> keras.Model:
    shape = Examples(task).pixels.shape[1:]
    if task.model == "lstm":
        model = architectures.lstm(*shape, _TOKENS)
    else:
        if task.model == "mlp-wide":
            hidden = [keras.layers.Dense(width, activation="relu") for width in (512, 256, 128)]
            stack = [keras.layers.Flatten(), *hidden]
        else:
            stack = ARCHITECTURES[task.model](shape)
        if not task.dropout:
            stack = [each for each in stack if not isinstance(each, keras.layers.Dropout)]
        model = keras.Sequential([keras.Input(shape), *stack, keras.layers.Dense(10)])
    model.set_weights(initial_weights([each.shape for each in model.get_weights()]))
    return model


def data_of(task: Task) -> tffdp.FederatedData:
    examples = Examples(task)

    def clients(offsets: np.ndarray) -> Clients:
        rows = np.arange(offsets[0], offsets[-1]) % len(examples.labels)
        ids = tuple(map(str, range(len(offsets) - 1)))
        return Clients(examples.pixels, examples.labels, rows, offsets - offsets[0], ids)

    if (task.data / "offsets.npy").exists():
        offsets = np.load(task.data / "offsets.npy")
    else:  # no validation, as the peers have none, and a token test set
        offsets = np.cumsum([0, *[task.size] * task.population, 0, 10])
    parts = map(clients, (offsets[:-2], offsets[-3:-1], offsets[-2:]))
    if task.model == "lstm":
        vocabulary = tuple(map(str, range(_TOKENS)))
        return tffdp.FederatedData(task.data.name, *parts, vocabulary, task="next-token")
    return tffdp.FederatedData(task.data.name, *parts, tuple("0123456789"), is_image=True)
