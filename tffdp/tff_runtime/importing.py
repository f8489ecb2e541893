"""The one import of TensorFlow Federated.

TFF 0.87 and tensorflow-privacy 0.9 pin packages that no longer install. The parts that need those
(JAX, Vizier, Estimator) are not used here, and are left out.
"""

import contextlib
import importlib
import importlib.util
import logging
import os
import pkgutil
import platform
import shlex
import sys
import types
import warnings
from collections.abc import Iterator

from tffdp import quiet
from tffdp.errors import UsageError

PACKAGES = ("tensorflow-federated==0.87.0", "tensorflow-privacy==0.9.0")
_REQUIREMENTS = {  # by the name of a module that each provides
    "cachetools": "cachetools",
    "portpicker": "portpicker",
    "setuptools": "setuptools",
    "tensorflow_model_optimization": "tensorflow-model-optimization>=0.8.1",
    "tensorflow_probability": "tensorflow-probability>=0.25",
    "tf_keras": "tf-keras",
}
_LEFT_OUT = ("core.environments.jax", "core.backends.xla", "learning.programs.vizier_program_logic")


class TffUnavailable(UsageError, ImportError):
    """TFF is not installed, or cannot be."""


def _require_installed() -> None:
    import keras

    if keras.backend.backend() != "tensorflow":
        raise TffUnavailable("TensorFlow Federated needs KERAS_BACKEND=tensorflow.")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise TffUnavailable(
            f"TensorFlow Federated runs only on Linux x86-64, so this {platform.system()} "
            f"{platform.machine()} machine cannot have it. The fast engine gives the same results."
        )
    missing = [each for name, each in _REQUIREMENTS.items() if not importlib.util.find_spec(name)]
    commands = []
    if missing:
        import tensorflow as tf

        # Naming the present TensorFlow makes pip choose the tf-keras that matches it.
        commands.append([f"tensorflow=={tf.__version__}", *missing])
    if not all(map(importlib.util.find_spec, ("tensorflow_federated", "tensorflow_privacy"))):
        commands.append(["--no-deps", "--ignore-requires-python", *PACKAGES])
    if commands:
        pip = [sys.executable, "-m", "pip", "install"]
        raise TffUnavailable(
            "TensorFlow Federated is not installed. Use the fast engine, or install it with:\n  "
            + " && ".join(shlex.join(pip + command) for command in commands)
        )


def _import_privacy() -> types.ModuleType:
    """tensorflow_privacy, with its queries alone."""
    sys.skip_tf_privacy_import = True  # type: ignore[attr-defined]
    package = importlib.import_module("tensorflow_privacy")
    queries = importlib.import_module("tensorflow_privacy.privacy.dp_query")
    for found in pkgutil.iter_modules(queries.__path__):
        if found.name.endswith(("_query", "tree_aggregation")):
            module = importlib.import_module(f"{queries.__name__}.{found.name}")
            classes = {name: each for name, each in vars(module).items() if name.endswith("Query")}
            vars(package).update(classes | {found.name: module})
    return package


def _import_both() -> tuple[types.ModuleType, types.ModuleType]:
    _require_installed()
    import setuptools  # noqa: F401  # supplies distutils on Python 3.12 and later

    for name in _LEFT_OUT:
        stub = types.ModuleType(f"tensorflow_federated.python.{name}")
        vars(stub)["train_model_with_vizier"] = None
        sys.modules.setdefault(stub.__name__, stub)
    with _keras_2_for_tff_alone(), warnings.catch_warnings(action="ignore"):
        return _import_privacy(), importlib.import_module("tensorflow_federated")


@contextlib.contextmanager
def _keras_2_for_tff_alone() -> Iterator[None]:
    """TFF needs `tf.keras` to be Keras 2, and its imports would make it so for the user too."""
    import tensorflow as tf

    _ = tf.keras.layers  # it loads lazily: settle it before anything can switch it
    users_keras, users_switch = tf.keras, os.environ.get("TF_USE_LEGACY_KERAS")
    tffs_tensorflow = types.ModuleType(tf.__name__)
    try:
        tf.keras = importlib.import_module("tf_keras")
        yield
        vars(tffs_tensorflow).update(vars(tf))
    finally:
        tf.keras = users_keras
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        if users_switch is not None:
            os.environ["TF_USE_LEGACY_KERAS"] = users_switch
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorflow_federated.") and vars(module).get("tf") is tf:
            vars(module)["tf"] = tffs_tensorflow


def _mute_graph_optimizer() -> None:
    """TensorFlow prints two lines for each graph that TFF optimizes, whatever its log level."""
    backend = "tensorflow_federated.python.core.environments.tensorflow_backend"
    module = vars(importlib.import_module(f"{backend}.graph_optimizations"))
    module["optimize_graph_spec"] = quiet.stderr_muted()(module["optimize_graph_spec"])


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """TFF's secure sum leaves assertions unused, and TensorFlow logs a stack trace for each."""
    message = record.getMessage()
    return not ("Object was never used" in message and "assert_less_equal" in message)


quiet.load_keras()
privacy, tff = _import_both()
_mute_graph_optimizer()
logging.getLogger("tensorflow").addFilter(_is_worth_showing)
