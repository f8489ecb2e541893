"""The wait for the first logged round, beside the wait for TensorFlow alone."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.process import ROOT, ContenderFailed
from benchmarks.report import Table

_TRAIN = (
    "train --data mnist --clients 3383 --recipe thesis --epsilon 3 --rounds 100 "
    "--noise-ratio 0.01 --seed 0"
)


def first_round(repeats: int) -> Table:
    pairs = [(_import_seconds(), seconds_to_first_row(ROOT)) for _ in range(repeats)]
    importing, training = map(min, zip(*pairs, strict=True))
    rows = [
        {"wait": "`import tensorflow`", "s": importing},
        {"wait": f"`tffdp {_TRAIN}`, to its first row", "s": training},
        {"wait": "the difference", "s": training - importing},
    ]
    return Table(f"Start-up, best of {repeats}", rows)


def _import_seconds() -> float:
    started = time.monotonic()
    code = "import os, tensorflow; os._exit(0)"  # unloading it is no part of the wait
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    return time.monotonic() - started


def seconds_to_first_row(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        metrics, started = Path(out, "metrics.csv"), time.monotonic()
        command = [sys.executable, "-m", "tffdp", *_TRAIN.split(), "--out", out]
        with subprocess.Popen(command, cwd=checkout, stdout=log, stderr=log) as child:
            try:
                while not (metrics.exists() and metrics.read_text().count("\n") > 1):
                    if child.poll() is not None:
                        log.seek(0)
                        raise ContenderFailed(f"tffdp train logged no round:\n{log.read()}")
                    time.sleep(0.02)
                return time.monotonic() - started
            finally:
                child.kill()
