"""A finished run's model, read back from its file."""

import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd

from tffdp.data import Clients
from tffdp.errors import UsageError, first_line
from tffdp.models import scoring
from tffdp.models.network import Network
from tffdp.models.tasks import TASKS, probing
from tffdp.models.tasks.objective import Objective


class Saved:
    """Its `model` and its methods take inputs as `Clients.take` gives them."""

    def __init__(self, file: Path, task: str, *, is_named: bool) -> None:
        if not file.exists():
            raise UsageError(f"{file.parent} has no {file.name}: the run has not finished.")
        try:
            with warnings.catch_warnings(action="ignore"):
                loaded = keras.saving.load_model(file, compile=False)
        except (ImportError, OSError, TypeError, ValueError) as error:
            hint = "Layers of your own need keras.saving.register_keras_serializable."
            raise UsageError(f"Keras cannot load {file}. {hint} {first_line(error)}") from error
        # Any other kind of model is one that `saving` has put in front, to encode raw inputs.
        self.model = loaded if isinstance(loaded, keras.Sequential) else loaded.layers[-1]
        may_be = TASKS[task].has_classes and not is_named
        objective = Objective(TASKS[task], may_be and probing.gives_probabilities(self.model))
        self.network = Network(self.model, objective)

    def predict(self, x: np.ndarray, classes: int) -> np.ndarray:
        """The likeliest of so many classes or tokens, by number, or a regression's values."""
        found = []
        for batch in scoring.batches(self.network, np.asarray(x, np.float32)):
            output = keras.ops.cast(self.model(batch), "float32")
            predictions = np.asarray(self.network.objective.predictions(output))
            found.append(predictions[..., :classes].argmax(axis=-1) if classes else predictions)
        return np.concatenate(found)

    def by_label(self, clients: Clients) -> pd.DataFrame:
        """`scoring.by_label`, with the task's usual loss, whatever loss the run was trained by."""
        found = pd.DataFrame(scoring.by_label(self.network, self.network.initial_weights, clients))
        return found.astype(dict.fromkeys(found.columns.drop(["example", "label"]), float))
