"""The noise that is really added, and the clipping that is really done, through `train`."""

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tffdp
from tffdp.privacy import samplers

STILL = {"client_lr": 0, "server_lr": 1, "server_momentum": 0, "model": "mlp"}
PLAIN = {"noise": 0, "rounds": 1, "server_momentum": 0}


def zero_model(inputs, outputs):
    layer = keras.layers.Dense(outputs, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((inputs,)), layer])


@pytest.mark.parametrize("engine", ["fast", "tff"])
def test_the_noise_follows_the_schedule_whoever_comes(
    path_of, digits, engine, monkeypatch, tmp_path
):
    sizes = [5, 0, 3, 20, 10]
    monkeypatch.setattr(samplers.Poisson, "cohort", lambda self, key, t: np.arange(sizes[t]))
    plan = tffdp.Plan(
        clients=54, cohort=10, noise_multiplier=1, rounds=5, clip=1, schedule=[1, 1, 1, 1, 2]
    )
    moves = np.diff(path_of(digits, plan, **STILL, engine=engine, out=tmp_path / "run"), axis=0)
    assert moves.std(axis=1) == pytest.approx([0.1, 0.1, 0.1, 0.2], rel=0.015)
    assert np.abs(np.corrcoef(moves) - np.eye(4)).max() < 0.02
    assert np.mean(np.abs(moves[:3]) > 0.2) == pytest.approx(0.0455, abs=0.003)
    metrics = tffdp.load_run(tmp_path / "run").metrics
    assert metrics.train_loss.isna().tolist() == [False, True, False, False, False]
    assert metrics.epsilon[1] > metrics.epsilon[0]


def test_the_noise_changes_in_the_round_that_is_charged_for_it(path_of, digits):
    schedule = [2] * 50 + [1] * 50
    path = path_of(digits, noise=1, cohort=1, clip=1, schedule=schedule, stop_after=52, **STILL)
    assert np.diff(path, axis=0).std(axis=1)[-3:] == pytest.approx([2, 1, 1], rel=0.02)


@pytest.mark.parametrize("seeds", [(0, 1), (None, None)])
def test_runs_share_no_noise(path_of, digits, seeds):
    options = {"noise": 1, "cohort": 10, "clip": 1, "rounds": 2, **STILL}
    moves = [np.diff(path_of(digits, seed=seed, **options), axis=0)[0] for seed in seeds]
    assert abs(np.corrcoef(moves)[0, 1]) < 0.02


def test_adaptive_clipping_noises_the_updates_for_the_clip_in_use(path_of, digits, tmp_path):
    options = {"noise": 1.1, "cohort": 10, "count_noise": 0.8, "rounds": 4, **STILL}
    moves = np.diff(path_of(digits, out=tmp_path / "run", **options), axis=0)
    clips = tffdp.load_run(tmp_path / "run").metrics["clip"][1:]
    assert moves.std(axis=1) == pytest.approx((1.1**-2 - 1.6**-2) ** -0.5 * clips / 10, rel=0.015)


def test_adaptive_clipping_noises_its_count(train, digits, monkeypatch):
    monkeypatch.setattr(samplers.Poisson, "cohort", lambda self, key, t: np.arange(0))
    run = train(
        digits, noise=1, cohort=40, count_noise=3, rounds=400, model="linear", eval_every=400
    )
    counts = -np.diff(np.log(run.metrics["clip"])) / 0.2 * 40
    assert counts.std() == pytest.approx(3, rel=0.12)


@pytest.mark.parametrize(("came", "factor"), [(20, 0.904837), (4, 0.980199), (0, 1)])
def test_the_clip_adapts_to_the_expected_cohort(train, digits, monkeypatch, came, factor):
    monkeypatch.setattr(samplers.Poisson, "cohort", lambda self, key, t: np.arange(came))
    clips = train(digits, noise=0, cohort=20, rounds=2, **STILL).metrics["clip"]
    assert clips.tolist() == pytest.approx([0.1, 0.1 * factor], rel=1e-6)


@pytest.mark.parametrize("first", [0, np.nan, np.inf, 1e20])
@pytest.mark.filterwarnings("ignore:An update")
def test_updates_are_clipped_whole_and_a_bad_one_counts_as_zero(path_of, toy, tmp_path, first):
    updates = iter([[[[first]], [0]], [[[3]], [4]]])
    data = toy([([[1], [1]], [0, 1])] * 2)
    options = {"cohort": 2, "clip": 1, "model": zero_model(1, 1), "out": tmp_path / "run"}
    path = path_of(data, transform_update=lambda _: next(updates), **options, **PLAIN)
    assert path[0] == pytest.approx([0.3, 0.4])
    assert tffdp.load_run(tmp_path / "run").metrics.nonfinite_update[0] == (first != 0)


@pytest.mark.parametrize("engine", ["fast", "tff"])
def test_a_client_that_overflows_does_not_harm_the_others(train, toy, engine):
    good = ([[1, 0], [0, 1]], [0, 1])
    data = toy([good, ([[1e30, 0], [0, 1e30]], [0, 1])])
    options = {"cohort": 2, "clip": 10, "client_lr": 1, "engine": engine, **PLAIN}
    with pytest.warns(UserWarning, match="not finite"):
        run = train(data, model=zero_model(2, 2), **options)
    kernel = keras.saving.load_model(run.model_path).get_weights()[0]
    assert kernel.ravel() == pytest.approx([0.125, -0.125, -0.125, 0.125])
    assert run.metrics.nonfinite_update[0] == 1


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(size=st.sampled_from([1, 1e3, 1e6]), gap=st.sampled_from([1e-1, 1e-3, 1e-5, 1e-7]))
def test_large_nearly_cancelling_steps_never_pass_the_clip(path_of, toy, size, gap):
    row = np.full(784, 0.1 * size)
    data = toy([([row, row * (1 + gap)] * 8, [0, 1] * 8)])
    options = {"cohort": 1, "clip": 1e-6, "batch_size": 8, "local_epochs": 3, "client_lr": 50}
    update = path_of(data, model=zero_model(784, 2), **options, **PLAIN)[0]
    assert np.linalg.norm(update.astype(float)) <= 1e-6 * (1 + 1e-6)


def test_a_clip_schedule_scales_both_the_update_and_the_noise(path_of, digits):
    clips = [1e-3, 2e-3, 4e-3]
    options = {"cohort": 1, "sampler": "fixed", "clip": clips, "rounds": 3, **STILL}
    moves = np.diff(path_of(digits, noise=0, **(options | {"client_lr": 1})), axis=0)
    assert np.linalg.norm(moves, axis=1) == pytest.approx(clips[1:], rel=1e-3)
    moves = np.diff(path_of(digits, noise=1, **options), axis=0)
    assert moves.std(axis=1) == pytest.approx(clips[1:], rel=0.02)
