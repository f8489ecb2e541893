import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

REFERENCE = Path(__file__).parents[2] / "runs" / "reference" / "schedules" / "published"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def odd_name():
    """Markup of HTML, Markdown, Streamlit and TeX, in a name that a folder can have."""
    return "<img src=x onerror=alert(1)> **σ** ![a](b) :red[δ] $x^$ &lt;"


@pytest.fixture
def runs(odd_name):
    """A folder of two reference runs."""
    shutil.copytree(REFERENCE / "flat", "runs/flat")
    shutil.copytree(REFERENCE / "step5_low_to_high", Path("runs", odd_name))
    return Path("runs")


@pytest.fixture
def conditional_run():
    """A run whose ε of 2.00001 is conditional, and whose statement holds markup."""
    folder = shutil.copytree(REFERENCE / "flat", Path("own", "table"))
    record = json.loads((folder / "run.json").read_text())
    record |= {"epsilon": 2.00001, "conditions": ["<the> ward names"], "rounds": 2, "given": {}}
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "metrics.csv").write_text("round,epsilon\n1,1\n2,2.00001\n")
    (folder / "statement.md").write_text(
        "# Privacy statement\n\nIt is **private**.\n\n## Not covered\n\n- `a<b`\n"
        "- <script>x</script> ![picture](p.png) [link](l.html)\n"
    )
    return folder


@pytest.fixture(scope="module")  # no wider, since Playwright's event loop is in a notebook's way
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, chromium_sandbox=not is_root, args=[*QUIET, "--disable-gpu"]
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def page(browser):
    """A tab of headless Chromium. `page.asked_for` lists each address that it requested."""
    # A spinner that turns would take the processor from what it is waiting for.
    page = browser.new_page(viewport={"width": 1200, "height": 860}, reduced_motion="reduce")
    page.asked_for = []
    for event in ("request", "websocket"):
        page.on(event, lambda request: page.asked_for.append(request.url))
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    return page
