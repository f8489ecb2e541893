import json
import platform
import re
import runpy
import socket
from pathlib import Path

import nbformat
import pytest

KIT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((KIT / "notebooks").glob("*.ipynb"))
ASKING_FOR_EMNIST = [path for path in NOTEBOOKS if 'DATA = \\"emnist' in path.read_text("utf-8")]
tools = runpy.run_path(str(KIT / ".ci" / "notebooks.py"))
kernel, text_of = tools["kernel"], tools["text_of"]

# Each replaces a notebook's setting of that name, if it has one.
SMALL = {"REPOSITORY": str(KIT), "ROUNDS": 2, "COHORT": 5, "RUNS": "my drive/runs"}
FALLBACK = "Going on with digits"
HAS_TFF = (platform.system(), platform.machine()) == ("Linux", "x86_64")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_of(path):
    cells = nbformat.read(path, 4).cells
    return [cell for cell in cells if cell.cell_type == "code"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@each_notebook
def test_has_at_most_40_lines_of_code(path):
    lines = [line for cell in code_of(path) for line in cell.source.splitlines() if line.strip()]
    assert len(lines) <= 40


@each_notebook
def test_starts_with_the_same_setup_cell(path):
    assert code_of(path)[0].source == code_of(NOTEBOOKS[0])[0].source


@each_notebook
def test_saved_outputs_are_whole_small_and_clean(path):
    cells = code_of(path)
    assert [cell.execution_count is None for cell in cells] == [False] * len(cells)
    assert any("image/png" in each.get("data", ()) for cell in cells for each in cell.outputs)
    assert path.stat().st_size < 1_000_000
    text = text_of(nbformat.read(path, 4))
    assert not re.search(r"(?<![\w.])/\w+/|https?:|\r|\d%\||\.cc:\d", text)
    assert FALLBACK not in text
    if path in ASKING_FOR_EMNIST:
        assert "not EMNIST results" in path.read_text("utf-8")


def test_the_setup_cell_finds_a_copy_of_the_kit(tmp_path):
    copy = tmp_path / "tffdp-main"
    (copy / "notebooks").mkdir(parents=True)
    (copy / "colab_setup.sh").touch()
    setup = code_of(NOTEBOOKS[0])[0].source
    with kernel(tmp_path) as running:
        for folder, named in [(tmp_path, ""), (copy, ""), (copy / "notebooks", ""), (KIT, copy)]:
            running.run(f"import os; os.chdir({str(folder)!r})")
            running.run(setup.replace('REPOSITORY = ""', f'REPOSITORY = "{named}"'))
            assert running.run("print(kit.resolve())") == f"{copy.resolve()}\n"


@pytest.fixture
def data_folder(real_data, tmp_path, monkeypatch):
    """The real data, with the 300-writer subset where EMNIST is looked for."""
    folder = tmp_path / "data"
    (folder / "emnist").mkdir(parents=True)
    subset = real_data / "femnist" / "emnist_subset300.sqlite.lzma"
    if not subset.exists():
        pytest.skip(f"needs {subset}")
    (folder / "emnist" / "emnist_all.sqlite.lzma").symlink_to(subset)
    for other in set(real_data.iterdir()) - {real_data / "emnist"}:
        (folder / other.name).symlink_to(other)
    monkeypatch.setenv("TFFDP_DATA", str(folder))
    return folder


@pytest.fixture
def offline_kernel(data_folder, tmp_path, monkeypatch):
    """A kernel in an empty folder, whose downloads all go to a closed port."""
    monkeypatch.setenv("HOME", str(tmp_path))  # hides TFF's own copy of EMNIST
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "work").mkdir()
    with socket.socket() as closed, kernel(tmp_path / "work") as running:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        running.run(f"from tffdp.data import files as f; f.URLS = dict.fromkeys(f.URLS, {url!r})")
        yield running


@each_notebook
def test_runs_again_and_again(path, offline_kernel, data_folder, tmp_path):
    """One kernel serves every pass, since importing TensorFlow takes longer than a pass."""
    code = "\n".join(cell.source for cell in code_of(path))
    if "tff" in re.findall(r"\w+", code) and not HAS_TFF:
        pytest.skip("needs TFF, which needs Linux x86-64")
    work = tmp_path / "work"

    def run_all(**settings):
        before = files_in(work)
        text = text_of(offline_kernel.run_all(path, **SMALL | settings))
        after = files_in(work)
        assert [file for file in before if after.get(file) != before[file]] == []
        return text, after.keys() - before.keys()

    first, written = run_all()
    assert all(file.is_relative_to(work / SMALL["RUNS"]) for file in written)
    assert FALLBACK not in first
    if path in ASKING_FOR_EMNIST:
        assert offline_kernel.run("data.name, data.shape") == "('emnist', (28, 28))"
    if path.name.startswith(("04", "05")):
        assert offline_kernel.run("'tensorflow' in sys.modules") == "False"

    _, written_again = run_all()
    assert not any(file.name == "run.json" for file in written_again)

    if "\nEPSILON = " in code:
        _, written_anew = run_all(EPSILON=4)
        assert len(written_anew) == len(written) > 0
        for file in written_anew:
            if file.name == "run.json":
                assert json.loads(file.read_text())["epsilon"] == pytest.approx(4, abs=0.01)
        if "comparison = " in code:
            assert offline_kernel.run("print(comparison.table.epsilon.min() > 3.9)") == "True\n"

    if path in ASKING_FOR_EMNIST:
        (data_folder / "emnist" / "emnist_all.sqlite.lzma").unlink()
        assert FALLBACK in run_all()[0]
        assert offline_kernel.run("data.name") == "'digits'"


def test_notebook_5_draws_every_kind_of_plot():
    from tffdp.analysis.plots import PLOT_KINDS

    code = "\n".join(cell.source for cell in code_of(*KIT.glob("notebooks/05*")))
    assert set(re.findall(r'\.plot\("(\w+)"', code)) == set(PLOT_KINDS)
