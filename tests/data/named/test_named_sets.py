"""The named data sets and the published formats, on real files."""

import json
import tarfile

import numpy as np
import pytest

from tffdp import DataUnavailable, load


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize(
    ("name", "options", "fingerprint"),
    [
        ("MNIST", {}, "2a66e31376a88ddd"),
        ("mnist-writers", {}, "83458b04e423fc00"),
        ("fashion-mnist", {}, "71a886d9c035dfca"),
        ("digits", {}, "e688fccf235fc37b"),
        ("breast-cancer", {}, "2b5831d685d4832d"),
        ("acute-inflammations", {}, "c59693f8b9cb81df"),
        ("acute-inflammations", {"schema": {"temperature": (30, 45)}}, "151add953cab4226"),
        ("heart-disease", {}, "43f030835e2089f5"),
        ("parkinsons", {}, "5fee8810ad209e3e"),
        ("parkinsons", {"unit": "person", "clients": 3}, "93e5a049d7dc54ba"),
        ("synthetic:1.0, 0.5", {}, "296e22012348ad24"),
    ],
)
def test_the_arrays_and_splits_that_stored_runs_rely_on(name, options, fingerprint):
    assert load(name, **options).fingerprint == fingerprint


@pytest.mark.usefixtures("real_data")
def test_mnist_has_the_population_of_emnist_or_its_own_writers():
    data = load("mnist")
    assert (len(data.train), len(data.validation), len(data.test.rows)) == (3045, 338, 10_000)
    images, labels = data.test[0]
    assert (np.median(images), images.max(), labels[:3].tolist()) == (0, 1, [7, 2, 1])
    sizes = load("mnist-writers", val_fraction=0).train.sizes
    assert (len(sizes), sizes.min(), sizes.max(), sizes.sum()) == (539, 19, 131, 60_000)


def test_real_writers(real_data):
    path = real_data / "femnist/emnist_subset300.sqlite.lzma"
    digits, characters = load(path), load(path, only_digits=False)
    assert (digits.fingerprint, characters.fingerprint) == ("fcd4b69a09c01fcb", "68364e23139b7ee5")
    assert (len(digits.test.rows), len(characters.classes)) == (3306, 62)
    assert isinstance(digits.train.features, np.memmap) and digits.train.features.dtype == np.uint8
    images, _ = digits.train[0]
    assert (np.median(images), images.max()) == (0, 1)


def test_real_roles(real_data):
    data = load(real_data / "shakespeare/shakespeare_roles1146.sqlite.lzma")
    assert (data.fingerprint, len(data.test_by_client)) == ("48b56ed23697c14b", 1146)


def test_a_real_leaf_folder(real_data, tmp_path):
    with tarfile.open(real_data / "femnist/leaf_sample.tar.gz") as archive:
        shards = [member for member in archive if "all_data_0_" in member.name]
        archive.extractall(tmp_path / "femnist", shards, filter="data")
    data = load(tmp_path / "femnist", val_fraction=0)
    (shard,) = tmp_path.glob("femnist/train/*.json")
    writer = json.loads(shard.read_text())["user_data"][data.train.ids[0]]
    assert (data.name, len(data.classes), data.shape) == ("local-femnist", 62, (28, 28))
    np.testing.assert_allclose(1 - data.train[0][0].reshape(-1, 784), writer["x"], atol=1e-6)
    assert data.train[0][1].tolist() == writer["y"]


def test_samples_never_pass_for_the_whole(real_data):
    sample = load(real_data / "cifar10/data_batch_1_first4000.bin")
    assert sample.shape == (32, 32, 3) and "sample of 4,000" in sample.caveats[0]
    assert sample.classes[sample.train.labels[0]] == "frog"
    assert sample.train.features[0, 0, 0].tolist() == [59, 62, 63]
    for name in ("cifar10", "femnist"):
        with pytest.raises(DataUnavailable):
            load(name)


@pytest.mark.usefixtures("real_data")
def test_heart_disease_is_prepared_as_in_flamby():
    data = load("heart-disease", unit="example", val_fraction=0)
    assert data.train.ids == ("cleveland", "hungarian", "switzerland", "va")
    sizes = data.train.sizes + data.test_by_client.sizes
    assert sizes.tolist() == [303, 261, 46, 130]
    np.testing.assert_allclose(data.test_by_client.sizes, sizes / 3, atol=1)
    assert (data.shape, data.classes, data.conditions) == ((15,), ("no", "yes"), ())
    assert load("heart-disease", schema={"age": (40, 60)}).train.features[:, 0].max() == 60


@pytest.mark.usefixtures("real_data")
@pytest.mark.filterwarnings("error::UserWarning")
def test_parkinsons_by_patient_and_in_silos():
    data = load("parkinsons")
    assert (data.task, len(data.train), data.conditions) == ("regression", 42, ())
    with pytest.warns(UserWarning, match="outside"):
        assert load("parkinsons", schema={"label": (0, 100)}).target_scaling[0] == 50
    by_person = load("parkinsons", clients=3, unit="person")
    by_row = load("parkinsons", clients=3, unit="example", person_column="subject#")
    assert (len(by_person.person_ids), by_row.fingerprint) == (42, by_person.fingerprint)
