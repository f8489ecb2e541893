import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tffdp import UsageError, tff
from tffdp.tff_runtime import worker

QUICK = {"engine": "tff", "model": "linear", "noise": 1, "cohort": 3}


def workers_of(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if child.name() in ("worker", "sh")]


def assert_all_end(processes):
    deadline = time.monotonic() + 10
    for process in processes:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} is still running"
                time.sleep(0.05)
        except psutil.NoSuchProcess:
            pass


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ZeroDivisionError])
def test_the_worker_ends_with_the_run(train, digits, error):
    seen = []

    def look(*_):
        seen.extend(workers_of())
        if error:
            raise error

    with pytest.raises(error or AssertionError):
        assert not train(digits, rounds=1, callback=look, **QUICK)
    assert seen
    assert_all_end(seen)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_the_worker_ends_with_python_and_the_import_is_clean(ending):
    program = """
import os, psutil, sys
from tffdp import tff
import tensorflow as tf, tensorflow_federated
assert not psutil.Process().children(), "started before it was needed"
assert "TF_USE_LEGACY_KERAS" not in os.environ and tf.keras.Model.__module__.startswith("keras.")
print(tff.tensorflow.computation(lambda: tf.constant(7))(), flush=True)
sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as python:
        assert python.stdout.readline() == "7\n", python.stderr.read()
        seen = workers_of(python.pid)
        folder = Path(seen[0].cwd())
        os.kill(python.pid, ending)
        out, err = python.communicate(timeout=20)
    assert seen and not out and not err
    assert_all_end(seen)
    assert not folder.exists()


def add_up(values):
    total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    return total(values)


def test_the_worker_listens_only_on_a_private_unix_socket(tmp_path, monkeypatch):
    deep = tmp_path / ("longer than a socket's address " * 4)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    installed = worker.BINARY.stat()
    with worker.temporary_worker():
        assert add_up([1, 2]) == 3
        started = workers_of()
        (process,) = (each for each in started if each.name() == "worker")
        assert {each.family for each in process.net_connections("all")} == {socket.AF_UNIX}
        (folder,) = deep.iterdir()
        assert (folder / "1").is_socket() and stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert_all_end(started)
    assert not folder.exists()
    assert worker.BINARY.stat().st_mtime_ns == installed.st_mtime_ns


@pytest.mark.parametrize(
    ("addresses", "cause"),
    [(0, "off the network"), (2, "off the network"), (1, "exit status: 3")],
)
def test_a_worker_that_is_unknown_or_exits_is_an_error(tmp_path, monkeypatch, addresses, cause):
    program = b"#!/bin/sh\nexit 3\n" + b"#" * 300 + b"\0[::]:\0" * addresses
    monkeypatch.setattr(worker, "BINARY", tmp_path / "worker")
    worker.BINARY.write_bytes(program)
    with worker.temporary_worker(), pytest.raises(UsageError, match=cause):
        add_up([1])
    assert worker.BINARY.read_bytes() == program


def test_a_worker_that_dies_is_an_error_and_not_a_hang(train, digits):
    def kill(*_):
        next(each for each in workers_of() if each.name() == "worker").kill()

    with pytest.raises(UsageError, match="ended unexpectedly"):
        train(digits, rounds=3, callback=kill, **QUICK)


def test_new_cohort_sizes_do_not_pile_up_in_the_worker(monkeypatch):
    """Each size's executor holds sessions in the worker until it is disposed of."""
    held, most_held = [], 0
    create, dispose = worker._Stub.get_executor, worker._Stub.dispose_executor

    def recording_create(stub, request):
        response = create(stub, request)
        held.append(response.executor.id)
        return response

    def recording_dispose(stub, request):
        held.remove(request.executor.id)
        return dispose(stub, request)

    monkeypatch.setattr(worker._Stub, "get_executor", recording_create)
    monkeypatch.setattr(worker._Stub, "dispose_executor", recording_dispose)
    total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    served = []
    with worker.temporary_worker():
        for size in [*range(1, 10), 1, 9]:
            assert total([1] * size) == size
            most_held = max(most_held, len(held))
            served += [each.pid for each in workers_of() if each.name() == "worker"]
    assert most_held == 4
    assert len(served) == 11 and len(set(served)) == 1


def test_a_secure_sum_is_simulated_with_its_range():
    @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
    def total(values):
        return tff.federated_secure_sum(values, max_input=7)

    with worker.temporary_worker():
        assert total([3, 7]) == 10
        with pytest.raises(Exception, match="larger than maximum"):
            total([3, 8])


@pytest.mark.slow
def test_without_tff_the_error_says_how_to_get_it():
    program = "import sys; sys.modules['tensorflow_privacy'] = None; from tffdp import tff"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "TffUnavailable" in result.stderr and "--no-deps" in result.stderr
