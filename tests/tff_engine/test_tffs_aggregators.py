"""TFF's own aggregators, in the kit's execution context."""

import numpy as np
import pytest

from tffdp import tff
from tffdp.tff_runtime.worker import temporary_worker

SIZE = 20_500  # smaller tensors are not compressed
UPDATES = np.random.default_rng(0).uniform(-1e-3, 1e-3, (4, SIZE)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("robust_aggregator", ()),
        ("compression_aggregator", ()),
        pytest.param("secure_aggregator", (), marks=pytest.mark.slow),
        pytest.param("ddp_secure_aggregator", (1e-4, len(UPDATES)), marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_mean_without_a_stack_trace(name, arguments, caplog):
    factory = getattr(tff.learning, name)(*arguments)
    types, values = [tff.TensorType(np.float32, [SIZE])], [list(UPDATES)]
    if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        types.append(tff.TensorType(np.float32))
        values.append([1.0] * len(UPDATES))
    process = factory.create(*types)
    with temporary_worker():
        result = process.next(process.initialize(), *values).result
    np.testing.assert_allclose(result, UPDATES.mean(axis=0), atol=2e-5)
    assert "never used" not in caplog.text
