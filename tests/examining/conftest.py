import numpy as np
import pandas as pd
import pytest

import tffdp


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A short seeded run: by default, of a linear model with no noise."""

    def train(data, **options):
        defaults = {"model": "linear", "rounds": 5, "eval_every": 1000, "seed": 0}
        defaults |= {} if "epsilon" in options else {"noise": 0}
        out = tmp_path_factory.mktemp("run")
        return tffdp.train(data, out=out, progress=False, **defaults | options)

    return train


@pytest.fixture(scope="session")
def wards():
    """Ten rows from each of 60 sites, with few distinct values."""
    rows = np.arange(600)
    columns = {"site": [f"s{row * 7 % 60}" for row in rows], "dose": rows * 37 % 101 / 10}
    columns |= {"ward": np.array(["north", "south", "east"])[rows % 3]}
    return pd.DataFrame(columns | {"label": np.where(columns["dose"] > 5, "ill", "well")})


@pytest.fixture(scope="session")
def on_digits(trained, digits):
    return trained(digits)


@pytest.fixture(scope="session")
def on_wards(trained, wards):
    return trained(wards, client_column="site", rounds=15)
