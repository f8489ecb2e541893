"""What the results of an attack, an audit and an explanation share: where they may be saved."""

import os
from pathlib import Path

from tffdp import paths
from tffdp.errors import UsageError
from tffdp.runs.run import Run

Folder = str | os.PathLike[str]


def outside(out: Folder, *runs: Run) -> Path:
    """The folder, unless it lies in a run's. What is read from the data with no noise stays out."""
    folder = paths.typed_path(out)
    if any(folder.resolve().is_relative_to(run.path.resolve()) for run in runs):
        raise UsageError(f"These results are not private, so {folder} may not be in a run folder.")
    return folder


def check_unused(folder: Path, stem: str, overwrite: bool) -> None:
    """Refuses, before the long work, to lose a user's file or, unasked, an earlier result."""
    paths.check_free(folder, [f"{stem}.{suffix}" for suffix in ("json", "png", "pdf")])
    if (folder / f"{stem}.json").exists() and not overwrite:
        raise UsageError(f"{folder} holds an {stem}. Choose another folder, or give --overwrite.")
