"""bin/setup and bin/mpv, with stand-ins for Python, pip and nvidia-smi."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = r"""#!/usr/bin/env bash
case "$2" in
venv)
  mkdir -p "$4/bin" "$4/lib/python/site-packages"
  for name in python pip; do cp "$0" "$4/bin/$name"; done
  printf '#!/bin/sh\necho ran\n' >"$4/bin/mpv" && chmod +x "$4/bin/mpv" ;;
pip) echo "$*" >>pip.log && [ ! -e offline ] ;;
esac
"""
NVIDIA_SMI = "#!/bin/sh\n[ -e gpu ] && echo 'GPU 0: Tesla V100'\n"


@pytest.fixture
def call(tmp_path):
    """Run a script in a copy of the checkout, and return its result and pip's arguments."""
    shutil.copytree(ROOT / "bin", tmp_path / "bin")
    for name in ("setup.cfg", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name, script in {"python3": PYTHON, "nvidia-smi": NVIDIA_SMI}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    def call(command, *, gpu=False, offline=False):
        for name, present in {"gpu": gpu, "offline": offline}.items():
            (tmp_path / name).touch() if present else (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / "pip.log").write_text("")
        result = subprocess.run(command.split(), cwd=tmp_path, env=environment, capture_output=True, text=True)
        return result, (tmp_path / "pip.log").read_text()

    return call


def test_an_offline_gpu_node_uses_the_login_nodes_environment(call, tmp_path):
    assert "[train,pictures,tensorflow-cpu]" in call("bin/mpv")[1]
    result, pip = call("bin/mpv", gpu=True, offline=True)
    assert (result.stdout, pip) == ("ran\n", "")
    [line] = result.stderr.splitlines()
    assert "bin/setup gpu" in line

    assert "--force-reinstall --no-deps onnxruntime-gpu" in call("bin/setup gpu")[1]
    result, pip = call("bin/mpv", gpu=True, offline=True)
    assert (result.stdout, result.stderr, pip) == ("ran\n", "", "")

    (tmp_path / "constraints.txt").write_text("")
    result, pip = call("bin/mpv", gpu=True, offline=True)
    assert (result.stdout, pip) == ("ran\n", "")
    assert "out of date" in result.stderr
    assert "[gpu,train,pictures,tensorflow]" in call("bin/mpv")[1]


def test_a_first_run_beside_a_gpu_installs_its_packages(call):
    assert "[gpu,train,pictures,tensorflow]" in call("bin/mpv", gpu=True)[1]


def test_a_light_environment_stays_light_until_training_is_asked_for(call, tmp_path):
    assert call("bin/setup light", gpu=True)[1].endswith(f"--editable {tmp_path.resolve()}\n")
    for gpu in (False, True):
        result, pip = call("bin/mpv", gpu=gpu)
        assert (result.stdout, result.stderr, pip) == ("ran\n", "", "")
    (tmp_path / "constraints.txt").write_text("")
    assert call("bin/mpv")[1].endswith(f"--editable {tmp_path.resolve()}\n")
    assert call("bin/setup pictures")[1].endswith("[pictures]\n")
    assert "tensorflow-cpu" in call("bin/setup train")[1]
    assert call("bin/mpv")[1] == ""
    assert "delete it first" in call("bin/setup light")[0].stderr


def test_a_failed_installation_is_tried_again_as_it_was_asked_for(call):
    assert call("bin/setup light", offline=True)[0].returncode != 0
    result, pip = call("bin/mpv")
    assert result.stdout == "ran\n"
    assert "--editable" in pip
    assert "[" not in pip  # no extras


def test_a_misspelt_extra_is_refused(call):
    result, pip = call("bin/setup lite")
    assert (result.returncode, pip) == (1, "")
    assert "no extra named 'lite'" in result.stderr
