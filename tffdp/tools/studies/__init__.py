"""Published studies, each one file: its settings, its sweeps and its report.

A study's module has `DATA`, its default data, and `run(out, source, scale, engine)`, which returns
its report as Markdown.
"""

import importlib
import os
import re
import warnings
from pathlib import Path

from tffdp.errors import TrainingWarning, UsageError, one_of
from tffdp.paths import typed_path

STUDIES = ("schedules", "client-level", "scaffold", "cross-silo", "baselines", "spending")
SCALES = ("quick", "standard", "main", "paper")
_EXAMPLE_LEVEL = ("scaffold", "cross-silo", "baselines")
_PLOT_LINK = re.compile(r"^!\[.*\]\((.+)\)$", re.MULTILINE)


class Findings(str):
    """A study's report as Markdown. A notebook shows its tables, and its plots from `path`."""

    path: Path

    def __new__(cls, text: str, path: Path = Path()) -> "Findings":
        findings = super().__new__(cls, text)
        findings.path = path.absolute()
        return findings

    def _ipython_display_(self) -> None:
        from IPython.display import Image, Markdown, display

        # Plots are embedded, since Colab cannot follow a link to a file.
        for index, part in enumerate(_PLOT_LINK.split(self)):
            if index % 2:  # the parts alternate between text and a plot's path
                display(Image(self.path / part, width=720))
            elif part.strip():
                display(Markdown(part))


def reproduce(
    study: str,
    *,
    out: str | os.PathLike[str],
    data: str | None = None,
    scale: str = "standard",
    engine: str = "fast",
) -> Findings:
    """Runs a study into `out`, resuming from what is there, and returns its report.

    The report is Markdown, which a notebook shows with its plots. It is also `out`/report.md.

    Args:
        study: One of `STUDIES`. docs/studies.md describes them.
        data: Takes the place of the study's main data set.
        scale: "quick" takes about a minute, and "standard" some minutes. "main" has the paper's
            main runs at its own settings, and takes hours on a CPU. "paper" has every run with
            more seeds, and takes days. Those two print an estimate first.
        engine: "tff" runs the studies of client-level privacy. The others refuse it.
    """
    study = one_of("study", study, STUDIES)
    scale = one_of("scale", scale, SCALES)
    engine = one_of("engine", engine, ("fast", "tff"))
    if engine == "tff" and study in _EXAMPLE_LEVEL:
        raise UsageError(
            "The tff engine does not support unit example, which this study needs. Use engine fast."
        )
    module = importlib.import_module(f"{__name__}.{study.replace('-', '_')}")
    folder = typed_path(out)
    # The studies run poor settings on purpose, and their reports give the scores.
    with warnings.catch_warnings(action="ignore", category=TrainingWarning):
        report = module.run(folder, data or module.DATA, scale, engine)
    (folder / "report.md").write_text(report, encoding="utf-8")
    return Findings(report, folder)
