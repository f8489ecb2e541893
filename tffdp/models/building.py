"""Building a Keras model that takes the data's inputs, and saving it."""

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
from tffdp.models import checks
from tffdp.models.architectures import ARCHITECTURES, FOR_IMAGES
from tffdp.models.frameworks import framework
from tffdp.models.tasks import task_of
from tffdp.models.text import TEXT_MODELS
from tffdp.paths import write_whole
from tffdp.training.settings import AnyModel


def build(model: AnyModel, data: FederatedData, seed: int | None) -> keras.Model:
    """`model` between the data's own layers. It shares the caller's variables, and only reads."""
    model = as_keras_model(model, data, seed)
    stack = [] if _takes_codes(model, data) else _preprocessing(data)
    shape = _input_shape(data)
    wanted = model.inputs[0].shape[1:] if getattr(model, "inputs", None) else shape
    if tuple(wanted) != shape and None not in wanted:
        if math.prod(wanted) != math.prod(shape):
            raise UsageError(f"The model takes inputs of shape {wanted}; {data.name} has {shape}.")
        stack.append(keras.layers.Reshape(wanted))
    with _fitting(data):
        layers = [*stack, model, *task_of(data).output_layers(data)]
        whole = keras.Sequential([keras.Input(data.shape), *layers])
    task_of(data).check_output(whole.output_shape, data)
    checks.after_fitting(whole)
    return whole


def as_keras_model(model: AnyModel, data: FederatedData, seed: int | None) -> keras.Model:
    """A built Keras model from a name, a model or a function. New weights follow the seed."""
    framework()  # refuses any but TensorFlow and JAX
    shape = _input_shape(data)
    with _seeded_initializers(seed):
        if isinstance(model, str):
            return _named(one_of("model", model, [*ARCHITECTURES, *TEXT_MODELS]), data)
        is_new = callable(model) and not hasattr(model, "get_config")
        built = model() if is_new else model
        if not isinstance(built, keras.Model):
            raise UsageError(
                "model must be a name, a Keras 3 model (from `import keras`, not tf_keras) or a "
                f"function that returns one, not {type(built).__name__}."
            )
        checks.before_fitting(built)
        if not built.built:
            built = _copy_of(built, is_new=is_new)
            with _fitting(data):
                built(np.zeros((1, *shape), np.float32))
    return built


def _named(name: str, data: FederatedData) -> keras.Model:
    shape, outputs = _input_shape(data), task_of(data).output_size(data)
    if (name in TEXT_MODELS) != (data.task == "next-token"):
        fitting = TEXT_MODELS if data.task == "next-token" else ARCHITECTURES
        raise UsageError(
            f"The model {name} is not for {data.task}. Choose from: {', '.join(fitting)}."
        )
    if name in TEXT_MODELS:
        return TEXT_MODELS[name](shape[0], outputs)
    if name in FOR_IMAGES and len(shape) < 2:
        raise UsageError(f"The model {name} needs images; {data.name} has flat inputs.")
    output = keras.layers.Dense(outputs)
    if data.task == "regression":  # start from the target's centre, and keep each row's length
        output = keras.layers.Dense(outputs, kernel_initializer="zeros")
        name = "logistic" if name == "linear" else name
    with _fitting(data):
        return keras.Sequential([keras.Input(shape), *ARCHITECTURES[name](shape), output])


def _copy_of(model: keras.Model, *, is_new: bool) -> keras.Model:
    """Building the caller's own model would give every later run the first one's weights."""
    copy = None
    with contextlib.suppress(TypeError, ValueError):
        copy = keras.models.clone_model(model)
    # A subclass of Sequential comes back as a plain one.
    if copy is None or type(copy) is not type(model):
        if is_new:
            return model
        raise UsageError(
            f"Keras cannot copy your {type(model).__name__}, which is not yet built. Give a "
            f"function that returns it, as in model=lambda: {type(model).__name__}(...)."
        )
    if model.compiled:
        copy.compile(optimizer=None, loss=model.loss)
    return copy


def _takes_codes(model: keras.Model, data: FederatedData) -> bool:
    """Whether the model looks its inputs up in an Embedding. They are then not standardised."""
    reshaping = (keras.layers.Flatten, keras.layers.Reshape)
    first = next((each for each in layers_in_line(model) if not isinstance(each, reshaping)), None)
    if isinstance(first, keras.layers.Embedding):
        checks.codes_fit(first, data)
        return True
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Embedding) and data.preprocessing:
            warnings.warn(
                f"The inputs of {data.name} are standardised, so codes among them are no longer "
                f"whole numbers when they reach {layer.name}. Load it with standardize=False.",
                stacklevel=1,
            )
    return False


def save(
    model: keras.Model, weights: Sequence[np.ndarray], data: FederatedData, path: Path
) -> None:
    """Saves the model with these weights, in a form that takes raw inputs."""
    with holding(model, weights), tempfile.TemporaryDirectory() as scratch:
        _taking_raw_inputs(model, data).save(Path(scratch, path.name))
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
    if type(model).__name__ == "Functional":
        operations = model.operations
        is_line = len(model.inputs) == 1 and all(
            isinstance(layer, keras.Layer) and layer.input is before.output
            for before, layer in itertools.pairwise(operations)
        )
        is_line = is_line and model.outputs[0] is operations[-1].output
    if not is_line:
        return [model]
    inner = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    return [layer for each in inner for layer in layers_in_line(each)]


def _input_shape(data: FederatedData) -> tuple[int, ...]:
    """The shape of an input after the data's preprocessing."""
    if data.preprocessing is None:
        return data.shape
    components = data.preprocessing.components
    return (math.prod(data.shape) if components is None else components.shape[1],)


def _preprocessing(data: FederatedData) -> list[keras.Layer]:
    if (fitted := data.preprocessing) is None:
        return []
    mean, scale = (np.broadcast_to(v, math.prod(data.shape)) for v in (fitted.mean, fitted.scale))
    scaling = keras.layers.Normalization(mean=mean.tolist(), variance=np.square(scale).tolist())
    stack = [keras.layers.Flatten(), scaling]
    if fitted.components is not None:
        projection = keras.layers.Dense(fitted.components.shape[1], use_bias=False, trainable=False)
        projection.build((None, len(mean)))
        projection.set_weights([fitted.components])
        stack.append(projection)
    return stack


def _taking_raw_inputs(model: keras.Model, data: FederatedData) -> keras.Model:
    """`model` behind what `load` has done to the data: encoding text, and clamping to a schema."""
    # Only TensorFlow has tensors of text. Elsewhere the model takes the encoded columns.
    is_tensorflow = keras.backend.backend() == "tensorflow"
    has_text = is_tensorflow and any(column.categories for column in data.columns)
    has_bounds = any(column.bounds for column in data.columns)
    if not (has_text or has_bounds):
        return model
    inputs, x = _encoded_columns(data) if has_text else (keras.Input(data.shape),) * 2
    if has_bounds:
        largest = float(np.finfo(np.float32).max)
        bounds = [column.bounds or (-largest, largest) for column in data.columns]
        widths = [column.width for column in data.columns]
        low, high = np.repeat(np.array(bounds, np.float32), widths, axis=0).T
        x = keras.ops.minimum(keras.ops.maximum(x, low), high)
    return keras.Model(inputs, model(x))


def _encoded_columns(data: FederatedData) -> tuple[dict[str, keras.KerasTensor], keras.KerasTensor]:
    """An input for each of the table's columns, with categories as text, and their encoding."""
    inputs, parts = {}, []
    for column in data.columns:
        name = column.name.replace("/", "_")  # Keras allows no slash in a name
        inputs[name] = keras.Input((), dtype="string" if column.categories else None, name=name)
        part = keras.layers.Reshape((1,))(inputs[name])
        if column.categories:
            lookup = keras.layers.StringLookup(vocabulary=column.categories, output_mode="one_hot")
            part = keras.ops.cast(lookup(part), "float32")[:, 1:]  # an unknown category is all 0
        parts.append(part)
    return inputs, keras.ops.concatenate(parts, axis=1)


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
        cause = first_line(error)
        raise UsageError(
            f"The model does not fit {data.name}, whose inputs have shape {data.shape}: {cause}"
        ) from error
