import re

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import BALL, TINY, TINY_FLAGS, run, voxels_of
from mpunet_variants import networks
from mpunet_variants.inference.runtime import onnxruntime
from mpunet_variants.networks.assembly import assemble
from mpunet_variants.networks.backend import keras, layers, ops
from mpunet_variants.networks.onnx_export import to_onnx
from mpunet_variants.settings.schema import Network
from mpunet_variants.training.checkpoint import Checkpoint
from mpunet_variants.training.losses import segmentation_loss
from mpunet_variants.training.optimizers import inverse_roots

PAPER_PARAMETERS = {
    "unet": 62_061_823,
    "unet2plus": 36_643_528,
    "unet2plus-ds": 36_645_088,
    "unet3plus": 26_975_432,
    "unet3plus-ds": 26_991_336,
}


@pytest.mark.parametrize("core", PAPER_PARAMETERS)
def test_parameter_counts(core):
    assert networks.build(core, channels=1, classes=8, preset="paper").count_params() == PAPER_PARAMETERS[core]
    assert networks.build(core, channels=1, classes=8, preset="fast").count_params() < 1_000_000


@pytest.fixture(autouse=True)
def seeded_weights():
    keras.utils.set_random_seed(0)


def assert_onnx_matches(network, shape):
    rng = np.random.default_rng(0)
    # Fresh biases and statistics are all 0 or 1, which would hide a swap.
    network.set_weights([w + rng.uniform(0, 0.1, w.shape) * (w.ndim == 1) for w in network.get_weights()])
    pixels = rng.normal(size=shape).astype(np.float32)
    # Untrained logits can be all but equal or saturated, which would hide a fault too.
    heads = [layer for layer in network.layers if re.fullmatch(r"head_\d+", layer.name)]
    logits = keras.Model(network.input, {head.name: head.output for head in heads})(pixels)
    for head in heads:
        head.kernel.assign(head.kernel / ops.std(logits[head.name]))
    session = onnxruntime.InferenceSession(to_onnx(network))
    [actual] = session.run(None, {session.get_inputs()[0].name: pixels.transpose(0, 3, 1, 2).copy()})
    expected = ops.convert_to_numpy(network(pixels))
    assert expected.std() > 0.01
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("core", PAPER_PARAMETERS)
@pytest.mark.parametrize(("lean", "stem"), [(False, 1), (True, 2), (True, 3)])
def test_onnx_matches_keras(core, lean, stem):
    network = assemble(Network(core=core, width=6, levels=3, lean=lean, stem=stem), 3, 4)
    assert_onnx_matches(network, (2, 24, 48, 3))


@pytest.mark.parametrize("core", PAPER_PARAMETERS)
def test_each_core_trains_and_predicts_through_the_command_line(core, blobs, unseen, tmp_path):
    mpv.init_project(tmp_path / "p", blobs, model=core, views=1, settings=TINY | {"levels": 3})
    trained = run("train", tmp_path / "p", "--steps", 80)
    assert (trained.returncode, trained.stderr) == (0, "")
    assert run("predict", tmp_path / "p", unseen / "images/case_50.nii.gz", "-o", tmp_path / "o").returncode == 0
    truth, guess = voxels_of(unseen / "labels/case_50.nii.gz"), voxels_of(tmp_path / "o/case_50.nii.gz")
    assert np.mean(guess[truth == BALL] == BALL) > 0.7


def two_convolutions(x, settings):
    return [layers.Conv2D(8, 3, padding="same", activation="relu")(layers.Conv2D(8, 3, padding="same")(x))]


def test_a_users_core_trains_by_name_and_its_model_needs_no_import(blobs, unseen, tmp_path):
    networks.register("mine")(two_convolutions)
    assert networks.build("mine", channels=2, classes=3).output_shape == (None, None, None, 3)
    mpv.init_project(tmp_path / "p", blobs, model="test_networks:two_convolutions", views=1, settings=TINY)
    mpv.train(tmp_path / "p", steps=5)
    assert run("predict", tmp_path / "p", unseen / "images", "-o", tmp_path / "o").returncode == 0


def test_an_architecture_that_cannot_be_exported_is_refused_before_training(blobs, tmp_path, monkeypatch):
    mpv.init_project(tmp_path / "p", blobs, model="test_networks:two_convolutions", views=1, settings=TINY)
    monkeypatch.setattr("mpunet_variants.training.trainer.to_onnx", lambda network: b"no graph")
    with pytest.raises(mpv.MpvError, match="two_convolutions' cannot be exported to ONNX"):
        mpv.train(tmp_path / "p", steps=5)
    assert Checkpoint.load(tmp_path / "p/checkpoint.npz").state.main is None


def test_other_layers_are_exported_by_keras():
    pytest.importorskip("tf2onnx")
    networks.register("leaky")(lambda x, settings: [layers.LeakyReLU(0.1)(layers.Conv2D(4, 3, padding="same")(x))])
    assert_onnx_matches(assemble(Network(core="leaky"), 3, 2), (2, 8, 16, 3))


def test_a_misspelt_core_gets_the_nearest_name(blobs, tmp_path):
    result = run("init-project", tmp_path / "p", "--data", blobs, "--model", "unet2plu", *TINY_FLAGS)
    assert result.returncode == 1
    assert result.stderr == "Error: Unknown architecture 'unet2plu'. Did you mean 'unet2plus'?\n"


def test_orthogonalising_keeps_directions_and_evens_their_lengths():
    matrix = np.random.default_rng(0).normal(size=(144, 16)).astype(np.float32) * np.geomspace(1, 0.03, 16, dtype="f")
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ matrix @ ops.convert_to_numpy(inverse_roots(ops.array([matrix.T @ matrix])))[0] @ right.T
    np.testing.assert_allclose(inner, np.diag(np.diag(inner)), atol=0.01)
    np.testing.assert_allclose(np.diag(inner), 1, atol=0.35)


def test_ignored_pixels_do_not_affect_the_loss():
    shares = np.float32([[[[1, 0], [0, 1], [0, 0]]]])
    a, b = (np.float32([[[[0.8, 0.2], [0.4, 0.6], [p, 1 - p]]]]) for p in (0.1, 0.9))
    assert float(segmentation_loss(1)(shares, a)) == pytest.approx(float(segmentation_loss(1)(shares, b)))
    assert float(segmentation_loss(0)(shares, a)) == pytest.approx(-np.log(0.8 * 0.6) / 3)
