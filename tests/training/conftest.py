import itertools

import numpy as np
import pytest

import tffdp


@pytest.fixture(scope="session")
def digits():
    return tffdp.load("digits", clients=60)


@pytest.fixture(scope="session")
def toy():
    """Builds a data set of these clients, with the first as its test set and no validation."""

    def build(clients):
        clients = [(np.array(x, np.float32), np.array(y)) for x, y in clients]
        return tffdp.load(clients, test=clients[0], val_fraction=0)

    return build


@pytest.fixture(scope="session")
def ragged(toy):
    random = np.random.default_rng(0)
    sizes = [9, 1, 2, 7, 8, 23, 40, 4]
    return toy([(random.normal(size=(n, 6)), np.arange(n) % 3) for n in sizes])


@pytest.fixture
def train(tmp_path):
    """`tffdp.train` into a new folder each time, seeded and with no bar."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def run(data, plan=None, **options):
        defaults = {"out": next(folders), "seed": 0, "progress": False}
        return tffdp.train(data, plan, **(defaults | options))

    return run


@pytest.fixture
def path_of(train):
    """The flat weights after each round of a run."""

    def run(data, plan=None, **options):
        seen = []

        def watch(round_number, model):
            seen.append(np.concatenate([v.numpy().ravel() for v in model.trainable_variables]))

        train(data, plan, callback=watch, **options)
        return np.array(seen)

    return run
