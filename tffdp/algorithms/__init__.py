"""The algorithms, by the name that `algorithm=` takes."""

from tffdp.algorithms import fednova, fedprox, scaffold
from tffdp.algorithms.algorithm import Algorithm, Centralised, FedAvg

ALGORITHMS: dict[str, Algorithm] = {
    "fedavg": FedAvg(),
    "fedprox": fedprox.FedProx(),
    "fednova": fednova.FedNova(),
    "scaffold": scaffold.Scaffold(),
    "scaffold-warm": scaffold.WarmScaffold(),
    "centralised": Centralised(),
}
