import os
from pathlib import Path

import hypothesis
import matplotlib
import pytest

matplotlib.use("Agg")
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("quick")

# Tests change directory, so a relative path is resolved once, here.
if os.environ.get("TFFDP_DATA"):
    os.environ["TFFDP_DATA"] = str(Path(os.environ["TFFDP_DATA"]).resolve())


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests away from the user's own cache."""
    os.environ["TFFDP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data files."""
    folder = os.environ.get("TFFDP_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set TFFDP_DATA to a folder laid out as in docs/data.md")
    return Path(folder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has everything that the tests need, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report
