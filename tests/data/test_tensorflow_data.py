"""To and from TensorFlow's datasets and TFF's `ClientData`."""

import collections
import importlib.util

import numpy as np
import pytest
import tensorflow as tf

import tffdp
from tffdp import UsageError

needs_tff = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_federated"), reason="needs TFF"
)
WHOLE = {"val_fraction": 0, "test_fraction": 0}
slices = tf.data.Dataset.from_tensor_slices


@pytest.mark.parametrize("shape", [(3,), (2,), (4, 4)])
@pytest.mark.parametrize("batch_size", [None, 1, 3, 100])
@pytest.mark.parametrize("labels", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]])
def test_datasets_load_alike_batched_or_not(shape, batch_size, labels):
    rng = np.random.default_rng(0)
    clients = [(rng.random((len(y), *shape)), np.array(y)) for y in ([0, 1], [2, 0, 1, 1, 2])]
    datasets = [slices((x, labels(y))) for x, y in clients]
    if batch_size:
        datasets = [dataset.batch(batch_size) for dataset in datasets]
    assert tffdp.load(datasets, **WHOLE).fingerprint == tffdp.load(clients, **WHOLE).fingerprint


def test_a_dict_of_datasets_and_one_for_testing(xy):
    dataset = slices(dict(zip("xy", xy, strict=True))).batch(8, drop_remainder=True)
    data = tffdp.load({"b": dataset, "a": dataset.take(1)}, test=dataset.take(2), val_fraction=0)
    assert (data.train.ids, data.train.sizes.tolist()) == (("b", "a"), [200, 8])
    assert len(data.test.rows) == 16
    assert tffdp.load(dataset).fingerprint == tffdp.load(xy).fingerprint


def test_the_keys_of_a_dict_are_named(xy):
    dataset = slices({"pixels": xy[0], "digit": xy[1], "extra": xy[1]})
    data = tffdp.load(dataset, label_column="digit", drop_columns="extra")
    assert data.fingerprint == tffdp.load(xy).fingerprint
    with pytest.raises(UsageError, match="label_column"):
        tffdp.load(dataset)
    with pytest.raises(UsageError, match="bad_rows does not apply"):
        tffdp.load(dataset, bad_rows="drop")


def test_copies_of_rows_are_refused(xy):
    dataset = slices(xy)
    for source in (
        [dataset, dataset.repeat(3).shuffle(99).batch(7)],
        dataset.take(4).repeat().take(10),
        dataset.take(4).repeat(2),
    ):
        with pytest.raises(UsageError, match=r"repeat\(\).*local_epochs"):
            tffdp.load(source)
    assert len(tffdp.load(dataset.concatenate(dataset.take(9))).train.labels) == 209


@needs_tff
def test_tffs_own_client_data():
    data = tffdp.load(tffdp.tff.simulation.datasets.emnist.get_synthetic(), **WHOLE)
    assert (data.train.ids, data.shape) == (("synthetic1", "synthetic2"), (28, 28))
    assert data.train[1][1].tolist() == list(range(10))


def test_unusable_datasets(xy):
    with pytest.raises(UsageError, match="never ends"):
        tffdp.load([slices(xy).repeat()])
    with pytest.raises(UsageError, match="pairs or dicts"):
        tffdp.load([slices((*xy, xy[1]))])
    with pytest.raises(UsageError, match="may be batches"):
        tffdp.load([slices((np.ones((3, 3, 3)), np.eye(3)))])


@needs_tff
def test_images_are_shaped_as_tffs_own_and_load_back():
    data = tffdp.load("digits", clients=4)
    clients = data.to_tff()
    own = tffdp.tff.simulation.datasets.emnist.get_synthetic()
    assert isinstance(clients, tffdp.tff.simulation.datasets.ClientData)
    assert clients.element_type_structure == collections.OrderedDict(
        own.element_type_structure, pixels=tf.TensorSpec((8, 8))
    )
    batch = next(clients.create_tf_dataset_for_client("2").batch(1000).as_numpy_iterator())
    np.testing.assert_array_equal(batch["pixels"], 1 - data.train[2][0])

    again = tffdp.load(clients, test=data.to_tff("test"), val_fraction=0)
    assert again.train.ids == data.train.ids
    for ours, theirs in [(again.train[2], data.train[2]), (again.test[0], data.test[0])]:
        np.testing.assert_array_equal(ours[0], theirs[0])
        np.testing.assert_array_equal(ours[1], theirs[1])


@needs_tff
def test_a_users_pixels_keep_their_polarity():
    images = np.arange(4 * 9, dtype=np.uint8).reshape(4, 3, 3)
    data = tffdp.load([(images, [0, 1, 0, 1])], **WHOLE)
    (batch,) = data.to_tff().create_tf_dataset_from_all_clients().batch(4)
    np.testing.assert_allclose(batch["pixels"], images / 255, rtol=1e-6)
    with pytest.raises(UsageError, match="no validation data"):
        data.to_tff("validation")


@needs_tff
def test_the_dataset_function_runs_in_a_tff_computation(xy):
    data, tff = tffdp.load(xy, clients=3, val_fraction=0.3), tffdp.tff
    clients = data.to_tff("validation").preprocess(lambda dataset: dataset.batch(4))

    @tff.tensorflow.computation(np.str_)
    def total(client_id):
        batches = clients.serializable_dataset_fn(client_id)
        return batches.reduce(0.0, lambda so_far, batch: so_far + tf.reduce_sum(batch["x"]))

    assert total("1") == data.validation[1][0].sum()
    assert "x=float32[?,2],y=int32[?]" in str(clients.dataset_computation.type_signature)
    with pytest.raises(tf.errors.InvalidArgumentError, match="No client has the id"):
        tf.function(clients.serializable_dataset_fn)(tf.constant("nobody"))
    tffdp.stop_tff_worker()


@needs_tff
def test_quantities_and_tokens_go_to_tff_and_back(xy):
    text = np.arange(1, 61).reshape(10, 6) % 9
    quantities = tffdp.load((xy[0], xy[1] / 2), clients=2, **WHOLE)
    tokens = tffdp.load((text[:, :-1], text[:, 1:]), task="next-token", clients=2, **WHOLE)
    for data, types in ((quantities, [tf.float32] * 2), (tokens, [tf.int32] * 2)):
        clients = data.to_tff()
        assert [spec.dtype for spec in clients.element_type_structure.values()] == types
        again = tffdp.load(clients, **WHOLE)
        assert again.task == data.task
        np.testing.assert_array_equal(again.train[1][1], data.train[1][1])


def test_datasets_of_tokens_are_not_taken_for_batches():
    text = np.arange(1, 61).reshape(10, 6)
    dataset = slices((text[:, :-1], text[:, 1:]))
    with pytest.raises(UsageError, match='task="next-token"'):
        tffdp.load([dataset])
    for each in (dataset, dataset.batch(3)):
        assert tffdp.load([each], task="next-token").train.labels.shape == (10, 5)
