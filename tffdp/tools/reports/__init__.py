"""One document about some runs, as HTML and as PDF. Nothing here imports TensorFlow."""

import base64
import dataclasses
import html
import os
import re
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markdown_it import MarkdownIt

from tffdp import figures, paths
from tffdp.analysis import Comparison, compare, tables
from tffdp.analysis.finding import Labels
from tffdp.runs.run import STATEMENT, Run
from tffdp.tools.reports.pdf import as_pdf

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
# Only what statements use. A run folder may be anyone's, so links, images and HTML stay text.
_MARKDOWN = MarkdownIt("zero").enable(["heading", "list", "emphasis", "backticks", "escape"])
_NOT_SETTINGS = "format|experiment|epsilon|initial_weights|data_fingerprint|source|conditions"
_NOT_SETTINGS += "|test_.*|given.*|classes|columns|input_shape|pixels"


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
    *runs: object, out: str | os.PathLike[str] = "report", labels: Labels | None = None
) -> Report:
    """Writes report.html and report.pdf: the runs' tables, plots, settings and statements.

    Args:
        runs: Whatever `compare` takes: runs, run folders, folders of them or bare CSV logs.
        out: The folder. An earlier report in it is replaced, but no other file.
        labels: New names for runs or groups of seeds, as for `compare`.
    """
    paths.check_free(folder := paths.typed_path(out), ["report.html", "report.pdf"])
    comparison = compare(*runs, labels=labels)
    names, parts = comparison.table.run, sections(comparison)
    title = f"Report on {names[0] if len(names) == 1 else f'{len(names)} runs'}"
    pngs = {
        k: figures.png_of(comparison.plot(k)) for k in comparison.plots.usual if k != "overview"
    }
    body = parts.body(title, {kind: base64.b64encode(png).decode() for kind, png in pngs.items()})
    files = {"report.html": parts.page(title, body), "report.pdf": as_pdf(title, body)}
    return Report(*paths.save_files(folder, files))


def sections(comparison: Comparison) -> Any:
    """The macros of report.jinja, each of which gives HTML about these runs."""
    runs, (cells, notes, remarks) = comparison.runs, comparison._printed()
    is_bare = ~runs.record.map(bool)
    values = pd.DataFrame(map(_settings, runs.record[~is_bare]), runs.run[~is_bare])
    values = values.fillna("not recorded").loc[:, values.fillna("none").ne("none").any()]
    is_shared = values.nunique() == 1
    own = values.loc[:, ~is_shared].to_dict("index")
    context = {
        "tables": [part.fillna("-") for part in tables.fitted(cells)],
        "notes": notes + remarks,
        "shared": {name: column.iloc[0] for name, column in values.loc[:, is_shared].items()},
        "own": {run: "; ".join(map(": ".join, row.items())) for run, row in own.items() if row},
        "bare": list(runs.run[is_bare]),
        "statements": runs.run.groupby(runs.apply(_statement, axis=1), sort=False).agg(list),
    }
    return _TEMPLATES.get_template("report.jinja").make_module(context)


def _settings(record: dict[str, Any]) -> dict[str, str]:
    """As text, with the plan and the like spread out. The plan repeats some settings."""
    flat = pd.json_normalize(record, max_level=1).iloc[0].to_dict()
    texts = {name: "none" if value is None else str(value) for name, value in flat.items()}
    repeats = [f"plan.{n}" for n in texts if texts.get(f"plan.{n}") == texts[n] and n != "rounds"]
    shown = [
        name for name in texts if not re.fullmatch(_NOT_SETTINGS, name) and name not in repeats
    ]
    return {name: re.sub(r"(?s)(.{400}).+", r"\1…", texts[name]) for name in shown}


def _statement(run: pd.Series) -> str:
    if not run.record or not os.access(run.file.with_name(STATEMENT), os.R_OK):
        return ""
    text = Run(run.file.parent, run.record).statement().removeprefix("# Privacy statement")
    return re.sub(r"(</?)h\d>", r"\1h4>", _MARKDOWN.render(text))
