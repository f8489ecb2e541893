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
from typing import IO

import streamlit as st

from tffdp import SCHEDULES
from tffdp.analysis import Comparison
from tffdp.analysis.finding import read_runs
from tffdp.errors import UsageError
from tffdp.runs.run import RECORD, load_run
from tffdp.tools.app import views
from tffdp.training.recipes import RECIPES

# The latest process, its folder and what it printed. All browser tabs share it.
_latest: list[tuple[subprocess.Popen, Path, IO[bytes]]] = []


def show_training(folder: Path) -> None:
    controls, watch = st.columns([2, 3], gap="large")
    with controls.form("train"):
        fresh = next(f"run{n}" for n in itertools.count(1) if not (folder / f"run{n}").exists())
        name = st.text_input("Name", placeholder=fresh, max_chars=60).strip() or fresh
        flags = {
            "data": st.selectbox("Data", ["digits", "breast-cancer"]),  # these need no download
            "recipe": st.radio("Recipe", sorted(RECIPES), horizontal=True),
            "epsilon": views.number("Budget, ε", 3.0, key="epsilon to train"),
            "rounds": views.number("Rounds", 40, key="rounds to train"),
            "schedule": st.selectbox("Schedule", SCHEDULES),
        }
        is_submitted = st.form_submit_button("Start", type="primary")
    with watch:
        with views.showing_errors():
            _offer_to_resume(folder)
            if is_submitted and not re.fullmatch(r"\w[\w .=+-]*", name):
                raise UsageError(
                    "A name starts with a letter or digit, and may hold spaces and .=+-"
                )
            if is_submitted and os.path.lexists(folder / name):
                raise UsageError(
                    f"{name} is taken. Choose another name, or resume it if unfinished."
                )
            if is_submitted:
                _start(folder / name, **flags)
        if _latest:
            st.fragment(_follow, run_every=2 if _is_busy() else None)(_is_busy())


def _is_busy() -> bool:
    return any(process.poll() is None for process, _, _ in _latest)


def _start(out: Path, **flags: object) -> None:
    if _is_busy():
        raise UsageError("Another run is training. Wait for it, or stop it.")
    arguments = [f"--{name}={value}" for name, value in (flags | {"out": out}).items()]
    command = [sys.executable, "-P", "-m", "tffdp", "train", *arguments, "--no-progress"]
    output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it is read after the process ends)
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    atexit.register(process.kill)  # the run resumes from its last checkpoint
    _latest[:] = [(process, out, output)]
    st.rerun()


def _offer_to_resume(folder: Path) -> None:
    for file in sorted(folder.rglob(RECORD)):
        try:
            run = load_run(file.parent)
        except UsageError:
            continue  # the view of runs names a damaged one
        if not run.record["stop_reason"] and not (_is_busy() and _latest[0][1] == run.path):
            row = st.container(horizontal=True, vertical_alignment="center", border=True)
            row.text(repr(run), width="stretch")
            if row.button("Resume", key=str(file)):
                _start(run.path, like=run.path)


def _follow(was_running: bool) -> None:
    [(process, out, output)] = _latest
    st.code(shlex.join(process.args[3:-1]), language=None, wrap_lines=True)  # type: ignore[index]
    if was_running and st.button("Stop"):
        process.kill()
        process.wait()
    if was_running and not _is_busy():
        st.rerun()  # the whole page, which ends the polling
    if not was_running:  # what the command printed holds its warnings, and why the run ended
        output.seek(0)
        st.text(output.read().decode(errors="replace") if process.returncode >= 0 else "Stopped.")
    with contextlib.suppress(UsageError):  # the log may be missing or empty just now
        comparison = Comparison(*read_runs([out]))
        if was_running:  # one panel is quick enough to draw at each poll
            st.text(f"Round {comparison.table.rounds[0]} of {load_run(out).plan.rounds}")
            views.show_plot(lambda: comparison.plot("train_val_accuracy"), "accuracy")
        else:
            views.show_comparison(comparison)
