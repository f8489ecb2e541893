"""What `explain` returns: the examples explained, their SHAP values, and the plots and files."""

import base64
import dataclasses
import io
import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tffdp import figures, paths
from tffdp.analysis import tables
from tffdp.data import FederatedData
from tffdp.errors import UsageError, one_of, whole_number
from tffdp.privacy.display import conditional_note
from tffdp.runs.evaluation import label_of
from tffdp.runs.run import Run
from tffdp.tools.findings import Folder, outside

_NOT_COVERED = (
    "Explanations are not covered by the privacy guarantee. They reveal the test examples that "
    "they use, and those of a model that is not private may reveal its training data."
)
_TITLES = {
    "global": "Mean |SHAP value| over the examples and classes",
    "classes": "Mean SHAP value toward each class, over its own examples",
    "local": "SHAP values of single examples, toward their true class",
}
_PLOTS = [f"shap_{kind}.{suffix}" for kind in _TITLES for suffix in ("png", "pdf")]
FILES = ("explanation.txt", "importance.csv", "shap.npz", *_PLOTS)
_FEATURES_SHOWN = 10
# By title: the values by run and feature, and the examples that they sum up.
Panels = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation(tables.Printable):
    """SHAP values of one or two runs. Print it, or leave it as the value of a notebook cell."""

    path: Path  # the folder of the plots and the values
    runs: tuple[Run, ...]  # the run explained, and then the one beside it
    values: tuple[Any, ...]  # a `shap.Explanation` for each run, by example, feature and class
    inputs: np.ndarray  # the test examples explained
    labels: np.ndarray  # their classes
    _names: list[str]
    _data: FederatedData

    @property
    def table(self) -> pd.DataFrame:
        """One row a feature, most important first: each run's mean absolute SHAP value."""
        table = pd.DataFrame(self._panels("global")[""][0].T, columns=self._headings())
        table.insert(0, "feature", self.values[0].feature_names)
        table = table.assign(conditions=" ".join(notes)) if (notes := self._conditions()) else table
        return table.sort_values(table.columns[1], ascending=False, ignore_index=True)

    def plot(self, kind: str = "global", *, example: int | None = None) -> Figure:
        """Draws the "global", "classes" or "local" view. Local is of a few examples, or of one."""
        panels = [*self._panels(kind := one_of("plot", kind, _TITLES)).items()]
        if example is not None:
            if kind != "local":
                raise UsageError('example is for the plot "local".')
            panels = [panels[whole_number("example", example, least=0, most=len(panels) - 1)]]
        draw, most = (self._heat_maps, 10) if self._data.is_image else (self._bar_charts, 4)
        with figures.plot_style():
            figure = draw(dict(panels[:most] if kind == "local" else panels))
            lines = [_TITLES[kind], "Not covered by the privacy guarantee.", *self._conditions()]
            figures.add_title(figure, "\n".join(lines))
        figure.set_figheight(figure.get_figheight() + 0.2 * len(figure.get_suptitle().splitlines()))
        return figure

    def save(self, out: Folder) -> list[Path]:
        """Writes the files that `explain` wrote to another folder, and returns their paths."""
        by_run = {key: [getattr(v, key) for v in self.values] for key in ("values", "base_values")}
        shared = {"inputs": self.inputs, "labels": self.labels}
        np.savez(arrays := io.BytesIO(), features=self.values[0].feature_names, **by_run, **shared)
        files: dict[str, Any] = {"explanation.txt": f"{self}\n", "shap.npz": arrays.getvalue()}
        files["importance.csv"] = tables.as_csv(self.table)
        for kind in _TITLES:
            files |= figures.files_of(self.plot(kind), f"shap_{kind}")
        return paths.save_files(outside(out, *self.runs), files)

    def _printed(self) -> tuple[list[pd.DataFrame], list[str], list[str]]:
        top, headings = self.table.head(_FEATURES_SHOWN), self._headings()
        scores = ", and ".join(f"{run.test_acc:.4f}" for run in self.runs)
        notes = [f"Mean absolute SHAP value, in logits, over {len(self.labels)} test examples."]
        notes += [f"Test accuracy: {scores}.", *self._conditions(), _NOT_COVERED]
        return [top[["feature"]].join(top[headings].map("{:.4g}".format))], notes, []

    def _repr_html_(self) -> str:
        image = base64.b64encode(figures.png_of(self.plot())).decode()
        return f'<img alt="Importance" src="data:image/png;base64,{image}">{super()._repr_html_()}'

    def _headings(self) -> list[str]:
        return [*map(label_of, self.runs, self._names)]

    def _conditions(self) -> list[str]:
        pairs = zip(self._names, (run.conditions for run in self.runs), strict=True)
        return [f"For {name}, {conditional_note(each)}" for name, each in pairs if each]

    def _panels(self, kind: str) -> Panels:
        shap, labels = np.array([each.values for each in self.values]), self.labels
        examples, names = np.arange(len(labels)), self._data.classes
        if kind == "global":
            return {"": (np.abs(shap).mean(axis=(1, 3)), examples)}
        groups = {f"example {n}, class {names[k]}": examples[[n]] for n, k in enumerate(labels)}
        if kind == "classes":
            groups = {f"class {names[k]}": examples[labels == k] for k in np.unique(labels)}
        own = shap[:, examples, :, labels]  # toward the true class, by example, run and feature
        return {title: (own[members].mean(axis=0), members) for title, members in groups.items()}

    def _heat_maps(self, panels: Panels) -> Figure:
        """A row for each panel: the mean image, then each run's values, on that run's own scale."""
        from tffdp.tools.explanations.shapley import features_of

        heights = [1.05 if len(panels) > 1 else 1.7] * len(panels) + [0.1]  # in inches
        figure = figures.new_figure(5.5, sum(heights) + 1)
        axes = figure.subplots(len(heights), 1 + len(self.runs), height_ratios=heights)
        axes[-1, 0].set_axis_off()
        blocks = np.atleast_3d(features_of(self._data)[1])[..., 0]
        for ax, (title, (_, examples)) in zip(axes[:-1, 0], panels.items(), strict=True):
            image = np.atleast_3d(self.inputs[examples].mean(axis=0))
            ax.imshow(image.clip(0, 1) if image.shape[2] == 3 else image.mean(axis=2), cmap="Greys")
            ax.set_ylabel(textwrap.fill(title, 11), **figures.AS_TYPED)
        axes[0, 0].set_title("image" if len(examples) == 1 else "mean image")
        for run, (*column, colour_bar) in enumerate(axes.T[1:]):
            maps = np.array([values[run][blocks] for values, _ in panels.values()])
            top = np.abs(maps).max() or 1
            cmap, bottom = ("RdBu_r", -top) if maps.min() < 0 else ("Reds", 0)
            for ax, each in zip(column, maps, strict=True):
                drawn = ax.imshow(each, cmap, vmin=bottom, vmax=top)
            figure.colorbar(drawn, colour_bar, orientation="horizontal")
            column[0].set_title(textwrap.fill(self._headings()[run], 18), **figures.AS_TYPED)
        for ax in axes[:-1].flat:
            ax.set(xticks=[], yticks=[])
            ax.spines[:].set_visible(True)
        return figure

    def _bar_charts(self, panels: Panels) -> Figure:
        """A chart for each panel, of the features that matter most to either run."""
        columns, rows, first = min(len(panels), 2), math.ceil(len(panels) / 2), self.values[0]
        bars, thickness = min(first.shape[1], _FEATURES_SHOWN), 0.8 / len(self.runs)
        figure = figures.new_figure(3 * columns + 3, rows * (0.27 * bars + 0.8) + 0.6)
        for number, (title, (values, examples)) in enumerate(panels.items(), start=1):
            ax = figure.add_subplot(rows, columns, number, xlabel="Logits")
            # Each run's own scale, or the model with the larger logits would choose for both.
            shares = abs(values) / abs(values).max(axis=1, keepdims=True).clip(1e-30)
            top = np.argsort(-shares.max(axis=0))[:bars]
            for run, its in enumerate(values):
                ax.barh(np.arange(bars) + run * thickness, its[top], thickness)
            names = [self._feature(feature, examples) for feature in top]
            ax.set_yticks(np.arange(bars) + 0.4 - thickness / 2, names, **figures.AS_TYPED)
            ax.invert_yaxis()
            ax.grid(visible=False, axis="y")
            ax.axvline(0, color="0.3", linewidth=0.6)
            ax.set_title(textwrap.fill(title, 36), **figures.AS_TYPED)
        thick_lines = [{"color": colour, "linewidth": 6} for colour in figures.COLOURS]
        figures.add_legend(figure, dict(zip(self._headings(), thick_lines, strict=False)))
        return figure

    def _feature(self, place: int, examples: np.ndarray) -> str:
        """Its name, and its value if there is one example."""
        name, value = self.values[0].feature_names[place], self.values[0].data[examples[0], place]
        texts = self._data.columns and self._data.columns[place].categories
        shown = f"{texts[int(value)]:.16}" if texts else f"{value:.4g}"
        return f"{name:.36} = {shown}" if len(examples) == 1 else f"{name:.36}"
