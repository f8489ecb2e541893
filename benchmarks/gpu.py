"""Prints the GPU's speed beside the peers'. On JAX it first holds `grouped` to the reference.

It runs on the framework that KERAS_BACKEND names, and needs pytest, hypothesis and psutil. The
peers are installed in .venv-peers, unless they are in this environment already.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs as a script

from benchmarks import inputs, process, same_work, speed
from benchmarks.report import Table

# For each workload: its cohort on a GPU, and how many times as fast as its peer it should be there.
_TARGETS = {
    "mlp": (100, 100),
    "cnn": (100, 12),
    "groupnorm": (50, 20),
    "lstm": (100, 25),
    "example-groupnorm": (5, None),
    "example-32": (5, 50),
    "example-cnn": (5, 4),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(_TARGETS), metavar="WORKLOAD")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the CPU, to see that it runs"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(_TARGETS):
        parser.error(f"There is no workload {unknown.pop()}. Choose from {', '.join(_TARGETS)}.")
    device = "cpu" if options.rehearse else "gpu"

    framework = os.environ.get("KERAS_BACKEND", "tensorflow")
    checks = [sys.executable, "-m", "pytest", "-qx", "--tb=short", "tests/jax/grouped_on_jax.py"]
    checks += ["-m", "not slow and not exhaustive"] if options.rehearse else []
    environment = os.environ | {"TFFDP_TEST_DEVICE": device}
    if framework == "jax" and subprocess.call(checks, cwd=process.ROOT, env=environment):
        print("The checks failed, so nothing is timed.", file=sys.stderr)
        return 1

    rows, status = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        mnist = inputs.mnist(Path(scratch, "mnist"))
        for name in options.workloads:
            workload, (cohort, target) = speed.WORKLOADS[name], _TARGETS[name]
            data = inputs.for_model(workload.task.model, mnist)
            task = dataclasses.replace(workload.task, data=data, cohort=cohort, device=device)
            workload = workload._replace(task=speed.shrunk(task) if options.rehearse else task)
            try:
                table = speed.compare(workload, ("pfl", "opacus"), float("nan"), mnist.parent)
            except (process.ContenderFailed, same_work.DifferentWork) as error:
                print(f"{name} failed. {error}", file=sys.stderr)
                status = 1
                continue
            peer = next(row for row in table.rows if row["contender"] != "tffdp")
            row = {"work": name, "clients": workload.task.cohort, "peer": peer["contender"]}
            rows.append(row | {"times as fast": peer["x tffdp"], "target": target or "none"})
    print(Table(f"tffdp on {framework}, on the {device.upper()}", rows).markdown())
    return status


if __name__ == "__main__":
    sys.exit(main())
