"""Toy problems with exact numbers: one weight, whose loss is a parabola."""

import keras
import numpy as np
import pytest

import tffdp
from tffdp.algorithms import ALGORITHMS
from tffdp.algorithms.algorithm import Traits


class Parabola(keras.Layer):
    """Each example x has the output x[0]·w + x[1]·w²/2, which is also its loss."""

    def build(self, shape):
        self.w = self.add_weight((1,), "zeros")

    def call(self, x):
        return x[:, :1] * self.w + x[:, 1:] * self.w**2 / 2


@pytest.fixture
def solve(path_of, toy):
    """The weight after each round. A client is (slope, curvature, examples), at one a step."""

    def run(clients, **options):
        data = toy([([[a, b]] * n, (np.arange(n) + i) % 2) for i, (a, b, n) in enumerate(clients)])
        model = keras.Sequential([keras.Input((2,)), Parabola()])
        defaults = {"noise": 0, "clip": "none", "rounds": 1, "batch_size": 1, "client_lr": 0.1}
        if not options.keys() & {"server_optimizer", "server_step"}:
            defaults["server_momentum"] = 0
        return path_of(data, model=model, loss=lambda y, out: out[:, 0], **defaults | options)[:, 0]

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
    options = {"local_steps": 5, "rounds": 30, **options}
    assert solve(DRIFTING, algorithm="scaffold", **options)[-1] == pytest.approx(-0.5, abs=1e-3)
    assert solve(DRIFTING, **options)[-1] != pytest.approx(-0.5, abs=0.05)


def test_diagnostics(solve, tmp_path):
    solve([(-1, 0, 1), (-2, 0, 3)], client_lr=1, clip=2, diagnostics=True, out=tmp_path / "run")
    row = tffdp.load_run(tmp_path / "run").metrics.filter(like="nonprivate_").iloc[0]
    figures = {name.removeprefix("nonprivate_"): value for name, value in row.items()}
    assert figures.pop("seconds") > 0 and figures.pop("full_train_loss") == -1.75 * 1.5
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


def named(monkeypatch, step, **traits):
    """Adds an algorithm with this client's step to the table, as the architecture page says to."""
    members = {"traits": Traits(**traits), "client_update": lambda self, client: step(client)}
    monkeypatch.setitem(ALGORITHMS, "new", type("New", (tffdp.Algorithm,), members)())
    return {"algorithm": "new", "model": "logistic", "noise": 1, "rounds": 2}


def by_hand(client):
    weights = client.weights
    for _ in range(client.steps):
        weights = [w - 0.5 * g for w, g in zip(weights, client.gradient(weights), strict=True)]
    return [new - old for new, old in zip(weights, client.weights, strict=True)]


def test_at_example_level_a_new_algorithm_gets_the_noised_gradients(path_of, ragged, monkeypatch):
    options = named(monkeypatch, by_hand) | {"unit": "example", "batch_size": 4, "client_lr": 0.5}
    usual = path_of(ragged, **options | {"algorithm": "fedavg"})
    np.testing.assert_allclose(path_of(ragged, **options), usual, atol=1e-6)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda client: client.gradient(client.weights, client.batches[0]), "raw batches"),
        (lambda client: client.train(client.train(client.weights)), "more than"),
        (lambda client: client.gradient(by_hand(client)), "more than"),
        (lambda client: client.train(client.gradient(client.weights)), "more than"),
        (lambda client: client.state.update(a=1) or client.weights, "keeps_client_state"),
        (lambda client: client.unclipped.update(a=1) or client.weights, "sends_unclipped"),
    ],
)
def test_a_new_algorithm_cannot_go_past_what_is_charged(train, ragged, monkeypatch, step, cause):
    with pytest.raises(tffdp.UsageError, match=cause):
        train(ragged, unit="example", **named(monkeypatch, step))
