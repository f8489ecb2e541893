"""What an algorithm is: two functions over explicit state. The mechanism acts between them."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tffdp.algorithms.client import Client
    from tffdp.algorithms.round import Job
    from tffdp.algorithms.settings import RoundSettings
    from tffdp.models.layout import Layout
    from tffdp.privacy.plan import Plan

Arrays = Mapping[str, np.ndarray]
_NONE: Arrays = types.MappingProxyType({})


class ClientUpdate(NamedTuple):
    delta: np.ndarray  # the local weights less the global ones
    state: Arrays = _NONE  # goes back to this client alone, when it next takes part
    unclipped: Arrays = _NONE  # summed for the server as it is, which client-level privacy refuses


class Server(NamedTuple):
    """The server before its update. It holds nothing that came from a client without noise."""

    round: int
    weights: np.ndarray
    state: Arrays
    plan: Plan
    settings: RoundSettings
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """
    Attributes:
        client_update: From a client and the global weights to its update. `client.state` is what
            it last returned as its state, and at first is empty. All that it is given is read-only.
        server_update: From the server, the noised mean update and the sum of the clients'
            `unclipped` arrays, to the next weights and the next state.
        keeps_client_state: Whether `client_update` returns a state.
        sends_unclipped: Whether it returns `unclipped` arrays.
        own_settings: The settings that only this algorithm reads. Others refuse them.
        defaults: Its own defaults for any settings.
        check: Refuses settings that it cannot honour, before training starts.
        update_scales: A factor on each of a cohort's updates, applied before clipping. Under
            client-level privacy a client's factor must not depend on the others.
        warm_up_rounds: How many of the first rounds leave the weights as they are.
        pools_clients: Whether all the training data goes to a single client.
    """

    client_update: Callable[[Client, np.ndarray], ClientUpdate]
    server_update: Callable[[Server, np.ndarray, Arrays], tuple[np.ndarray, Arrays]]
    keeps_client_state: bool = False
    sends_unclipped: bool = False
    own_settings: tuple[str, ...] = ()
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    check: Callable[[Plan, RoundSettings], None] | None = None
    update_scales: Callable[[Job, np.ndarray], np.ndarray] | None = None
    warm_up_rounds: Callable[[Plan], int] = lambda plan: 0
    pools_clients: bool = False
