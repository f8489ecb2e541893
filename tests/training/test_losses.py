"""`loss=`, `metrics=` and `class_weight=`, against Keras's own training, and unusual models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops
from sklearn import metrics as scores

import tffdp

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 4)).astype(np.float32)
Y = (X[:, 0] + RANDOM.normal(size=24) > 0.5).astype(int)
ONE_STEP = {"noise": 0, "clip": "none", "rounds": 1, "client_lr": 1, "server_optimizer": "sgd"}
PLAIN = {"noise": 0, "clip": "none", "rounds": 12, "client_lr": 1, "eval_every": 12}


@pytest.fixture(scope="module")
def one_client(toy):
    return toy([(X, Y)])


def dense(width=2, activation=None, **options):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.Dense(width, activation, **options)])


def after_keras_step(model, loss, labels, **options):
    model.compile(keras.optimizers.SGD(1.0), loss, run_eagerly=True)
    model.train_on_batch(X, labels, **options)
    return np.concatenate([each.ravel() for each in model.get_weights()])


def own_loss(labels, output):
    return ops.square(output[:, 1] - labels)


FOCAL = losses.CategoricalFocalCrossentropy([0.1, 0.9], from_logits=True)


@pytest.mark.parametrize(
    ("last", "loss", "labels"),
    [
        ((2, None), FOCAL, np.eye(2)[Y]),
        ((1, "sigmoid"), "binary_focal_crossentropy", Y[:, None]),
        ((2, "softmax"), losses.CategoricalCrossentropy(label_smoothing=0.3), np.eye(2)[Y]),
        ((1, None), "hinge", Y[:, None]),
        ((2, None), own_loss, np.float32(Y)),
    ],
    ids=["focal", "binary focal", "smoothed", "hinge", "own"],
)
def test_a_step_is_keras_own(path_of, one_client, last, loss, labels):
    (found,) = path_of(one_client, model=dense(*last), loss=loss, **ONE_STEP)
    np.testing.assert_allclose(found, after_keras_step(dense(*last), loss, labels), atol=1e-5)


def test_a_compiled_models_loss_is_used(path_of, one_client):
    model = dense()
    model.compile(loss=FOCAL)
    (found,) = path_of(one_client, model=model, **ONE_STEP)
    np.testing.assert_allclose(found, after_keras_step(dense(), FOCAL, np.eye(2)[Y]), atol=1e-5)


def test_class_weights_are_keras_own_at_client_level(path_of, one_client):
    (found,) = path_of(one_client, model=dense(), class_weight={1: 5}, **ONE_STEP)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    expected = after_keras_step(dense(), loss, Y, class_weight={0: 1.0, 1: 5.0})
    np.testing.assert_allclose(found, expected, atol=1e-5)


def norms_of_examples(job, clip=1e-3):
    """How far each of the first rows moves the sum of clipped gradients, in clips."""

    def total(rows):
        arguments = (job.network.initial_weights, X[rows], Y[rows], np.random.default_rng(0))
        return job.network.clipped_gradient_sum(*arguments, job.mechanism.clipper, clip)[0]

    rows = np.arange(len(X))
    return [np.linalg.norm(total(rows) - total(rows[rows != row])) / clip for row in range(8)]


def test_at_example_level_class_weights_follow_the_clip(job_of, one_client):
    job = job_of(one_client, model=dense(), unit="example", class_weight={0: 2, 1: 8})[1]
    assert set(Y[:8]) == {0, 1}
    assert norms_of_examples(job) == pytest.approx(np.where(Y[:8], 1, 0.25), rel=1e-3)


def test_a_loss_that_mixes_examples_cannot_pass_the_clip(job_of, one_client):
    def mixing(labels, output):
        return 1e3 * ops.square(ops.sum(output[:, 1]) - ops.sum(labels)) + 0 * labels

    job = job_of(one_client, model=dense(), unit="example", loss=mixing)[1]
    assert norms_of_examples(job) == pytest.approx([1] * 8, rel=1e-3)


def test_a_residual_models_example_has_the_same_gradient_alone_as_in_a_batch(job_of, one_client):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(2)(inputs + layers.Dense(4, "tanh")(inputs)))
    job = job_of(one_client, model=model, unit="example")[1]

    def total(rows):
        arguments = (job.network.initial_weights, X[rows], Y[rows], np.random.default_rng(0))
        return job.network.clipped_gradient_sum(*arguments, job.mechanism.clipper, 0.1)[0]

    np.testing.assert_allclose(total([0]) + total([1]), total([0, 1]), atol=1e-7)


def test_metrics_are_logged_by_name(train, one_client):
    chosen = ["precision", keras.metrics.Recall(name="sensitivity"), "accuracy"]
    run = train(one_client, model=dense(), metrics=chosen, **PLAIN)
    guesses = keras.saving.load_model(run.model_path)(X).numpy().argmax(axis=1)
    assert 0 < guesses.sum() < len(Y)
    assert run.record["test_precision"] == pytest.approx(scores.precision_score(Y, guesses))
    assert run.record["test_sensitivity"] == pytest.approx(scores.recall_score(Y, guesses))
    assert run.record["test_f1"] == pytest.approx(scores.f1_score(Y, guesses))


def test_a_threshold_of_zero_is_for_logits(train, one_client):
    chosen = [keras.metrics.BinaryAccuracy(threshold=0.0), keras.metrics.Recall(thresholds=0)]
    run = train(one_client, model=dense(1), metrics=chosen, **PLAIN)
    guesses = keras.saving.load_model(run.model_path)(X).numpy()[:, 0] > 0
    assert run.record["test_binary_accuracy"] == pytest.approx(run.test_acc)
    assert run.record["test_recall"] == pytest.approx(scores.recall_score(Y, guesses))


def test_a_saturated_sigmoid_keeps_its_gradient(job_of, one_client):
    network = job_of(one_client, model=dense(1, "sigmoid"), class_weight={0: 1})[1].network
    weights, x = np.float32([20, 0, 0, 0, 0]), np.float32([[1, 0, 0, 0]])
    gradient, tally = network.gradient(weights, x, np.int32([0]), None)
    assert (gradient[0], tally.loss) == pytest.approx((1, 20))


class Remembering(losses.Loss):
    def __init__(self, variable):
        super().__init__()
        self.last = variable(1.0, trainable=False)

    def call(self, labels, output):
        loss = losses.sparse_categorical_crossentropy(labels, output, from_logits=True)
        self.last.assign(ops.mean(loss))
        return loss / self.last


@pytest.mark.parametrize("variable", [keras.Variable, tf.Variable])
def test_a_loss_that_remembers_is_refused(train, one_client, variable):
    model = dense()
    model.compile(loss=Remembering(variable))
    with pytest.raises(tffdp.UsageError, match="past the clip"):
        train(one_client, model=model, unit="example", noise=1, rounds=1)


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        return {}


class Head(keras.Model):
    def __init__(self, classes, **options):
        super().__init__(**options)
        self.last = layers.Dense(classes)

    def call(self, x):
        return self.last(x)


class SavableHead(Head):
    def get_config(self):
        return {"classes": self.last.units}


class GivesDict(SavableHead):
    def call(self, x):
        return {"illness": self.last(x)}


def spectral():
    return keras.Sequential([layers.SpectralNormalization(layers.Dense(2))])


def with_two_inputs():
    left, right = keras.Input((1,)), keras.Input((3,))
    return keras.Model([left, right], layers.Dense(2)(layers.Concatenate()([left, right])))


def stateful():
    stack = [layers.GRU(3, stateful=True), layers.Dense(2)]
    return keras.Sequential([keras.Input(batch_shape=(8, 4, 1)), *stack])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": lambda: OwnStep([layers.Dense(2)])}, "its own train_step"),
        ({"model": with_two_inputs}, "2 inputs"),
        ({"model": lambda: Head(2)}, "could not save .* Head"),
        ({"model": stateful}, "stateful"),
        ({"model": spectral}, "SpectralNormalization"),
        ({"model": lambda: GivesDict(2)}, "one tensor"),
        ({"model": lambda: "mlp"}, "not str"),
        ({"loss": "focal"}, "Keras has no loss 'focal'"),
        ({"loss": losses.Hinge(reduction="sum")}, "reduction"),
        ({"loss": lambda labels, output: output[:, 7]}, "fails on labels of shape"),
        ({"metrics": [keras.metrics.F1Score()]}, "one number"),
        ({"class_weight": "balanced"}, "dict of constants"),
        ({"class_weight": {"ill": 2}}, "the classes of"),
    ],
)
def test_what_would_not_be_honoured_is_refused(train, one_client, options, cause, tmp_path):
    with pytest.raises(tffdp.UsageError, match=cause):
        train(one_client, **{"model": dense} | ONE_STEP | options)
    assert not list(tmp_path.iterdir())


def test_a_sigmoid_behind_a_masked_embedding_is_known_for_one(train):
    words = np.random.default_rng(0).integers(1, 5, (200, 3))
    labels = np.arange(200) % 2
    words = np.pad(words + 4 * labels[:, None], [(0, 0), (0, 2)])
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
    data = tffdp.load((words, labels), clients=4)
    run = train(data, model=keras.Sequential([*stack, layers.Dense(1, "sigmoid")]), **PLAIN)
    x, y = data.test.take(data.test.rows)
    saved = keras.saving.load_model(run.model_path)(x).numpy()
    assert run.test_acc == 1
    assert run.test_loss == pytest.approx(scores.log_loss(y, saved), abs=1e-5)


def test_one_output_may_have_a_name(path_of, one_client):
    plain = dense()
    inputs = keras.Input((4,))
    named = keras.Model(inputs, {"illness": plain.layers[0](inputs)})
    named.compile(loss={"illness": FOCAL})
    (found,) = path_of(one_client, model=named, **ONE_STEP)
    np.testing.assert_allclose(found, after_keras_step(dense(), FOCAL, np.eye(2)[Y]), atol=1e-5)


class Doubling(keras.Sequential):
    def call(self, x):
        return 2 * super().call(x)


def test_a_subclass_of_sequential_keeps_its_call(job_of, one_client):
    whole = job_of(one_client, model=lambda: Doubling([layers.Dense(2)]))[0]
    np.testing.assert_allclose(whole(X), 2 * X @ whole.get_weights()[0], atol=1e-5)
    with pytest.raises(tffdp.UsageError, match="cannot copy your Doubling"):
        job_of(one_client, model=Doubling([layers.Dense(2)]))


def in_mixed_precision():
    hidden = layers.Dense(
        8, activity_regularizer=keras.regularizers.L2(1e-4), dtype="mixed_float16"
    )
    return keras.Sequential(
        [hidden, layers.Dense(2, kernel_regularizer=keras.regularizers.L2(1e-4))]
    )


@pytest.mark.parametrize(
    "model",
    [lambda: SavableHead(2), lambda: dense(3), in_mixed_precision],
    ids=["constructor argument", "a spare output", "mixed precision"],
)
def test_an_unusual_model_trains(train, toy, model):
    run = train(toy([(X, X[:, 0] > 0)]), model=model, **PLAIN | {"client_lr": 0.3})
    assert run.test_acc > 0.9
