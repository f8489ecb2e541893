"""Runs that are interrupted, killed or starved of disk."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tffdp
from tffdp import UsageError

KIT = Path(__file__).resolve().parents[2]
QUICK = {"noise": 1, "cohort": 10, "rounds": 7, "model": "linear"}


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "cosine", "average_last": 0.8},
        {"mechanism": "toeplitz", "bands": 3, "server_optimizer": "adam"},
        {"mechanism": "tree", "patience": 9, "eval_every": 1},
        {"unit": "example", "algorithm": "scaffold", "batch_size": 5},
    ],
)
def test_after_ctrl_c_a_run_reads_and_resumes_to_the_same_rows(train, digits, interrupted, options):
    whole, broken = train(digits, **QUICK, **options), interrupted(digits, **QUICK, **options)
    assert (len(broken.metrics), broken.epsilon) == (5, whole.epsilon)
    assert np.load(broken.path / "checkpoint.npz")["round"] == 3
    assert (broken.path / "checkpoint.npz").stat().st_mode & 0o077 == 0
    resumed = train(digits, out=broken.path, **QUICK, **options)
    pd.testing.assert_frame_equal(resumed.metrics, whole.metrics, check_exact=True)
    assert resumed.record == whole.record


def test_with_no_seed_rounds_are_done_again_alike_and_the_key_goes(train, digits, interrupted):
    broken = interrupted(digits, seed=None, **QUICK)
    rows, key = broken.metrics, np.load(broken.path / "checkpoint.npz")["key"].item()
    resumed = train(digits, out=broken.path, seed=None, **QUICK)
    pd.testing.assert_frame_equal(resumed.metrics[:5], rows, check_exact=True)
    assert not [file for file in resumed.path.iterdir() if key in file.read_bytes()]


def test_rounds_that_differ_in_their_last_digits_leave_the_guarantee(train, digits, interrupted):
    file = interrupted(digits, **QUICK).path / "checkpoint.npz"
    arrays = dict(np.load(file))
    np.savez(file, **arrays | {"weights": np.nextafter(arrays["weights"], np.float32(9))})
    with pytest.warns(UserWarning, match="earlier attempt"):
        resumed = train(digits, out=file.parent, **QUICK)
    assert "before it was interrupted" in resumed.statement()


def test_other_settings_or_data_cannot_resume(train, digits, interrupted):
    broken, other = interrupted(digits, **QUICK), tffdp.load("digits", clients=60, split_seed=1)
    for data, change, cause in [(digits, {"noise": 2}, "noise_multiplier"), (other, {}, "split_")]:
        with pytest.raises(UsageError, match=cause):
            train(data, out=broken.path, **QUICK | change)
    assert len(broken.metrics) == 5


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, digits, interrupted, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    broken = interrupted(digits, **QUICK)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No space"):
        patch.setattr(os, "fsync", full)
        train(digits, out=broken.path, **QUICK)
    resumed = train(digits, out=broken.path, **QUICK)
    pd.testing.assert_frame_equal(resumed.metrics, train(digits, **QUICK).metrics)


def test_a_damaged_checkpoint_is_refused_and_nothing_is_unpickled(train, digits, interrupted):
    broken = interrupted(digits, **QUICK)
    file = broken.path / "checkpoint.npz"
    whole, arrays = file.read_bytes(), dict(np.load(file))
    damaged = [b"", whole[:-99], whole[:999] + b"0" * 99 + whole[1098:], b"round,epsilon"]
    for change in ({"weights": np.array([{}])}, {"weights": np.zeros(3)}, {"round": np.zeros(2)}):
        np.savez(file, **arrays | change)
        damaged.append(file.read_bytes())
    for content in damaged:
        file.write_bytes(content)
        with pytest.raises(UsageError, match=r"checkpoint.* is (damaged|another)"):
            train(digits, out=broken.path, **QUICK)
        assert file.read_bytes() == content and len(broken.metrics) == 5


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "plan": 3}', "\0"])
def test_a_damaged_record_is_refused(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match="damaged"):
        tffdp.load_run(tmp_path)


@pytest.mark.exhaustive
def test_a_few_kills():
    command = "-m benchmarks.resuming --kills 3 --runs toeplitz scaffold"
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=KIT, capture_output=True, text=True
    )
    assert done.stdout.count("nothing lost") == 2, done.stderr
