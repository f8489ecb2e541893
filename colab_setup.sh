#!/usr/bin/env bash
# Installs tffdp and TensorFlow Federated beside the packages that a notebook already has.
# It adds what is missing and replaces nothing, so the kernel needs no restart.
#
#   bash colab_setup.sh                 into python3, which is the kernel's Python on Colab
#   PYTHON=... bash colab_setup.sh      into another
set -euo pipefail
kit=$(cd "$(dirname "$0")" && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')

# A copy keeps build files out of the kit's folder, which may be read-only or on Drive.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir source
cp -R "$kit"/{tffdp,pyproject.toml,README.md,LICENSE} source
chmod -R u+w source
grep == "$kit/requirements.txt" >pins.txt

"$python" - "$kit" <<'PYTHON'
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

try:
    from packaging.requirements import Requirement
except ImportError:  # a bare environment
    from pip._vendor.packaging.requirements import Requirement


def missing(lines):
    wanted = [Requirement(line) for line in lines if line.strip() and not line.startswith("#")]
    applying = [each for each in wanted if not each.marker or each.marker.evaluate({"extra": ""})]
    return [each for each in applying if not any(metadata.distributions(name=each.name))]


def install(*arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    options = ["--no-deps", "--root-user-action=ignore", "--no-warn-script-location"]
    if subprocess.call([*pip, *options, *map(str, arguments)]):
        sys.exit("pip failed. Mend what it reports above, and run this again.")
    metadata.MetadataPathFinder().invalidate_caches()


# Dependencies are followed here and not by pip, which would downgrade attrs for dp-accounting.
project = tomllib.loads(Path("source/pyproject.toml").read_text("utf-8"))["project"]
needed = project["dependencies"] + project["optional-dependencies"]["tff"]
while absent := missing(needed):
    print("Adding", *sorted({each.name for each in absent}), flush=True)
    install("--constraint", "pins.txt", *absent)
    needed = [line for each in absent for line in metadata.requires(each.name) or ()]

if absent := missing(Path(sys.argv[1], "requirements-tff.txt").read_text().splitlines()):
    print("Adding", *(each.name for each in absent), flush=True)
    install("--ignore-requires-python", *absent)
install("./source")  # not editable: a running kernel would not see that
PYTHON

# The import check. TensorFlow's log is shown only if it fails.
"$python" - 2>errors <<'PYTHON' || { cat errors >&2; exit 1; }
import platform

import tensorflow as tf
import tffdp

tffdp.Plan(clients=100, cohort=10, noise_multiplier=1, rounds=1).epsilon()
has_tff = (platform.system(), platform.machine()) == ("Linux", "x86_64")
tff = f"TFF {tffdp.tff.__version__}" if has_tff else "no TFF, which needs Linux x86-64"
print(f"tffdp {tffdp.__version__} is ready, with TensorFlow {tf.__version__} and {tff}.")
PYTHON
