"""Times tffdp and its peers, one process after another, and prints Markdown tables.

Run it on an idle Linux machine, in the environment that `make test` builds. pfl, Opacus and Flower
are installed in .venv-peers when first needed. A peer is timed in each of its settings, and its
fastest row is the one to compare. A workload that fails, or whose contenders do different work,
gives no table, and the exit status is 1.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs as a script

import tffdp
from benchmarks import backends, inputs, machine, regressions, scale, speed, startup, tff_engine
from benchmarks.peers import PEERS
from benchmarks.process import ContenderFailed
from benchmarks.report import Table
from benchmarks.same_work import DifferentWork

_SCALE = {
    "population": scale.population,
    "cohort": scale.cohort,
    "rounds": scale.rounds,
    "emnist-size": scale.emnist_size,
    "tff-worker": scale.tff_worker,
}
_NAMES = (*speed.WORKLOADS, "writers", "tff-engine", "backends", "startup", *_SCALE)


def main() -> int:
    options = _parse()
    rate = machine.matmul_rate(repeats=2 if options.quick else 10)
    notes = ("A quick run: sizes are cut, and times mean nothing.",) if options.quick else ()
    tables, status = {"machine": Table("Machine", [machine.describe(rate)], notes)}, 0
    print(tables["machine"].markdown(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        mnist = inputs.mnist(Path(scratch, "mnist"))
        for name in options.workloads or _NAMES:
            started = time.monotonic()
            try:
                tables[name] = _measure(name, mnist, rate, options)
                print(tables[name].markdown(), flush=True)
            except (ContenderFailed, DifferentWork, tffdp.UsageError) as error:
                print(f"{name} failed. {error}", file=sys.stderr)
                status = 1
            print(f"({name} took {time.monotonic() - started:.0f} s)", file=sys.stderr)
            if options.json:
                results = {key: table._asdict() for key, table in tables.items()}
                options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    return status


def _measure(name: str, mnist: Path, rate: float, options: argparse.Namespace) -> Table:
    if name in _SCALE:
        return _SCALE[name](mnist, options.quick)
    if name == "regressions":
        return regressions.compare(mnist, options.checkout, options.quick)
    if name == "backends":
        return backends.compare(mnist, options.quick)
    if name == "femnist-memory":
        return scale.best_on_femnist(options.femnist)
    if name == "startup":
        return startup.first_round(repeats=1 if options.quick else 2)
    workload = speed.WORKLOADS["mlp" if name in ("writers", "tff-engine") else name]
    task = dataclasses.replace(workload.task, data=inputs.for_model(workload.task.model, mnist))
    task = speed.shrunk(task) if options.quick else task
    if name == "writers":
        return speed.unequal_clients(task, inputs.writers(mnist.with_name("writers")))
    if name == "tff-engine":
        return tff_engine.compare(task, options.against, mnist.parent)
    return speed.compare(workload._replace(task=task), options.against, rate, mnist.parent)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(_NAMES)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"{names} (default: all); regressions, with --checkout; or femnist-memory",
    )
    parser.add_argument(
        "--against",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="the peers (default: all). With tff or with no name, nothing is installed",
    )
    parser.add_argument(
        "--checkout",
        type=Path,
        metavar="FOLDER",
        help="another checkout of tffdp, for the workload regressions",
    )
    parser.add_argument(
        "--femnist",
        default="emnist",
        metavar="FILE",
        help="a file in TFF's format for femnist-memory (default: TFF's own)",
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    known = (*_NAMES, "regressions", "femnist-memory")
    if unknown := [name for name in options.workloads if name not in known]:
        parser.error(f"There is no workload {unknown[0]}. Choose from {names}.")
    if "regressions" in options.workloads and not options.checkout:
        parser.error("The workload regressions needs --checkout.")
    if options.checkout and not (options.checkout / "benchmarks" / "contenders").is_dir():
        parser.error(f"{options.checkout} is not a checkout of tffdp with its benchmarks.")
    return options


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tffdp.UsageError as error:
        sys.exit(str(error))
