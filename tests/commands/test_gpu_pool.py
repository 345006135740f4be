"""Real processes and signals. The GPUs are only names."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mpunet_variants.commands import executors, gpu_pool
from mpunet_variants.support.machine import cores
from mpunet_variants.training.checkpointer import Checkpointer


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(executors, "nvidia_gpus", lambda: ["4", "7"])


def test_several_gpus_get_a_process_each_and_share_the_cores():
    gpu, handler = partial(os.getenv, "CUDA_VISIBLE_DEVICES"), signal.getsignal(signal.SIGTERM)
    results = dict(executors.run_tasks({"a": gpu, "b": gpu, "bad": partial(int, "x"), "cores": cores}, None))
    assert isinstance(results.pop("bad"), ValueError)
    assert results == {"a": "4", "b": "7", "cores": max(1, cores() // 2)}
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_process_that_dies_fails_only_its_own_task():
    results = dict(gpu_pool.run_on_gpus({0: partial(os._exit, 3), 1: partial(abs, -2)}, ["4"]))
    assert "GPU 4 ended with status 3" in str(results[0])
    assert results[1] == 2


def fold(path):
    """Trains for ever, and is slow to save."""

    def save(path):
        time.sleep(0.3)
        path.touch()

    checkpoint = SimpleNamespace(state=SimpleNamespace(seconds=0), save=save)
    checkpointer = Checkpointer(path.with_suffix(".saved"), checkpoint, 0)
    checkpointer._next_save = float("inf")
    with checkpointer.signals_deferred():
        path.with_suffix(".started").touch()
        while True:
            time.sleep(0.02)
            checkpointer.tick()


def study(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored if the tests run in the background
    executors.nvidia_gpus = lambda: ["4", "7"]
    dict(executors.run_tasks({n: partial(fold, Path(folder, str(n))) for n in range(5)}, None))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, -2), (os.kill, signal.SIGTERM, 143), (os.kill, signal.SIGKILL, -9)],
)
def test_a_stop_saves_the_running_folds_and_starts_no_other(send, number, status, tmp_path):
    command = [sys.executable, "-c", f"import {Path(__file__).stem} as t; t.study({str(tmp_path)!r})"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    with subprocess.Popen(command, env=environment, start_new_session=True) as parent:
        try:
            while len(list(tmp_path.iterdir())) < 2:
                assert parent.poll() is None
                time.sleep(0.02)
            children = psutil.Process(parent.pid).children()
            for _ in range(2):  # as a wrapper would
                send(parent.pid, number)
                time.sleep(0.05)
            assert parent.wait(120) == status
            assert number == signal.SIGKILL or len(list(tmp_path.glob("*.saved"))) == 2
            deadline = time.monotonic() + 120
            while any(map(is_alive, children)):
                assert time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.saved", "0.started", "1.saved", "1.started"]
