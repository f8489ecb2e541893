"""What every plot shares: the style, the title, the legend with its caption, and the files.

Importing this loads matplotlib, which takes a second.
"""

import contextlib
import io
import math
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from tffdp.errors import UsageError, real_number

Style = dict[str, Any]  # keywords of a matplotlib artist

_STYLE_FILE = Path(__file__).with_name("tffdp.mplstyle")
_RC = matplotlib.rc_params_from_file(_STYLE_FILE, use_default_template=False)

WIDTH = 6.0  # inches: the text width of an A4 or letter page
AS_TYPED: Style = {"parse_math": False, "usetex": False}  # for users' text, which may hold a $
COLOURS: list[str] = _RC["axes.prop_cycle"].by_key()["color"]
_SMALL = 0.833  # of the font size
_DASHES = ["-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (1, 1)), (0, (8, 2))]
# The three lengths share no factor, so 660 curves pass before a style repeats.
_CYCLES: Style = {"color": COLOURS, "marker": "os^DvPX*<>p", "linestyle": _DASHES}


class _NotebookFigure(Figure):
    """A figure that shows as a cell's value. One made by pyplot would show a second time."""

    def _repr_png_(self) -> bytes:
        return png_of(self, dpi=120)


@contextlib.contextmanager
def plot_style(font_size: float | None = None) -> Iterator[None]:
    """Applies tffdp.mplstyle to what is made inside. It also works as `@plot_style()`."""
    with matplotlib.rc_context(_RC):
        if font_size is not None:
            matplotlib.rcParams["font.size"] = real_number("font_size", font_size, below=100)
        yield


def new_figure(width: float | None = None, height: float = 3.6) -> Figure:
    """An empty figure of this size in inches. Call it, and draw on it, under `plot_style`."""
    width = WIDTH if width is None else real_number("width (in inches)", width, below=50)
    return _NotebookFigure(figsize=(width, height), layout="constrained")


@contextlib.contextmanager
def axes(
    ax: Axes | None, width: float | None = None, height: float = 3.6, font_size: float | None = None
) -> Iterator[Axes]:
    """Gives the user's `ax`, or the axes of a new figure, to draw on in the kit's style."""
    if ax is not None and width is not None:
        raise UsageError("Give width or ax, not both: the size of ax is set by its figure.")
    with plot_style(ax.xaxis.label.get_size() if ax and font_size is None else font_size):
        if ax is not None:  # its text was made outside the style
            ax.tick_params(labelsize=_SMALL * matplotlib.rcParams["font.size"])
            ax.xaxis.label.set_size("medium")
            ax.yaxis.label.set_size("medium")
        yield ax or new_figure(width, height).add_subplot()


def figure_of(parent: Axes | Figure) -> Figure:
    return cast(Figure, parent.get_figure(root=True))


def line_style(index: int) -> Style:
    """The colour, marker and dashes of a plot's curve number `index`."""
    return {name: values[index % len(values)] for name, values in _CYCLES.items()}


def add_title(parent: Axes | Figure, text: str) -> None:
    """Wraps it to fit. A title that the user gave their axes stays."""
    if isinstance(parent, Figure):
        parent.suptitle(wrap(text, _width(parent)), **AS_TYPED)
    elif not parent.get_title():
        parent.set_title(wrap(text, _width(parent)), **AS_TYPED)


def add_legend(parent: Axes | Figure, styles: Mapping[str, Style], caption: str = "") -> Legend:
    """Puts a caption and a legend, in as many columns as fit, under a figure or under axes.

    Args:
        styles: The keywords of each entry's line, by its name. Give none for a caption alone.
    """
    room, handle = _characters_in(_width(parent)), 9  # a line's sample is as wide as 9 characters
    names = [textwrap.fill(name, max(8, room - handle)) for name in styles]
    widest = max(map(len, "\n".join(names).split("\n")))
    rows = math.ceil(len(names) / max(1, room // (widest + handle))) or 1
    place: Style = {"loc": "outside lower center", "ncols": math.ceil(len(names) / rows) or 1}
    if isinstance(parent, Axes):
        drop = 3.2 * matplotlib.rcParams["font.size"]  # past the ticks and the label
        below = offset_copy(parent.transAxes, figure_of(parent), y=-drop, units="points")
        place |= {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    lines = [Line2D([], [], **style) for style in styles.values()]
    legend = parent.legend(lines, names, title=wrap(caption, _width(parent) / _SMALL), **place)
    legend.get_title().set(color="0.3", multialignment="center")
    for text in (legend.get_title(), *legend.get_texts()):
        text.set(**AS_TYPED)
    return legend


def wrap(text: str, width: float) -> str:
    """Breaks each line of `text` to about `width` inches."""
    return "\n".join(
        textwrap.fill(line, _characters_in(width)) for line in text.strip().split("\n")
    )


def png_of(figure: Figure, dpi: int = 160) -> bytes:
    return _saved(figure, format="png", dpi=dpi, metadata={"Software": None})


def pdf_of(figure: Figure) -> bytes:
    undated = dict.fromkeys(["CreationDate", "Creator", "Producer"])
    return _saved(figure, format="pdf", metadata=undated)


def files_of(figure: Figure, stem: str) -> dict[str, bytes]:
    """A PNG and a PDF for `paths.save_files`. Their bytes depend on nothing but the plot."""
    if engine := figure.get_layout_engine():
        # Fixing the layout now spares each of the two files a trial drawing.
        engine.execute(figure)
        figure.set_layout_engine(None)
    return {f"{stem}.png": png_of(figure), f"{stem}.pdf": pdf_of(figure)}


def _saved(figure: Figure, **options: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, **options)
    return file.getvalue()


def _width(parent: Axes | Figure) -> float:
    return parent.bbox.width / figure_of(parent).dpi


def _characters_in(inches: float) -> int:
    """A character of the font is 0.55 of its size wide, on average."""
    return max(8, int(72 * inches / (0.55 * matplotlib.rcParams["font.size"])))
