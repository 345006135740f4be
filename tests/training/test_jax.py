import os
from importlib.util import find_spec

import pytest

import mpunet_variants as mpv
from helpers import BALL, BAR, TINY, dice, run, voxels_of


@pytest.mark.skipif(not find_spec("jax"), reason="needs the jax extra")
def test_a_training_on_jax_learns(blobs, unseen, tmp_path):
    project = tmp_path / "project"
    mpv.init_project(project, blobs, views=3, settings=TINY | {"foreground": 0.5})
    # A module of that name which cannot be imported shows that TensorFlow takes no part.
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run("train", project, "--steps", 100, env=os.environ | {"KERAS_BACKEND": "jax", "PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    for file in mpv.predict(project, unseen / "images", tmp_path / "predictions").values():
        prediction, reference = voxels_of(file), voxels_of(unseen / "labels" / file.name)
        assert dice(prediction, reference, BALL) > 0.85
        assert dice(prediction, reference, BAR) > 0.6
