import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import BALL, TINY, voxels_of
from mpunet_variants import networks
from mpunet_variants.networks.assembly import assemble
from mpunet_variants.networks.backend import keras, layers, ops
from mpunet_variants.networks.lstm import hard_gate, two_step_lstm
from mpunet_variants.networks.onnx_export import receptive_radius
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.settings.schema import Network
from test_networks import assert_onnx_matches, seeded_weights  # noqa: F401

PAPER_PARAMETERS = {
    "bcdu-d1": 8_861_189,
    "bcdu-d3": 20_659_717,
    "light-busu": 2_561_093,
    "busu": 107_890_373,
    "ladder-bcdu": 41_280_709,
    "laddernet": 1_381_652,
}


@pytest.mark.parametrize("core", PAPER_PARAMETERS)
def test_parameter_counts(core):
    with keras.StatelessScope(initialize_variables=False):  # orthogonal starts of this size take long
        assert networks.build(core, channels=1, classes=2, preset="paper").count_params() == PAPER_PARAMETERS[core]
        assert networks.build(core, channels=1, classes=2, preset="fast").count_params() < 1_500_000


@pytest.mark.parametrize("core", PAPER_PARAMETERS)
@pytest.mark.parametrize(("preset", "stem", "classes"), [("paper", 1, 2), ("fast", 2, 3)])
def test_onnx_matches_keras(core, preset, stem, classes):
    settings = network_settings(core, preset, Network(stem=stem)).model_copy(update={"width": 6, "max_width": 12})
    assert_onnx_matches(assemble(settings, 3, classes), (2, 32, 48, 3))


@pytest.mark.parametrize("core", ["busu", "laddernet"])
def test_three_unequal_linked_and_bidirectional_us(core):
    settings = Network(core=core, width=4, levels=2, depths=(3, 1, 2), lateral=True, bidirectional=True)
    network = assemble(settings, 1, 3)
    assert_onnx_matches(network, (1, 16, 24, 1))
    one_way = assemble(settings.model_copy(update={"bidirectional": False}), 1, 3)
    assert (network.count_params() > one_way.count_params()) == (core == "busu")


def test_the_unrolled_lstm_equals_that_of_keras():
    rng = np.random.default_rng(0)
    skip, up = rng.normal(size=(2, 2, 6, 7, 4)).astype(np.float32)
    inputs = [keras.Input((6, 7, 4)) for _ in range(2)]
    ours = keras.Model(inputs, two_step_lstm(*inputs, 3))
    theirs = layers.ConvLSTM2D(3, 3, padding="same", go_backwards=True, recurrent_activation=hard_gate)
    theirs.build((None, 2, 6, 7, 4))
    np.testing.assert_array_equal(ours.get_weights()[1], theirs.get_weights()[2])  # the forget gate starts open
    kernel, bias, recurrent = weights = [rng.normal(0, 0.3, w.shape).astype(np.float32) for w in ours.get_weights()]
    ours.set_weights(weights)
    theirs.set_weights([kernel, recurrent, bias])
    expected = ops.convert_to_numpy(theirs(np.stack([skip, up], 1)))
    np.testing.assert_allclose(ops.convert_to_numpy(ours([up, skip])), expected, atol=1e-5)


@pytest.mark.parametrize("core", ["unet", "unet3plus-ds", "light-busu", "laddernet"])
def test_nothing_beyond_the_stated_reach_affects_a_pixel(core):
    network = assemble(network_settings(core, "fast", Network(width=8, levels=3, stem=2)), 1, 2)
    pixels = np.random.default_rng(0).normal(size=(1, 16, 512, 1)).astype(np.float32)
    altered = np.concatenate([pixels[:, :, :251], pixels[:, :, 251:] + 50], axis=2)
    changed = np.flatnonzero(
        np.abs(network.predict_on_batch(pixels) - network.predict_on_batch(altered)).max((0, 1, 3))
    )
    assert 251 - receptive_radius(network) <= changed.min() < 245


@pytest.mark.parametrize("core", ["light-busu", "laddernet"])
def test_a_chain_is_cross_validated_on_volumes(core, blobs, tmp_path):
    mpv.init_project(tmp_path, blobs, views=2, settings=TINY | {"depths": [1, 1]})
    scores = mpv.cv(tmp_path, folds=2, models=[core], steps=80)
    assert scores["dice"][scores["label"] == BALL].mean() > 0.8
    assert voxels_of(tmp_path / f"cv/{core}_2v/predictions/case_0.nii.gz").shape == (22, 24, 20)
