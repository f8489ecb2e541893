import types

import numpy as np
import pytest
from scipy import stats

from tffdp import seeds
from tffdp.privacy.noise import draws as noise
from tffdp.tff_engine.noise import standard_normal

SIZE = 4_000_001


def gradient_noise(size, random):
    values = np.zeros(size, np.float32)
    noise.add_to_gradient(values, 1.0, random)
    return values.astype(float)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: noise.for_round(1, seeds.Stream.UPDATE_NOISE, 2, SIZE),
        lambda: gradient_noise(SIZE, np.random.default_rng(0)),
    ],
    ids=["round", "gradient"],
)
def test_the_noise_is_gaussian(draw):
    values = draw()
    assert values.all() and stats.kstest(values, "norm").pvalue > 0.01
    assert values.std() == pytest.approx(1, abs=0.0015)
    assert np.sum(np.abs(values) > 4) == pytest.approx(SIZE * 2 * stats.norm.sf(4), abs=50)
    for lag in (1, 2**15, 2**16):  # neighbours, the two of a pair, and successive blocks
        for power in (1, 2):
            assert abs(np.corrcoef(values[lag:] ** power, values[:-lag] ** power)[0, 1]) < 0.002


@pytest.mark.parametrize("size", [1, 2, 40_001])
def test_the_rounds_noise_is_that_of_tffs_worker(size):
    where = (2**100 + 7, seeds.Stream.UPDATE_NOISE, 3)
    in_tensorflow = standard_normal(size, seeds.tensorflow_seed(*where))
    np.testing.assert_allclose(noise.for_round(*where, size), in_tensorflow, rtol=1e-12)


def test_the_tails_are_long(monkeypatch):
    monkeypatch.setattr(noise, "_random_bits", lambda *_: np.array([0, 2**64 - 1], np.uint64))
    assert noise.for_round(0, 0, 0, 2) == pytest.approx([-8.21, 8.21], abs=0.01)
    zeros = types.SimpleNamespace(random_raw=lambda size: np.zeros(size, np.uint64))
    assert gradient_noise(1, types.SimpleNamespace(bit_generator=zeros)) == pytest.approx(
        9.42, 1e-3
    )
