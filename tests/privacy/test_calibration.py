import dataclasses
import re

import dp_accounting
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tffdp
from tffdp import SCHEDULES, UsageError, calibrate


@pytest.mark.parametrize(("accountant", "noise"), [("rdp", 1.7961), ("pld", 1.6747)])
def test_by_cohort(accountant, noise):
    plan = calibrate(1000, epsilon=3, rounds=100, cohort=100, accountant=accountant)
    assert plan.noise_multiplier == pytest.approx(noise, abs=3e-4)
    assert 2.999 < plan.epsilon() <= 3


@pytest.mark.parametrize(
    ("clients", "epsilon", "cohort", "spent"), [(3383, 2, 120, 1.9861), (3045, 3, 95, 2.9735)]
)
def test_by_ratio(clients, epsilon, cohort, spent):
    plan = calibrate(clients, epsilon=epsilon, rounds=100, noise_ratio=0.01)
    assert (plan.cohort, plan.noise_multiplier) == (cohort, cohort / 100)
    assert plan.epsilon() == pytest.approx(spent, abs=1e-4)


def test_a_ratio_that_cannot_work_is_refused_with_one_that_does():
    with pytest.raises(UsageError, match="No cohort meets") as error:
        calibrate(539, epsilon=3, rounds=100, noise_ratio=0.01)
    ratio = float(re.search(r"ratio to (\d+\.\d+)", str(error.value))[1])
    assert calibrate(539, epsilon=3, rounds=100, noise_ratio=ratio).epsilon() <= 3


def test_a_budget_that_cannot_be_met_is_refused_with_one_that_can():
    with pytest.raises(UsageError, match="No noise meets") as error:
        calibrate(100, epsilon=1e-6, rounds=10, cohort=100)
    least = float(str(error.value).split()[-1].rstrip("."))
    assert calibrate(100, epsilon=least, rounds=10, cohort=100).epsilon() <= least


@pytest.mark.parametrize(("clients", "cohort"), [(3045, 95), (485, 79)])
def test_it_chooses_a_cohort_and_says_which(clients, cohort, capsys):
    plan = calibrate(clients, epsilon=3, rounds=100)
    assert plan.cohort == cohort
    assert 2.95 < plan.epsilon() <= 3
    assert f"cohort of {plan.cohort} " in capsys.readouterr().err


@settings(max_examples=10)
@given(
    epsilon=st.floats(0.3, 20),
    cohort=st.integers(1, 500),
    rounds=st.integers(1, 40),
    schedule=st.sampled_from(SCHEDULES),
)
def test_the_whole_schedule_spends_the_budget_and_no_more(epsilon, cohort, rounds, schedule):
    plan = calibrate(500, epsilon=epsilon, cohort=cohort, rounds=rounds, schedule=schedule)
    assert 0.99 * epsilon < tffdp.Plan.from_json(plan.to_json()).epsilon() <= epsilon


def test_a_growing_cohort_and_fixed_sampling_are_calibrated_as_such():
    plan = calibrate(200, epsilon=8, rounds=4, cohort=[10, 20, 30, 40], sampler="fixed")
    assert 7.99 < plan.epsilon() <= 8
    assert dataclasses.replace(plan, sampler="poisson").epsilon() < 4


def test_unequal_clients_each_stay_within_the_budget_for_the_steps_that_they_take():
    sizes = [10, 40, 500, 100_000]
    plan = calibrate(sizes, unit="example", epsilon=3, rounds=12, cohort=2, batch_size=32)
    turns = np.bincount(np.concatenate(list(tffdp.cohorts(plan))))
    spent = []
    for size, steps, taken in zip(sizes, plan.local_steps, turns, strict=True):
        gaussian = dp_accounting.GaussianDpEvent(plan.noise_multiplier)
        step = dp_accounting.PoissonSampledDpEvent(min(32 / size, 1), gaussian)
        accountant = dp_accounting.rdp.RdpAccountant().compose(step, int(steps * taken))
        spent.append(accountant.get_epsilon(1e-5))
    assert plan.local_steps == (1, 2, 16, 3125)
    assert 2.99 < max(spent) <= 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": float("nan")}, "epsilon"),
        ({"epsilon": 0}, "epsilon"),
        ({"cohort": 5, "noise_ratio": 0.1}, "not both"),
        ({"noise_ratio": -1}, "noise_ratio"),
        ({"schedul": "flat"}, "Did you mean 'schedule'"),
        ({"unit": "example", "batch_size": 4}, "client sizes"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(UsageError, match=cause):
        calibrate(100, **({"epsilon": 3, "rounds": 10} | options))
