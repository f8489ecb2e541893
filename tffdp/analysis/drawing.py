"""What every plot shares: the style, the curve of a mean, the legend and the files."""

import contextlib
import io
import math
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.transforms import offset_copy
from numpy.typing import ArrayLike

from tffdp.errors import UsageError, real_number

Style = dict[str, Any]  # keywords of a matplotlib artist

_STYLE_FILE = Path(__file__).parents[1] / "tffdp.mplstyle"
_RC = matplotlib.rc_params_from_file(_STYLE_FILE, use_default_template=False)

WIDTH = 6.0  # inches: the text width of an A4 or letter page
POINTS_PER_INCH = 72
AS_TYPED: Style = {"parse_math": False, "usetex": False}  # for users' text, which may hold a $
CAPTION: Style = {"color": "0.3", "multialignment": "center", **AS_TYPED}

# The three lengths share no factor, so 660 curves pass before a style repeats.
COLOURS: list[str] = _RC["axes.prop_cycle"].by_key()["color"]
_MARKERS = "os^DvPX*<>p"
_DASHES = ["-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (1, 1)), (0, (8, 2))]
_MARKERS_PER_CURVE = 7
_GOLDEN_RATIO = 1.618  # the fractional parts of its multiples are evenly spread


class NotebookFigure(Figure):
    """A figure that shows as a cell's value. One made by pyplot would show a second time."""

    def _repr_png_(self) -> bytes:
        return png_of(self)


@contextlib.contextmanager
def plot_style(font_size: float | None = None) -> Iterator[None]:
    """Applies tffdp.mplstyle to what is made inside. It also works as `@plot_style()`."""
    with matplotlib.rc_context(_RC):
        if font_size is not None:
            matplotlib.rcParams["font.size"] = font_size
        yield


@contextlib.contextmanager
def sized_style(ax: Axes | None, width: float | None, font_size: float | None) -> Iterator[None]:
    """`plot_style` for the sizes that a user gave, to draw on their axes or on a new figure."""
    if font_size is not None:
        font_size = real_number("font_size (in points)", font_size, below=100)
    if width is not None:
        real_number("width (in inches)", width, below=50)
        if ax is not None:
            raise UsageError("Give width or ax, not both: the size of ax is set by its figure.")
    with plot_style(font_size if ax is None else font_size or matplotlib.rcParams["font.size"]):
        yield
        if ax is not None and font_size:
            _resize_text(ax)


def new_figure(width: float = WIDTH, height: float = 3.6) -> Figure:
    """An empty figure of this size in inches. Call it, and draw on it, under `plot_style`."""
    return NotebookFigure(figsize=(width, height), layout="constrained")


def line_style(index: int) -> Style:
    """The colour, marker and dashes of a plot's curve number `index`."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)],
    }


def draw_mean(
    ax: Axes, x: ArrayLike, mean: ArrayLike, spread: ArrayLike, index: int, **style: Any
) -> bool:
    """Draws curve number `index` with a band of ± `spread`, and tells whether a band shows."""
    x, mean, spread = (np.asarray(values, float) for values in (x, mean, spread))
    style = {"markevery": marker_positions(len(x), index)} | line_style(index) | style
    ax.plot(x, mean, **style)
    has_band = bool((spread > 1e-12).any())
    if has_band:
        ax.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.15, lw=0)
    return has_band


def marker_positions(points: int, index: int) -> list[int]:
    """A few points, and the last. They are staggered, so that equal curves all stay visible."""
    if points == 0:
        return []
    step = max(1, round(points / _MARKERS_PER_CURVE))
    first = int(index * _GOLDEN_RATIO % 1 * step)
    return [*range(first, points - 1 - step // 2, step), points - 1]


def add_legend(parent: Figure | Axes, styles: Mapping[str, Style], caption: str = "") -> Legend:
    """Puts a caption and a legend under a figure or under axes, in as many columns as fit."""
    figure = parent.get_figure(root=True)
    assert figure is not None
    width = parent.bbox.width / figure.dpi
    font_size = matplotlib.rcParams["font.size"]
    handle_width = (_RC["legend.handlelength"] + 2) * font_size / POINTS_PER_INCH
    labels = [wrap(label, width - handle_width) for label in styles]
    widest = max(_inches(line, "medium") for label in labels for line in label.split("\n"))
    rows = math.ceil(len(labels) / max(1, int(width / (widest + handle_width))))

    position: Style = {"loc": "outside lower center"}
    if isinstance(parent, Axes):
        below_label = offset_copy(parent.transAxes, figure, y=-3.2 * font_size, units="points")
        position = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, 0),
            "bbox_transform": below_label,
        }
    legend = parent.legend(
        [Line2D([], [], **style) for style in styles.values()],
        labels,
        ncols=math.ceil(len(labels) / rows),
        title=wrap(caption, width, "small"),
        **position,
    )
    legend.get_title().set(**CAPTION)
    for text in legend.get_texts():
        text.set(**AS_TYPED)
    return legend


def _resize_text(ax: Axes) -> None:
    """Gives the current font size to axes that were made outside `plot_style`."""
    ax.tick_params(labelsize=FontProperties(size="small").get_size_in_points())
    for name in ("xaxis", "yaxis", "zaxis"):
        if axis := getattr(ax, name, None):
            axis.label.set_fontsize("medium")


def wrap(text: str, width: float, size: str = "medium") -> str:
    """Breaks each line of `text` to about `width` inches, in the font of this relative size."""
    lines = []
    for line in text.splitlines():
        fraction_that_fits = width / max(_inches(line, size), 1e-9)
        if fraction_that_fits > 1.04:
            lines.append(line)
        else:
            lines += textwrap.wrap(line, max(8, int(0.9 * fraction_that_fits * len(line))))
    return "\n".join(lines)


def png_of(figure: Figure, dpi: int = 120) -> bytes:
    image = io.BytesIO()
    with _laid_out(figure):
        figure.savefig(image, format="png", dpi=dpi)
    return image.getvalue()


def pdf_of(figure: Figure) -> bytes:
    document = io.BytesIO()
    undated = {"CreationDate": None, "Creator": None, "Producer": None}
    figure.savefig(document, format="pdf", metadata=undated)
    return document.getvalue()


def save_figure(figure: Figure, stem: Path) -> list[Path]:
    """Writes a PNG and a PDF whose bytes depend on nothing but the plot."""
    png, pdf = stem.with_suffix(".png"), stem.with_suffix(".pdf")
    with _laid_out(figure):
        figure.savefig(png, dpi=160, metadata={"Software": None})
        pdf.write_bytes(pdf_of(figure))
    return [png, pdf]


@contextlib.contextmanager
def _laid_out(figure: Figure) -> Iterator[None]:
    """Fixes the layout, which spares each `savefig` inside a trial drawing."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    try:
        yield
    finally:
        figure.set_layout_engine(engine)


def _inches(text: str, size: str) -> float:
    font = FontProperties(size=size)
    points, _, _ = text_to_path.get_text_width_height_descent(" ".join(text.split()), font, False)
    return points / POINTS_PER_INCH
