"""A saved model's SHAP values."""

import contextlib
import warnings
from collections.abc import Iterator

import keras
import numpy as np
from tqdm import tqdm

from tffdp.models.network import Network
from tffdp.models.tasks import task_of
from tffdp.models.tasks.objective import Objective
from tffdp.models.tasks.probing import gives_probabilities
from tffdp.tools.explanations.results import Sample

with warnings.catch_warnings(action="ignore"):  # about widgets and plotting libraries
    import shap

_BATCH = 512


def untrained(whole: keras.Model) -> keras.Model:
    """The user's model within a saved one, with its fixed weights and new trainable ones."""
    own = whole.layers[-1]
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(own))
    for new, old in zip(copy.non_trainable_weights, own.non_trainable_weights, strict=True):
        new.assign(old)
    return copy


def values(model: keras.Model, sample: Sample, title: str | None) -> shap.Explanation:
    """The values of each example, feature and class. With a `title`, it shows a bar.

    The output explained is the logits less their mean, which is the same whether a model ends in
    a softmax or not. The values over a background are the mean of those over each of its examples,
    and taking these one by one gives each a permutation of its own at no extra cost.
    """
    network = Network(model, Objective(task_of(sample.data), gives_probabilities(model)))
    pool = np.concatenate([sample.inputs, sample.background])
    positions = np.indices(sample.data.shape, sparse=True)
    features = len(sample.names)

    def output(sources: np.ndarray) -> np.ndarray:
        """To shap, a feature's value is the row of `pool` from which its inputs are taken."""
        inputs = pool[sources.astype(int)[:, sample.feature_of_input], *positions]
        labels = np.zeros(len(inputs), np.int32)
        logits = network.evaluate(network.initial_weights, inputs, labels)[1].astype(float)
        logits = logits[:, : len(sample.data.classes)]  # a model may have spare outputs
        return logits - logits.mean(axis=1, keepdims=True)

    def against(row: int) -> tuple[np.ndarray, np.ndarray]:
        explainer = shap.PermutationExplainer(output, np.full((1, features), float(row)), seed=row)
        found = []
        for example, inputs in enumerate(sample.inputs):
            # What the two have in common, such as blank corners, earns nothing and is skipped.
            differing = np.unique(sample.feature_of_input[inputs != pool[row]])
            sources = np.full((1, features), float(row))
            sources[0, differing] = example
            evaluations = 2 * len(differing) + 1  # one permutation, forward and back
            found.append(explainer(sources, max_evals=evaluations, batch_size=_BATCH, silent=True))
        return np.vstack([each.values for each in found]), found[0].base_values

    background = tqdm(range(len(sample.inputs), len(pool)), desc=title, disable=title is None)
    with _keeping_global_generator():
        parts, bases = zip(*map(against, background), strict=True)
    return shap.Explanation(
        np.mean(parts, axis=0),
        base_values=np.repeat(np.mean(bases, axis=0), len(sample.inputs), axis=0),
        data=sample.feature_values,
        feature_names=sample.names,
        output_names=list(sample.data.classes),
    )


@contextlib.contextmanager
def _keeping_global_generator() -> Iterator[None]:
    """shap seeds NumPy's global generator, from which the caller may be drawing."""
    before = np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(before)  # noqa: NPY002
