"""One document about some runs, as HTML and as PDF. Nothing here imports TensorFlow."""

import dataclasses
import html
import os
from pathlib import Path

from tffdp.analysis.comparison import read_and_warn
from tffdp.analysis.logs import Labels
from tffdp.paths import check_free, save_files, typed_path
from tffdp.tools.reports import content, pdf

__all__ = ["Report", "report"]

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="{maker}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
{style}
<body style="max-width: 68em; margin: 2em auto; padding: 0 1em; background: white; color: #222">
{body}
</body>
</html>
"""


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The paths of a report's two files. A notebook shows the page."""

    html: Path
    pdf: Path

    def __repr__(self) -> str:
        return f"The report is in {self.html} and {self.pdf}"

    def _repr_html_(self) -> str:
        page = html.escape(self.html.read_text(encoding="utf-8"))
        return f'<iframe sandbox width="100%" height="600" srcdoc="{page}"></iframe>'


def report(
    *paths: object, out: str | os.PathLike[str] = "report", labels: Labels | None = None
) -> Report:
    """Writes report.html and report.pdf: the runs' tables, plots, settings and statements.

    Args:
        paths: Whatever `compare` takes: runs, run folders, folders of them or bare CSV logs.
        out: The folder. An earlier report in it is replaced, but no other file.
        labels: New names for runs or groups of seeds, as for `compare`.
    """
    found = read_and_warn(paths, labels)
    logs = found.logs
    folder = typed_path(out)
    files = Report(folder / "report.html", folder / "report.pdf")
    check_free(folder, ["report.html", "report.pdf"])
    title = f"Report on {logs[0].name if len(logs) == 1 else f'{len(logs)} runs'}"
    blocks = content.document(title, found)
    body = content.as_html(blocks)
    page = _PAGE.format(
        maker=content.MAKER, title=html.escape(title), style=content.STYLE, body=body
    )
    save_files(folder, {"report.html": page, "report.pdf": pdf.as_pdf(title, blocks)})
    return files
