import gc
import os
import shutil
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in two processes

import pytest
from hypothesis import HealthCheck, settings

import mpunet_variants as mpv
from helpers import TINY, blob_scan, write_blobs

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # each training starts with a full collection, which need not go over TensorFlow's modules


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MPV_TEST_DATA"):
        pytest.skip("MPV_TEST_DATA names no data folder")
    return Path(os.environ["MPV_TEST_DATA"])


@pytest.fixture(scope="session")
def blobs(tmp_path_factory):
    """A small data folder that no test may change."""
    return write_blobs(tmp_path_factory.mktemp("blobs"), range(5))


@pytest.fixture
def data(blobs, tmp_path):
    return Path(shutil.copytree(blobs, tmp_path / "data"))


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("unseen"), range(50, 53))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A project that has learnt the blobs. Some scans are tight, or it would miss a bar near the scan's edge."""
    project, scans = tmp_path_factory.mktemp("trained"), tmp_path_factory.mktemp("many")
    write_blobs(scans, range(16), lambda seed: blob_scan(seed, (22, 19 if seed >= 8 else 24, 20)))
    gentle = {"batch_size": 16, "scanner": 0, "posed": 0.5, "elastic_probability": 1 / 3}  # for so few steps
    settings = TINY | gentle | {"classes.5": "ball", "levels": 3, "foreground": 0.5}
    mpv.init_project(project, scans, views=4, settings=settings)
    mpv.train(project, steps=400)
    return project


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("mpunet_variants.reports.study.study_figures", lambda results: [])
