"""The settings of a study's case that follow from its data, which a TOML file cannot know.

Each key that is read here stands for a rule, and its comment says what the rule is.
"""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
from scipy import fft

from tffdp.data import FederatedData, named
from tffdp.errors import UsageError
from tffdp.privacy.calibration import plan_for
from tffdp.tools.studies.cases import Case
from tffdp.tools.sweeps.cells import Loaded, load_once
from tffdp.tools.sweeps.grid import SETTINGS

SAMPLING_RATE = 0.2  # in DP-SCAFFOLD: of the users in a round, and of a user's records in a step
_PAPERS_STEPS = 50


def request(cases: list[Case], loaded: Loaded) -> tuple[dict[str, Case], Case]:
    """The cases by name, with their labels filled in, and the arguments of their sweep."""
    by_name, listed = {}, []
    repeats = {key: cases[0].get(key) for key in ("seed", "seeds", "folds")}
    for written in cases:
        own = [key for key in written if isinstance(written[key], str) and "data" not in key]
        case = written | {key: written[key].format_map(written) for key in own}
        case |= _options_of_load(case, loaded)
        # Runs without privacy are split as the private ones are: `split_for` is the unit of those.
        unit = case.get("split_for", case.get("unit"))
        data, rest = load_once(case | {"folds": None, "unit": unit}, loaded)
        data = _regrouped(data, case)
        examples = len(data.train.rows) + len(data.validation.rows)
        labels = {"label": case["name"], "loaded": data, "records": examples // len(data.train)}
        by_name[case["name"]] = labels | {"examples": examples, "tests": len(data.test.rows)} | case
        # A sweep has to load its folds by itself.
        given = case if "folds" in case else rest | {"data": data, "unit": case.get("unit")}
        given = given | _settings(case, data, examples)
        listed.append(
            {key: given[key] for key in ("name", *SETTINGS) if key in given.keys() - repeats}
        )
    return by_name, repeats | {"cases": listed}


def _options_of_load(case: Case, loaded: Loaded) -> Case:
    options: Case = {}
    is_database = Path(case["data"]).suffix.lower() in named.DATABASE_SUFFIXES
    if is_database and case.get("with_letters"):
        options["only_digits"] = False
    if "silos" in case and "partition" in case:
        options["clients"] = case["silos"]
    if "most_records" in case or (is_database and "most_writers" in case):
        train = load_once(options | {"data": case["data"], "val_fraction": 0}, loaded)[0].train
        if "most_records" in case:  # of a user: fewer, if examples would have to be repeated
            share = len(train.rows) // case["clients"]
            options["examples_per_client"] = min(case["most_records"], share)
        elif len(train) > case["most_writers"]:
            options["clients"] = case["most_writers"]
    return options


def _regrouped(data: FederatedData, case: Case) -> FederatedData:
    train, writers = data.train, data.test_by_client if "tests_own_writers" in case else None
    if writers and "clients" in case:  # `load` keeps the test images of those that it left out
        is_chosen = np.isin(writers.ids, [*train.ids, *data.validation.ids])
        rows = np.sort(writers.rows[np.repeat(is_chosen, writers.sizes)])
        test, note = dataclasses.replace(data.test, rows=rows).pooled(), {"test_writers": "chosen"}
        return dataclasses.replace(data, test=test, options=data.options | note)
    if "only_client" in case:
        groups = [[case["only_client"]]]
    elif "silos" in case and "partition" not in case:  # the data's own clients are dealt out whole
        groups = [[*range(first, len(train), case["silos"])] for first in range(case["silos"])]
    else:
        return data
    each = [np.concatenate([train.rows_of(client) for client in group]) for group in groups]
    offsets, ids = np.cumsum([0, *map(len, each)]), tuple(f"group{k}" for k in range(len(each)))
    train = dataclasses.replace(train, rows=np.concatenate(each), offsets=offsets, ids=ids)
    return dataclasses.replace(data, train=train, options=data.options | {"groups": len(groups)})


def _settings(case: Case, data: FederatedData, examples: int) -> Case:
    found: Case = {}
    clients, rounds = len(data.train), case.get("rounds", 1)
    if "least_cohort" in case:  # or one in `cohort_one_in` clients, but never more than there are
        share = clients // case.get("cohort_one_in", clients)
        found["cohort"] = min(max(share, case["least_cohort"]), clients)
    if "even_cycles" in case:  # or a few would take part once more, and set the noise for all
        turns = max(round(rounds * found["cohort"] / clients), 1)
        found["cohort"] = max(turns * clients // rounds, 1)
    if "cohort_of_flat_noise" in case:  # so that schedules differ in nothing else
        found["cohort"] = plan_for(
            data.train, {"epsilon": case["epsilon"], "rounds": rounds}
        ).cohort
    if "delta_times_records" in case:
        found["delta"] = case["delta_times_records"] / examples
    if "even_split" in case:  # one round costs that ε / rounds, at the whole δ
        one = found | {"unit": "example", "epsilon": case["even_split"] / rounds, "rounds": 1}
        work = {key: case.get(key) for key in ("batch_size", "local_epochs", "local_steps")}
        found["noise"] = plan_for(data.train, one, local_work=work).noise_multiplier
    if keep := case.get("low_pass"):
        if not data.is_image:
            raise UsageError(f"This study is for images, which {data.name} is not.")
        found["transform_update"] = functools.partial(low_pass, shape=data.shape, keep=keep)
    if "rate" in case:  # DP-SCAFFOLD's η₀. Below K = 50, σ falls so that a round keeps its noise
        steps = min(case.get("noise_as_for_steps", case["local_steps"]), _PAPERS_STEPS)
        sigma = case["sigma"] * math.sqrt(steps / _PAPERS_STEPS)
        found["noise"] = round(2 * sigma, 4)  # the paper adds 2Cσ to the sum
        found["client_lr"] = round(case["rate"] / (SAMPLING_RATE * case["local_steps"]), 6)
        found["cohort"] = round(SAMPLING_RATE * clients)
        found["batch_size"] = math.ceil(SAMPLING_RATE * (examples // clients))
    return found


def low_pass(update: list[np.ndarray], *, shape: tuple[int, ...], keep: int) -> list[np.ndarray]:
    """Keeps the lowest `keep` x `keep` frequencies of each first-layer unit's picture.

    Handwriting is smooth, so the fine detail in an update is nearly all noise. The filter is fixed
    and sees only noised gradients, so it costs no ε.
    """
    kernel, *rest = update
    identities = (np.eye(size, dtype=np.float32) for size in shape[:2])
    down, across = (fft.dct(each, norm="ortho", axis=0)[:keep] for each in identities)
    rows = down.T @ down @ kernel.reshape(shape[0], -1)
    smooth = across.T @ across @ rows.reshape(*shape[:2], -1)
    return [smooth.reshape(kernel.shape), *rest]
