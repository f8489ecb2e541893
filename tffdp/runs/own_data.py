"""Finding a run's data again. A folder never holds it."""

from tffdp.data import FederatedData, is_named, load
from tffdp.errors import UsageError
from tffdp.runs.run import Run


def data_of(run: Run, source: object = None, test: object = None) -> FederatedData:
    """The very data that `run` was trained on. Clients that it pooled are still apart."""
    data = loaded_like(run, source, test=test)
    seen = data.pooled() if run.record["data_options"].get("pooled") else data
    if seen.fingerprint != run.record["data_fingerprint"]:
        raise UsageError(
            f"{data.name} is not the data that {run.path} was trained on: the examples or their "
            f"split differ. Give the original {run.record['data']}, as it was before tffdp.load."
        )
    return data


def loaded_like(run: Run, source: object, **changes: object) -> FederatedData:
    """Loads `source`, or else the run's named data, with the run's options and these changes."""
    if isinstance(source, FederatedData):
        return source
    name, options = run.record["data"], dict(run.record["data_options"])
    if source is None and not is_named(name):
        raise UsageError(f"{run.path} does not hold its data, {name}. Give it with --data (data=).")
    if "test" in options and changes.get("test") is None and "test_fraction" not in changes:
        raise UsageError(
            f"{run.path} does not hold its test set, {options['test']}. Give it with --test, or "
            "give what tffdp.load(..., test=) returns as the data."
        )
    options.pop("pooled", None)
    return load(name if source is None else source, **options | changes)
