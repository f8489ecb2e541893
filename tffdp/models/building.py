"""Building the Keras model that a run trains, between the layers that its data needs."""

import contextlib
import itertools
import random
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from tffdp import seeds
from tffdp.data import FederatedData
from tffdp.errors import UsageError, first_line, one_of
from tffdp.models import IMAGE_MODELS, NAMED_MODELS, TEXT_MODELS, AnyModel, preprocessing
from tffdp.models.architectures import ARCHITECTURES, lstm, ngram
from tffdp.models.frameworks import framework
from tffdp.models.preprocessing import in_float32
from tffdp.models.tasks import task_of
from tffdp.paths import write_whole

_KEEP_STATISTICS = (layers.BatchNormalization, layers.SpectralNormalization)


def build(model: AnyModel, data: FederatedData, seed: int | None) -> keras.Model:
    """A model of what `Clients.take` gives. It shares the caller's variables, and only reads."""
    framework()  # refuses any but TensorFlow and JAX
    task, shape = task_of(data), preprocessing.shape_after(data)
    with _seeded_initializers(seed):
        own = _named(model, data, shape) if isinstance(model, str) else _users(model, data, shape)
    wanted = own.inputs[0].shape[1:] if getattr(own, "inputs", None) else shape
    _check_codes(layers_in_line(own), data)
    with _fitting(data), in_float32():
        stack = preprocessing.before(None if isinstance(model, str) else own, data)
        if None not in wanted and wanted != shape:
            stack.append(layers.Reshape(wanted))  # or it fails, and names both shapes
        whole = keras.Sequential([keras.Input(data.shape), *stack, own, *preprocessing.after(data)])
    _check_whole(whole)
    if not task.fits(shape := whole.output_shape, data):
        needed = task.wanted.format(len(data.classes))
        raise UsageError(f"The model's output has shape {shape}, but {data.name} needs {needed}.")
    return whole


def _named(name: str, data: FederatedData, shape: tuple[int, ...]) -> keras.Model:
    name, is_text = one_of("model", name, NAMED_MODELS), data.task == "next-token"
    if (name in TEXT_MODELS) != is_text:
        fitting = ", ".join(TEXT_MODELS if is_text else ARCHITECTURES)
        raise UsageError(f"The model {name} is not for {data.task}. Choose from: {fitting}.")
    if name in IMAGE_MODELS and len(shape) < 2:
        raise UsageError(f"The model {name} needs images; {data.name} has flat inputs. Try linear.")
    with _fitting(data), in_float32():
        if is_text:
            return {"lstm": lstm, "ngram": ngram}[name](shape[0], len(data.classes))
        output = layers.Dense(len(data.classes) or 1)
        if data.task == "regression":  # start from the target's centre, and keep each row's length
            output.kernel_initializer = keras.initializers.Zeros()
            name = "logistic" if name == "linear" else name
        return keras.Sequential([keras.Input(shape), *ARCHITECTURES[name](shape), output])


def _users(given: Any, data: FederatedData, shape: tuple[int, ...]) -> keras.Model:
    is_new = callable(given) and not hasattr(given, "get_config")
    model = original = given() if is_new else given
    _check_given(model)
    if not model.built:  # building the caller's own would give every later run these weights
        with contextlib.suppress(TypeError, ValueError):
            copy = keras.models.clone_model(model)
            model = copy if type(copy) is type(model) else model  # not so a Sequential's subclass
        if model is given:
            name = type(model).__name__
            raise UsageError(f"Keras cannot copy your {name}. Give model=lambda: {name}(...).")
        with _fitting(data):
            model(np.zeros((1, *shape), np.float32))
    if type(model).__name__ == "Functional" and keras.tree.is_nested(model.output):
        model = keras.Model(model.input, model.outputs[0])  # its one output has a name
    if original.compiled and model is not original:
        model.compile(optimizer=None, loss=original.loss)
    return model


def save(model: keras.Model, weights: list[np.ndarray], data: FederatedData, path: Path) -> None:
    """Saves the model with these weights, in a form that takes raw inputs."""
    with holding(model, weights), in_float32(), tempfile.TemporaryDirectory() as scratch:
        preprocessing.taking_raw_inputs(model, data).save(Path(scratch, path.name))
        write_whole(path, Path(scratch, path.name).read_bytes())


@contextlib.contextmanager
def holding(model: keras.Model, weights: Sequence[np.ndarray]) -> Iterator[None]:
    """Lends the model these trainable weights, and then puts its own back."""
    variables = model.trainable_variables
    own = [variable.numpy() for variable in variables]
    try:
        keras.tree.map_structure(keras.Variable.assign, variables, list(weights))
        yield
    finally:
        keras.tree.map_structure(keras.Variable.assign, variables, own)


def layers_in_line(model: keras.Layer) -> list[keras.Layer]:
    """The layers that `model` applies one after another. One that branches counts as one layer."""
    is_line = type(model) is keras.Sequential
    if type(model).__name__ == "Functional" and len(model.inputs) == 1:
        is_line = model.outputs[0] is model.operations[-1].output and all(
            isinstance(layer, keras.Layer) and layer.input is before.output
            for before, layer in itertools.pairwise(model.operations)
        )
    if not is_line:
        return [model]
    inner = [layer for layer in model.layers if not isinstance(layer, layers.InputLayer)]
    return [layer for each in inner for layer in layers_in_line(each)]


@contextlib.contextmanager
def _seeded_initializers(seed: int | None) -> Iterator[None]:
    """Keras seeds its initializers from Python's generator, whose state is put back after."""
    before = random.getstate()
    random.seed(int(seeds.generator(seeds.key_from(seed), seeds.Stream.MODEL).integers(2**63)))
    try:
        yield
    finally:
        random.setstate(before)


@contextlib.contextmanager
def _fitting(data: FederatedData) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ValueError, TypeError) as error:
        misfit = f"The model does not fit {data.name}, whose inputs have shape {data.shape}"
        raise UsageError(f"{misfit}: {first_line(error)}") from error


# Refusing, with the cause, a model that would not be trained as its author means.


def _check_given(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        wanted = "a name, a Keras 3 model (not tf_keras) or a function that returns one"
        raise UsageError(f"model must be {wanted}, not {type(model).__name__}.")
    for kind in ("inputs", "outputs"):
        if (count := len(getattr(model, kind, None) or ())) > 1:
            raise UsageError(f"The model has {count} {kind}. Join them into one.")
    for method in ("train_step", "compute_loss"):
        if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
            raise UsageError(f"The model has its own {method}. Give loss= or algorithm= instead.")
    try:
        model.get_config()
    except NotImplementedError as error:
        raise UsageError(f"Keras could not save your model. {first_line(error)}") from error


def _check_whole(model: keras.Sequential) -> None:
    if keras.tree.is_nested(model._functional.output):
        raise UsageError("The model's output must be one tensor, and not a dict or a list.")
    if not model.trainable_variables:
        raise UsageError("The model has no trainable weights.")
    for variable in model.trainable_variables:
        if variable.dtype != "float32" or variable.constraint:
            raise UsageError(f"{variable.path} must be float32, and have no constraint.")
    # What a layer keeps would carry one client's examples to another, so no call may write it.
    for layer in model._flatten_layers():
        keeps_statistics = isinstance(layer, _KEEP_STATISTICS) and layer.trainable
        if keeps_statistics or getattr(layer, "stateful", False):
            raise UsageError(
                f"The layer {layer.name} ({type(layer).__name__}) keeps a state between batches. "
                "Use LayerNormalization, GroupNormalization, trainable=False or stateful=False."
            )


def _check_codes(in_line: list[keras.Layer], data: FederatedData) -> None:
    """For an Embedding, TensorFlow would fail in mid-run, and JAX would use another row."""
    first = next((e for e in in_line if not isinstance(e, layers.Flatten | layers.Reshape)), None)
    if isinstance(first, layers.Embedding):
        codes, last = np.asarray(data.train.features), first.input_dim - 1
        is_mixed = data.preprocessing and data.preprocessing.components is not None
        is_in_range = codes.dtype != np.uint8 and 0 <= codes.min() <= codes.max() <= last
        if is_mixed or not is_in_range or (codes % 1).any():
            raise UsageError(f"{first.name} takes whole numbers from 0 to {last:,}, with no pca.")
