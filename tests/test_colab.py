"""A notebook alone in an empty folder, on a Python without the kit, as Colab opens one.

The quick tests put a recorder in the place of colab_setup.sh. The last one installs for real.
"""

import json
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

KIT = Path(__file__).resolve().parents[1]
MAIN = "notebooks/01_main_experiment.ipynb"
ADDRESS = "https://github.com/someone/dp-kit"
SMALL = {"ROUNDS": 2, "COHORT": 5}
tools = runpy.run_path(str(KIT / ".ci" / "notebooks.py"))
kernel, text_of = tools["kernel"], tools["text_of"]

# Colab's upload() waits for a file, saves it in the working folder, and returns its bytes by name.
UPLOADING = """
import pathlib, shutil, sys, types

def upload():
    print("Choose a file.")
    saved = pathlib.Path(shutil.copy({file!r}, "."))
    return {{saved.name: saved.read_bytes()}}

sys.modules["google.colab"] = types.SimpleNamespace(files=types.SimpleNamespace(upload=upload))
"""
HIDING_THE_KIT = "import importlib.metadata; importlib.metadata.distributions = lambda name: ()"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git(folder, *command):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return run("git", "-C", folder, *author, "-c", "commit.gpgsign=false", *command)


def make_colab(origin, address):
    command = ["make", "colab", f"REPOSITORY={address}", f"PYTHON={sys.executable}"]
    return subprocess.run(command, cwd=origin, capture_output=True, text=True)


def zip_of(origin):
    """As GitHub makes it: by `git archive`, with a top folder of the name and the branch."""
    file = origin.with_name("dp-kit-trunk.zip")
    git(origin, "archive", "--prefix=dp-kit-trunk/", f"--output={file}", "HEAD")
    return str(file)


def setup_cell(notebook):
    return nbformat.read(notebook, 4).cells[1].source


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """A repository of the working tree's files, which git takes for the one at ADDRESS."""
    folder = tmp_path / "hosted" / "origin"
    for name, left_out in [("tffdp", "__pycache__"), (".ci", "__pycache__"), ("notebooks", "runs")]:
        shutil.copytree(KIT / name, folder / name, ignore=shutil.ignore_patterns(left_out))
    for pattern in ("*.sh", "pyproject.toml", "requirements*", "README.md", "LICENSE", "Makefile"):
        for file in KIT.glob(pattern):
            shutil.copy(file, folder)
    for notebook in folder.glob("notebooks/*.ipynb"):  # this copy may have been given an address
        text = re.sub(
            r'REPOSITORY = \\".*?\\"', r'REPOSITORY = \\"\\"', notebook.read_text("utf-8")
        )
        notebook.write_text(text, "utf-8")
    for command in (["init", "--initial-branch=trunk"], ["add", "."], ["commit", "-m", "Copy"]):
        git(folder, *command)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{folder.as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", ADDRESS)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    return folder


@pytest.fixture
def content(tmp_path):
    (tmp_path / "content").mkdir()
    return tmp_path / "content"


@pytest.fixture
def bare(origin, content):
    """A kernel that seems to lack the kit, whose script only says where it lies."""
    (origin / "colab_setup.sh").write_text('echo "Installing $(cd "$(dirname "$0")" && pwd)."\n')
    git(origin, "commit", "-am", "Record")
    with kernel(content) as running:
        running.run(HIDING_THE_KIT + UPLOADING.format(file=zip_of(origin)))
        yield running


def test_with_no_address_it_asks_once_for_the_zip(bare, origin, content):
    installing = f"Installing {content}/tffdp-kit/dp-kit-trunk."
    first, second = (bare.run(setup_cell(origin / MAIN)) for _ in range(2))
    assert "Choose a file" in first and installing in first
    assert "Choose a file" not in second and installing in second


def test_another_zip_stops_the_cell_and_the_next_try_asks_again(bare, origin, content, tmp_path):
    bare.run(UPLOADING.format(file=shutil.make_archive(tmp_path / "other", "zip", origin / ".ci")))
    with pytest.raises(CellExecutionError, match="stops if no kit"):
        bare.run(setup_cell(origin / MAIN))
    bare.run(UPLOADING.format(file=zip_of(origin)))
    assert f"Installing {content}/tffdp-kit/dp-kit-trunk." in bare.run(setup_cell(origin / MAIN))


def test_after_make_colab_it_clones_and_asks_for_nothing(bare, origin, content):
    assert make_colab(origin, ADDRESS).returncode == 0
    for _ in range(2):
        assert bare.run(setup_cell(origin / MAIN)).strip() == f"Installing {content}/tffdp-kit."


def test_it_takes_a_copy_that_is_named_or_near(bare, origin, content):
    copy = shutil.copytree(origin, content / "tffdp main")
    for folder, named in [(content, ""), (copy, ""), (copy / "notebooks", ""), ("/", copy)]:
        bare.run(f"import os; os.chdir({str(folder)!r})")
        cell = setup_cell(origin / MAIN).replace('REPOSITORY = ""', f'REPOSITORY = "{named}"')
        assert bare.run(cell).strip() == f"Installing {copy}."


@pytest.mark.parametrize("address", [f"{ADDRESS}.git", "git@github.com:someone/dp-kit.git"])
def test_make_colab_writes_the_address_and_one_badge(address, origin):
    for each in ("https://github.com/someone/else", address):
        assert make_colab(origin, each).returncode == 0
    files = "https://colab.research.google.com/github/someone/dp-kit/blob/trunk"
    for notebook in origin.glob("notebooks/*.ipynb"):
        title = nbformat.read(notebook, 4).cells[0].source
        assert title.count("Open in Colab") == 1 and f"({files}/notebooks/{notebook.name})" in title
        assert f'\nREPOSITORY = "{ADDRESS}"  #' in setup_cell(notebook)
    assert (origin / "README.md").read_text("utf-8").count(f"({files}/{MAIN})") == 1
    assert "someone/else" not in git(origin, "diff")
    added = [int(line.split()[0]) for line in git(origin, "diff", "--numstat").splitlines()]
    assert max(added) <= 3  # a badge, an empty line and the address


def test_another_host_gets_the_address_and_no_badge(origin):
    assert "no badges" in make_colab(origin, "https://git.example.org/lab/kit.git").stdout
    assert 'REPOSITORY = "https://git.example.org/lab/kit.git"' in setup_cell(origin / MAIN)
    assert "colab-badge" not in (origin / MAIN).read_text("utf-8")


@pytest.mark.parametrize(
    "address", ["", "dp-kit", f'{ADDRESS}" x', f"{ADDRESS}/tree/main", "https://me:token@a.org/kit"]
)
def test_make_colab_refuses_what_is_no_plain_address(address, origin):
    done = make_colab(origin, address)
    assert done.returncode and "make colab REPOSITORY=" in done.stderr
    assert git(origin, "status", "--porcelain") == ""


@pytest.fixture
def colab(tmp_path, monkeypatch):
    """The Python of a new environment with Colab's versions. uv fills it faster than pip."""
    found = subprocess.run([KIT / ".ci" / "find-python", "3.13"], capture_output=True, text=True)
    if found.returncode or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("needs Python 3.13 on Linux x86-64, as Colab has")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # else each import compiles
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pins = re.search(
        r"# Colab's versions.*?\n(.*?)\n\n", (KIT / "requirements.txt").read_text(), re.S
    )
    python = tmp_path / "colab" / "bin" / "python"
    run(found.stdout.strip(), "-m", "venv", tmp_path / "colab")
    run(python, "-m", "pip", "install", "uv")
    install = (python, "-m", "uv", "pip", "install", "--python", python)
    run(*install, *pins[1].split(), "-r", KIT / ".ci" / "colab.txt")
    yield python
    shutil.rmtree(tmp_path / "colab")  # 2 GB


@pytest.fixture
def emnist(real_data, tmp_path, monkeypatch):
    subset = real_data / "femnist" / "emnist_subset300.sqlite.lzma"
    if not subset.exists():
        pytest.skip(f"needs {subset}")
    (tmp_path / "emnist").mkdir()
    (tmp_path / "emnist" / "emnist_all.sqlite.lzma").symlink_to(subset)
    monkeypatch.setenv("TFFDP_DATA", str(tmp_path))


def installed(python):
    """Each package and version, with the time at which it was written."""
    records = python.parents[1].glob("lib/*/site-packages/*.dist-info/RECORD")
    return {record.parent.stem: record.stat().st_mtime_ns for record in records}


def check_main_notebook(running, notebook, engine):
    text = text_of(running.run_all(notebook, ENGINE=engine, **SMALL))
    assert float(re.search(r"Largest difference: (\S+)", text)[1]) < 1e-4
    record = json.loads(running.run("import json; print(json.dumps(runs[-1].record))"))
    assert (record["engine"], record["data"], record["recipe"]) == (engine, "emnist", "thesis")
    return text


@pytest.mark.exhaustive
def test_open_in_colab_and_run(emnist, colab, origin, content, tmp_path):
    colabs = installed(colab)
    with kernel(content, colab) as running:
        running.run("import attrs, keras, pandas, tensorflow, tensorflow_probability")
        running.run(UPLOADING.format(file=zip_of(origin)))
        first, second = (check_main_notebook(running, origin / MAIN, e) for e in ("fast", "tff"))
        assert "Choose a file" in first and "and TFF 0.87.0." in first
        assert "Choose a file" not in second and "is ready" not in second
        assert running.run("tffdp.__file__").startswith(f"'{colab.parents[1]}")

    run(colab, "-m", "pip", "uninstall", "--yes", "tffdp")
    assert make_colab(origin, ADDRESS).returncode == 0
    (tmp_path / "other").mkdir()
    with kernel(tmp_path / "other", colab) as running:
        cloned = check_main_notebook(running, origin / MAIN, "fast")
    assert "is ready" in cloned and "Adding" not in cloned
    assert git(tmp_path / "other" / "tffdp-kit", "status", "--porcelain") == ""
    assert colabs.items() < installed(colab).items()  # nothing of Colab's was replaced
