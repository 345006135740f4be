"""The 8-bit network, and the GPU's path with a stand-in for CUDA."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import mpunet_variants as mpv
from helpers import BALL, BAR, TINY, blob_scan, dice, image_at
from mpunet_variants.inference import runtime
from mpunet_variants.inference.model_file import NETWORK, QUANTISED, ModelFile
from mpunet_variants.planes.sampling import sample_input
from mpunet_variants.training import quantisation
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image


def test_eight_bits_give_the_same_labels_and_cannot_saturate(trained, unseen):
    model, image = ModelFile.open(trained), image_at(unseen / "images/case_50.nii.gz")
    pixels = sample_input(image, None, model.manifest.settings.planes, np.eye(4)[:3], (20, 24, 20))
    graph = quantisation.quantised(model.read(NETWORK), [pixels])
    exact, rounded = (runtime.Runtime(each, 3).run(pixels).argmax(axis=-1) for each in (model.read(NETWORK), graph))
    assert min(dice(exact, rounded, index) for index in (1, 2)) > 0.97
    arrays = map(numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
    # Without VNNI, two products of a byte and a weight are added in 16 bits.
    assert 0 < 2 * 255 * max(int(abs(array).max()) for array in arrays if array.dtype == np.int8) < 2**15


@pytest.mark.parametrize("is_lossy", [False, True])
def test_the_copy_is_kept_only_if_validation_shows_no_loss(is_lossy, blobs, tmp_path, monkeypatch):
    make = quantisation.quantised
    monkeypatch.setattr(
        quantisation, "quantised", lambda graph, pixels: make(graph, [pixels[0] / 1000]) if is_lossy else graph
    )
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY)
    model = ModelFile.open(mpv.train(tmp_path, steps=60))
    assert model.manifest.quantised is not is_lossy
    if not is_lossy:
        assert model.read(QUANTISED) == model.read(NETWORK)


@pytest.fixture
def cuda(monkeypatch):
    """Sessions that ask for CUDA run on the CPU, note their shapes, and fail once `runs_left` is spent."""
    state, real = SimpleNamespace(shapes=[], runs_left=np.inf), runtime._session

    def session(graph, provider):
        made, shapes = real(graph, runtime.CPU), set()
        if provider == runtime.CPU:
            return made
        state.shapes.append(shapes)

        def run(names, inputs):
            state.runs_left -= 1
            if state.runs_left < 0:
                raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
            shapes.add(inputs["pixels"].shape)
            return made.run(names, inputs)

        return SimpleNamespace(run=run)

    monkeypatch.setattr(runtime, "_session", session)
    monkeypatch.setattr(runtime, "has_cuda", lambda: True)
    monkeypatch.setattr(runtime, "nvidia_gpus", lambda: ["0"])
    return state


def least_dice(segmenter, seed, shape=(22, 24, 20)):
    voxels, labels, affine = blob_scan(seed, shape)
    found = segmenter.predict(Image.from_array(voxels, Grid(shape, affine))).to_array()
    return min(dice(found, labels, value) for value in (BALL, BAR))


def test_a_gpu_sees_a_few_fixed_shapes_with_a_session_for_each(trained, cuda):
    segmenter = mpv.Segmenter(trained)
    assert all(least_dice(segmenter, 60 + n, (22 + 3 * n, 24 + n, 20 + 2 * n)) > 0.8 for n in range(3))
    assert segmenter.predictor.runtime.on_gpu
    assert set(map(len, cuda.shapes)) == {1}
    assert len(cuda.shapes) <= 3


@pytest.mark.parametrize("runs", [0, 3])
def test_a_cuda_failure_is_named_and_the_cpu_takes_over(runs, trained, cuda):
    cuda.runs_left = runs
    with pytest.warns(mpv.MpvWarning, match="goes on with the CPU: CUDNN_STATUS_EXECUTION_FAILED"):
        assert least_dice(mpv.Segmenter(trained), 60) > 0.8
