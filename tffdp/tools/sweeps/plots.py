"""Means over seeds against a column of numbers or of names, for sweeps and for studies."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tffdp.analysis.plots import draw_mean
from tffdp.analysis.summary import over_seeds
from tffdp.figures import AS_TYPED, Style, line_style
from tffdp.tools.sweeps.grid import as_text

Styles = dict[str, Style]


def draw(
    ax: Axes, frame: pd.DataFrame, x: str, y: str, by: str, styles: Styles, bars: bool
) -> Styles:
    """Draws a curve for each value of `by`, and adds to `styles` those that it has not seen.

    Values of `x` that are not all finite numbers get a place each, and no line between them.
    """
    values = frame[x].drop_duplicates().infer_objects()
    is_numeric = values.dtype.kind in "iuf" and np.isfinite(values).all()
    names, curves = [as_text(value) for value in values], frame.groupby(by, sort=False)
    for number, (label, rows) in enumerate(curves):
        styles.setdefault(
            label, line_style(len(styles)) | ({} if is_numeric else {"linestyle": ""})
        )
        means = over_seeds(rows.sort_values(x) if is_numeric else rows, x, [y])
        shift = ((number + 0.5) / len(curves) - 0.5) / 2  # or the bars would hide each other
        places = means[x] if is_numeric else [names.index(as_text(v)) + shift for v in means[x]]
        style = styles[label] | ({"markevery": 1} if bars else {})
        draw_mean(ax, places, means[y], means[f"{y}_std"], list(styles).index(label), bars, **style)
    if not is_numeric:
        slant = {"rotation": 30, "ha": "right"} if len("".join(names)) > 25 else {}
        ax.set_xticks(range(len(names)), names, **slant, **AS_TYPED)
        ax.set_xlim(-0.5, len(names) - 0.5)
    # Values over a factor of ten get a log axis, unless they are evenly spaced, as 1 to 10 are.
    elif bars and 0 < 10 * values.min() <= values.max() > 3 * values.quantile(0.5, "lower"):
        ax.set_xscale("log")
        ax.set_xticks(values.tolist(), [f"{value:.3g}" for value in values])
    else:
        ax.locator_params(axis="x", nbins=5, integer=bool((values % 1 == 0).all()))
    return styles
