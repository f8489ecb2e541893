"""`tffdp.Algorithm`, which users subclass, and how the core runs one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tffdp.algorithms import fedavg, interface
from tffdp.errors import UsageError

if TYPE_CHECKING:
    from tffdp.algorithms import client as core

Weights = list[np.ndarray]  # one array for each trainable variable
State = dict[str, Any]  # numbers, arrays and lists of arrays, by name

MOST_STATE_BYTES = 4 * 2**30  # of all clients together
_CLIENTS_OPTIMIZER = {"client_lr", "client_momentum", "weight_decay"}
_SERVERS_OPTIMIZER = {"server_optimizer", "server_lr", "server_momentum", "server_decay"}


class Algorithm:
    """An algorithm of your own: subclass it, and give an instance as `train(algorithm=)`.

    Both steps are FedAvg's until you override them. Between them the kit clips each update and
    noises their mean. So ε holds as long as a client's step shares nothing but the update that it
    returns: keep what a client remembers in `client.state`, never in `self` or a global.
    """

    def client_update(self, client: Client) -> Weights:
        """The change that this client asks for, with the shapes of `client.weights`."""
        return client.train(client.weights)

    def server_update(self, server: Server, mean: Weights) -> Weights:
        """The next weights, from the noised mean of the clipped updates."""
        return server._step(mean)


class Client:
    """One client in one round.

    Attributes:
        id: Its name in the data.
        round: The round's number, counted from 1 as in the log.
        weights: A copy of the global weights, an array for each trainable variable.
        state: Its own dictionary of numbers, arrays and lists of arrays. It lasts until the
            client's next round, and is in the checkpoint but in no other file.
    """

    def __init__(self, client: core.Client, weights: np.ndarray) -> None:
        self.id, self.round = client.id, client.round + 1
        self.weights = client.layout.split(weights.copy())
        self.state = _unpacked(client.state)
        self._client, self._has_trained = client, False

    @functools.cached_property
    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The (inputs, labels) of each of its steps in this round."""
        return [self._client.take(rows) for rows in self._rows]

    def gradient(self, weights: Weights, batch: tuple[np.ndarray, np.ndarray]) -> Weights:
        """The gradient of a batch's mean loss at these weights."""
        layout = self._client.layout
        flat = layout.join_checked("The weights for client.gradient", weights)
        return layout.split(self._client.gradient_on(flat, *map(np.array, batch)))

    def train(self, weights: Weights) -> Weights:
        """How SGD on the batches changes these weights, at `client_lr` and the other settings."""
        client, self._has_trained = self._client, True
        start = client.layout.join_checked("The weights for client.train", weights)
        client.batches = iter(self._rows)
        return client.layout.split(fedavg.local_sgd(client, start))

    @functools.cached_property
    def _rows(self) -> list[np.ndarray]:
        return list(self._client.batches)


class Server:
    """The server in one round. `round`, `weights` and `state` are like a client's."""

    def __init__(self, server: interface.Server) -> None:
        self.round = server.round + 1
        self.weights = server.layout.split(server.weights.copy())
        self.state = _unpacked(_with_prefix(server.state, "own_"))
        self._server, self._moments = server, _with_prefix(server.state, "optimizer_")
        self._has_stepped = False

    def _step(self, mean: Weights) -> Weights:
        layout, self._has_stepped = self._server.layout, True
        weights = layout.join_checked("server.weights", self.weights)
        server = self._server._replace(weights=weights, state=self._moments)
        weights, self._moments = fedavg.server_update(
            server, layout.join_checked("The mean", mean), {}
        )
        return layout.split(weights)


def for_the_core(algorithm: Algorithm) -> interface.Algorithm:
    def client_update(client: core.Client, weights: np.ndarray) -> interface.ClientUpdate:
        view = Client(client, weights)
        delta = client.layout.join_checked(
            "What client_update returns", algorithm.client_update(view)
        )
        if not view._has_trained:
            _warn_of_unused(client.settings.given & _CLIENTS_OPTIMIZER, "client.train")
        state = _packed(view.state)
        if sum(array.nbytes for array in state.values()) * client.plan.clients > MOST_STATE_BYTES:
            raise UsageError(
                "The clients' states would take over 4 GiB together. Keep less in them."
            )
        return interface.ClientUpdate(delta, state)

    def server_update(
        server: interface.Server, mean: np.ndarray, unclipped: interface.Arrays
    ) -> tuple[np.ndarray, interface.Arrays]:
        view = Server(server)
        parts = algorithm.server_update(view, server.layout.split(mean))
        if not view._has_stepped:
            unused = server.settings.given & {*_SERVERS_OPTIMIZER, "server_step"}
            _warn_of_unused(unused, "super().server_update")
        state = {f"own_{name}": array for name, array in _packed(view.state).items()}
        state |= {f"optimizer_{name}": array for name, array in view._moments.items()}
        return server.layout.join_checked("What server_update returns", parts), state

    return interface.Algorithm(client_update, server_update, keeps_client_state=True)


def _warn_of_unused(settings: frozenset[str], reader: str) -> None:
    for name in sorted(settings):  # Python shows each text once
        warnings.warn(
            f"{name} has no effect, since your algorithm does not call {reader}.", stacklevel=1
        )


def _with_prefix(arrays: interface.Arrays, prefix: str) -> interface.Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _packed(state: State) -> dict[str, np.ndarray]:
    """As a checkpoint holds it. Every round goes through this form, so resuming changes nothing."""
    if not isinstance(state, Mapping):
        raise UsageError(f"A state must stay a dictionary, not {type(state).__name__}.")
    arrays = {}
    for name, value in state.items():
        if not (isinstance(name, str) and name.isidentifier()) or "__" in name:
            raise UsageError(f"A state's keys must be names such as 'residual', not {name!r}.")
        if isinstance(value, list | tuple):
            arrays[f"{name}__length"] = np.array(len(value))
            arrays |= {f"{name}__{place}th": np.array(each) for place, each in enumerate(value)}
        else:
            arrays[name] = np.array(value)
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            key = name.partition("__")[0]
            raise UsageError(f"The state {key!r} must be a number, an array or a list of arrays.")
    return arrays


def _unpacked(arrays: interface.Arrays) -> State:
    def value(name: str) -> object:
        return arrays[name].copy() if arrays[name].ndim else arrays[name].item()

    state = {name: value(name) for name in arrays if "__" not in name}
    for name in (key.removesuffix("__length") for key in arrays if key.endswith("__length")):
        state[name] = [value(f"{name}__{place}th") for place in range(arrays[f"{name}__length"])]
    return dict(sorted(state.items()))
