"""The privacy statement: what a run guarantees, and what it leaves out."""

import functools
import importlib.metadata
import math
import re
from collections.abc import Sequence

import numpy as np

from tffdp.privacy import per_client
from tffdp.privacy.display import conditional_note, format_epsilon, span
from tffdp.privacy.mechanism import Mechanism
from tffdp.privacy.plan import Plan, noise_span

_KNOWN_SEED = (
    "**This run has a known seed.** Whoever knows it can remove the noise, and runs that share it "
    "share their noise and have no joint guarantee. Leave the seed out for a model that you "
    "release."
)
_ALWAYS_LEFT_OUT = (
    "Training metrics (`train_acc`, `train_loss`, `nonfinite_update`, any `nonprivate_` column): "
    "they come from the training data with no noise. They also hint at who was sampled, which "
    "weakens the guarantee of the models: keep them as secret as the data.",
    "`run.json` and a folder's automatic name: their digests identify the data exactly, and "
    "`run.json` lists the data's name, classes, columns and categories.",
    "The validation and test data, and the scores on them.",
    "Tuning: every other run on this data, even a discarded one, costs more ε.",
    "The checkpoint of an unfinished run: it holds the key to the noise.",
    "Floating point: the noise is pseudo-random, of finite precision and not cryptographic.",
)


def statement(
    plan: Plan,
    *,
    completed: int,
    charged: int,
    seeded: bool,
    is_finished: bool = True,
    caveats: Sequence[str] = (),
    conditions: Sequence[str] = (),
    filter_order: float | None = None,
) -> str:
    """The statement, as Markdown, of a run that did `completed` rounds and pays for `charged`."""
    epsilon = plan.epsilon(charged)
    if epsilon == math.inf:
        return (
            "# Privacy statement\n\n**This run is not private: ε = inf.** It adds no noise, or too "
            "little to account for. Its models may reveal the training data.\n"
        )
    mechanism = Mechanism(plan)
    described = mechanism.noise.describe(mechanism.sampler.describe(charged))
    noise = f"noise multiplier {noise_span(plan, charged)} ({plan.noise_name})"
    if filter_order is not None:
        noise = (
            "noise chosen round by round, as `metrics.csv` shows, under a Rényi filter of order "
            f"{filter_order:g} (Feldman and Zrnic 2021) whose whole budget counts as spent"
        )
    version = importlib.metadata.version("dp-accounting")
    accountant = f"{plan.accountant.upper()}, as in dp-accounting {version}"
    method = [
        f"Adjacency: {described.adjacency}.",
        f"Sampler: {described.sampler}.",
        f"Mechanism: {described.noise}, {charged:,} rounds, {noise}, clip {span(plan.clip)}.",
        f"Accountant: {described.accountant or accountant}.",
        f"Trust: {described.trust}.",
    ]
    # It can take seconds, so it waits for the end.
    if is_finished and not plan.ledger.is_replace_one:
        replaced = plan.replace_one_epsilon(charged) if filter_order is None else None
        method.insert(1, _replace_one(plan, replaced, "RDP" if described.accountant else "PLD"))

    paragraphs = [
        "# Privacy statement",
        f"The models of this run are differentially private with **ε = {format_epsilon(epsilon)}, "
        f"δ = {plan.delta:g}**. The unit of privacy is {described.protected}.",
    ]
    if conditions:
        paragraphs.append(conditional_paragraph(conditions))
    paragraphs.append(_bullets(method))
    if plan.per_client_noise:
        paragraphs.append(_table_of_clients(plan, charged))
    if completed < charged and filter_order is None:
        paragraphs.append(
            f"The run has done {completed:,} of {charged:,} rounds. A stop that may depend on the "
            "results is charged for all of them. Had this stop been fixed beforehand, ε would be "
            f"{format_epsilon(plan.epsilon(completed))}, the figure in `metrics.csv`."
        )
    if warning := delta_warning(plan):
        paragraphs.append(f"**Warning:** {warning}")
    left_out = [*described.not_covered, *caveats, *_ALWAYS_LEFT_OUT]
    if seeded:
        left_out.insert(0, _KNOWN_SEED)
    return "\n\n".join([*paragraphs, "## Not covered", _bullets(left_out)]) + "\n"


def conditional_paragraph(conditions: Sequence[str]) -> str:
    return (
        f"**{conditional_note(conditions)}** `model.keras` and `run.json` may reveal it. Declare "
        "a table's public bounds, categories and classes with `schema`, and none of those is read "
        "from the data."
    )


def delta_warning(plan: Plan) -> str | None:
    """Says so if δ is not well below one over the number of protected units."""
    units = int(plan.sizes.sum()) if plan.is_dp_sgd else plan.clients
    if not plan.noise_multiplier or plan.delta * units <= 0.1:
        return None
    counted = (
        f"{plan.unit}s, counted at each of their clients" if plan.overlaps else f"{plan.unit}s"
    )
    return (
        f"δ = {plan.delta:g} is not well below 1/{units:,}, one over the number of {counted}. "
        f"Publishing each {plan.unit} outright with probability δ would meet the same guarantee."
    )


def _replace_one(plan: Plan, epsilon: float | None, accountant: str) -> str:
    replaced = f"Replace-one: if that {plan.unit}'s data is replaced by any other instead"
    if epsilon is None:
        return f"{replaced}, the guarantee is weaker. It was not computed for this run."
    return f"{replaced}, ε = {format_epsilon(epsilon)} at the same δ, by {accountant}."


@functools.lru_cache(maxsize=16)  # the statement is written again at every checkpoint
def _table_of_clients(plan: Plan, rounds: int) -> str:
    noise, epsilons = np.array(plan.noise_multipliers[:rounds]), per_client.epsilons(plan, rounds)
    lines = [
        "Each client has its own noise and its own ε, at the same δ. The ε above is the largest.\n",
        f"| Client | {plan.unit.title()}s | Noise multiplier | ε |",
        "| --- | --- | --- | --- |",
    ]
    rows = zip(per_client.client_names(plan), plan.sizes, plan.factors, epsilons, strict=True)
    for client, size, factor, epsilon in rows:
        one_line = " ".join(client.split())
        name = re.sub(r"[^\w\s.,-]|_", lambda found: f"&#{ord(found[0])};", one_line)  # no markup
        lines.append(f"| {name} | {size:,} | {span(factor * noise)} | {format_epsilon(epsilon)} |")
    return "\n".join(lines)


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
