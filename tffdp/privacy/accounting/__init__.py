"""The accountants. Each has `epsilons(ledger, delta)` and `deltas(ledger, epsilon)`."""

from tffdp.privacy.accounting import pld, rdp

ACCOUNTANTS = {"rdp": rdp, "pld": pld}
