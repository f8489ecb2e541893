"""The contract of every mechanism: it does what its ledger charges.

A mechanism that is added to its table is measured here with no further work.
"""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest

from tffdp import Plan, UsageError, load
from tffdp.algorithms.client import Client
from tffdp.algorithms.round import State
from tffdp.privacy.mechanisms import MECHANISMS, WITHOUT_TRUSTED_SERVER, mechanism_of
from tffdp.privacy.mechanisms.interface import PrivacyState, Senders
from tffdp.privacy.statement import statement

CENTRAL = [name for name, by_unit in MECHANISMS.items() if "client" in by_unit]
AT_CLIENT_LEVEL = [*CENTRAL, *WITHOUT_TRUSTED_SERVER]
AT_EXAMPLE_LEVEL = [name for name, by_unit in MECHANISMS.items() if "example" in by_unit]
AT_PERSON_LEVEL = [name for name, by_unit in MECHANISMS.items() if "person" in by_unit]
SIZE, ROUNDS, CLIP, COHORT = 50_000, 6, 0.5, 4
NASTY = [0, 1e-30, 1e-3, 1e6, 1e20, np.inf, np.nan]


def plan_of(name, **fields):
    shared = {"clients": 12, "cohort": COHORT, "rounds": ROUNDS, "noise_multiplier": 2}
    shared["mechanism" if name in MECHANISMS else "trust"] = name
    if name == "distributed":
        shared["dimension"] = SIZE
    return Plan(**shared | {"clip": CLIP} | fields)


def contribution(mechanism, updates, round_=0):
    senders = Senders(7, round_, np.arange(len(updates)))
    with np.errstate(all="ignore"):
        return mechanism.contribute(np.float32(updates), PrivacyState(CLIP), senders)[0]


def released(plan, updates):
    """Each round's sum as the server sees it, if these clients come in every round."""
    mechanism, state, sums = mechanism_of(plan), PrivacyState(CLIP), []
    for t in range(plan.rounds):
        summed = contribution(mechanism, np.reshape(updates, (-1, SIZE)), t)
        mean, state = mechanism.release(summed, mechanism.draw_noise(7, t, SIZE, 1.0), state, t)
        sums.append(COHORT * mean.astype(float))
    return np.array(sums)


@pytest.mark.parametrize("scale", NASTY)
@pytest.mark.parametrize("name", CENTRAL)
def test_one_update_moves_a_round_by_the_clip_at_most(name, scale):
    updates = np.random.default_rng(0).normal(size=(3, SIZE))
    updates[0] *= scale
    moves = np.linalg.norm(
        released(plan_of(name), updates) - released(plan_of(name), updates[1:]), axis=1
    )
    expected = min(np.linalg.norm(updates[0]), CLIP) if scale < 1e19 else 0
    assert moves == pytest.approx([expected] * ROUNDS, abs=1e-4)


@pytest.mark.parametrize("updates", [[], [0], [0] * 9, [np.nan]], ids=["empty", "1", "9", "nan"])
@pytest.mark.parametrize("name", CENTRAL)
def test_the_noise_hides_a_client_as_well_as_the_ledger_says(name, updates):
    """A Gaussian's privacy is μ² = xᵀΣ⁻¹x, where x is what a client adds to each round."""
    plan = plan_of(name, sampler="cyclic")
    noise = released(plan, np.repeat(updates, SIZE))
    precision = np.linalg.inv(np.cov(noise))
    participations = CLIP * np.tile(np.eye(3), ROUNDS // 3)
    measured = max(x @ precision @ x for x in participations)
    charged = np.sum(plan.ledger.steps / plan.ledger.noise**2)
    # The tree releases only estimates of the prefix sums, which tell less than is charged.
    assert (0.6 if name == "tree" else 0.97) * charged < measured < 1.03 * charged
    total = mechanism_of(plan).total_noise() * CLIP * COHORT
    assert noise.sum(axis=0).std() == pytest.approx(total, rel=0.02)


@pytest.mark.parametrize("scale", NASTY)
def test_a_local_message_hides_any_two_updates_as_well_as_the_ledger_says(scale):
    plan, update = plan_of("local"), scale * np.random.default_rng(0).normal(size=(1, SIZE))
    zero, one, opposite = (
        contribution(mechanism_of(plan), each).total
        for each in (np.zeros((1, SIZE)), update, -update)
    )
    distance = np.linalg.norm(one - opposite)
    expected = 2 * min(np.linalg.norm(update), CLIP) if scale < 1e19 else 0
    assert distance == pytest.approx(expected, abs=1e-4)
    assert zero.std() / (2 * CLIP) == pytest.approx(plan.ledger.noise[0], rel=0.02)


@pytest.mark.parametrize("bits", [10, 16, 32])
def test_a_rounded_update_is_within_the_ledgers_sensitivities(bits):
    """With no noise, a message is its client's whole effect on the sum."""
    plan, half = plan_of("distributed", bits=bits, noise_multiplier=0), 2 ** (bits - 1)
    mechanism, direction = mechanism_of(plan), np.random.default_rng(0).normal(size=SIZE)
    updates = [*(scale * direction for scale in NASTY), np.eye(1, SIZE)[0], np.ones(SIZE)]
    messages = [(contribution(mechanism, [u]).total + half) % (2 * half) - half for u in updates]
    l2, l1, _ = plan.ledger.skellam
    assert 0.9 * l2 < np.linalg.norm(messages, axis=1).max() <= l2
    assert np.abs(messages).sum(axis=1).max() <= l1
    assert not np.any([messages[0], *messages[4:7]])  # zero, or not finite


@pytest.mark.parametrize("bits", [10, 16, 32])
@pytest.mark.parametrize("survivors", [2, 4])
def test_the_fewest_survivors_add_the_noise_that_is_charged(survivors, bits):
    plan = plan_of("distributed", bits=bits, min_survivors=2, rounds=2)
    noise = released(plan, np.repeat([0, np.nan] * (survivors // 2), SIZE))
    assert noise.std() == pytest.approx(2 * CLIP * np.sqrt(survivors / 2), rel=0.01)
    charged = np.sqrt(plan.ledger.skellam.variance) * CLIP / mechanism_of(plan).scaled_clip
    assert charged == pytest.approx(2 * CLIP)


@pytest.mark.parametrize("name", WITHOUT_TRUSTED_SERVER)
def test_clients_noise_is_fresh_and_the_mean_is_that_of_the_clipped_updates(name):
    plan = plan_of(name, noise_multiplier=0.01, rounds=3)
    update = np.random.default_rng(0).normal(size=SIZE)
    update /= np.linalg.norm(update)
    sums = released(plan, np.outer([9, 9, 9, CLIP / 2], update))
    assert sums @ update == pytest.approx([3.5 * CLIP] * 3, abs=0.04)
    noise = sums - 3.5 * CLIP * update
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.02
    total = mechanism_of(plan).total_noise() * CLIP * COHORT  # twice this if clients shared noise
    assert noise.sum(axis=0).std() == pytest.approx(total, rel=0.02)


@pytest.mark.parametrize("name", AT_CLIENT_LEVEL)
def test_a_round_past_the_plan_is_refused(name):
    mechanism, state = mechanism_of(plan_of(name)), PrivacyState(CLIP)
    summed = contribution(mechanism, np.zeros((1, 3)))
    with pytest.raises(Exception, match=r"out of (range|bounds)"):
        mechanism.release(summed, mechanism.draw_noise(7, ROUNDS, 3, 1.0), state, ROUNDS)


@pytest.mark.parametrize("name", AT_EXAMPLE_LEVEL)
def test_a_steps_sensitivity_and_noise(name, job_of, toy):
    data = toy([(np.ones((20, 2000)), np.arange(20) % 10)])
    options = {"unit": "example", "noise": 2, "clip": CLIP, "batch_size": 5, "model": "logistic"}
    job = job_of(data, mechanism=name, **options)[1]
    state = State(0, job.network.initial_weights, PrivacyState(CLIP))

    def noised_sum(rows):
        x, y = np.float32(rows).reshape(-1, 2000), np.zeros(len(rows), np.int32)
        with np.errstate(all="ignore"):
            client = Client(job, state, 0)
            return 5 * job.mechanism.gradient(job.network, state.weights, x, y, client)[0]

    assert noised_sum([]).std() == pytest.approx(job.plan.ledger.noise[0] * CLIP, rel=0.02)
    one, other = np.random.default_rng(0).normal(size=(2, 2000))
    moves = [np.linalg.norm(noised_sum([s * one, other]) - noised_sum([other])) for s in NASTY]
    assert max(moves) == pytest.approx(CLIP, rel=1e-3) and moves[-1] < 1e-3


@pytest.mark.parametrize("name", AT_PERSON_LEVEL)
def test_a_persons_sensitivity_and_noise(name, job_of):
    """The first person has 30 rows, and each of the 19 others has two."""
    persons = np.concatenate([np.zeros(30, int), np.arange(38) // 2 + 1])
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(68, 200))).add_prefix("x")
    frame = frame.assign(label=np.arange(68) % 10, person=persons, silo="one")
    columns = {"label_column": "label", "person_column": "person", "client_column": "silo"}
    data = load(frame, test=frame.assign(person=99), val_fraction=0, unit="person", **columns)
    options = {"unit": "person", "noise": 2, "clip": CLIP, "batch_size": 5, "model": "logistic"}
    job = job_of(data, mechanism=name, **options)[1]
    state = State(0, job.network.initial_weights, PrivacyState(CLIP))

    def noised_sum(rows, first_persons_scale=1):
        client = Client(job, state, 0)
        client.batch = data.train.rows[rows]
        x, y = data.train.take(client.batch)
        with np.errstate(all="ignore"):
            x[persons[rows] == 0] *= first_persons_scale
            return 5 * job.mechanism.gradient(job.network, state.weights, x, y, client)[0]

    assert noised_sum(slice(0)).std() == pytest.approx(job.plan.ledger.noise[0] * CLIP, rel=0.05)
    without = noised_sum(slice(30, 34))
    moves = [np.linalg.norm(noised_sum(slice(34), scale) - without) for scale in NASTY]
    assert max(moves) == pytest.approx(CLIP, rel=1e-3) and moves[-1] < 1e-3


def test_each_client_adds_the_noise_of_its_own_ledger(job_of, toy):
    data = toy([(np.ones((size, 2000)), np.arange(size) % 10) for size in (10, 200)])
    options = {"unit": "example", "noise": 4, "clip": CLIP, "batch_size": 5, "local_steps": 3}
    job = job_of(data, per_client_noise=True, model="logistic", rounds=2, **options)[1]
    state, ledger = State(0, job.network.initial_weights, PrivacyState(CLIP)), job.plan.ledger
    x, y = np.zeros((0, 2000), np.float32), np.zeros(0, np.int32)
    clients = [Client(job, state, index) for index in range(2)]
    noise = [job.mechanism.gradient(job.network, state.weights, x, y, c)[0].std() for c in clients]
    charged = [ledger.of_account(account).noise[0] for account in ledger.account_of]
    assert 5 * np.array(noise) / CLIP == pytest.approx(charged, rel=0.02)
    assert charged[0] == 4 and charged[1] < 2


def test_a_name_with_no_entry_is_refused():
    for field in ("mechanism", "sampler", "accountant", "trust"):
        with pytest.raises(UsageError, match=f"Unknown {field}"):
            dataclasses.replace(plan_of("independent"), **{field: "laplace"})


@pytest.mark.parametrize(
    ("fields", "epsilon", "replaced"),
    [
        ({"clients": 3045, "cohort": 95, "noise_multiplier": 0.95, "rounds": 100}, 2.48, 3.23),
        ({"clients": 50, "cohort": 50, "noise_multiplier": 8.7949, "rounds": 40}, 3.0, 6.71),
        (
            {
                "clients": 50,
                "cohort": 25,
                "noise_multiplier": 4.3975,
                "rounds": 20,
                "sampler": "cyclic",
            },
            3.0,
            6.71,
        ),
    ],
)
def test_the_statement_gives_the_adjacency_and_the_replace_one_epsilon(fields, epsilon, replaced):
    text = statement(
        Plan(accountant="pld", **fields),
        completed=fields["rounds"],
        charged=fields["rounds"],
        seeded=False,
    )
    figures = [float(figure) for figure in re.findall(r"ε = (\d+\.\d+)", text)]
    assert figures == pytest.approx([epsilon, replaced], abs=0.01)
    assert "sends nothing" in text and "added or removed" not in text
