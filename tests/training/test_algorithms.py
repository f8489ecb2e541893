"""Toy problems with exact numbers: one weight, and a gradient that the test dictates."""

import dataclasses

import keras
import numpy as np
import pytest

import tffdp
from tffdp import backends, declarations
from tffdp.algorithms import ALGORITHMS
from tffdp.algorithms.interface import ClientUpdate
from tffdp.models import frozen
from tffdp.models.layout import Tally
from tffdp.models.network import Network
from tffdp.training.settings import Settings


class Dictated(Network):
    """Each example x has the loss x[0]·w + x[1]·w²/2."""

    def gradient(self, weights, x, y, random):
        return x[:, :1].mean(axis=0) + x[:, 1].mean() * weights, Tally(0, 0, len(y))

    def clipped_gradient_sum(self, weights, x, y, random, clip):
        gradient, tally = self.gradient(weights, x, y, random)
        return gradient * len(y), tally


@pytest.fixture
def solve(path_of, toy, monkeypatch):
    """The weight after each round. A client is (slope, curvature, examples), at one a step."""
    dictated = dataclasses.replace(backends.BACKENDS["reference"], network=Dictated)
    monkeypatch.setattr(backends, "BACKENDS", {"reference": dictated})
    monkeypatch.setattr(frozen, "computed_once", lambda model, wanted, _: (model, wanted.data))

    def run(clients, **options):
        data = toy([([[a, b]] * n, (np.arange(n) + i) % 2) for i, (a, b, n) in enumerate(clients)])
        last = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        mean = keras.layers.Dense(1, use_bias=False, trainable=False)
        model = keras.Sequential([keras.Input((2,)), mean, last])
        defaults = {"noise": 0, "clip": "none", "rounds": 1, "batch_size": 1, "client_lr": 0.1}
        if "server_optimizer" not in options:
            defaults["server_momentum"] = 0
        return path_of(data, model=model, **(defaults | options))[:, 0]

    return run


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [-0.3]),
        ({"algorithm": "fedprox", "prox_mu": 1}, [-0.271]),
        ({"algorithm": "fedprox", "prox_mu": 1, "rounds": 2}, [-0.271, -0.542]),
        ({"weight_decay": 1, "rounds": 2}, [-0.271, -0.468559]),
        ({"client_momentum": 0.5, "rounds": 2}, [-0.425, -0.85]),
        ({"local_epochs": 2}, [-0.6]),
        ({"local_steps": 4}, [-0.4]),
        ({"server_optimizer": "sgd", "server_lr": 2, "rounds": 2}, [-0.6, -1.2]),
        ({"server_momentum": 0.5, "rounds": 2}, [-0.3, -0.75]),
        ({"server_optimizer": "adam", "server_lr": 0.5, "rounds": 2}, [-0.5, -1]),
        ({"server_decay": 1, "rounds": 3}, [-0.3, -0.5, -0.6]),
        ({"average_last": 0.5, "rounds": 4}, [-0.3, -0.6, -0.9, -1.05]),
        ({"server_step": lambda w, update, t: [w[0] + t * update[0]], "rounds": 2}, [-0.3, -0.9]),
        ({"transform_update": lambda update: [100 * update[0]], "clip": 2}, [-2]),
    ],
)
def test_three_steps_of_gradient_one(solve, options, weights):
    assert solve([(1, 0, 3)], **options) == pytest.approx(weights, rel=3e-5)


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({}, 3.5),
        ({"weighting": "size"}, 4.75),
        ({"algorithm": "centralised"}, 7),
        ({"algorithm": "fednova"}, 3),
        ({"algorithm": "fednova", "weighting": "size"}, 2.5 * 1.75),
        ({"algorithm": "fednova", "client_momentum": 0.5}, 2.625 * 1.5),
        ({"algorithm": "fednova", "clip": 1.5, "effective_steps": 1}, 1.25),
        # Under clipping the sizes are private, so the steps are a nominal client's.
        ({"algorithm": "fednova", "clip": 1000}, 100 * 1.5),
    ],
)
def test_clients_of_one_and_three_steps(solve, options, weight):
    assert solve([(-1, 0, 1), (-2, 0, 3)], client_lr=1, **options) == pytest.approx([weight])


DRIFTING = [(-1, 1, 2), (3, 3, 2)]  # the optimum of their sum is -0.5


def test_scaffolds_first_two_rounds(solve):
    # Round 1 moves the clients by 0.19 and -0.51, so their controls are -0.95 and 2.55, and the
    # server's 0.8. From -0.16, corrected steps then end at -0.2721 and -0.2909.
    path = solve(DRIFTING, algorithm="scaffold", rounds=2)
    assert path == pytest.approx([-0.16, -0.2815], rel=1e-5)


def test_scaffold_warm_sets_its_controls_before_it_moves(solve):
    # The controls become the gradients at 0, -1 and 3, so both clients start down a slope of 1.
    path = solve(DRIFTING, algorithm="scaffold-warm", rounds=5)
    assert path == pytest.approx([0, 0, 0, 0, -0.18], rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"unit": "example", "batch_size": 2, "cohort": 1}])
def test_scaffold_removes_the_drift_that_fedavg_has(solve, options):
    options = {"local_steps": 5, "rounds": 80, **options}
    assert solve(DRIFTING, algorithm="scaffold", **options)[-1] == pytest.approx(-0.5, abs=1e-3)
    assert solve(DRIFTING, **options)[-1] != pytest.approx(-0.5, abs=0.05)


def test_diagnostics(solve, tmp_path):
    solve([(-1, 0, 1), (-2, 0, 3)], client_lr=1, clip=2, diagnostics=True, out=tmp_path / "run")
    row = tffdp.load_run(tmp_path / "run").metrics.filter(like="nonprivate_").iloc[0]
    figures = {name.removeprefix("nonprivate_"): value for name, value in row.items()}
    assert figures.pop("seconds") > 0 and figures.pop("full_train_loss") > 0
    assert figures == {
        "cohort": 2,
        "bytes": 16,
        "update_scale": 3.5**2,
        "update_variance": 2.5**2,
        "largest_update": 6,
        "share_clipped": 0.5,
        "gradient_dissimilarity": 0.25,
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"algorithm": "scaffold"}, "scaffold is not covered"),
        ({"algorithm": "scaffold-warm", "unit": "example", "rounds": 4}, "first 4 rounds"),
        ({"algorithm": "scaffold", "unit": "example", "client_momentum": 0.5}, "client_momentum"),
        ({"algorithm": "centralised", "epsilon": 3}, "no clients to protect"),
        ({"weighting": "size"}, "by size"),
        ({"prox_mu": 1}, "fedprox"),
        ({"server_optimizer": "sgd", "server_momentum": 0.5}, "no momentum"),
    ],
)
def test_combinations_are_refused_by_name(train, ragged, options, cause, tmp_path):
    with pytest.raises(tffdp.UsageError, match=cause):
        train(ragged, **({"rounds": 10} | options))
    assert not list(tmp_path.iterdir())


def writing_to_the_server(client, weights):
    client.server_state.get("momentum", np.zeros(1))[0] = 1
    return ClientUpdate(weights)


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({"client_update": writing_to_the_server}, "read-only"),
        ({"client_update": lambda client, w: w}, "must return a ClientUpdate"),
        ({"client_update": lambda client, w: ClientUpdate(w[:1])}, r"shape \(21,\), not \(1,\)"),
        ({"client_update": lambda client, w: ClientUpdate(w, {"a": w})}, "keeps_client_state"),
        ({"client_update": lambda client, w: ClientUpdate(w, {}, {"a": w})}, "sends_unclipped"),
        ({"client_update": lambda client, w: ClientUpdate(w, {0: w})}, "dict from names"),
        ({"server_update": lambda server, mean, _: mean}, "must return a pair"),
        ({"server_update": lambda server, mean, _: (mean, {"a": {}})}, "arrays of numbers"),
    ],
)
def test_a_slip_in_a_new_algorithm_is_explained(train, ragged, monkeypatch, functions, cause):
    monkeypatch.setitem(ALGORITHMS, "new", dataclasses.replace(ALGORITHMS["fedavg"], **functions))
    with pytest.raises(ValueError, match=cause):
        train(ragged, algorithm="new", noise=1, rounds=2)


def test_an_algorithms_own_settings_exist():
    for algorithm in ALGORITHMS.values():
        assert {*algorithm.own_settings, *algorithm.defaults} <= set(declarations.names(Settings))
