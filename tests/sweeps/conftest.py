import functools

import pytest

import tffdp


@pytest.fixture(scope="session")
def tiny():
    """Settings for a run that takes a fraction of a second."""
    return {"clients": 20, "model": "linear", "rounds": 2, "noise": 1.0, "cohort": 10}


@pytest.fixture
def sweep(tiny, tmp_path):
    return functools.partial(tffdp.sweep, "digits", out=tmp_path / "out", progress=False, **tiny)
