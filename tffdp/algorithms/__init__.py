"""The algorithms, by the name that `algorithm=` takes."""

from tffdp.algorithms import fedavg, fednova, fedprox, scaffold
from tffdp.algorithms.algorithm import Algorithm

ALGORITHMS: dict[str, Algorithm] = {
    "fedavg": fedavg.FedAvg(),
    "fedprox": fedprox.FedProx(),
    "fednova": fednova.FedNova(),
    "scaffold": scaffold.Scaffold(),
    "scaffold-warm": scaffold.WarmScaffold(),
    "centralised": fedavg.Centralised(),
}
