import numpy as np
import pytest


@pytest.fixture
def xy():
    """200 rows whose first input is the row's number."""
    return np.stack([np.arange(200.0), np.arange(200) % 7], axis=1), np.arange(200) % 4
