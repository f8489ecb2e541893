"""Every flag and keyword, with values that it cannot take."""

import inspect
import math

import pytest

import tffdp
from tffdp.cli import flags, main

KEYWORDS = sorted(
    inspect.signature(tffdp.train).parameters.keys() - {"resume", "overwrite", "progress", "data"}
)
TYPES = {
    f[2:].replace("-", "_"): kind for f, (kind, _) in flags.OF_SETTINGS.items() if kind is not bool
}
MAY_BE_ZERO = {
    *("val_fraction", "split_seed", "test_fraction", "noise", "count_noise", "participation_seed"),
    *("seed", "client_lr", "client_momentum", "weight_decay", "prox_mu", "server_lr"),
    *("server_momentum", "server_decay", "average_last", "effective_steps", "client_dropout"),
}
MAY_BE_HUGE = {"split_seed", "participation_seed", "seed"}
NEEDS = {
    "fold": "--folds 3",
    "folds": "--fold 0",
    "bands": "--mechanism toeplitz",
    "prox_mu": "--algorithm fedprox",
    "effective_steps": "--algorithm fednova",
}


def bad_values(name):
    kind = TYPES[name]
    if kind not in (int, float) and name != "clip":
        return ["nonsense", "-1"]
    values = ["nan", "inf", "-1", "x", *["0"] * (name not in {*MAY_BE_ZERO, "fold"})]
    if name == "epsilon":  # an infinite budget stands for no noise
        values.remove("inf")
    if kind is int:
        return [*values, "1.5", *[str(10**30)] * (name not in MAY_BE_HUGE)]
    return [*values, *["1"] * (name in ("delta", "val_fraction", "server_momentum"))]


def refusal(command, capsys):
    status = main(command.split())
    out, err = capsys.readouterr()
    assert (status, out, len(err.splitlines())) == (2, "", 1), command
    return err.lower().replace("-", "_")


@pytest.mark.parametrize("name", TYPES)
def test_train_names_the_flag_and_writes_nothing(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = f"train --data digits --recipe thesis {NEEDS.get(name, '')}"
    command += "" if name in ("epsilon", "noise_ratio") else " --noise 1"
    for value in bad_values(name):
        message = refusal(f"{command} --{name.replace('_', '-')}={value}", capsys)
        assert name in message or value.replace("-", "_") in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "epsilon --clients 99 --cohort 9 --noise 1 --rounds 9 --delta 1e-5",
        "calibrate --clients 99 --cohort 9 --epsilon 1 --rounds 9 --delta 1e-5",
    ],
)
def test_planning_names_the_flag(command, capsys):
    for flag in command.split()[1::2]:
        for value in bad_values(flag[2:]):
            assert flag[2:] in refusal(f"{command} {flag}={value}", capsys)


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_keyword_of_the_wrong_kind(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budget = {"recipe": "thesis"} | ({} if name in ("epsilon", "noise_ratio") else {"noise": 1})
    for value in (math.nan, [None], {"a": 1}, object(), 2j):
        with pytest.raises(tffdp.UsageError):
            tffdp.train("digits", **budget | {name: value})
    assert not list(tmp_path.iterdir())
