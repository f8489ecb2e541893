"""Finding the folder for a call, and the stored run that the call stands for, if there is one.

A stored run keeps the recipe, the model and the split that it recorded, though a new run of the
same call might get others.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tffdp.data import FederatedData
from tffdp.errors import UsageError
from tffdp.privacy.plan import Plan
from tffdp.runs import call, first_release, folder
from tffdp.runs.identity import Identity, as_folder_name, identify, source_digest
from tffdp.runs.run import RECORD, Record, Run, load_run
from tffdp.training.experiment import Experiment, Request, resolve
from tffdp.training.recipes import RECIPES

_AUTOMATIC_ENDING = re.compile(r"-[0-9a-f]{6}(-seed\d+)?$")
_SAME_EPSILON = 0.01  # relative: calibration lands within this of its budget


@dataclasses.dataclass(frozen=True)
class Place:
    path: Path
    experiment: Experiment
    identity: Identity
    earlier: Run | None = None  # the same run, finished or not, if the folder holds it
    request: Request | None = None

    @property
    def call(self) -> Record:
        """How the run was first asked for."""
        if self.earlier and self.earlier.record.get("given"):
            return {name: self.earlier.record[name] for name in ("given", "command")}
        return call.describe(self.request, self.experiment) if self.request else {}

    @property
    def finished_run(self) -> Run | None:
        return self.earlier if self.earlier and self.earlier.record["stop_reason"] else None

    @property
    def unverified_code(self) -> list[str]:
        """The user's code that the earlier run recorded too shallowly to rule out an edit."""
        if self.earlier and first_release.wrote(self.earlier.record):
            return list(self.identity.first_release_names)
        return []

    @property
    def cautions(self) -> Iterator[str]:
        yield from self.identity.cautions
        if self.unverified_code:
            yield (
                f"{self.path} is from tffdp's first release, which kept too little of your "
                f"{' and '.join(self.unverified_code)} to notice every edit. If you have changed "
                "that code or anything that it reads, give overwrite=True (--overwrite)."
            )
        source = self.earlier.record.get("source") if self.earlier else None
        if source and source != source_digest(self.experiment):
            yield (
                f"The source of this algorithm or mechanism has changed since {self.path} was "
                "trained. If you edited it, give overwrite=True (--overwrite)."
            )


def in_folder(matcher: Matcher, path: Path, *, overwrite: bool = False) -> Place:
    """The call's place in a given folder. Another run there is refused, without `overwrite`."""
    stored = None if overwrite else folder.stored_run(path)
    if stored is None:
        return Place(path, *matcher.new, request=matcher.request)
    place = Place(path, *matcher.as_stored(stored), stored, matcher.request)
    if differences := place.identity.differences_from(stored.record):
        reasons = [f"{path} holds another run: {'; '.join(differences)}.", *place.identity.cautions]
        if not stored.record["stop_reason"]:
            reasons.append("Resuming it would reuse its noise on another computation.")
        raise UsageError(" ".join([*reasons, folder.WAY_OUT]))
    return place


def under_root(matcher: Matcher, root: Path, *, overwrite: bool = False) -> Place:
    """The call's place in a folder that is named from its settings."""
    files = root.glob(f"{as_folder_name(matcher.request.data.name)}-*/{RECORD}")
    paths = [file.parent for file in files if _AUTOMATIC_ENDING.search(file.parent.name)]
    found = [place for path in sorted(paths) if (place := matcher.match(path))]
    if found and matcher.request.is_plain:
        found = _for_a_plain_call(found, matcher.new[0].settings.recipe)
    if found and overwrite:  # a run that stayed beside the new one would be found again
        recipe = found[0].experiment.settings.recipe
        again = Matcher(matcher.request.assuming(recipe=recipe))
        return Place(found[0].path, *again.new, request=again.request)
    if found:
        return found[0]
    experiment, identity = matcher.new
    path = root / identity.folder_name
    if path.exists() and not overwrite:
        return in_folder(matcher, path)  # which says what is in the way
    return Place(path, experiment, identity, request=matcher.request)


def _for_a_plain_call(found: list[Place], chosen: str) -> list[Place]:
    """Those that the call could have made, with the first release's `thesis` run first."""
    first, same, other = [], [], []
    for place in found:
        assert place.earlier is not None
        recipe = place.experiment.settings.recipe
        if recipe == "thesis" and first_release.wrote(place.earlier.record):
            first.append(place)
        elif recipe == chosen:
            same.append(place)
        elif recipe == "thesis":
            other.append(place)
    return [*first, *same, *other]


class Matcher:
    """Holds one request against stored runs, and resolves each of its readings only once."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._readings: dict[object, tuple[Experiment, Identity]] = {}

    @property
    def new(self) -> tuple[Experiment, Identity]:
        """What the request stands for where nothing is stored."""
        return self._resolved(self.request)

    def match(self, path: Path) -> Place | None:
        """The folder's run, if it is one that the request stands for."""
        try:
            stored = load_run(path)
            has_seed = stored.record.get("seed") == self.request.settings.seed
            if not (has_seed and self._data_of(stored)):
                return None
            place = Place(path, *self.as_stored(stored), stored, self.request)
        except UsageError:  # it is damaged, or the request has no meaning on its split
            return None
        return None if place.identity.differences_from(stored.record) else place

    def as_stored(self, stored: Run) -> tuple[Experiment, Identity]:
        """The request with a stored run's recipe, model and split, where it leaves them open."""
        request = self.request
        if request.is_plain and stored.record.get("recipe") in RECIPES:
            request = request.assuming(recipe=stored.record["recipe"])
        if _got_edges_by_default(stored.record):  # for letters, `best` now has another model
            request = request.assuming(model="edges")
        data = self._data_of(stored)
        if data is not None and data is not request.data:
            plan = request.plan
            if plan is not None and _is_same_but_for_sizes(plan, stored.plan):
                plan = stored.plan
            request = dataclasses.replace(request, data=data, plan=plan)
        return self._resolved(request)

    def _data_of(self, stored: Run) -> FederatedData | None:
        fingerprint = stored.record.get("data_fingerprint")
        if fingerprint == self.request.data.fingerprint:
            return self.request.data
        old = self.request.data._as_first_release()
        return old if old is not None and fingerprint == old.fingerprint else None

    def _resolved(self, request: Request) -> tuple[Experiment, Identity]:
        key = (request.data, request.plan, request.settings.given, request.settings.recipe)
        if key not in self._readings:
            experiment = resolve(request)
            self._readings[key] = experiment, identify(experiment)
        return self._readings[key]


def _got_edges_by_default(record: Record) -> bool:
    is_of_best = (record.get("recipe"), record.get("model")) == ("best", "edges")
    return is_of_best and "model" not in (record.get("given") or ())


def _is_same_but_for_sizes(given: Plan, stored: Plan) -> bool:
    """Whether one call would give these example-level plans, on two splits of the same rows."""
    if given.unit != "example" or stored.unit != "example":
        return False
    follow_from_sizes = ("client_sizes", "local_steps", "noise_multiplier")
    others = (f.name for f in dataclasses.fields(Plan) if f.name not in follow_from_sizes)
    if any(getattr(given, name) != getattr(stored, name) for name in others):
        return False

    def epochs(plan: Plan) -> np.ndarray:
        return plan.local_steps / np.ceil(np.array(plan.client_sizes) / plan.batch_size)

    has_same_work = given.local_steps == stored.local_steps or all(epochs(given) == epochs(stored))
    has_same_noise = given.noise_multiplier == stored.noise_multiplier
    has_same_budget = np.isclose(given.epsilon(), stored.epsilon(), rtol=_SAME_EPSILON)
    return has_same_work and (has_same_noise or bool(has_same_budget))
