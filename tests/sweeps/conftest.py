import functools

import pytest

import tffdp


@pytest.fixture(scope="session")
def tiny():
    """Settings for a run that takes a fraction of a second. With no sampling, ε is quick too."""
    data = {"data": "digits", "clients": 20}
    return data | {"recipe": "thesis", "model": "linear", "rounds": 2, "noise": 1.0, "cohort": 20}


@pytest.fixture
def sweep(tiny, tmp_path):
    return functools.partial(tffdp.sweep, out=tmp_path / "out", progress=False, **tiny)
