"""The plainest call gives a good model, and a poor one never comes in silence."""

import warnings

import pytest

import tffdp
from tffdp import TrainingWarning
from tffdp.training.experiment import Request, resolve


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("digits", 0.9),
        pytest.param("mnist-writers", 0.95, marks=pytest.mark.slow),
        pytest.param("femnist/emnist_subset300.sqlite.lzma", 0.95, marks=pytest.mark.slow),
    ],
)
def test_the_plainest_call(name, least, real_data, train, capsys):
    with warnings.catch_warnings(action="error", category=TrainingWarning):
        run = train(real_data / name if "/" in name else name)
    assert run.test_acc >= least and run.epsilon <= 3
    assert "Using the recipe best" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("clients", "options", "recipe"),
    [
        (270, {}, "best"),
        (270, {"epsilon": 8, "seed": 1, "engine": "tff"}, "best"),
        (270, {"recipe": "thesis"}, "thesis"),
        (270, {"rounds": 100}, "thesis"),
        (270, {"client_lr": 0.01}, "thesis"),
        (3045, {}, "thesis"),
        (3045, {"epsilon": 0.5}, "best"),
    ],
)
def test_the_recipe_follows_from_the_call_and_the_population(toy, clients, options, recipe):
    data = toy([([[0], [1]], [0, 1])] * clients)
    assert resolve(Request.of(data, None, options)).settings.recipe == recipe


def test_a_stored_run_keeps_its_recipe(tmp_path):
    options = {"data": "breast-cancer", "root": tmp_path, "progress": False}
    stored = tffdp.train(recipe="thesis", **options)
    assert tffdp.train(**options) == tffdp.train(out=stored.path, **options) == stored


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"recipe": "thesis"}, "will probably drown.*recipe='best'"),
        ({"noise": 5, "cohort": 2, "rounds": 20}, "will drown.*larger cohort"),
        ({"recipe": "best", "model": "mlp", "server_lr": 500}, r"server_lr=\d"),
    ],
)
def test_drowning_is_warned_of_before_the_first_round(train, tmp_path, options, advice):
    strict = warnings.catch_warnings(action="error", category=TrainingWarning)
    with strict, pytest.raises(TrainingWarning, match=advice):
        train("digits", **options)
    assert not list(tmp_path.iterdir())


def test_a_run_near_chance_says_so(train, digits):
    with pytest.warns(TrainingWarning, match="near chance.*recipe='best'"):
        train(digits, noise=0, rounds=2, client_lr=0, model="linear")


def test_a_run_far_below_its_best_says_so(train, digits):
    def undoing(weights, update, round_number):
        return [w + u if round_number < 4 else -w for w, u in zip(weights, update, strict=True)]

    options = {"noise": 0, "clip": "none", "rounds": 4, "eval_every": 1, "client_lr": 5}
    with pytest.warns(TrainingWarning, match="far below its best.*in round 3"):
        train(digits, model="linear", server_step=undoing, **options)


def test_a_plain_call_never_takes_a_run_that_it_would_not_have_made(toy, tmp_path):
    data, options = toy([([[0], [1]], [0, 1])] * 60), {"epsilon": 500, "root": tmp_path}
    best = tffdp.train(data, recipe="best", **options)
    assert tffdp.train(data, **options).record["recipe"] == "thesis" != best.record["recipe"]


@pytest.mark.parametrize(
    "options", [{"server_lr": 5, "server_step": lambda w, u, t: w}, {"participation_seed": 3}]
)
def test_a_setting_without_effect_is_named(train, digits, options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))} has no effect"):
        train(digits, noise=1, rounds=1, model="linear", **options)
