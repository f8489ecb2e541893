"""`train`: finds the run that a call stands for, and reloads, resumes or starts it."""

import os
import sys
import warnings
from collections.abc import Iterator

from tffdp.algorithms.settings import RoundSettings
from tffdp.data import DataOptions, FederatedData, is_named
from tffdp.declarations import keywords_from
from tffdp.errors import TrainingWarning, UsageError
from tffdp.paths import typed_path
from tffdp.privacy.plan import Plan
from tffdp.privacy.statement import delta_warning
from tffdp.runs import folder, lookup, repeating
from tffdp.runs.run import MODEL, RECORD, Run, load_run
from tffdp.training import advice
from tffdp.training.experiment import Request
from tffdp.training.settings import PlanOptions, RunSettings


@keywords_from(PlanOptions, RunSettings, RoundSettings, DataOptions)
def train(
    data: object = None,
    plan: Plan | None = None,
    *,
    like: Run | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    root: str | os.PathLike[str] = "runs",
    overwrite: bool = False,
    progress: bool = True,
    **keywords: object,
) -> Run:
    """Trains a model under a plan, and writes a run folder.

    Called again with the same data, settings and functions, it reloads a finished run or resumes an
    unfinished one. A keyword that is left out, or None, takes the recipe's value. The defaults
    below are those of the recipe `thesis`, which follows the study in docs/studies.md.

    Args:
        data: A `FederatedData`, or anything that `load` takes.
        plan: From `calibrate` or `Plan`. With none, the keywords make one.
        like: A run, or its folder, to repeat. Any other argument changes it, and None takes a
            setting such as `seed` away. Your own data and code must be given again.
        out: The run folder. By default it is under `root`, and named from the settings.
        overwrite: Starts afresh, and replaces the run in that folder.
        progress: Shows a bar.
    """
    _check_source(data, like)
    original = None if like is None else load_run(like.path if isinstance(like, Run) else like)
    if original:
        data, plan, keywords = repeating.arguments(original, data, plan, keywords)
    elif isinstance(data, FederatedData):
        data._notice_edits()
    matcher = lookup.Matcher(Request.of(data, plan, keywords))
    if out is None:
        place = lookup.under_root(matcher, typed_path(root), overwrite=overwrite)
    else:
        place = lookup.in_folder(matcher, typed_path(out), overwrite=overwrite)
    experiment = place.experiment
    if original:
        _say(*_beside(original, place))
    for caution in (*place.cautions, *advice.unused_settings(experiment)):
        warnings.warn(caution, stacklevel=2)

    if run := place.finished_run:
        folder.remove(run.path, folder.FOR_RESUMING)  # a crash at the very end may leave the key
        _say(
            f"Reloaded the finished run in {run.path} (recipe {experiment.settings.recipe}). To "
            "train it again, give overwrite=True (--overwrite)."
        )
        if not run.model_path.exists():
            warnings.warn(f"{run.path} has lost its {MODEL}. {folder.AFRESH}", stacklevel=2)
    else:
        if place.earlier:
            _say(f"Resuming the run in {place.path} from its last checkpoint.")
        else:
            _say(*experiment.notices)
        if warning := delta_warning(experiment.plan):
            warnings.warn(warning, stacklevel=2)
        if warning := advice.before_training(experiment):
            warnings.warn(warning, TrainingWarning, stacklevel=2)

        from tffdp.training.loop import run_in_folder  # TensorFlow takes seconds to load

        run = run_in_folder(place, overwrite=overwrite, progress=progress)
    if warning := advice.after_training(run, experiment.data):
        warnings.warn(warning, TrainingWarning, stacklevel=2)
    return run


def _check_source(data: object, like: object) -> None:
    if data is None and like is None:
        raise UsageError("Give the data (--data), or a run to repeat with like= (--like).")
    is_run = isinstance(data, Run)
    if isinstance(data, str | os.PathLike) and not is_named(str(data)):
        is_run = os.path.isfile(typed_path(data) / RECORD)  # noqa: PTH113
    if is_run:
        raise UsageError(
            "That is a run, where data is needed. To repeat it, give like=RUN (--like RUN). To "
            "resume it, also give its folder as out= (--out)."
        )


def _beside(original: Run, place: lookup.Place) -> Iterator[str]:
    """All that the changes have led to, since a recipe may answer one with several others."""
    if differences := place.identity.differences_from(original.record):
        yield f"Like {original.path}, but {'; '.join(differences)}."
    elif not original.record["stop_reason"] and place.path.resolve() != original.path.resolve():
        yield f"{original.path} stays unfinished. To resume it instead, give it as out= (--out)."


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
