"""Who pays for privacy: a finished model's scores for each client, or for each class."""

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tffdp import figures, quiet
from tffdp.errors import UsageError, one_of
from tffdp.privacy.display import format_epsilon
from tffdp.runs.own_data import data_of
from tffdp.runs.run import Run, with_model

_GROUPS = ("client", "class")
_MOST_NAMED_BARS = 30


class Evaluation(pd.DataFrame):
    """What `Run.evaluate` returns: an ordinary DataFrame, with one more method."""

    @property
    def _constructor(self) -> type["Evaluation"]:  # so that a choice of its rows can be plotted too
        return Evaluation

    def plot_spread(self, *, ax: Axes | None = None) -> Figure:
        """Draws the clients' or classes' scores from worst to best, and marks the worst tenth."""
        table, by = self.reset_index(), self.attrs.get("by")
        score, name = ("rmse", "RMSE") if "rmse" in table else ("acc", "accuracy")
        if by not in table or score not in table or table[score].isna().all():
            raise UsageError('There is no spread: it takes scores by="client" or by="class".')
        ranked = table.set_index(by)[score].dropna()
        ranked = ranked.sort_values(ascending=score == "acc", kind="stable")
        places, worst = np.arange(len(ranked)), math.ceil(len(ranked) / 10)
        parts = {f"worst tenth: mean {ranked.iloc[:worst].mean():.3g}": (slice(worst), 1)}
        parts["the others"] = slice(worst, None), 0
        with figures.axes(ax) as ax:
            for label, (part, colour) in parts.items():
                style: figures.Style = {"color": figures.COLOURS[colour], "label": label}
                if len(ranked) <= _MOST_NAMED_BARS:
                    ax.bar(places[part], ranked.iloc[part], **style)
                else:  # thousands of thin bars would blur
                    edges = [*places[part], places[part][-1] + 1]
                    ax.stairs(ranked.iloc[part], edges, fill=True, **style)
            mean = f"all {len(ranked):,}: mean {ranked.mean():.3g}"
            ax.axhline(ranked.mean(), color="black", linestyle="--", label=mean)
            if len(ranked) <= _MOST_NAMED_BARS:  # a token may be a space or a line end
                names = [each[:20] if each.strip() else repr(each) for each in ranked.index]
                slant = {"rotation": 45, "ha": "right"} if len("".join(names)) > 50 else {}
                ax.set_xticks(places, names, **figures.AS_TYPED | slant)
            top = 1 if score == "acc" else ranked.max() or 1  # the legend goes above it
            ax.set(ylim=(0, 1.28 * top), ylabel=f"{self.attrs['on']} {name}")
            ax.set_yticks([tick for tick in ax.get_yticks() if tick <= 1.01 * top])
            ax.set_xlabel(f"Each {by}, from worst to best")
            ax.grid(False, axis="x")
            ax.legend(loc="upper left", fontsize="small")
            figures.add_title(ax, self.attrs["title"])
        return figures.figure_of(ax)


def evaluate(run: Run, source: object, by: str | None) -> Evaluation:
    if isinstance(source, str) and source in _GROUPS:
        raise UsageError(f"The first argument is the data. Write run.evaluate(by={source!r}).")
    run, by = with_model(run), by and one_of("by", by, _GROUPS)
    data = data_of(run, source)
    if by == "class" and data.task == "regression":
        raise UsageError('A regression has no classes. Evaluate it with by="client".')
    part, clients = "Test", data.test_by_client if by == "client" else data.test
    if clients is None or not len(clients.rows):
        part, clients = "Validation", data.validation
        lack = f"{data.name} has no test examples{' of its clients' * (by == 'client')}"
        if not len(clients.rows):
            raise UsageError(f"{lack}, and no validation data to score instead.")
        warnings.warn(f"{lack}, so these scores are on its validation data.", stacklevel=3)

    clients = clients if by == "client" else clients.pooled()
    found = saved_model(run).by_label(clients)
    owners = np.repeat(np.arange(len(clients)), clients.sizes)[found.pop("example")]
    labels = found.pop("label")
    names, groups = (data.classes, labels) if by == "class" else (clients.ids, owners)
    table = found.groupby(groups).mean().reindex(range(len(names)))
    table = table[["acc", "loss"] if "acc" in table else ["loss", "mae"]]
    if data.task == "regression":
        table.insert(0, "rmse", np.sqrt(table.pop("loss")))
    counted = "tokens" if data.task == "next-token" else "examples"
    table.insert(0, counted, np.bincount(groups, minlength=len(names)))
    if by:
        table.insert(0, by, names)
    has_padding = by == "class" and data.task == "next-token"  # which is never predicted
    evaluation = Evaluation(table[int(has_padding) :].reset_index(drop=True))
    evaluation.attrs = {"by": by, "on": part, "title": label_of(run)}
    return evaluation


def saved_model(run: Run) -> Any:
    quiet.load_keras()  # only now, since it takes seconds
    from tffdp.models.saved import Saved

    return Saved(run.model_path, run.record["task"], is_named="model" not in run.record["own_code"])


def label_of(run: Run, name: str | None = None) -> str:
    """The run's name and its guarantee."""
    guarantee = f"{'conditional ' * bool(run.conditions)}ε = {format_epsilon(run.epsilon)}"
    guarantee = guarantee if run.epsilon < math.inf else "not private"
    return f"{name or run.path.resolve().name} ({guarantee})"
