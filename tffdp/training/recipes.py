"""Recipes: bundles of defaults. Any setting that the user gives overrides them."""

from collections.abc import Mapping
from typing import Any

from tffdp.data import FederatedData
from tffdp.errors import one_of
from tffdp.privacy.plan import Plan

RECIPES = ("thesis",)


def defaults(recipe: str, data: FederatedData, given: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's departures from the defaults of `Settings`, in the light of what was given."""
    one_of("recipe", recipe, RECIPES)
    algorithm = given.get("algorithm", "fedavg")
    chosen: dict[str, Any] = {"model": "thesis" if data.is_image else "logistic", "rounds": 100}
    if given["unit"] == "example" or algorithm == "centralised":
        # The thesis covers neither. Here a round is a long stretch of SGD on much data.
        chosen |= {"rounds": 20, "eval_every": 1, "weighting": "size", "server_optimizer": "sgd"}
        chosen |= {"model": "mlp" if data.is_image else "logistic", "client_lr": 0.05}
    if given["unit"] == "example":
        chosen |= {"batch_size": 256, "client_lr": 1.0}
    if algorithm.startswith("scaffold"):
        chosen["server_optimizer"] = "sgd"
    if algorithm == "fedprox":
        chosen["prox_mu"] = 0.01
    if "server_momentum" in given:
        chosen["server_optimizer"] = "momentum"
    optimizer = given.get("server_optimizer", chosen.get("server_optimizer"))
    if optimizer == "sgd":
        chosen["server_momentum"] = 0.0
    if optimizer == "adam":  # its steps are about server_lr in every weight
        chosen["server_lr"] = 0.01
    return chosen


def for_plan(
    recipe: str, data: FederatedData, plan: Plan, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """The recipe's defaults that depend on the calibrated plan."""
    return {}
