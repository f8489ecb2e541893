"""The plan: who is sampled, how updates are clipped and how much noise each round gets."""

from __future__ import annotations

import copy
import dataclasses
import functools
import html
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tffdp.declarations import Check, Declared, choice, positive, setting, switch, whole
from tffdp.errors import UsageError, one_of, real_number, whole_number
from tffdp.privacy import accounting, per_client, schedules
from tffdp.privacy.accounting import ACCOUNTANTS
from tffdp.privacy.accounting.ledger import Ledger
from tffdp.privacy.accounting.search import LEAST_NOISE, MOST_NOISE
from tffdp.privacy.clipping import CLIP_RANGE, INITIAL_CLIP
from tffdp.privacy.display import conditional_note, format_epsilon, span
from tffdp.privacy.mechanism import MECHANISMS, TRUSTS, Mechanism, noise_type
from tffdp.privacy.noise.base import Noise
from tffdp.privacy.samplers import SAMPLERS, InSilos, Sampler

MOST_ROUNDS = 100_000

ByRound = Sequence[float] | Callable[[int, int], float]


def _number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyOptions(Declared):
    """The settings that `Plan`, `calibrate` and `train` all take."""

    unit: str = setting(
        "What is protected: a whole client, one example, or a person with all their rows "
        "(default client).",
        choice(("client", "example", "person")),
        default="client",
        common=True,
    )
    trust: str = setting(
        "Who adds the noise at client level: the server (central), every client a share under a "
        "secure sum (distributed), or every client all of its own (local). Default central.",
        choice(TRUSTS),
        default="central",
    )
    bits: int | None = setting(
        "For each weight in the secure sum, under distributed trust (default 16).",
        whole(least=4, most=32),
    )
    min_survivors: int | None = setting(
        "The fewest clients whose sum is released, under distributed trust (default: the cohort, "
        "or as many as client_dropout leaves in 99 rounds of 100).",
        whole(),
    )
    dimension: int | None = setting(
        "The most weights whose rounding ε counts, under distributed trust (default: the "
        "model's, or 262,144 for a plan alone).",
        whole(most=2**31),
    )
    per_client_noise: bool = setting(
        "Give each client the least noise that its own ledger allows, at example or person level.",
        switch,
        default=False,
    )
    delta: float = setting("The guarantee's δ (default 1e-5).", positive(below=1), default=1e-5)
    accountant: str = setting(
        "rdp, or the tighter and slower pld (default rdp).", choice(ACCOUNTANTS), default="rdp"
    )
    schedule: str | ByRound = setting(
        "Each round's factor on the noise: NAME or NAME:LOW,HIGH, where NAME is one of "
        f"{', '.join(schedules.SCHEDULES)} (default flat).",
        default="flat",
        parse=str,
    )
    mechanism: str = setting(
        f"The kind of noise and clipping: {', '.join(MECHANISMS)} (default independent). tree and "
        "toeplitz are DP-FTRL.",
        choice(MECHANISMS),
        default="independent",
    )
    bands: int | None = setting(
        "How many rounds' noise toeplitz links (default: the rounds between a client's "
        "participations).",
        whole(most=5000),
    )
    sampler: str | None = setting(
        "poisson, fixed for cohorts of an exact size, or cyclic for a fixed order, whose ε is that "
        "of no sampling (default poisson; cyclic for DP-FTRL or an untrusted server; fixed at "
        "example and person level).",
        choice(SAMPLERS),
    )
    clip: float | str | ByRound | None = setting(
        "The clip norm, adaptive, or none (default adaptive; 0.1 with an untrusted server; 1 at "
        "example and person level).",
        parse=_number_or_name,
    )
    count_noise: float | None = setting(
        "The standard deviation of the noise on adaptive clipping's count.", positive(zero=True)
    )
    participation_seed: int = setting(
        "Fixes who takes part when, at example level and in tffdp.cohorts under the cyclic "
        "sampler. It is no secret (default 0).",
        whole(least=0),
        default=0,
    )

    @property
    def is_dp_sgd(self) -> bool:
        """Whether clients clip and noise each of their steps, to protect units within them."""
        return self.unit != "client"

    @property
    def is_by_person(self) -> bool:
        """Whether DP-SGD samples and clips whole persons. A client's size then counts those."""
        return self.unit == "person"

    @property
    def noise_type(self) -> type[Noise]:
        return noise_type(self)

    @property
    def sampler_type(self) -> type[Sampler]:
        if self.is_dp_sgd:
            return InSilos
        return SAMPLERS[self.sampler or self.noise_type.default_sampler]

    @property
    def allows_pld(self) -> bool:
        return self.noise_type.allows_pld and self.sampler_type.allows_pld


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Plan(PrivacyOptions):
    """Everything that ε depends on. Training and accounting both read this one object.

    `cohort`, `schedule` and `clip` may also be a list with a value for each round, or a function
    of (round, rounds) with rounds counted from 0. A function is evaluated once, here.
    `help(tffdp.calibrate)` explains the fields that are not listed below.

    Attributes:
        clients: The number of training clients.
        cohort: How many take part in a round (on average, under Poisson sampling).
        noise_multiplier: z, the noise's standard deviation over the clip norm. 0 is not private.
        rounds: The plan's length.
        client_sizes: Each client's number of examples, or of persons. This and the rest are for
            example and person level.
        batch_size: The expected size of a Poisson batch.
        local_steps: Each client's steps in a round: one number, or one for each client.
        overlaps: At person level, each set of clients, by number, that have a person in common.
        noise_factors: Under `per_client_noise`, each client's factor on the noise multiplier. By
            default they bring every client's ε up to the largest.
        client_ids: Under `per_client_noise`, the names by which the statement lists the clients.
    """

    clients: int
    cohort: Any
    noise_multiplier: float
    rounds: int
    client_sizes: Any = None
    batch_size: int | None = None
    local_steps: Any = None
    overlaps: Any = None
    noise_factors: Any = None
    client_ids: Any = None

    def __post_init__(self) -> None:
        self._check("clients", whole(most=10**10))
        self._check("rounds", whole(most=MOST_ROUNDS))
        self._check("noise_multiplier", positive(zero=True, below=MOST_NOISE))
        super().__post_init__()
        self._check_each("cohort", whole(most=self.clients), self.rounds)
        if isinstance(self.schedule, str):
            self._set("schedule", schedules.parse(self.schedule)[0])
        else:
            self._check_each("schedule", positive(below=MOST_NOISE), self.rounds)
        self._check_that_fields_apply()

        self._set("sampler", self.sampler or self.noise_type.default_sampler)
        self._check_clip()
        self._check_clients()
        mechanism = Mechanism(self)
        mechanism.noise.check()
        mechanism.sampler.check()
        if self.accountant == "pld" and not self.allows_pld:
            raise UsageError(
                "The pld accountant does not cover fixed-size cohorts, or the Skellam noise of "
                "trust distributed. Use rdp."
            )
        if grid := mechanism.noise.grid:
            self._set("bits", grid.bits)
            self._set("dimension", grid.dimension)
        if self.per_client_noise and self.noise_factors is None:
            self._set("noise_factors", tuple(per_client.equalising_factors(self)))

    def epsilon(self, rounds: int | None = None) -> float:
        """ε at `delta` for the whole plan, or for a stop after `rounds` fixed beforehand."""
        if rounds is None or rounds == self.rounds:
            return self._final_epsilon
        rounds = whole_number("rounds", rounds, least=0, most=self.rounds)
        return self.epsilons[rounds - 1] if rounds else 0.0

    @functools.cached_property
    def epsilons(self) -> tuple[float, ...]:
        """ε after each round."""
        if not self._is_private:
            return (math.inf,) * self.rounds
        curve = self._worst(lambda part: ACCOUNTANTS[self.accountant].epsilons(part, self.delta))
        return (*np.minimum(curve[:-1], self._final_epsilon).tolist(), self._final_epsilon)

    def deltas(self, epsilon: float) -> tuple[float, ...]:
        """δ after each round, at a fixed ε."""
        epsilon = real_number("epsilon", epsilon, zero=True)
        if not self._is_private:
            return (1.0,) * self.rounds
        deltas = self._worst(lambda part: ACCOUNTANTS[self.accountant].deltas(part, epsilon))
        return tuple(deltas.tolist())

    def rounds_within(self, epsilon: float) -> int:
        """How many rounds can run without passing `epsilon`."""
        epsilon = real_number("epsilon", epsilon)
        for done, after_next in enumerate(self.epsilons):
            if not after_next <= epsilon:
                return done
        return self.rounds

    def replace_one_epsilon(self, rounds: int | None = None) -> float | None:
        """ε if a unit's data is replaced by any other, or None if that would take too long.

        `epsilon` is for a unit that adds nothing instead, unless the statement says otherwise.
        """
        return _replace_one_epsilon(self, self.rounds if rounds is None else rounds)

    def total_noise(self) -> float:
        """The standard deviation, in clips, of the noise in the sum of all the mean updates."""
        return self.noise_type(self).total()

    def clip_in(self, round_: int) -> float:
        """The round's clip norm. Under adaptive clipping, only the first round's is planned."""
        if isinstance(self.clip, tuple):
            return self.clip[min(round_, self.rounds - 1)]
        if isinstance(self.clip, float):
            return self.clip
        return INITIAL_CLIP if self.clip == "adaptive" else math.inf

    @functools.cached_property
    def noise_multipliers(self) -> tuple[float, ...]:
        """Each round's z: what is added, and what is charged. By client, it is the largest."""
        factors: Any = self.schedule
        if isinstance(factors, str):
            factor = schedules.parse(factors)[1]
            factors = [factor(t, self.rounds) for t in range(self.rounds)]
        return tuple((self.noise_multiplier * np.broadcast_to(factors, self.rounds)).tolist())

    @functools.cached_property
    def cohort_sizes(self) -> tuple[int, ...]:
        """Each round's (expected) cohort."""
        return tuple(np.broadcast_to(self.cohort, self.rounds).tolist())

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """Under DP-SGD, each client's number of examples or persons."""
        return np.broadcast_to(self.client_sizes, self.clients)

    @functools.cached_property
    def factors(self) -> np.ndarray:
        """Each client's factor on the noise multiplier: 1, unless there is `per_client_noise`."""
        return np.broadcast_to(self.noise_factors or 1.0, self.clients)

    @functools.cached_property
    def ledger(self) -> Ledger:
        """What the mechanism releases, in the form that the accountants read."""
        return self.noise_type(self).ledger(self.sampler_type(self).ledger())

    @property
    def protects_clients(self) -> bool:
        """Whether it promises client-level privacy, so that all that a client holds is secret."""
        return not self.is_dp_sgd and self.noise_multiplier > 0

    @property
    def noise_name(self) -> str:
        """The kind of noise, and any clipping but the usual, in a few words."""
        name = self.noise_type(self).name
        return f"{name}, {self.mechanism} clipping" if MECHANISMS[self.mechanism].grouping else name

    @property
    def schedule_name(self) -> str:
        return self.schedule if isinstance(self.schedule, str) else "custom"

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        try:
            return cls(**json.loads(text))
        except (TypeError, json.JSONDecodeError) as error:
            raise UsageError(f"This is not a plan's JSON: {error}") from None

    def __repr__(self) -> str:
        return "\n".join(f"{name:<17}{value}" for name, value in self._summary().items())

    def _repr_html_(self) -> str:
        rows = (
            f"<tr><th>{name}</th><td style='text-align:left'>{html.escape(value)}</td></tr>"
            for name, value in self._summary().items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _summary(self) -> dict[str, str]:
        summary = {
            "guarantee": f"ε = {format_epsilon(self.epsilon())}, δ = {self.delta:g} "
            f"({self.unit} level, {self.accountant})",
            "rounds": f"{self.rounds:,}",
            "cohort": f"{span(self.cohort)} of {self.clients:,} clients ({self.sampler})",
            "noise multiplier": f"{noise_span(self, self.rounds)} ({self.noise_name})",
            "clip": span(self.clip),
        }
        if self._is_private and (conditions := vars(self).get("_conditions")):
            summary["note"] = conditional_note(conditions)
        return summary

    @property
    def _is_private(self) -> bool:
        return min(self.noise_multipliers) * np.min(self.noise_factors or 1) >= LEAST_NOISE

    @functools.cached_property
    def _final_epsilon(self) -> float:
        if not self._is_private:
            return math.inf
        epsilons = ACCOUNTANTS[self.accountant].epsilons
        return float(self._worst(lambda part: epsilons(part, self.delta, last_only=True))[0])

    def _worst(self, account: Callable[[Ledger], np.ndarray]) -> np.ndarray:
        return np.max([account(part) for part in self.ledger.by_noise()], axis=0)

    def _check_that_fields_apply(self) -> None:
        noise = self.noise_type
        owners = (
            (["bands"], "mechanism toeplitz", noise.has_bands),
            (["bits", "min_survivors", "dimension"], "trust distributed", noise.counts_weights),
            (["per_client_noise"], "unit example or person", self.is_dp_sgd),
            (["noise_factors", "client_ids"], "per_client_noise", self.per_client_noise),
            (["overlaps"], "unit person", self.is_by_person),
        )
        for names, owner, applies in owners:
            for name in names:
                value = getattr(self, name)
                if not applies and value is not None and value is not False:
                    raise UsageError(f"{name} is for {owner} only.")

    def _check_clip(self) -> None:
        if self.clip is None:
            self._set("clip", self.noise_type.default_clip)
        if isinstance(self.clip, str):
            self._set("clip", one_of("clip", self.clip, ("adaptive", "none")))
        else:
            self._check_each("clip", _clip_norm, self.rounds)
        if self.clip == "none" and self.noise_multiplier:
            raise UsageError("Noise without clipping guarantees nothing: clip none needs noise 0.")
        if self.count_noise is None:
            return
        if self.clip != "adaptive":
            raise UsageError("count_noise is for adaptive clipping only.")
        largest = max(self.noise_multipliers)
        if largest and largest >= 2 * self.count_noise:
            raise UsageError(
                f"count_noise {self.count_noise:g} leaves no budget for the updates at noise "
                f"multiplier {largest:g}. It must exceed {largest / 2:g}; or leave it out."
            )

    def _check_clients(self) -> None:
        """The fields that describe each client's DP-SGD."""
        for name in ("client_sizes", "batch_size", "local_steps"):
            if (getattr(self, name) is None) == self.is_dp_sgd:
                raise UsageError(
                    f"{name} belongs in every example-level or person-level plan, and in no other."
                )
        if not self.is_dp_sgd:
            return
        self._check("batch_size", whole())
        self._check_each("client_sizes", whole(), self.clients)
        self._check_each("local_steps", whole(most=10**7), self.clients)
        if self.noise_factors is not None:
            self._check_each("noise_factors", _noise_factor, self.clients)
        if self.client_ids is not None:
            self._set("client_ids", list(self.client_ids))
            self._check_each("client_ids", lambda name, value: str(value), self.clients)
        if self.overlaps is not None:
            self._set("overlaps", _sets_of_clients(self.overlaps, self.clients))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check(self, name: str, check: Check) -> None:
        self._set(name, check(name, getattr(self, name)))

    def _check_each(self, name: str, check: Check, count: int) -> None:
        """Checks one value, or freezes a function or a list into a tuple of `count` values."""
        values = getattr(self, name)
        if callable(values):
            values = [values(index, count) for index in range(count)]
        if isinstance(values, str) or not isinstance(values, Iterable):
            self._check(name, check)
            return
        values = tuple(check(f"{name}[{i}]", value) for i, value in enumerate(values))
        if len(values) != count:
            raise UsageError(f"{name} has {len(values):,} values where {count:,} are needed.")
        self._set(name, values)


def shown_as_conditional(plan: Plan, conditions: Sequence[str]) -> Plan:
    """An equal plan that says, when it is printed, on what its data makes ε conditional."""
    marked = copy.copy(plan)
    vars(marked)["_conditions"] = conditions
    return marked


def noise_span(plan: Plan, rounds: int) -> str:
    """The range of the noise multipliers of the first rounds, over all clients."""
    noise, factors = plan.noise_multipliers[:rounds], plan.noise_factors or 1
    return span([min(noise) * np.min(factors), max(noise) * np.max(factors)])


def protects_clients(plan: Plan) -> bool:
    """Whether the plan promises client-level privacy, so that all that a client holds is secret."""
    return plan.protects_clients


@functools.lru_cache(maxsize=256)  # a sweep asks for the same plan in cell after cell
def _replace_one_epsilon(plan: Plan, rounds: int) -> float | None:
    if (epsilon := plan.epsilon(rounds)) == math.inf or not rounds:
        return epsilon
    return accounting.replace_one_epsilon(plan.ledger.part(slice(rounds)), plan.delta, epsilon)


def _clip_norm(name: str, value: object) -> float:
    least, most = CLIP_RANGE
    norm = real_number(name, value, below=most)
    if norm < least:
        raise UsageError(f"{name} must be at least {least:g}, not {norm:g}.")
    return norm


def _noise_factor(name: str, value: object) -> float:
    if (factor := real_number(name, value)) > 1:
        raise UsageError(f"{name} must be 1 at most, not {factor:g}.")
    return factor


def _sets_of_clients(overlaps: Any, clients: int) -> tuple[tuple[int, ...], ...] | None:
    number = functools.partial(whole_number, "A client in overlaps", least=0, most=clients - 1)
    try:
        sets = {tuple(sorted(set(map(number, each)))) for each in overlaps}
    except TypeError:
        raise UsageError(f"overlaps must be like [(0, 1), (1, 2)], not {overlaps!r}.") from None
    return tuple(sorted(each for each in sets if len(each) > 1)) or None
