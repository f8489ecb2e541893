"""`client.state` and `server.state` as a checkpoint holds them: arrays of numbers, by name.

They take this form after every round, so resuming changes nothing. Both ways make copies, so a
change in place cannot pass from one client to the next.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tffdp.errors import UsageError

Arrays = Mapping[str, np.ndarray]
ON_SERVER = "own_"  # sets the names in `server.state` apart from the optimizer's


def packed(state: object, prefix: str = "") -> dict[str, np.ndarray]:
    if not isinstance(state, Mapping):
        raise UsageError(f"A state must stay a dictionary, not {type(state).__name__}.")
    arrays = {}
    for name, value in state.items():
        if not (isinstance(name, str) and name.isidentifier()) or "__" in name:
            raise UsageError(f"A state's keys must be names such as 'residual', not {name!r}.")
        parts = {"": value}
        if isinstance(value, list | tuple):
            parts = {f"__{i}th": each for i, each in enumerate(value)} | {"__length": len(value)}
        if any(np.asarray(part).dtype.kind not in "biuf" for part in parts.values()):
            raise UsageError(f"The state {name!r} must be a number, an array or a list of arrays.")
        arrays |= {prefix + name + suffix: np.array(part) for suffix, part in parts.items()}
    return arrays


def unpacked(arrays: Arrays, prefix: str = "") -> dict[str, Any]:
    own = {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
    values: dict[str, Any] = {key: a.copy() if a.ndim else a.item() for key, a in own.items()}
    for name in [key.removesuffix("__length") for key in values if key.endswith("__length")]:
        values[name] = [values.pop(f"{name}__{i}th") for i in range(values.pop(f"{name}__length"))]
    return dict(sorted(values.items()))
