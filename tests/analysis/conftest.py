import json

import pytest

# Validation accuracy is 0.2, 0.6 and 0.8 at ε = 1, 2 and 4, so the area is (0.4 + 1.4) / 3 = 0.6.
LOG = """\
round,epsilon,train_acc,train_loss,val_acc,val_loss,sigma
1,0.5,0.1,2.3,,,0.95
2,1.0,0.25,2.0,0.2,2.1,0.95
3,1.5,0.4,1.7,,,0.95
4,2.0,0.55,1.4,0.6,1.5,0.95
5,3.0,0.7,1.1,,,0.95
6,4.0,0.85,0.8,0.8,0.9,0.95
"""
RECORD = {
    "format": 2,
    "data": "mnist",
    "unit": "client",
    "clients": 3045,
    "epsilon": 4.0,
    "delta": 1e-5,
    "test_acc": 0.75,
    "test_loss": 0.95,
    "stop_reason": "completed",
    "engine": "fast",
    "seed": None,
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log():
    return LOG


@pytest.fixture
def write(tmp_path):
    """Writes a bare log, and returns its name."""

    def write(name, text=LOG):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return name

    return write


@pytest.fixture
def write_run(write):
    """Writes a run folder, which is its own experiment unless told otherwise."""

    def write_run(name, text=LOG, **record):
        write(f"{name}/metrics.csv", text)
        write(f"{name}/run.json", json.dumps(RECORD | {"experiment": name} | record))
        return name

    return write_run


@pytest.fixture
def seeds(write_run):
    """Three seeds of cosine, whose last accuracies are 0.7, 0.8 and 0.9, and one flat run."""
    for seed, accuracy in enumerate([0.7, 0.8, 0.9]):
        text = LOG.replace("0.8,0.8,0.9", f"0.8,{accuracy},0.9")
        write_run(f"runs/cosine/seed{seed}", text, experiment="cosine", seed=seed)
    write_run("runs/flat")
    return "runs"
