"""A finished run's model, read back from its folder."""

import warnings

import keras
import numpy as np
from keras import ops
from scipy import special

from tffdp.data import FederatedData
from tffdp.errors import UsageError, first_line
from tffdp.models.tasks import TASKS, probing
from tffdp.runs.run import Run


class Saved:
    """Its methods take inputs as `Clients.take` gives them. An older record needs `data`."""

    def __init__(self, run: Run, data: FederatedData | None = None) -> None:
        self.task = data.task if data else run.record.get("task", "classification")
        if not run.model_path.exists():
            raise UsageError(f"{run.path} has no {run.model_path.name}: the run has not finished.")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.model = keras.saving.load_model(run.model_path, compile=False)
        except (ImportError, OSError, TypeError, ValueError) as error:
            raise UsageError(
                f"Keras cannot load {run.model_path}. Layers of your own must be registered with "
                f"keras.saving.register_keras_serializable. {first_line(error)}"
            ) from error
        if not isinstance(self.model, keras.Sequential):  # the last layer takes encoded columns
            self.model = self.model.layers[-1]
        self._task = TASKS[self.task]
        is_own = str(run.record.get("model")).startswith("custom")
        self._gives_probabilities = (
            self._task.has_classes and is_own and probing.gives_probabilities(self.model)
        )

    def predictions(self, x: np.ndarray) -> np.ndarray:
        """For one batch: log-probabilities of the classes or tokens, or a regression's values."""
        output = ops.cast(self.model(np.asarray(x, np.float32)), "float32")
        found = ops.convert_to_numpy(self._task.predictions(output, self._gives_probabilities))
        return special.log_softmax(found, axis=-1) if self._task.has_classes else found
