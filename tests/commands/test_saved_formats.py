"""What an earlier release saved must keep opening. The files in saved/ are never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import printed, voxels_of
from mpunet_variants.inference.model_file import ModelFile


@pytest.fixture(params=sorted((Path(__file__).parents[1] / "saved").iterdir()), ids=lambda path: path.name)
def saved(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "saved"))


def test_a_saved_model_predicts_what_it_did(saved):
    [path] = mpv.predict(saved / "finished", saved / "data/images/case_0.nii.gz", saved / "out").values()
    expected = voxels_of(saved / "predicted.nii.gz")
    assert np.sum(voxels_of(path) != expected) < 0.005 * np.count_nonzero(expected)
    assert ModelFile.open(saved / "finished").weights()


def test_a_saved_project_is_known_to_be_finished(saved):
    assert "already trained" in printed(mpv.train, saved / "finished")


def test_a_saved_checkpoint_resumes(saved):
    assert "Resuming from step 20" in printed(mpv.train, saved / "unfinished")
    assert mpv.info(saved / "unfinished").run.steps == 40
