"""The cyclic sampler, and the accounting of correlated noise."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import tffdp
from tffdp import Plan, UsageError
from tffdp.privacy.mechanism import Mechanism

FOUR_TIMES = {"clients": 2500, "cohort": 100, "rounds": 100, "noise_multiplier": 5}


def correlated(bands, rounds, clients=1):
    kind = {"mechanism": "toeplitz", "bands": bands} if bands else {"mechanism": "tree"}
    return Plan(clients=clients, cohort=1, rounds=rounds, noise_multiplier=1, **kind)


def strategy(bands, rounds):
    """C, written out."""
    if bands:
        column = np.pad(Mechanism(correlated(bands, rounds)).noise.column, (0, rounds))[:rounds]
        return linalg.toeplitz(column, np.zeros(rounds))
    widths = 2 ** np.arange(rounds.bit_length())
    return np.array(
        [np.arange(rounds) // w == i for w in widths for i in range(rounds // w)], float
    )


def test_the_square_root_squares_to_prefix_sums():
    assert strategy(4, 4)[:, 0].tolist() == [1, 0.5, 0.375, 0.3125]
    np.testing.assert_allclose(strategy(9, 9) @ strategy(9, 9), np.tri(9))


@pytest.mark.parametrize(
    ("bands", "apart", "rounds", "squared"),
    [(4, 4, 4, 1.48828125), (4, 2, 4, 3.80078125), (3, 3, 7, 3.78125), (None, 25, 100, 35)],
)
def test_sensitivity(bands, apart, rounds, squared):
    assert correlated(bands, rounds, apart).ledger.steps.sum() == pytest.approx(squared)


@pytest.mark.parametrize(
    ("fields", "epsilon"),
    [
        ({"sampler": "cyclic"}, 1.55498),
        ({"mechanism": "toeplitz", "bands": 100}, 3.41930),
        ({"mechanism": "toeplitz"}, 2.34419),
        ({"mechanism": "tree"}, 5.32479),
        ({"mechanism": "tree", "cohort": 25}, 2.12342),
        ({"mechanism": "tree", "cohort": 25, "accountant": "rdp"}, 2.30631),
    ],
)
def test_epsilon(fields, epsilon):
    plan = Plan(**FOUR_TIMES | {"accountant": "pld"} | fields)
    assert plan.epsilon() == pytest.approx(epsilon, abs=1e-4)
    assert Plan.from_json(plan.to_json()) == plan
    shorter = Plan(**FOUR_TIMES | {"accountant": "pld"} | fields | {"rounds": 60})
    assert plan.epsilon(60) == pytest.approx(shorter.epsilon(), rel=1e-9)
    assert plan.deltas(plan.epsilon())[-1] == pytest.approx(1e-5, rel=1e-3)


@given(
    clients=st.integers(1, 30),
    share=st.floats(0, 1),
    rounds=st.integers(1, 40),
    bands=st.sampled_from([None, 1, 3, 40]),
    seed=st.integers(0, 9),
)
def test_the_sampler_keeps_to_what_is_charged(clients, share, rounds, bands, seed):
    cohort = max(round(share * clients), 1)
    mechanism = {"mechanism": "toeplitz", "bands": bands} if bands else {"mechanism": "tree"}
    mechanism["participation_seed"] = seed
    plan = Plan(clients=clients, cohort=cohort, rounds=rounds, noise_multiplier=1, **mechanism)
    cohorts = [list(tffdp.cohorts(plan))[t] for t in range(rounds)]  # as if resumed in each round
    took_part = np.array([np.isin(range(clients), each) for each in cohorts])
    assert (took_part.sum(axis=1) == cohort).all()
    assert took_part.sum(axis=0).max() == math.ceil(rounds * cohort / clients)
    assert all((np.diff(np.flatnonzero(own)) >= clients // cohort).all() for own in took_part.T)
    moved = [
        np.square(strategy(bands, t) @ took_part[:t]).sum(axis=0).max()
        for t in range(1, rounds + 1)
    ]
    assert np.cumsum(plan.ledger.steps) == pytest.approx(moved)


@pytest.mark.parametrize(("mechanism", "sampler"), [("tree", None), ("independent", "cyclic")])
@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_calibration(mechanism, sampler, accountant):
    fields = {"mechanism": mechanism, "sampler": sampler, "accountant": accountant}
    assert 2.999 < tffdp.calibrate(3045, epsilon=3, rounds=100, cohort=95, **fields).epsilon() <= 3


def test_the_default_cohort_leaves_rounds_between_participations():
    plan = tffdp.calibrate(300, epsilon=3, rounds=1000, mechanism="toeplitz", accountant="pld")
    assert plan.cohort == 15 and "bands=20" in repr(plan)


def test_the_noise_in_the_sum():
    rms = math.sqrt(np.mean([correlated(25, t).total_noise() ** 2 for t in range(1, 101)]))
    assert rms * 8.350826**0.5 == pytest.approx(5.002, abs=1e-3)
    assert correlated(None, 6).total_noise() ** 2 == pytest.approx(4 / 7 + 2 / 3)
    assert correlated(1, 9).total_noise() == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sampler": "poisson"}, "cyclic sampler"),
        ({"sampler": "fixed"}, "cyclic sampler"),
        ({"schedule": "cosine"}, "flat schedule"),
        ({"cohort": range(1, 101)}, "constant cohort"),
        ({"bands": 3}, "toeplitz only"),
        ({"rounds": 5001}, "5,000"),
        ({"unit": "example"}, "unit client"),
    ],
)
def test_what_is_not_covered_is_refused(fields, cause):
    with pytest.raises(UsageError, match=cause):
        Plan(**FOUR_TIMES | {"mechanism": "tree"} | fields)
