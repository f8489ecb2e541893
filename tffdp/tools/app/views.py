"""The views that compare runs and plan a budget, and the widgets that all views share.

Streamlit reads most strings as Markdown, so users' text goes through `st.html` or `st.text`.
"""

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import streamlit as st
from matplotlib.figure import Figure

from tffdp import SCHEDULES, Plan, calibrate, figures
from tffdp.analysis import Comparison, summary, tables
from tffdp.analysis.finding import read_runs
from tffdp.analysis.headings import label_of
from tffdp.errors import UsageError
from tffdp.privacy.display import format_epsilon
from tffdp.privacy.statement import delta_warning
from tffdp.tools.reports import sections

_GROUPS_AT_FIRST = 6
_DRAWING = threading.Lock()  # each browser tab has a thread, and matplotlib is not thread-safe
_KEPT: dict[str, Any] = {"persist_state": "session"}  # while other views are visited


def show_runs(folder: Path) -> None:
    reference = folder / "reference"
    is_reference = reference.is_dir() and st.toggle("Open the reference runs", key="ours", **_KEPT)
    try:
        runs, rounds, left_out = read_runs([reference if is_reference else folder])
    except UsageError as error:
        st.info("There are no runs to show. Start one under Train.")
        st.expander("Details").text(str(error))
        return
    first = runs.run[runs["style"] < _GROUPS_AT_FIRST]
    names = st.multiselect("Runs to compare", runs.run, first, key=f"runs {is_reference}", **_KEPT)
    st.caption(f"{len(names)} of {len(runs)} runs are chosen.")
    if len(chosen := runs[runs.run.isin(names)]):
        show_comparison(Comparison(chosen, rounds.loc[chosen.index], []))
    if left_out:
        st.expander(f"Files that gave no run: {len(left_out)}").text("\n".join(left_out))


def show_comparison(comparison: Comparison) -> None:
    plots, results, settings, privacy = st.tabs(["Plots", "Results", "Settings", "Privacy"])
    parts = sections(comparison)
    results.html(parts.style() + parts.results())
    _offer(results, "summary", csv=lambda: tables.as_csv(comparison.table), tex=comparison.to_latex)
    settings.html(parts.settings())
    privacy.html(parts.privacy())
    with plots:
        if kind := st.selectbox("Plot", comparison.plots.kinds, key="plot", width=300, **_KEPT):
            show_plot(lambda: comparison.plot(kind, width=7.5), re.sub(r"\W", "_", kind))
        st.text("\n".join(summary.cautions(comparison.runs)))


def show_budget() -> None:
    controls, answer = st.columns([2, 3], gap="large")
    state, goals = st.session_state, ["ε for a noise", "the noise for an ε"]
    with controls:
        # On a switch, what was found becomes what is given.
        carry = {"on_change": lambda: state.update(state.get("found", {}))} | _KEPT
        finds_epsilon = st.radio("Find", goals, horizontal=True, key="goal", **carry) == goals[0]
        fields = {"clients": number("Training clients", 3000)}
        fields |= {"cohort": number("Clients in a round", 100), "rounds": number("Rounds", 100)}
        given = number("Noise multiplier", 1.0) if finds_epsilon else number("Budget, ε", 3.0)
        fields["delta"] = number("δ", 1e-5, step=1e-6)
        fields["schedule"] = st.selectbox("Schedule", SCHEDULES, key="schedule", **_KEPT)

    state["found"] = {}
    with answer, showing_errors():
        plan = (
            Plan(noise_multiplier=given, **fields)
            if finds_epsilon
            else calibrate(epsilon=given, **fields)
        )
        epsilon, noise = format_epsilon(plan.epsilon()), plan.noise_multiplier
        left, right = st.columns(2)
        left.metric("ε, for whole clients (RDP)", epsilon)
        right.metric("Noise multiplier", f"{noise:.12g}")
        if warning := delta_warning(plan):
            st.warning(warning)
        flags = " ".join(f"--{name} {value}" for name, value in fields.items())
        st.code(f"tffdp epsilon {flags} --noise {noise}", language=None, wrap_lines=True)
        if math.isfinite(plan.epsilon()):
            state["found"] = {"Noise multiplier": noise, "Budget, ε": float(epsilon)}
            show_plot(lambda: _draw_plan(plan), "budget")


@figures.plot_style()
def _draw_plan(plan: Plan) -> Figure:
    figure = figures.new_figure(7, 3)
    curves = {"epsilon": plan.epsilons, "sigma": plan.noise_multipliers}
    for ax, (name, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        ax.plot(range(1, plan.rounds + 1), values)
        ax.set(xlabel="Round", ylabel=label_of(name), ylim=(0, 1.1 * max(values)))
    return figure


def number(label: str, default: float, step: float = 0.1, key: str = "") -> Any:
    """Takes any number, which the kit then checks."""
    st.session_state.setdefault(key := key or label, default)
    step, digits = (1, "%d") if isinstance(default, int) else (step, "%g")  # %g is JavaScript's
    return st.number_input(label, step=step, format=digits, key=key, **_KEPT)


def show_plot(draw: Callable[[], Figure], stem: str) -> None:
    """Also offers it as files, whose names have this stem."""

    def file(save: Callable[..., bytes], *dpi: int) -> bytes:
        with _DRAWING:
            return save(draw(), *dpi)

    # Streamlit resamples, and so blurs, a picture that is given a width or has over 1,460 pixels.
    st.container(width=900).image(file(figures.png_of, 190), width="stretch")
    _offer(st, stem, pdf=lambda: file(figures.pdf_of), png=lambda: file(figures.png_of, 300))


def _offer(place: Any, stem: str, **makers: Callable[[], str | bytes]) -> None:
    """A row of buttons, each of which makes a file of its suffix when it is pressed."""
    row = place.container(horizontal=True)
    for suffix, make in makers.items():
        row.download_button(f"Download .{suffix}", make, f"{stem}.{suffix}", on_click="ignore")


@contextlib.contextmanager
def showing_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        st.error("That did not work.")
        st.text(str(error))
