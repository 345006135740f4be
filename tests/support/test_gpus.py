"""Finding GPUs, with stand-ins for NVML's calls."""

import pynvml
import pytest

from mpunet_variants.support import machine

CARDS = ["GPU-aa11", None, "GPU-aa22", "GPU-bb33"]  # the second is another job's, and the last is split
INSTANCES = ["MIG-cc44", None, "MIG-dd55"]


def found(value):
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    return value


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(CARDS),
        "DeviceGetHandleByIndex": lambda index: found(CARDS[index]),
        "DeviceGetUUID": str,
        "DeviceGetMigMode": lambda card: found({"GPU-aa22": [0, 1], "GPU-bb33": [1, 1]}.get(card)),
        "DeviceGetMaxMigDeviceCount": lambda card: len(INSTANCES),
        "DeviceGetMigDeviceHandleByIndex": lambda card, slot: found(INSTANCES[slot]),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setattr(machine, "_cards", machine._cards.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_every_device_open_to_this_job_is_named_by_its_uuid():
    assert machine.nvidia_gpus() == ["GPU-aa11", "GPU-aa22", "MIG-cc44", "MIG-dd55"]


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0", ["2", "0"]),
        ("0,2,-1,1", ["0", "2"]),
        ("1,3,0", ["1"]),
        ("0,,1", ["0"]),
        ("0,1,0", []),
        ("0,GPU-aa11", ["0"]),
        ("GPU-aa2,GPU-aa11", ["GPU-aa22", "GPU-aa11"]),
        ("GPU-b,GPU-aa,GPU-aa11", ["GPU-bb33"]),
        ("MIG-dd55,MIG-cc44,MIG-ee66", ["MIG-dd55", "MIG-cc44"]),
        ("MIG-GPU-bb33/1/0,MIG-GPU-ff/1/0", ["MIG-GPU-bb33/1/0"]),
    ],
)
def test_cuda_visible_devices(visible, names, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.nvidia_gpus() == names


def test_without_a_driver_there_are_none(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: found(None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert machine.nvidia_gpus() == []
