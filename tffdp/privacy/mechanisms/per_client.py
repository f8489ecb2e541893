from tffdp.privacy.per_client import Budget, checked_budget, parse_budget  # noqa: F401
