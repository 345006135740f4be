"""A step on shards is Keras's own step on the whole batch."""

import numpy as np
import pytest

from mpunet_variants.networks.assembly import assemble
from mpunet_variants.networks.backend import has_bfloat16, keras
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.settings.schema import Network
from mpunet_variants.training.losses import segmentation_loss
from mpunet_variants.training.optimizers import ConvMuon
from mpunet_variants.training.sharded import ShardedNetwork


def compiled(settings):
    keras.utils.set_random_seed(0)
    network = assemble(settings, 2, 3)
    network.compile(keras.optimizers.SGD(0.1), segmentation_loss(1), jit_compile=False)
    network.optimizer.build(network.trainable_variables)
    return network


@pytest.mark.parametrize(("name", "cores"), [("unet", 16), ("unet2plus-ds", 2), ("bcdu-d1", 1)])
def test_shards_give_the_whole_batchs_loss_weights_and_statistics(name, cores):
    settings = network_settings(name, "fast", Network(width=8, max_width=8, levels=2, stem=2))
    rng, side = np.random.default_rng(0), 2 * settings.multiple
    # Slices so unlike that no shard's own statistics would do.
    pixels = (rng.normal(size=(3, side, side, 2)) * np.array([1, 3, 9])[:, None, None, None]).astype(np.float32)
    soft_labels = rng.dirichlet([1, 1, 1], (3, side, side)).astype(np.float32)
    whole, parts = compiled(settings), compiled(settings)
    sharded = ShardedNetwork(parts, 1, cores)
    expected = whole.train_on_batch(pixels, soft_labels)
    assert float(sharded.train_on_batch(pixels, soft_labels)) == pytest.approx(expected, rel=1e-4)
    for ours, theirs in zip(parts.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(sharded.predict_on_batch(pixels), whole(pixels), atol=2e-3)


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (1, 1, 4, 16)])
def test_muon_steps_along_the_gradients_singular_vectors(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    kernels = [keras.Variable(np.zeros(shape, np.float32)) for _ in range(2)]
    ConvMuon(learning_rate=1.0).apply([keras.ops.array(gradient), keras.ops.array(-100 * gradient)], kernels)
    left, _, right = np.linalg.svd(gradient.reshape(-1, shape[-1]), full_matrices=False)
    step = -kernels[0].numpy().reshape(-1, shape[-1])
    assert np.corrcoef(step.ravel(), (left @ right).ravel())[0, 1] > 0.97
    assert np.sqrt(np.mean(step**2)) == pytest.approx(0.2, rel=0.3)
    np.testing.assert_allclose(kernels[1].numpy(), -kernels[0].numpy(), atol=1e-3)


def test_no_bfloat16_where_onednn_may_not_use_it(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert not has_bfloat16()
