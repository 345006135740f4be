"""What setup.py asks for, and what the lock holds."""

import runpy
import sys
from configparser import ConfigParser
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
LINES = (ROOT / "constraints.txt").read_text().splitlines()
LOCKED = dict(line.split(" ;")[0].split("==") for line in LINES if not line.startswith("#"))


def test_the_lock_satisfies_setup_cfg():
    config = ConfigParser()
    config.read(ROOT / "setup.cfg")
    lists = [config["options"]["install_requires"], *config["options.extras_require"].values()]
    for wanted in map(Requirement, filter(None, "\n".join(lists).splitlines())):
        assert LOCKED[canonicalize_name(wanted.name)] in wanted.specifier, wanted


def test_both_gpu_runtimes_are_locked_to_cuda_12():
    assert Version(LOCKED["onnxruntime-gpu"]) < Version("1.27")
    assert all(name.endswith("-cu12") for name in LOCKED if name.startswith("nvidia-") and name != "nvidia-ml-py")


def test_the_locked_cudnn_runs_on_a_v100():
    assert Version("9") <= Version(LOCKED["nvidia-cudnn-cu12"]) < Version("9.11")


def test_both_builds_of_tensorflow_are_one_release():
    assert LOCKED["tensorflow"] == LOCKED["tensorflow-cpu"]


@pytest.mark.parametrize("light", ["", "1"])
def test_pip_installs_training_unless_told_otherwise(monkeypatch, light):
    given = {}
    monkeypatch.setitem(sys.modules, "setuptools", SimpleNamespace(setup=given.update))
    monkeypatch.setenv("MPV_LIGHT", light)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    names, training = {Requirement(line).name for line in given["install_requires"]}, {"keras", "onnx", "tensorflow"}
    assert "onnxruntime" in names
    assert names & training == (set() if light else training)
