"""An edit of the user's code never returns the old run, and never resumes it."""

import itertools

import keras
import numpy as np
import pytest

import tffdp
from tffdp import UsageError
from tffdp.algorithms import ALGORITHMS, Algorithm, fedavg, fedprox

QUICK = {"noise": 1, "cohort": 10, "rounds": 3, "model": "linear", "progress": False}
NOTEBOOK = """
import argparse, keras
SHARE = 0.25
config = {"gain": 1.5}
flags = argparse.Namespace(shift=0.125)

def helper(part):
    return part * config["gain"] + flags.shift

def transform_update(update):
    return [SHARE * helper(part) for part in update]

class Step:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, weights, update, round_number):
        return [w + self.rate * u for w, u in zip(weights, update)]

server_step = Step(0.75)

class Gain(keras.Layer):
    def call(self, x):
        return 3 * x

def model():
    return keras.Sequential([keras.Input((64,)), Gain(), keras.layers.Dense(10)])
"""
EDITS = [("0.25", "0.5"), ("1.5", "2"), ("0.125", "0"), ("part *", "-part *"), ("0.75", "1")]
EDITS.append(("3 * x", "4 * x"))


def own_code(old="", new=""):
    """Runs the notebook's cell anew, with an edit."""
    names = {"__name__": "__main__"}
    exec(NOTEBOOK.replace(old, new), names)
    return QUICK | {name: names[name] for name in ("transform_update", "server_step", "model")}


def interrupt(round_number, model):
    if round_number == 2:
        raise KeyboardInterrupt


def test_each_edit_is_a_run_and_an_experiment_of_its_own(digits, tmp_path, capsys):
    first = tffdp.train(digits, root=tmp_path, **own_code())
    edited = [tffdp.train(digits, root=tmp_path, **own_code(*edit)) for edit in EDITS]
    assert "Reloaded" not in capsys.readouterr().err
    assert len({run.record["experiment"] for run in (first, *edited)}) == 1 + len(EDITS)
    assert tffdp.train(digits, root=tmp_path, **own_code("\n\n", "\n# a note\n\n")) == first
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith(f"Reloaded the finished run in {first.path}")


def test_resuming_after_an_edit_is_refused(digits, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tffdp.train(digits, out=tmp_path, callback=interrupt, **own_code())
    for edit in EDITS:
        with pytest.raises(UsageError, match="reuse its noise"):
            tffdp.train(digits, out=tmp_path, **own_code(*edit))
    assert tffdp.train(digits, out=tmp_path, **own_code()).record["stop_reason"] == "completed"


def test_a_callback_does_not_count(digits, tmp_path):
    seen = []
    options = QUICK | {"root": tmp_path, "callback": lambda t, model: seen.append(t)}
    runs = [tffdp.train(digits, **options) for _ in range(2)]
    assert seen == [1, 2, 3] and runs[0] == runs[1] == tffdp.train(digits, root=tmp_path, **QUICK)


def test_what_cannot_be_compared_is_never_reloaded(digits, tmp_path):
    gains = (1 + number % 2 for number in itertools.count())

    def alternating(update):
        return [next(gains) * part for part in update]

    options = QUICK | {"transform_update": alternating}
    with pytest.warns(UserWarning, match="cannot be compared"):
        runs = [tffdp.train(digits, root=tmp_path, **options) for _ in range(2)]
    assert runs[0].path != runs[1].path
    with pytest.raises(UsageError, match="cannot be compared"):
        tffdp.train(digits, out=runs[0].path, **options)


def test_a_deleted_model_is_not_said_to_be_there(digits, tmp_path):
    tffdp.train(digits, out=tmp_path, **QUICK).model_path.unlink()
    with pytest.warns(UserWarning, match=r"lost its model\.keras"):
        tffdp.train(digits, out=tmp_path, **QUICK)


def test_a_new_setting_renames_no_folder_until_it_is_used(monkeypatch):
    from tffdp.runs import identity

    monkeypatch.setitem(identity.DEFAULTS, "warmth", 0.5)
    assert identity._counted({"seed": None, "warmth": 0.5}) == {"seed": None}
    assert identity._counted({"warmth": 0.7}) == {"warmth": 0.7}


def test_weights_that_an_unseeded_function_sets_count(digits, tmp_path):
    def run(value):
        def model():
            built = keras.Sequential(
                [keras.Input((64,)), keras.layers.Dense(9), keras.layers.Dense(10)]
            )
            built.layers[0].kernel.assign(value * np.eye(64, 9))
            return built

        return tffdp.train(digits, root=tmp_path, **QUICK | {"model": model}).path

    assert run(1) == run(1) != run(-1)


def test_data_that_is_edited_in_place_is_other_data(tmp_path):
    data = tffdp.load((np.eye(80), np.arange(80) % 2), clients=20)
    first = tffdp.train(data, root=tmp_path, **QUICK)
    data.train.features[data.train.rows[0]] += 1
    assert tffdp.train(data, root=tmp_path, **QUICK).path != first.path


def test_a_sweep_does_not_reload_cells_of_data_that_was_edited_in_place(tmp_path):
    data = tffdp.load((np.eye(80), np.arange(80) % 2), clients=20)
    tffdp.sweep(data=data, seeds=[0], out=tmp_path, **QUICK)
    data.train.features[data.train.rows[0]] += 1
    with pytest.raises(UsageError, match="data_fingerprint"):
        tffdp.sweep(data=data, seeds=[0], out=tmp_path, **QUICK)


def test_a_run_that_its_callback_steers_is_never_reloaded(digits, tmp_path):
    def run():
        config = {"gain": 1}
        hooks = {"transform_update": lambda update: [config["gain"] * part for part in update]}
        hooks["callback"] = lambda round_number, model: config.update(gain=2)
        tffdp.train(digits, root=tmp_path, **QUICK, **hooks)

    with pytest.warns(UserWarning, match="callback changed"):
        run()
    with pytest.raises(UsageError, match="callback changed"):
        run()


def test_an_edit_of_the_kits_algorithm_is_warned_of(digits, tmp_path, monkeypatch):
    tffdp.train(digits, out=tmp_path, **QUICK)
    monkeypatch.setitem(
        ALGORITHMS, "fedavg", Algorithm(fedprox.client_update, fedavg.server_update)
    )
    with pytest.warns(UserWarning, match="source of this algorithm"):
        tffdp.train(digits, out=tmp_path, **QUICK)


def test_a_round_that_comes_out_differently_is_noticed_after_any_interruptions(digits, tmp_path):
    def shaky(update):
        return [part * np.random.default_rng().random() for part in update]

    options = QUICK | {"out": tmp_path, "transform_update": shaky}
    with pytest.raises(KeyboardInterrupt):
        tffdp.train(digits, callback=interrupt, **options)
    (tmp_path / "metrics.csv").write_text("round\n")  # as an attempt that ends at once leaves it
    with pytest.warns(UserWarning, match="Round 1 came out differently"):
        assert "Never release both" in tffdp.train(digits, **options).statement()


def test_overwriting_forgets_the_noise_that_react_chose(digits, tmp_path):
    options = QUICK | {"out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        tffdp.train(digits, react=lambda *_: 9.0, callback=interrupt, **options)
    run = tffdp.train(digits, react=lambda *_: 3.0, overwrite=True, **options)
    assert run.metrics.sigma.tolist() == [3, 3, 3]
