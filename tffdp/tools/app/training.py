"""The view that starts or resumes a run, as a `tffdp train` of its own, and follows its log."""

import atexit
import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import streamlit as st

from tffdp import SCHEDULES
from tffdp.analysis import Comparison
from tffdp.analysis.logs import list_runs
from tffdp.errors import UsageError, whole_number
from tffdp.privacy.display import conditional_note, format_epsilon
from tffdp.runs.run import RECORD, Run, load_run
from tffdp.tools.app import views
from tffdp.tools.reports import content
from tffdp.training.recipes import RECIPES

_SMALL_DATA = ("digits", "breast-cancer")  # these need no download
_POLLING_SECONDS = 1.5


class _Training:
    """A `tffdp train` that ends with the app, if not before."""

    def __init__(self, out: Path, rounds: int, flags: dict[str, object]) -> None:
        self.out, self.rounds = out, rounds
        self.command = ["tffdp", "train", *(f"--{k}={v}" for k, v in flags.items()), f"--out={out}"]
        self.was_stopped = False
        self.drawn: tuple[int, bytes] | None = None  # the last round that was plotted, and its plot
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this object)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", *self.command, "--no-progress"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._messages,
        )
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        self.was_stopped = True
        self.process.kill()  # the run resumes from its last checkpoint
        self.process.wait()

    def messages(self) -> str:
        self._messages.seek(0)
        return self._messages.read().decode(errors="replace")


_started: list[_Training] = []  # shared by all browser tabs, so that a reload loses nothing


def show_training(folder: Path) -> None:
    controls, watch = st.columns([2, 3], gap="large")
    is_busy = bool(_started) and _started[-1].is_running
    with controls.form("train"):
        names = (f"run{number}" for number in itertools.count(1))
        fresh = next(name for name in names if not os.path.lexists(folder / name))
        name = st.text_input("Name", placeholder=fresh, max_chars=60).strip() or fresh
        flags: dict[str, object] = {
            "data": st.selectbox("Data", _SMALL_DATA),
            "recipe": st.radio("Recipe", [*RECIPES], [*RECIPES].index("best"), horizontal=True),
            "epsilon": views.number_field("Budget, ε", "epsilon to train", 3.0, step=0.5),
            "rounds": (rounds := int(views.number_field("Rounds", "rounds to train", 40))),
            "schedule": st.selectbox("Schedule", SCHEDULES),
        }
        is_submitted = st.form_submit_button("Start", type="primary", disabled=is_busy)
    with watch:
        if is_submitted and not is_busy:
            with views.showing_errors():
                _check_name(folder, name)
                _started.append(_Training(folder / name, whole_number("Rounds", rounds), flags))
                st.rerun()
        elif _started:
            every = _POLLING_SECONDS if is_busy else None
            st.fragment(_follow, run_every=every)(_started[-1], is_busy)
        if not is_busy:
            _offer_to_resume(folder)


def _check_name(folder: Path, name: str) -> None:
    if not re.fullmatch(r"\w[\w .=+-]*", name):
        raise UsageError("A name starts with a letter or digit, and may hold spaces and .=+-_")
    if os.path.lexists(folder / name):
        raise UsageError(f"The name {name} is taken. Choose another, or leave the name empty.")


def _offer_to_resume(folder: Path) -> None:
    unfinished: dict[str, Run] = {}
    for file in sorted(folder.rglob(RECORD)):
        name = file.parent.relative_to(folder)
        with contextlib.suppress(UsageError):  # the view of runs names a damaged one
            run = load_run(file.parent)
            if not run.record["stop_reason"] and not any(part[0] == "." for part in name.parts):
                unfinished[name.as_posix()] = run
    if unfinished:
        st.subheader("Unfinished runs", anchor=False)
    for label, run in unfinished.items():
        record = run.record
        rounds = record.get("stop_after") or record["plan"].get("rounds") or 1
        note = f". {conditional_note(run.conditions)}" if run.conditions else ""
        row = st.container(horizontal=True, vertical_alignment="center", border=True)
        row.text(
            f"{label}: {record['data']}, recipe {record.get('recipe')}, {rounds} rounds, "
            f"ε = {format_epsilon(run.epsilon)}{note}",
            width="stretch",
        )
        if row.button("Resume", key=f"resume {label}"):
            _started.append(_Training(run.path, rounds, {"like": run.path}))
            st.rerun()


def _follow(training: _Training, was_running: bool) -> None:
    if was_running and not training.is_running:
        st.rerun()  # the whole page, which frees the form and ends the polling
    st.code(shlex.join(training.command), language=None, wrap_lines=True)
    if was_running:
        if st.button("Stop"):
            training.stop()
            st.rerun()
    elif training.process.returncode == 0:
        st.success("Finished.")
    elif training.was_stopped:
        st.info("Stopped.")
    else:
        views.show_error(training.messages())
        return

    found = list_runs(training.out)  # the log may be missing, empty or half written just now
    logs = found.logs[:1]
    done = int(logs[0].metrics.index[-1]) if logs else 0
    st.progress(min(done / training.rounds, 1.0), f"Round {done} of {training.rounds}")
    if logs and was_running:  # one panel is quick enough to draw at each poll
        kind = "train_val_accuracy" if logs[0].metrics.train_acc.notna().any() else "overview"
        if not training.drawn or training.drawn[0] != done:
            training.drawn = done, views.picture(lambda: Comparison(found).plot(kind))
        st.image(training.drawn[1])
    elif logs:
        views.show_plot(Comparison(found).plot, "overview")
    if logs and logs[0].finished:
        views.show_results(logs)
        views.show_blocks(content.statements(logs))
