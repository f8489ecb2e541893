"""Who pays for privacy: a finished model's scores for each client, or for each class."""

import math
import warnings

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tffdp.analysis import drawing
from tffdp.data import Clients, FederatedData
from tffdp.errors import UsageError, one_of
from tffdp.privacy.display import format_epsilon
from tffdp.runs import own_data
from tffdp.runs.run import Run, with_model

_BATCH = 512
_GROUPS = ("client", "class")
_MOST_NAMED_BARS = 30


class Evaluation(pd.DataFrame):
    """What `Run.evaluate` returns: an ordinary DataFrame, with one more method."""

    @property
    def _constructor(self) -> type["Evaluation"]:  # so that a choice of its rows can be plotted too
        return Evaluation

    @drawing.plot_style()
    def plot_spread(self, *, ax: Axes | None = None) -> Figure:
        """Draws the clients' or classes' scores from worst to best, and marks the worst tenth."""
        table, by = self.reset_index(), self.attrs.get("by")
        score, name = ("rmse", "RMSE") if "rmse" in table else ("acc", "accuracy")
        if by not in table or score not in table or table[score].isna().all():
            raise UsageError(
                'There is no spread to plot. Evaluate with by="client" or by="class", and keep '
                "that column and the scores."
            )
        ranked = table.dropna(subset=score)
        ranked = ranked.sort_values(score, ascending=score == "acc", kind="stable")
        scores, worst = ranked[score].to_numpy(), math.ceil(len(ranked) / 10)
        if ax is None:
            ax = drawing.new_figure().add_subplot()

        plural = "classes" if by == "class" else "clients"
        parts = {
            f"worst tenth: mean {scores[:worst].mean():.3g}": (0, worst, drawing.COLOURS[1]),
            "the others": (worst, len(scores), drawing.COLOURS[0]),
        }
        for label, (start, end, colour) in parts.items():
            if len(scores) <= _MOST_NAMED_BARS:
                ax.bar(range(start, end), scores[start:end], color=colour, label=label)
            else:  # thousands of thin bars would blur
                edges = range(start, end + 1)
                ax.stairs(scores[start:end], edges, fill=True, color=colour, label=label)
        mean = f"all {len(scores):,} {plural}: mean {scores.mean():.3g}"
        ax.axhline(scores.mean(), color="black", linestyle="--", label=mean)
        if len(scores) <= _MOST_NAMED_BARS:
            names = [_shown(each) for each in ranked[by]]
            style: drawing.Style = dict(drawing.AS_TYPED)
            if sum(map(len, names)) > 50:
                style |= {"rotation": 45, "ha": "right"}
            ax.set_xticks(range(len(scores)), names, **style)
        ax.set(xlabel=f"{plural.title()}, from worst to best", ylabel=f"{self.attrs['on']} {name}")
        ax.set_ylim(0, 1.28 * (1 if score == "acc" else scores.max() or 1))  # room for the legend
        if score == "acc":
            ax.set_yticks(np.linspace(0, 1, 6))
        ax.grid(False, axis="x")
        title = drawing.wrap(self.attrs["title"], ax.bbox.width / ax.figure.dpi)
        ax.set_title(title, **drawing.AS_TYPED)
        ax.legend(loc="upper left", fontsize="small")
        return ax.get_figure(root=True)  # type: ignore[return-value]


def evaluate(run: Run, source: object, by: str | None) -> Evaluation:
    if isinstance(source, str) and source in _GROUPS:
        raise UsageError(f"The first argument is the data. Write run.evaluate(by={source!r}).")
    by = None if by is None else one_of("by", by, _GROUPS)
    run = with_model(run)
    data = own_data.data_of(run, source)
    if by == "class" and data.task == "regression":
        raise UsageError('A regression has no classes. Evaluate it with by="client".')
    part, clients = _held_out(data, by)

    targets = score_targets(run, data, clients.rows)
    if by == "client":
        names = clients.ids
        groups = np.repeat(np.arange(len(clients)), clients.sizes)[targets["example"]]
    elif by == "class":
        names, groups = data.classes, targets["label"].to_numpy()
    else:
        names, groups = ("all",), np.zeros(len(targets), int)
    grouped = targets.drop(columns=["example", "label"]).groupby(groups)
    table = grouped.mean().reindex(range(len(names)))
    if data.task == "regression":
        table.insert(0, "rmse", np.sqrt(table.pop("loss")))
    counted = "tokens" if data.task == "next-token" else "examples"
    table.insert(0, counted, np.bincount(groups, minlength=len(names)))
    if by:
        table.insert(0, by, names)
    if by == "class" and data.task == "next-token":
        table = table[1:].reset_index(drop=True)  # padding is never predicted
    evaluation = Evaluation(table)
    evaluation.attrs = {"by": by, "title": _title(run), "on": part}
    return evaluation


def score_targets(run: Run, data: FederatedData, rows: np.ndarray) -> pd.DataFrame:
    """A row for each label or token to predict. `example` is its example's place in `rows`.

    The loss is the cross-entropy or the squared error, whatever loss the run was trained by.
    """
    from tffdp.models.saved import Saved  # Keras takes seconds to load

    model, parts = Saved(run, data), []
    for start in range(0, len(rows), _BATCH):
        x, y = data.train.take(rows[start : start + _BATCH])
        predictions, example = model.predictions(x), start + np.arange(len(y))
        if data.task == "next-token":
            is_token = y != 0
            example = start + is_token.nonzero()[0]
            y, predictions = y[is_token], predictions[is_token]
        if data.task == "regression":
            error = predictions.reshape(-1).astype(float) - y
            scores = {"loss": error**2, "mae": abs(error)}
        else:
            scores = {"acc": predictions.argmax(1) == y, "loss": -predictions[np.arange(len(y)), y]}
        parts.append(pd.DataFrame(scores, dtype=float).assign(example=example, label=y))
    return pd.concat(parts, ignore_index=True)


def _held_out(data: FederatedData, by: str | None) -> tuple[str, Clients]:
    test = data.test_by_client if by == "client" else data.test
    if test is not None and len(test.rows):
        return "Test", test
    lack = "has no test examples" if not len(data.test.rows) else "has test examples of no client"
    if not len(data.validation.rows):
        raise UsageError(f"{data.name} {lack}, and no validation data to score instead.")
    warnings.warn(f"{data.name} {lack}, so these scores are on its validation data.", stacklevel=4)
    return "Validation", data.validation


def _title(run: Run) -> str:
    name = run.path.resolve().name
    if run.epsilon == math.inf:
        return f"{name}: not private"
    mark = " (conditional)" if run.conditions else ""
    return f"{name}: ε = {format_epsilon(run.epsilon, 2)}{mark}"


def _shown(name: str) -> str:
    """Short, and visible even if it is a space or a line end."""
    return repr(name) if not name.strip() else name if len(name) <= 20 else f"{name[:19]}…"
