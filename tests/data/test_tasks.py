"""Regression and next-token data, and labels that may not be what they seem."""

import matplotlib.pyplot  # noqa: F401 (its own warnings, before they become errors)
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from tffdp import UsageError, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WHOLE = {"val_fraction": 0, "test_fraction": 0}
X, Y = np.arange(80.0).reshape(40, 2), np.arange(40) * 2.5 + 100
TABLE = pd.DataFrame({"dose": X[:, 0], "label": Y})
TEXT = np.arange(1, 241).reshape(40, 6) % 9
TOKENS = TEXT[:, :-1], TEXT[:, 1:]


@pytest.mark.parametrize("source", [(X, Y), (X, Y[:, None]), TABLE])
def test_fractional_labels_mean_regression(source):
    data = load(source, clients=2)
    inputs, labels = data.pooled().train[0]
    assert (data.task, data.classes, labels.dtype) == ("regression", (), np.float32)
    np.testing.assert_array_equal(labels, inputs[:, 0] * 1.25 + 100)
    assert data.target_scaling == pytest.approx((labels.mean(), labels.std()))
    assert "the labels' mean and standard deviation" in data.conditions
    assert "the list of classes" not in data.conditions
    assert f"regression: labels from {labels.min():g}" in repr(data)
    assert "labels held by 2" in data.plot().axes[0].get_title()


@pytest.mark.parametrize(("source", "schema"), [((X, Y), {}), (TABLE, {"dose": (0, 80)})])
def test_bounds_scale_the_labels_and_clamp_only_those_for_training(source, schema):
    data = load(source, schema=schema | {"label": (50, 150)}, clients=1, val_fraction=0.3)
    assert (data.target_scaling, data.conditions) == ((100, 50), ())
    for part, most in ((data.train, 150), (data.validation, None), (data.test, None)):
        assert Y[part.rows].max() > 150
        np.testing.assert_array_equal(part[0][1], Y[part.rows].clip(0, most))


def test_two_numbers_in_toml_are_the_labels_bounds_in_a_regression(tmp_path):
    (path := tmp_path / "schema.toml").write_text("label = [0, 200]")
    assert load((X, Y), schema=path, task="regression").target_scaling == (100, 100)


def test_the_fingerprint_sees_fractions_bounds_and_the_task():
    bounded = {"schema": {"label": (0, 200)}}
    variants = [load((X, Y), **bounded), load((X, Y + 0.125), **bounded), load((X, Y))]
    variants += [load((X, Y // 150), task=task) for task in ("regression", "classification")]
    assert len({data.fingerprint for data in variants}) == 5


@pytest.mark.parametrize("as_table", [True, False])
def test_whole_measurements_need_the_task(as_table):
    diabetes = load_diabetes(as_frame=True)
    source = diabetes.frame.rename(columns={"target": "label"})
    source = source if as_table else (diabetes.data, diabetes.target)
    with pytest.raises(UsageError, match=r'214 different numbers.*task="regression"'):
        load(source, clients=5)
    assert load(source, clients=5, task="regression").train.labels.max() == 346
    assert len(load(source, clients=5, task="classification").classes) == (214 if as_table else 347)


def test_a_tables_whole_numbers_from_zero_need_the_task_too():
    with pytest.raises(UsageError, match=r"108 different numbers.*task="):
        load(pd.DataFrame({"dose": 1, "label": np.arange(5000) % 108}), clients=5)


def test_many_numbered_classes_are_not_taken_for_measurements():
    assert len(load((np.ones(1000), np.arange(1000) % 100)).classes) == 100


def test_a_stray_fraction_among_classes_is_refused():
    with pytest.raises(UsageError, match=r"a fraction in 1 rows.*task="):
        load((X, [0.1] + [0, 1, 1] * 13))


@pytest.mark.parametrize("labels", [range(1, 11), [3, 8]])
def test_class_numbers_count_from_zero_unless_they_are_listed(labels):
    assert len(load((X, np.resize(labels, 40))).classes) == labels[-1] + 1
    assert len(load((X, np.resize(labels, 40)), schema={"label": labels}).classes) == len(labels)


def test_minus_one_and_one_are_two_classes():
    data = load((X[:3], [1, -1, 1]), **WHOLE)
    assert (data.classes, data.train[0][1].tolist()) == (("-1", "1"), [1, 0, 1])


def test_rows_of_tokens():
    data = load(TOKENS, task="next-token", clients=1, **WHOLE)
    inputs, labels = data.train[0]
    assert (inputs.dtype, labels.dtype, data.preprocessing) == (np.float32, np.int32, None)
    np.testing.assert_array_equal([inputs, labels], TOKENS)
    assert (len(data.classes), data.conditions) == (9, ("the size of the vocabulary",))
    assert "tokens" in data.plot().axes[0].get_ylabel()
    as_bytes = [part.astype(np.uint8) for part in TOKENS]
    declared = load(tuple(as_bytes), task="next-token", schema={"label": list("_abcdefghij")})
    assert (declared.classes[1], declared.conditions, declared.train[0][0].max()) == ("a", (), 8)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ((X, Y), {"task": "classification"}, "102.5 is no class"),
        ((X, Y), {"task": "regresion"}, "Did you mean 'regression'"),
        ((X, Y), {"partition": "dirichlet:1"}, "needs classes.*Use iid"),
        ((X, Y), {"task": "regression", "schema": {"label": [1, 2]}}, "give bounds"),
        ((X, Y * 1e40), {"task": "regression"}, "float32"),
        ((X, 1.7e9 + Y), {}, "float32 tells apart"),
        ((X, X), {"task": "regression"}, "one label a row"),
        ((X, ["a", "b"] * 20), {"task": "regression"}, "needs numbers"),
        (TABLE.assign(label="low"), {"task": "regression"}, "needs numbers"),
        (TABLE.assign(label=[0, 1] * 20), {"task": "next-token", "clients": 2}, "not next-token"),
        ("digits", {"task": "regression"}, "The task of digits is classification"),
        (TOKENS, {}, 'task="next-token"'),
        (TOKENS, {"task": "next-token", "partition": "shards:2"}, "Use iid"),
        (TOKENS, {"task": "next-token", "standardize": True}, "not measurements"),
        (TOKENS, {"task": "next-token", "schema": {"label": range(8)}}, "from 0 to 7"),
        ((TEXT, TEXT / 2), {"task": "next-token"}, "whole numbers"),
        ((TEXT, TEXT[:, 0]), {"task": "next-token"}, "one shape"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(source, options, message):
    with pytest.raises(UsageError, match=message):
        load(source, **options)
