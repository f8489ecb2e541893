"""The example in docs/architecture.md. import-linter holds the code to that page's layers."""

import re
from pathlib import Path

from tffdp.algorithms import ALGORITHMS

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")


def test_the_pages_algorithm_learns(train, digits, monkeypatch):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    monkeypatch.setitem(ALGORITHMS, "signsgd", names["SignSgd"]())
    run = train(
        digits, algorithm="signsgd", model="linear", noise=0, clip="none", rounds=30, client_lr=1
    )
    assert run.test_acc > 0.6 and run.record["algorithm"] == "signsgd"
