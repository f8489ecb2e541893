"""Writes a study's report from its runs, one block of the TOML file's `report` after another.

A block may have:
    rows: the runs that it is about, as a query of pandas. With no such run it is left out.
    text: Markdown, which may cite the columns of the first run, as in "{data}". So may `title`.
    published_on: the name and title of the published data. Any other is called a stand-in.
    table: headings by column. A score is shown as its mean ± its standard deviation over the runs
        that are equal in the other columns.
    comparison: a folder under plots/, for all that `compare` saves.
    plot, title, y, x: a figure's name and title, and axis labels by column. A text `x` is a column
        of the runs, and any other is of their rounds.
    curve, panel, stacked, log: the column whose values get a curve each, that whose values get a
        panel each, whether those lie one below another, and the columns on a logarithmic axis.
"""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay

from tffdp import figures
from tffdp.analysis import comparison, summary, tables
from tffdp.paths import save_files
from tffdp.tools.studies import measures
from tffdp.tools.studies.cases import Case
from tffdp.tools.sweeps import grid, plots, results

_SCORES = ("test_acc", "test_loss", "val_acc", "val_loss", "gap", "gain", "optimum")
_LABELS = ["label", "population", "kind", "split", "optimum"]  # that go with each of a run's rounds
_ABOUT_EPSILON = "Each ε is that of one whole run, and inf means no guarantee. None covers tuning."


def write(blocks: list[Case], runs: pd.DataFrame, out: Path) -> str:
    runs = runs.assign(**{name: getattr(measures, name) for name in blocks[0].get("measures", ())})
    paragraphs: list[str] = []
    for block in blocks:
        if len(chosen := runs.query(block.get("rows", "sweep.notna()"))):
            paragraphs += _paragraphs(block, chosen.dropna(axis="columns", how="all"), out)
        elif "otherwise" in block:
            paragraphs.append(block["otherwise"])
    text = "\n\n".join([*paragraphs, _ABOUT_EPSILON]) + "\n"
    save_files(out, {"report.md": text})
    return text


def _paragraphs(block: Case, runs: pd.DataFrame, out: Path) -> Iterator[str]:
    first, escape = runs.iloc[0].to_dict(), tables.escape_markdown
    if "text" in block:
        yield block["text"].format_map(first | {"data": escape(first["data"])})
    name, title = block.get("published_on", (None, None))
    for data in runs.data[runs.data != name].unique() if name else ():
        yield f"**{escape(data)} stands in for {title}: these are not {title} results.**"
    if headings := block.get("table"):
        scores = [name for name in headings if name in _SCORES]
        keys = runs.reindex(columns=[name for name in headings if name not in (*scores, "epsilon")])
        rows = runs.assign(**keys.map(grid.as_text, "ignore"), epsilon=runs.epsilon_spent)
        cells = summary.text_table(rows, list(keys), scores)[list(headings)].rename(
            columns=headings
        )
        yield tables.as_markdown(cells, notes=results.notes(runs)).rstrip()
    if name := block.get("comparison"):
        with warnings.catch_warnings(action="ignore"):  # the report says where ε differs
            comparison.compare([*runs.run], labels=None).save(out / "plots" / name)
        yield f"![Overview](plots/{name}/overview.png)"
    if name := block.get("plot"):
        with figures.plot_style():
            figure = _confusion(runs) if name == "confusion" else _panels(block, runs)
            figures.add_title(figure, title := block["title"].format_map(first))
        save_files(out / "plots", figures.files_of(figure, name))
        yield f"![{escape(title)}](plots/{name}.png)"


def _panels(block: Case, runs: pd.DataFrame) -> Figure:
    ((x, x_label),) = block.get("x", {"round": "Round"}).items()
    ys, panel, is_stacked = block["y"], block.get("panel"), "stacked" in block
    frame = runs if x in runs else pd.concat([_rounds(run, ys) for _, run in runs.iterrows()])
    parts = list(frame.groupby(panel, sort=False)) if panel else [("", frame)]
    rows = len(parts) if is_stacked else len(ys) if panel else 1
    figure, styles = figures.new_figure(8, 2.1 * rows + 1.1 + is_stacked), {}
    sharing = {"sharex": is_stacked, "sharey": "row" if panel else False}
    axes = figure.subplots(rows, len(ys) * len(parts) // rows, squeeze=False, **sharing)
    for ax, (y, (heading, part)) in zip(axes.flat, itertools.product(ys, parts), strict=True):
        plots.draw(ax, part.dropna(subset=y), x, y, block.get("curve", "label"), styles, x in runs)
        ax.set(xlabel=x_label, ylabel=ys[y] if not panel or ax in axes[:, 0] else "")
        ax.set(**block.get("axes", {}))
        ax.set_title(heading, **figures.AS_TYPED)
    figures.add_legend(figure, styles, " ".join(results.notes(runs)))
    return figure


def _rounds(row: pd.Series, ys: Case) -> pd.DataFrame:
    """A run's log, with its labels and the columns that the studies add."""
    log = row.run.metrics.assign(**row.filter(_LABELS))
    if "delta_spent" in ys:
        log["delta_spent"] = pd.Series(row.run.plan.deltas(row.epsilon)).mask(lambda d: d < 1e-12)
    progress = 100 * log["round"] / log["round"].max()
    return log.assign(progress=progress, gap=measures.gap if "gap" in ys else None)


def _confusion(runs: pd.DataFrame) -> Figure:
    """A panel for each run. The colours are logarithmic, so that mistakes show."""
    figure = figures.new_figure(3.2 * len(runs), 3.7)
    for ax, row in zip(figure.subplots(1, len(runs)), runs.itertuples(), strict=True):
        (inputs, labels), classes = row.loaded.test[0], row.loaded.classes
        pair = [classes[label] for label in labels], row.run.predict(inputs)
        style = {
            "cmap": "Blues",
            "im_kw": {"norm": "symlog"},
            "text_kw": {"fontsize": 60 / len(classes)},
        }
        ConfusionMatrixDisplay.from_predictions(
            *pair, values_format="d", colorbar=False, ax=ax, **style
        )
        ax.set_title(row.case)
        ax.grid(visible=False)
    return figure
