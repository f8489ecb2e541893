"""Recipes: bundles of defaults. Any setting that the user gives overrides them.

They read public quantities only. docs/recipes.md explains the formulas of `best`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tffdp.data.pool import CHARACTERS
from tffdp.errors import whole_number
from tffdp.privacy.calibration import DEFAULT_BATCH_SIZE, DEFAULT_MOST_UPDATES, DEFAULT_SEPARATION
from tffdp.privacy.mechanisms import mechanism_of, person

if TYPE_CHECKING:
    from tffdp.data import FederatedData
    from tffdp.privacy.plan import Plan
    from tffdp.training.settings import PlanOptions, Settings

    Defaults = tuple[PlanOptions, Settings]

FEATURE_NORM = 4.0  # of the model `edges`: enough that the bias takes little of the clip

_PASSES = 40  # how often a client, or at example level an example, is used
_MOST_ROUNDS = 200
_LARGE_CLIENT = 1000  # from this size on, sampling a client's examples costs little ε
_LEAST_CLIENTS_FOR_MOMENTS = 1000  # with a few hundred, noise takes away what they gain
_MOST_CLIENTS_FOR_PLD = 10  # at example level, where each client has an account of its own


class Recipe(NamedTuple):
    before_plan: Callable[[FederatedData, PlanOptions, Settings], Defaults]
    # For rates that follow from the noise.
    after_plan: Callable[[FederatedData, Plan, Settings], Settings]
    # Of clients, if a cohort is chosen with no sampling.
    most_updates: Callable[[FederatedData, Settings], int]


class _ModelTraits(NamedTuple):
    """What `best` has to know of a model."""

    noise_tolerance: float  # about how far all of a run's noise may move a weight
    longest_step: float  # the rate without noise
    most_updates: int  # of clients, in a run that is still quick
    passes: int = _PASSES
    is_linear: bool = True


_LINEAR_MODELS = {
    "linear": _ModelTraits(3.0, 200.0, 160_000),
    "edges": _ModelTraits(3.0 / FEATURE_NORM, 200.0 / FEATURE_NORM, 160_000),
    "edges-moments": _ModelTraits(4.0 / FEATURE_NORM, 200.0 / FEATURE_NORM, 160_000),
    "ngram": _ModelTraits(2.0, 2000.0, 24_000, passes=15),
}
_ANY_OTHER_MODEL = _ModelTraits(0.3, 6.0, 48_000, is_linear=False)
_REGRESSION_MOMENTUM = 0.9


def _thesis(data: FederatedData, options: PlanOptions, settings: Settings) -> Defaults:
    settings = settings.with_defaults(model="thesis" if data.is_image else "logistic")
    if options.unit != "client" or settings.traits.pools_clients:
        # The thesis covers neither. Here a round is a long stretch of SGD on much data.
        options = options.with_defaults(rounds=20)
        settings = settings.with_defaults(
            model="mlp" if data.is_image else "logistic",
            client_lr=0.05,
            eval_every=1,
            weighting="size",
            server_optimizer="sgd",
        )
    if options.unit != "client":
        settings = settings.with_defaults(batch_size=DEFAULT_BATCH_SIZE, client_lr=1.0)
    if data.task == "regression":
        stable = _rounded(0.5 / _curvature(data, settings))
        if "client_lr" not in settings.given and settings.client_lr > stable:
            settings = settings.with_defaults(client_lr=stable)
    if data.task == "next-token":  # as in TFF's benchmark
        settings = settings.with_defaults(model="lstm", batch_size=4, client_lr=1.0)
    return options, settings


def _best(data: FederatedData, options: PlanOptions, settings: Settings) -> Defaults:
    options, settings = _thesis(data, options, settings)
    settings = settings.with_defaults(
        model=_best_model(data),
        batch_size=512,
        eval_every=5,
        server_optimizer="momentum",
        server_momentum=0.7,
        server_decay=1.0,
    )
    if data.task == "next-token":
        settings = settings.with_defaults(model="ngram", batch_size=32)
    if data.task == "regression":
        settings = settings.with_defaults(server_momentum=_REGRESSION_MOMENTUM)
        if options.noise == 0 and options.clip is None and options.unit == "client":
            # Clipping would move the optimum away from that of least squares.
            options = dataclasses.replace(options, clip="none", given=options.given | {"clip"})
            settings = settings.with_defaults(weighting="size")
    traits = _traits(data, settings)
    one_step = None if "local_epochs" in settings.given else 1
    if options.unit != "client":
        settings = settings.with_defaults(local_steps=one_step)
        return _best_for_examples(data, traits, options, settings)
    if settings.traits.pools_clients:  # plain epochs, with nothing to clip or account for
        return options.with_defaults(rounds=_PASSES), settings
    if not traits.is_linear:
        # A deeper model gains from small local steps. The clip is short enough to cut most updates.
        options, settings = options.with_defaults(clip=0.02), settings.with_defaults(batch_size=6)
    else:
        options = options.with_defaults(clip=1.0)
        settings = settings.with_defaults(local_steps=one_step)
    return _best_for_clients(len(data.train), traits, options, settings), settings


def _best_model(data: FederatedData) -> str:
    if not data.is_image or data.preprocessing is not None:
        return "linear"
    has_both_letter_cases = data.classes == CHARACTERS and len(data.shape) == 2
    is_large = len(data.train) >= _LEAST_CLIENTS_FOR_MOMENTS
    return "edges-moments" if has_both_letter_cases and is_large else "edges"


def _best_for_clients(
    clients: int, traits: _ModelTraits, options: PlanOptions, settings: Settings
) -> PlanOptions:
    needs_rdp = options.sampler == "fixed" or settings.react or options.trust == "distributed"
    options = options.with_defaults(accountant="rdp" if needs_rdp else "pld")
    if options.trust != "central":  # calibration chooses the cohort, by the noise that it leaves
        return options.with_defaults(rounds=_PASSES)
    has_varying_cohort = options.cohort is not None and not np.isscalar(options.cohort)
    if options.noise_ratio is not None or has_varying_cohort:
        return options.with_defaults(rounds=_MOST_ROUNDS // 2)

    cohort = clients
    if traits.passes * clients > traits.most_updates:
        cohort = traits.most_updates // _MOST_ROUNDS
    if options.mechanism in ("tree", "toeplitz"):
        cohort = min(cohort, math.ceil(clients / DEFAULT_SEPARATION))
    options = options.with_defaults(cohort=cohort)
    return options.with_defaults(
        rounds=_rounds(traits, whole_number("cohort", options.cohort) / clients)
    )


def _best_for_examples(
    data: FederatedData, traits: _ModelTraits, options: PlanOptions, settings: Settings
) -> Defaults:
    """Or for persons, who then count as examples do."""
    sizes, overlaps = data.train.sizes, None
    if options.unit == "person":
        counts, overlaps = person.roster_of(data.train)
        sizes = np.array(counts)
    accounts = len(sizes) + len(overlaps or ())
    # The smallest client sets the noise for all. If it needs full batches, so do the others.
    smallest, largest = int(sizes.min()), int(sizes.max())
    batch_size = smallest * _PASSES // _MOST_ROUNDS if smallest >= _LARGE_CLIENT else largest
    settings = settings.with_defaults(batch_size=batch_size)
    in_epochs = "local_epochs" in settings.given
    options = options.with_defaults(
        rounds=_PASSES if in_epochs else _rounds(traits, settings.batch_size / smallest),
        accountant="pld" if accounts <= _MOST_CLIENTS_FOR_PLD else "rdp",
    )
    return options, settings


def _best_rates(data: FederatedData, plan: Plan, settings: Settings) -> Settings:
    traits = _traits(data, settings)
    rate = 1 / (1 / traits.longest_step + mechanism_of(plan).total_noise() / traits.noise_tolerance)
    clip = 1.0 if isinstance(plan.clip, str) else float(np.mean(np.array(plan.clip)))
    is_one_gradient = settings.local_steps == 1 and settings.algorithm == "fedavg"
    if plan.unit != "client":
        client_lr, server_lr = rate / clip, 1.0
    elif data.task == "regression" and traits.is_linear and settings.local_steps == 1:
        client_lr, server_lr = 1.0, rate  # an update is the gradient itself, cut if it is long
    elif plan.clip == "none":
        client_lr, server_lr = rate / 10, 1.0
    elif plan.clip != "adaptive" and is_one_gradient:
        client_lr, server_lr = 100 * clip, rate / clip  # nearly every update is cut to the clip
    else:
        client_lr, server_lr = traits.longest_step / 50, rate / clip
    settings = settings.with_defaults(client_lr=_rounded(client_lr))
    if settings.server_optimizer == "adam":
        return settings
    return settings.with_defaults(server_lr=_rounded(server_lr * (1 - settings.server_momentum)))


def _rounded(rate: float) -> float:
    """So that the same run has the same settings on every machine."""
    return float(f"{rate:.3g}")


def _rounds(traits: _ModelTraits, share_in_a_round: float) -> int:
    return min(round(traits.passes / min(share_in_a_round, 1)), _MOST_ROUNDS)


def _traits(data: FederatedData, settings: Settings) -> _ModelTraits:
    name = settings.model if isinstance(settings.model, str) else ""
    traits = _LINEAR_MODELS.get(name, _ANY_OTHER_MODEL)
    if data.task != "regression":
        return traits
    # Unlike cross-entropy, squared error grows without bound, so too long a step diverges.
    longest_step = 1 / (_curvature(data, settings) * (1 - settings.server_momentum))
    return traits._replace(noise_tolerance=0.15, longest_step=longest_step, passes=100)


def _curvature(data: FederatedData, settings: Settings) -> float:
    """An input's usual squared norm, with the bias. The loss curves at most twice as much."""
    if settings.model in ("edges", "edges-moments"):
        return FEATURE_NORM**2 + 1
    components = data.preprocessing.components if data.preprocessing else None
    return (math.prod(data.shape) if components is None else components.shape[1]) + 1


RECIPES = {
    "thesis": Recipe(
        _thesis, lambda data, plan, settings: settings, lambda *_: DEFAULT_MOST_UPDATES
    ),
    "best": Recipe(_best, _best_rates, lambda data, settings: _traits(data, settings).most_updates),
}
