"""The correlated noise that is really added."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import linalg

import tffdp
from tffdp import Plan, tff
from tffdp.privacy.mechanism import Mechanism
from tffdp.privacy.noise import draws as on_numpy
from tffdp.tff_engine import noise as on_tensorflow

ROUNDS, SIZE = 9, 40_000
STILL = {"client_lr": 0, "server_lr": 1, "server_momentum": 0, "model": "mlp"}
C = linalg.toeplitz([1, 0.5, 0.375, *[0] * (ROUNDS - 3)], np.zeros(ROUNDS))


def noise_of(factory, *updates):
    process = factory.create(tff.TensorType(np.float32, [SIZE]))
    state, results = process.initialize(), []
    for _ in range(ROUNDS):
        output = process.next(state, list(updates))
        state = output.state
        results.append(output.result)
    return np.array(results)


@pytest.fixture(scope="module")
def covariances():
    """The tree's is measured on TFF's own tree aggregation."""
    tree = tff.aggregators.DifferentiallyPrivateFactory.tree_aggregation
    theirs = noise_of(tree(1.0, 1, 1.0, tf.TensorSpec([SIZE]), noise_seed=2**30))
    yield {"tree": np.cov(theirs), "toeplitz": np.linalg.inv(C.T @ C)}
    tffdp.stop_tff_worker()


def plan_of(mechanism, **fields):
    return Plan(clients=54, cohort=18, rounds=ROUNDS, mechanism=mechanism, **fields)


@pytest.mark.parametrize(
    ("bands", "expected"),
    [(3, [1, -0.5, -0.125, 0.25, -0.078125]), (5, [1, -0.5, -0.125, -0.0625, -0.0390625])],
)
@pytest.mark.parametrize("module", [on_numpy, on_tensorflow], ids=["fast", "tff"])
def test_the_response_to_one_draw(module, bands, expected):
    steps = Mechanism(plan_of("toeplitz", noise_multiplier=1, bands=bands)).noise.recurrence
    memory = np.zeros([bands - 1, 1], np.float32)
    for t, value in enumerate(expected):
        noise, memory = module.correlate(np.array([t == 0], float), memory, steps, t)
        assert np.asarray(noise) == pytest.approx([value])


@pytest.mark.parametrize("mechanism", ["tree", "toeplitz"])
def test_the_aggregators_covariance_despite_a_bad_update(mechanism, covariances):
    factory = tffdp.aggregator(plan_of(mechanism, noise_multiplier=9, clip=2), seed=0)
    assert isinstance(factory, tff.aggregators.DifferentiallyPrivateFactory)
    noise = noise_of(factory, np.full(SIZE, np.nan, np.float32))
    np.testing.assert_allclose(np.cov(noise), covariances[mechanism], atol=0.06)


@pytest.mark.parametrize("mechanism", ["tree", "toeplitz"])
def test_the_covariance_in_training_under_a_moving_clip(path_of, digits, mechanism, covariances):
    clips = np.linspace(1, 3, ROUNDS)
    path = path_of(digits, plan_of(mechanism, noise_multiplier=18, clip=clips), **STILL)
    moves = np.diff(path, axis=0) / clips[1:, None]
    np.testing.assert_allclose(np.cov(moves), covariances[mechanism][1:, 1:], atol=0.06)


@pytest.mark.parametrize("engine", ["fast", "tff"])
def test_a_zeroed_client_leaves_the_clips_count_alone(train, digits, engine):
    options = {"noise": 0, "cohort": 3, "rounds": 2, "client_lr": 0, "model": "linear"}
    run = train(digits, sampler="cyclic", engine=engine, **options)
    assert run.metrics["clip"].tolist() == pytest.approx([0.1, 0.1])


def test_the_statement_gives_the_limits(train, digits):
    text = train(digits, plan_of("toeplitz", noise_multiplier=3), model="linear").statement()
    for part in ("zero-out", "3 at most", "at least 3 rounds apart", "DP-FTRL", "bands=3"):
        assert part in text
