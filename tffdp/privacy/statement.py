"""The privacy statement: what a run guarantees, and what it leaves out."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tffdp.privacy import per_client
from tffdp.privacy.display import conditional_note, format_epsilon, span
from tffdp.privacy.plan import Plan
from tffdp.privacy.wording import WORDING, describe

_TEXT = WORDING["statement"]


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
    if plan.epsilon(charged) == math.inf:
        return _TEXT["not_private"]
    words: dict[str, Any] = dict(describe(plan, charged), completed=completed, order=filter_order)

    def text(name: str, epsilon: float = math.nan, **more: str) -> str:
        return _TEXT[name].format(**words, **more, epsilon=format_epsilon(epsilon))

    is_planned, replace_one = filter_order is None, ""
    if is_finished and not plan.ledger.is_replace_one:  # it can take seconds, so it comes last
        replaced = plan.replace_one_epsilon(charged) if is_planned else None
        replace_one = text("no_replace_one") if replaced is None else text("replace_one", replaced)
    amount = text("planned_noise" if is_planned else "filtered_noise")
    not_covered = [*words["not_covered"], *caveats, *_TEXT["never_covered"]]
    paragraphs = [
        text("guarantee", plan.epsilon(charged)),
        conditions and conditional_paragraph(conditions),
        text("method", replace_one=replace_one, amount=amount),
        plan.per_client_noise and _table_of_clients(plan, charged),
        is_planned and completed < charged and text("stopped", plan.epsilon(completed)),
        (warning := delta_warning(plan)) and f"**Warning:** {warning}",
        "## Not covered",
        "\n".join(f"- {each}" for each in [_TEXT["known_seed"]] * seeded + not_covered),
    ]
    return "\n\n".join(str(each) for each in paragraphs if each) + "\n"


def conditional_paragraph(conditions: Sequence[str]) -> str:
    return _TEXT["conditional"].format(note=conditional_note(conditions))


def delta_warning(plan: Plan) -> str | None:
    """Says so if δ is not well below one over the number of protected units."""
    units = int(plan.sizes.sum()) if plan.is_dp_sgd else plan.clients
    if not plan.noise_multiplier or plan.delta * units <= 0.1:
        return None
    return _TEXT["large_delta"].format(**describe(plan, plan.rounds), units=units)


@functools.lru_cache(maxsize=16)  # the statement is written again at every checkpoint
def _table_of_clients(plan: Plan, rounds: int) -> str:
    noise, epsilons = np.array(plan.noise_multipliers[:rounds]), per_client.epsilons(plan, rounds)
    lines = [_TEXT["table_of_clients"].format(units=f"{plan.unit.title()}s")]
    rows = zip(per_client.client_names(plan), plan.sizes, plan.factors, epsilons, strict=True)
    for client, size, factor, epsilon in rows:
        one_line = " ".join(client.split())
        name = re.sub(r"[^\w\s.,-]|_", lambda found: f"&#{ord(found[0])};", one_line)  # no markup
        lines.append(f"| {name} | {size:,} | {span(factor * noise)} | {format_epsilon(epsilon)} |")
    return "\n".join(lines)
