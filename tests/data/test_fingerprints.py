"""Stored runs find their data by these fingerprints, so the splits must never move."""

import numpy as np
import pandas as pd
import pytest

from tffdp import load

pytestmark = pytest.mark.filterwarnings("ignore:Rows with a bad cell")

ROWS = np.arange(600)
X, Y, IDS = np.stack([ROWS, ROWS % 7], axis=1), ROWS % 3, ROWS * 7 % 11
DOSES, WARDS = np.where(ROWS % 50, ROWS % 7, np.nan), np.where(ROWS % 4, "a", "b")
TABLE = pd.DataFrame({"site": IDS, "dose": DOSES, "ward": WARDS, "who": ROWS // 6, "label": Y})
DROPPING = {"client_column": "site", "bad_rows": "drop"}


@pytest.mark.parametrize(
    ("source", "options", "fingerprint"),
    [
        ("digits", {}, "e688fccf235fc37b"),
        ("digits", {"unit": "example"}, "b1c84f2417bc1a41"),
        ("digits", {"folds": 3, "fold": 1, "split_seed": 3}, "e0b993d6beb0e501"),
        ("digits", {"clients": 60, "partition": "dirichlet:0.3"}, "441f31e30686fe55"),
        ("digits", {"partition": "shards:2", "examples_per_client": 20}, "0c767b72a859b206"),
        ("breast-cancer", {}, "2b5831d685d4832d"),
        ((X, Y), {"partition": "similarity:0.3"}, "896ec763a5845b9c"),
        ((X, Y, IDS), {}, "cd60a40b391b87cc"),
        ((X, Y, ROWS * 7 % 60), {}, "636ebfa81fe3467e"),
        ((X, ROWS / 4, IDS), {"folds": 3, "fold": 2}, "a159042addfe0017"),
        (TABLE, DROPPING, "095b4ca20834417e"),
        (TABLE, DROPPING | {"bad_rows": "fill", "schema": {"dose": (0, 6)}}, "f3d19829327fc58a"),
        (
            TABLE,
            DROPPING | {"person_column": "who", "partition": "iid", "clients": 4},
            "946f07f60e938538",
        ),
    ],
)
def test_splits_stay_as_they_are(source, options, fingerprint):
    assert load(source, **options).fingerprint == fingerprint


def test_an_edit_in_place_changes_the_fingerprint():
    data = load((X, Y))
    before = data.fingerprint
    data.train.features[5, 1] += 1
    assert data.fingerprint != before
