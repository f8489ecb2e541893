"""The accountants. Each has `epsilons(ledger, delta)` and `deltas(ledger, epsilon)`."""

import dataclasses

from tffdp.privacy.accounting import events, pld, rdp
from tffdp.privacy.accounting.ledger import Ledger

ACCOUNTANTS = {"rdp": rdp, "pld": pld}
_MOST_EPSILON_FOR_REPLACE_ONE = 100  # beyond it the figure means nothing, and is slow to compute


def replace_one_epsilon(ledger: Ledger, delta: float, epsilon: float) -> float | None:
    """ε if a unit's data is replaced by any other. `epsilon` is the ledger's own."""
    if ledger.is_replace_one:
        return epsilon
    if isinstance(sums := ledger.event, events.Skellam):  # both sensitivities double
        doubled = dataclasses.replace(ledger, event=sums._replace(l2=2 * sums.l2, l1=2 * sums.l1))
        return float(rdp.epsilons(doubled, delta, last_only=True)[0])
    if epsilon > _MOST_EPSILON_FOR_REPLACE_ONE:
        return None
    return pld.replace_one_epsilon(ledger, delta)
