"""Building the Keras model that a run trains, between the layers that its data needs."""

import contextlib
import itertools
import math
import random
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np

from tffdp import seeds
from tffdp.data import FederatedData
from tffdp.errors import UsageError, first_line, one_of
from tffdp.models import IMAGE_MODELS, NAMED_MODELS, TEXT_MODELS, AnyModel, checks, scaling, text
from tffdp.models.architectures import ARCHITECTURES
from tffdp.models.encoding import taking_raw_inputs
from tffdp.models.frameworks import framework
from tffdp.models.tasks import task_of
from tffdp.paths import write_whole


def build(model: AnyModel, data: FederatedData, seed: int | None) -> keras.Model:
    """A model of what `Clients.take` gives. It shares the caller's variables, and only reads."""
    framework()  # refuses any but TensorFlow and JAX
    task, shape = task_of(data), scaling.shape_after(data)
    with _seeded_initializers(seed):
        own = _named(model, data, shape) if isinstance(model, str) else _users(model, data, shape)
    wanted = own.inputs[0].shape[1:] if getattr(own, "inputs", None) else shape
    if None not in wanted and math.prod(wanted) != math.prod(shape):
        raise UsageError(f"The model takes inputs of shape {wanted}; {data.name} has {shape}.")
    checks.codes_fit(layers_in_line(own), data)
    with _fitting(data), scaling.in_float32():
        stack = scaling.before(None if isinstance(model, str) else own, data)
        if None not in wanted and wanted != shape:
            stack.append(keras.layers.Reshape(wanted))
        whole = keras.Sequential([keras.Input(data.shape), *stack, own, *scaling.after(data)])
    checks.after_fitting(whole)
    task.check_output(whole.output_shape, data)
    return whole


def _named(name: str, data: FederatedData, shape: tuple[int, ...]) -> keras.Model:
    name, is_text = one_of("model", name, NAMED_MODELS), data.task == "next-token"
    if (name in TEXT_MODELS) != is_text:
        fitting = ", ".join(TEXT_MODELS if is_text else ARCHITECTURES)
        raise UsageError(f"The model {name} is not for {data.task}. Choose from: {fitting}.")
    if name in IMAGE_MODELS and len(shape) < 2:
        raise UsageError(f"The model {name} needs images; {data.name} has flat inputs. Try linear.")
    with _fitting(data), scaling.in_float32():
        if is_text:
            return getattr(text, name)(shape[0], len(data.classes))
        output = keras.layers.Dense(len(data.classes) or 1)
        if data.task == "regression":  # start from the target's centre, and keep each row's length
            output.kernel_initializer = keras.initializers.Zeros()
            name = "logistic" if name == "linear" else name
        return keras.Sequential([keras.Input(shape), *ARCHITECTURES[name](shape), output])


def _users(given: AnyModel, data: FederatedData, shape: tuple[int, ...]) -> keras.Model:
    is_new = callable(given) and not hasattr(given, "get_config")
    model = original = given() if is_new else given  # type: ignore[operator]
    checks.before_fitting(model)
    if not model.built:  # building the caller's own would give every later run these weights
        with contextlib.suppress(TypeError, ValueError):
            copy = keras.models.clone_model(model)
            model = copy if type(copy) is type(model) else model  # not so a Sequential's subclass
        if model is given:
            raise UsageError(
                f"Keras cannot copy your {type(model).__name__}, which is not yet built. Give a "
                f"function that returns it, as in model=lambda: {type(model).__name__}(...)."
            )
        with _fitting(data):
            model(np.zeros((1, *shape), np.float32))
    if type(model).__name__ == "Functional" and keras.tree.is_nested(model.output):
        model = keras.Model(model.input, model.outputs[0])  # its one output has a name
    if original.compiled and model is not original:
        model.compile(optimizer=None, loss=original.loss)
    return model


def save(model: keras.Model, weights: list[np.ndarray], data: FederatedData, path: Path) -> None:
    """Saves the model with these weights, in a form that takes raw inputs."""
    with holding(model, weights), scaling.in_float32(), tempfile.TemporaryDirectory() as scratch:
        taking_raw_inputs(model, data).save(Path(scratch, path.name))
        write_whole(path, Path(scratch, path.name).read_bytes())


@contextlib.contextmanager
def holding(model: keras.Model, weights: Sequence[np.ndarray]) -> Iterator[None]:
    """Lends the model these trainable weights, and then puts its own back."""
    own = [variable.numpy() for variable in model.trainable_variables]
    try:
        _assign(model, weights)
        yield
    finally:
        _assign(model, own)


def _assign(model: keras.Model, weights: Sequence[np.ndarray]) -> None:
    for variable, value in zip(model.trainable_variables, weights, strict=True):
        variable.assign(value)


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
    inner = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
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
