import numpy as np
import pytest
from scipy import ndimage

from mpunet_variants.synthesis.scanner import blurred
from mpunet_variants.training import scanner_faults
from mpunet_variants.training.scanner_faults import degraded
from mpunet_variants.volumes.volume import robust_scaling


def scaled(voxels):
    scaling = np.array(robust_scaling(voxels.ravel()))
    return ((voxels - scaling[1]) / scaling[2]).astype(np.float32), scaling


@pytest.fixture
def slab():
    tissue = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(7, 48, 48)), 1)
    return np.clip(100 + 35 * tissue / tissue.std(), 0, None)


def test_blur_across_planes_equals_scipys(slab):
    ours, theirs = blurred(slab, (0.7, 1.2, 1.5)), ndimage.gaussian_filter(slab, (0.7, 1.2, 1.5))
    np.testing.assert_allclose(ours[3, 6:-6, 6:-6], theirs[3, 6:-6, 6:-6], rtol=0.015)  # the tails are left out


def test_a_gamma_looks_like_that_of_a_scan_scaled_by_its_own_quartiles(slab, monkeypatch):
    monkeypatch.setattr(scanner_faults, "CHANCES", (0, 0, 0, 0, 1))
    for seed in range(5):
        result = degraded(*scaled(slab), 1, np.random.default_rng(seed), is_ct=False)
        nearest = min(np.abs(result - scaled(slab**power)[0]).mean() for power in np.geomspace(0.5, 2, 30))
        assert nearest < 0.06 and not np.allclose(result, scaled(slab)[0], atol=0.02)


def test_ct_keeps_its_values_and_mri_does_not():
    tissue, scaling = np.ones((3, 48, 48), np.float32), np.array([-1000, 50, 50])

    def means(is_ct):
        return [degraded(tissue, scaling, 1, np.random.default_rng(seed), is_ct=is_ct).mean() for seed in range(40)]

    assert np.abs(np.array(means(is_ct=True)) - 1).max() < 0.1 < np.std(means(is_ct=False))
