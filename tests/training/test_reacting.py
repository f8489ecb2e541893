"""Noise that reacts, and the filter that holds it to the budget."""

import math

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tffdp
from tffdp import Plan, UsageError
from tffdp.privacy.accounting.renyi_filter import RenyiFilter
from tffdp.training.reacting import plateau

QUICK = {"noise": 1, "cohort": 10, "rounds": 6, "model": "linear", "eval_every": 2}


def library_epsilon(order, noise):
    accountant = dp_accounting.rdp.RdpAccountant([order])
    for z in noise:
        gaussian = dp_accounting.GaussianDpEvent(z)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(0.1, gaussian))
    return accountant.get_epsilon(1e-5)


@settings(max_examples=10)
@given(noise=st.lists(st.floats(0.5, 4), min_size=8, max_size=8))
def test_the_filter_admits_a_round_only_if_the_budget_covers_it(noise):
    plan = Plan(clients=100, cohort=10, noise_multiplier=1.2, rounds=8)
    budget, admitted = RenyiFilter(plan, 8), []
    for z in noise:
        fits = library_epsilon(budget.order, [*admitted, z]) <= plan.epsilon() + 1e-12
        assert budget.admit(z) == fits
        admitted += [z] if fits else []


@pytest.mark.parametrize("fields", [{}, {"sampler": "fixed"}, {"cohort": [5, 50, 20, 9]}])
def test_the_even_noise_spends_exactly_what_is_left(fields):
    plan = Plan(**{"clients": 100, "cohort": 10, "noise_multiplier": 2, "rounds": 4} | fields)
    budget = RenyiFilter(plan, 4)
    assert budget.even_noise() == pytest.approx(2, rel=1e-5)
    assert budget.admit(4)
    even = budget.even_noise()
    assert even < 2 and budget.admit(even) and budget.admit(even)
    assert not budget.admit(0.999 * even) and budget.admit(even)


def test_the_chosen_noise_is_added_and_logged_and_the_whole_budget_spent(path_of, digits, tmp_path):
    chosen, seen = [5, 2, 3, 1.5, 4, 8], []

    def rule(log, weights, even_noise):
        seen.append(log)
        return chosen[len(log)]

    still = {"client_lr": 0, "server_momentum": 0, "model": "mlp", "clip": 1, "out": tmp_path / "a"}
    moves = np.diff(path_of(digits, react=rule, **QUICK | still), axis=0)
    assert moves.std(axis=1) == pytest.approx(np.array(chosen[1:]) / 10, rel=0.015)
    run = tffdp.load_run(tmp_path / "a")
    assert run.metrics.sigma.tolist() == chosen
    assert set(run.metrics.epsilon) == {run.epsilon} == {run.plan.epsilon()}
    assert "Rényi filter of order" in run.statement()
    assert set(seen[-1]) == {"round", "sigma", "clip", "val_acc", "val_loss"}  # nothing un-noised


def test_the_adaptive_clips_count_gets_its_share_of_the_chosen_noise(path_of, digits):
    options = QUICK | {"model": "mlp", "client_lr": 0.1}
    reacting = path_of(digits, react=lambda *_: 3, count_noise=0.6, **options)
    planned = path_of(digits, count_noise=1.8, **options | {"noise": 3})
    np.testing.assert_allclose(reacting, planned, atol=1e-5)


@pytest.mark.parametrize(("noise", "rounds"), [(0.9, 3), (1e-3, 0)])
def test_the_run_ends_before_a_round_that_the_budget_cannot_pay(train, digits, noise, rounds):
    with pytest.warns(UserWarning, match="budget had left"):
        run = train(digits, react=lambda *_: noise, **QUICK)
    assert (run.record["stop_reason"], len(run.metrics)) == ("budget", rounds)
    assert run.epsilon == run.plan.epsilon() and "fixed beforehand" not in run.statement()


def test_a_round_done_again_keeps_its_noise_whatever_the_rule_says(train, digits, tmp_path):
    stop, seen = {}, {}

    def callback(round_number, model):
        weights = model.get_weights()[0]
        np.testing.assert_array_equal(seen.setdefault(round_number, weights), weights)
        if round_number == stop.get("at"):  # the model is out, and its row is not yet logged
            raise KeyboardInterrupt

    options = {"out": tmp_path / "run", "callback": callback, "resume": True, **QUICK}
    options["react"] = lambda *_: np.random.default_rng().uniform(1, 2)
    for stop["at"] in (4, 2):
        with pytest.raises(KeyboardInterrupt):
            train(digits, **options)
    stop.clear()
    assert train(digits, **options).metrics.sigma.nunique() == len(seen) == 6
    assert not (tmp_path / "run" / "chosen_noise.json").exists()


def test_plateau():
    def after(*losses):
        return plateau(pd.DataFrame({"sigma": 2.0, "val_loss": list(losses)}), [], 1.0)

    assert after() == 1.25
    assert [after(1), after(1, 0.9), after(1, 0.99, math.nan)] == [2, 2, 2]
    assert after(1, math.nan, 0.99) == 1.7


def test_plateau_lasts_the_run_and_has_no_joint_cost(digits, tmp_path):
    result = tffdp.sweep(
        digits, out=tmp_path, react="Plateau", server_lr=0, progress=False, **QUICK
    )
    noise = tffdp.load_run(tmp_path / "base").metrics.sigma
    assert len(noise) == 6 and noise[3] == pytest.approx(1.25, 1e-4) and noise[4] < 1.1
    assert result.epsilon == math.inf and "filter" in result.statement()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accountant": "pld"}, "react needs"),
        ({"mechanism": "tree"}, "react needs"),
        ({"unit": "example", "cohort": 2}, "react needs"),
        ({"noise": 0}, "react needs"),
        ({"clients": 20}, "protected clients"),
        ({"val_fraction": 0}, "validation data"),
        ({"react": "platoo"}, "Did you mean 'plateau'"),
        ({"react": lambda *_: math.nan}, "react returns"),
    ],
)
def test_what_the_filter_does_not_cover_is_refused(train, options, cause):
    with pytest.raises(UsageError, match=cause):
        train("digits", **QUICK | {"react": "plateau"} | options)
