"""Locks on a file system without `flock`, as Lustre can be mounted."""

import subprocess
import sys

import pytest

HOLDER = """
import errno, fcntl, os, pathlib, socket, sys

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, socket.gethostname = flock, lambda: sys.argv[2]
from mpunet_variants.support.files import locked

with locked(pathlib.Path(sys.argv[1])):
    os._exit(9)
"""


def die_holding(folder, host):
    return subprocess.run([sys.executable, "-c", HOLDER, folder, host], capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
def test_a_lock_left_by_a_kill_is_taken_over_on_its_machine_and_named_on_another(tmp_path):
    assert [die_holding(tmp_path, "one").returncode for _ in range(2)] == [9, 9]
    assert f"remove {tmp_path / '.lock'}," in die_holding(tmp_path, "other").stderr
    (tmp_path / ".lock").unlink()
    assert die_holding(tmp_path, "other").returncode == 9
