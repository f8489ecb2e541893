"""Published studies, each a short file of settings over the public interface."""

import importlib
import os
from pathlib import Path

from tffdp.errors import one_of

STUDIES = ("schedules",)
SCALES = ("quick", "standard", "paper")


def reproduce(
    study: str,
    *,
    out: str | os.PathLike[str],
    data: str | None = None,
    scale: str = "standard",
    engine: str = "fast",
) -> str:
    """Runs a study into `out`, going on from what is there, and returns its report as Markdown."""
    module = importlib.import_module(f"{__name__}.{one_of('study', study, STUDIES)}")
    folder = Path(out).expanduser()
    report = module.run(folder, data or module.DATA, one_of("scale", scale, SCALES), engine)
    (folder / "report.md").write_text(report, encoding="utf-8")
    return report
