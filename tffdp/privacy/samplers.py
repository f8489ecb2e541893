"""Who takes part in a round, which rows are in a batch, and what that is charged."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.random import Generator

from tffdp import seeds
from tffdp.errors import UsageError
from tffdp.privacy.accounting import events
from tffdp.privacy.accounting.ledger import Ledger

if TYPE_CHECKING:
    from tffdp.privacy.plan import Plan

_MOST_LEDGER_ENTRIES = 20_000_000


def cohorts(plan: "Plan", *, seed: int | None = None) -> Iterator[np.ndarray]:
    """Yields each round's client numbers. The plan's ε holds only with these cohorts.

    A cohort may be empty: run that round all the same. Keep the cohorts and their sizes secret.
    """
    key, sampler = seeds.key_from(seed), sampler_of(plan)
    if sampler.has_fixed_order:  # a loop that resumed with another order would add participations
        key = plan.participation_seed
    return (sampler.cohort(key, t) for t in range(plan.rounds))


def sampler_of(plan: "Plan") -> "Sampler":
    return plan.sampler_type(plan)


@dataclasses.dataclass
class Sampler(abc.ABC):
    """The same object draws the samples and says what credit they earn."""

    plan: "Plan"

    wording: ClassVar[str]  # its section of wording.toml
    is_secret = False  # ε takes credit for nobody's knowing who took part
    has_fixed_order = False
    allows_pld = True
    covers_client_state = True  # the ledger holds if a client keeps a state between rounds

    @abc.abstractmethod
    def cohort(self, key: int, round_: int) -> np.ndarray:
        """The clients of one round, in rising order. An empty draw stays empty."""

    @abc.abstractmethod
    def ledger(self) -> Ledger:
        """What it is charged with independent Gaussian noise."""

    def check(self) -> None:  # noqa: B027
        """Refuses a plan that the ledger would not cover."""

    def batches(
        self, rows: np.ndarray, steps: int, size: int, random: Generator, persons: Any = None
    ) -> Iterator[np.ndarray]:
        """Of a client's rows, those of each step. At person level, `persons` says whose each is."""
        return shuffled_batches(rows, steps, size, random)


class Poisson(Sampler):
    wording = "poisson"
    is_secret = True

    def cohort(self, key: int, round_: int) -> np.ndarray:
        random = seeds.generator(key, seeds.Stream.COHORT, round_)
        return poisson_sample(random, self.plan.clients, self.plan.cohort_sizes[round_])

    def ledger(self) -> Ledger:
        rates = np.array([self.plan.cohort_sizes]) / self.plan.clients
        noise = np.array(self.plan.noise_multipliers)
        return Ledger(events.PoissonSampled(), rates, np.ones(rates.shape, int), noise)


class Fixed(Poisson):
    wording = "fixed"
    allows_pld = False
    covers_client_state = False

    def cohort(self, key: int, round_: int) -> np.ndarray:
        random = seeds.generator(key, seeds.Stream.COHORT, round_)
        return _sample_of_size(random, self.plan.clients, self.plan.cohort_sizes[round_])

    def ledger(self) -> Ledger:
        """Replacing a client moves the sum by up to twice the clip, which halves the multiplier."""
        like, event = super().ledger(), events.SampledWithoutReplacement(self.plan.clients)
        return Ledger(event, like.rates, like.steps, like.noise / 2, is_replace_one=True)


class Cyclic(Sampler):
    """The clients stand in a ring, and each round takes the next few."""

    wording = "cyclic"
    has_fixed_order = True

    def cohort(self, key: int, round_: int) -> np.ndarray:
        places = seeds.generator(key, seeds.Stream.COHORT).permutation(self.plan.clients)
        return np.flatnonzero(is_due(places, self.plan.clients, self.plan.cohort_sizes[0], round_))

    def ledger(self) -> Ledger:
        """Each participation adds 1 to the squared sensitivity. Sampling earns no credit."""
        squares = np.array([most_turns(self.plan, t + 1) for t in range(self.plan.rounds)], float)
        return Ledger.of_one_gaussian(squares, np.array(self.plan.noise_multipliers))

    def check(self) -> None:
        if self.plan.schedule != "flat" or len(set(self.plan.cohort_sizes)) > 1:
            raise UsageError(
                "The cyclic sampler, which correlated noise and an untrusted server need, is "
                "accounted only for the flat schedule and a constant cohort."
            )


class InSilos(Sampler):
    """For DP-SGD: public cohorts of a fixed size, and Poisson batches within each client.

    At person level a batch is a sample of persons, with all their rows (Charles et al. 2024,
    "Fine-Tuning Large Language Models with User-Level Differential Privacy"). Nothing but a
    person's mean gradient may read how many rows they have, so sizes then count persons.
    """

    wording = "in_silos"

    def cohort(self, key: int, round_: int) -> np.ndarray:
        """It is known before training, so that each client's steps are accounted exactly."""
        random = seeds.generator(self.plan.participation_seed, seeds.Stream.PARTICIPATION, round_)
        return _sample_of_size(random, self.plan.clients, self.plan.cohort_sizes[round_])

    def batches(
        self, rows: np.ndarray, steps: int, size: int, random: Generator, persons: Any = None
    ) -> Iterator[np.ndarray]:
        if not self.plan.is_by_person:
            return (rows[poisson_sample(random, len(rows), size)] for _ in range(steps))
        assert persons is not None
        distinct, places = np.unique(persons, return_inverse=True)
        samples = (poisson_sample(random, len(distinct), size) for _ in range(steps))
        return (rows[np.isin(places, sample)] for sample in samples)

    def ledger(self) -> Ledger:
        """An account for each client, with the steps that it really takes. Equal ones merge."""
        plan = self.plan
        local_steps = np.broadcast_to(plan.local_steps, plan.clients)
        steps = np.zeros((plan.clients, plan.rounds), int)
        for t, cohort in enumerate(cohorts(plan)):
            steps[cohort, t] = local_steps[cohort]
        _, levels = np.unique(plan.factors, return_inverse=True)
        traits = np.column_stack([plan.sizes, levels, steps])
        _, kept, account_of = np.unique(traits, return_index=True, return_inverse=True, axis=0)
        joint = {tuple(sorted(account_of[list(each)].tolist())) for each in plan.overlaps or ()}
        return Ledger(
            event=events.PoissonSampled(),
            rates=np.repeat((plan.batch_sizes / plan.sizes)[kept, None], plan.rounds, axis=1),
            steps=steps[kept],
            noise=np.array(plan.noise_multipliers),
            account_of=account_of,
            noise_factors=plan.factors[kept] if plan.per_client_noise else None,
            joint=tuple(sorted(joint)),
        )

    def check(self) -> None:
        plan = self.plan
        if (plan.clients + len(plan.overlaps or ())) * plan.rounds > _MOST_LEDGER_ENTRIES:
            raise UsageError(f"clients times rounds may be {_MOST_LEDGER_ENTRIES:,} at most.")
        if plan.per_client_noise and plan.overlaps:
            raise UsageError(
                "per_client_noise does not cover a person who is with several clients, as one is "
                f"with the clients numbered {plan.overlaps[0]}. Leave per_client_noise out."
            )


SAMPLERS: dict[str, type[Sampler]] = {"poisson": Poisson, "fixed": Fixed, "cyclic": Cyclic}


def poisson_sample(random: Generator, population: int, expected: int) -> np.ndarray:
    """Takes each member independently: a binomial count of them, chosen uniformly.

    Unlike a coin for each member, this takes time by the sample and not by the population.
    """
    size = random.binomial(population, min(expected / population, 1))
    return _sample_of_size(random, population, size)


def most_turns(plan: "Plan", rounds: int) -> int:
    """How often the cyclic sampler can take one client in so many rounds."""
    return math.ceil(rounds * plan.cohort_sizes[0] / plan.clients)


def is_due(places: np.ndarray, clients: int, cohort: int, rounds: np.ndarray | int) -> np.ndarray:
    """Whether these places in the cyclic order take part. Each round takes the next `cohort`."""
    return (places - rounds * cohort) % clients < cohort


def shuffled_batches(
    rows: np.ndarray, steps: int, batch_size: int, random: Generator
) -> Iterator[np.ndarray]:
    """Batches of `rows`, shuffled anew in each epoch. An epoch's last batch may be short."""
    while steps > 0 and len(rows):
        order = random.permutation(rows)
        for start in range(0, len(rows), batch_size)[:steps]:
            steps -= 1
            yield order[start : start + batch_size]


def _sample_of_size(random: Generator, population: int, size: int) -> np.ndarray:
    return np.sort(random.choice(population, size, replace=False))
