"""Federated averaging: SGD on each client, and a step along the mean update on the server.

McMahan, Moore, Ramage, Hampson and Agüera y Arcas 2017, "Communication-Efficient Learning of Deep
Networks from Decentralized Data"; UserUpdateFedAvg in McMahan et al. 2018, Algorithm 1. These are
the steps that `Algorithm` has until they are overridden.
"""

import dataclasses

from tffdp.algorithms.algorithm import STANDARD, Algorithm


class FedAvg(Algorithm):
    traits = STANDARD


class Centralised(Algorithm):
    """The baseline without federation: one client holds all the data."""

    traits = dataclasses.replace(STANDARD, pools_clients=True)
