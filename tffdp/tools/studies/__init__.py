"""Published studies. Each is a TOML file of sweeps, and of the report that is made from them.

The command line reads the names below, so nothing heavy is imported until a study runs.
"""

import re
from pathlib import Path

from tffdp.errors import one_of
from tffdp.paths import typed_path

STUDIES = ("schedules", "client-level", "scaffold", "cross-silo", "baselines", "spending")
SCALES = ("quick", "standard", "main", "paper")


class Findings(str):
    """A study's report as Markdown. A notebook shows its tables, and its plots from `path`."""

    path: Path

    def _ipython_display_(self) -> None:
        from IPython.display import Image, Markdown, display

        # Plots are embedded, since Colab cannot follow a link to a file. The parts alternate
        # between text and a plot's path.
        for index, part in enumerate(re.split(r"(?m)^!\[.*\]\((.+)\)$", self.strip())):
            if part.strip():
                display(Image(self.path / part, width=720) if index % 2 else Markdown(part))


def reproduce(
    study: str,
    *,
    out: str | Path,
    data: str | None = None,
    scale: str = "standard",
    engine: str = "fast",
) -> Findings:
    """Runs a study into `out`, resuming from what is there, and returns its report.

    The report is Markdown, which a notebook shows with its plots. It is also `out`/report.md.

    Args:
        study: One of `STUDIES`. docs/studies.md describes them.
        data: Takes the place of the study's images.
        scale: "quick" takes about a minute, and "standard" some minutes. "main" has the paper's
            main runs at its own settings, and takes hours on a CPU. "paper" has every run with
            more seeds, and takes days.
        engine: "tff" runs the studies of client-level privacy. The others refuse it.
    """
    from tffdp.tools.studies import cases, running

    folder, scale = typed_path(out), one_of("scale", scale, SCALES)
    found = cases.read(one_of("study", study, STUDIES), {"scale": scale, "engine": engine}, data)
    findings = Findings(running.run(*found, folder))
    findings.path = folder.absolute()
    return findings
