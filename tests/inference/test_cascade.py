"""Skipping the background must never cost a structure."""

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import TINY, dice, random_affine, world_of, write_blobs
from mpunet_variants.inference.localiser import Margins, coarse_image
from mpunet_variants.training.margins import CANDIDATES, choose_margins
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image

pytestmark = pytest.mark.xdist_group("search")
SHAPE = (64, 72, 64)


def rod_and_speck(seed):
    """A long rod, and far from it a ball only a few voxels across."""
    rng = np.random.default_rng(seed)
    affine = random_affine(rng, SHAPE, turn=0.05)
    world = world_of(SHAPE, affine)
    rod = (np.hypot(world[..., 0], world[..., 1] + 14) < 4) & (abs(world[..., 2]) < 22)
    speck = np.linalg.norm(world - [rng.uniform(-20, 20), 24, rng.uniform(-20, 20)], axis=-1) < 2.2
    image = np.select([rod, speck], [160, 250], 100) + rng.normal(0, 6, SHAPE)
    return image.astype(np.int16), (rod + 2 * speck).astype(np.uint8), affine


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    folder = write_blobs(tmp_path_factory.mktemp("rods"), range(6), rod_and_speck)
    mpv.init_project(folder / "p", folder, views=2, settings=TINY | {"block_mm": 3, "budget": 0.5})
    return mpv.Segmenter(mpv.train(folder / "p", steps=250))


def unseen_scan(seed):
    voxels, labels, affine = rod_and_speck(seed)
    grid = Grid(SHAPE, affine)
    return Image.from_array(voxels, grid), grid.to_canonical(labels)


@pytest.mark.parametrize("seed", [20, 21, 22])
def test_a_small_isolated_structure_survives_the_search(segmenter, seed, monkeypatch):
    image, truth = unseen_scan(seed)
    dense = segmenter.segment(image, dense=True).indices
    rows, predict = [], segmenter.predictor.view_probabilities
    monkeypatch.setattr(segmenter.predictor, "view_probabilities", lambda *a: rows.append(a[2].rows) or predict(*a))
    searched = segmenter.segment(image).indices
    assert sum(rows) < 0.25 * 2 * truth.size
    assert dice(searched, truth, 2) > 0.7
    means = [np.mean([dice(labels, truth, c) for c in (1, 2)]) for labels in (searched, dense)]
    assert means[0] == pytest.approx(means[1], abs=0.002)


@pytest.mark.parametrize("lost", [np.s_[:, :14, 9:], np.s_[:, 14:], np.s_[:]], ids=["rod's end", "speck", "everything"])
def test_what_the_localiser_misses_is_still_found(segmenter, lost, monkeypatch):
    image, truth = unseen_scan(20)
    mask = Margins.mask

    def purblind(margins, priors):
        found = mask(margins, priors)
        found[lost] = False
        return found

    monkeypatch.setattr(Margins, "mask", purblind)
    searched, dense = (segmenter.segment(image, dense=dense).indices for dense in (False, True))
    for c in (1, 2):
        assert dice(searched, truth, c) == pytest.approx(dice(dense, truth, c), abs=0.002)


def test_a_missing_class_costs_one_view_of_the_scan_and_is_explained(segmenter, monkeypatch):
    voxels, labels, affine = rod_and_speck(20)
    voxels[labels == 2] = 100
    image, rows, predict = Image.from_array(voxels, Grid(SHAPE, affine)), [], segmenter.predictor.view_probabilities
    monkeypatch.setattr(segmenter.predictor, "view_probabilities", lambda *a: rows.append(a[2].rows) or predict(*a))
    with pytest.warns(mpv.MpvWarning, match="lacked a class where the localiser pointed, so all of it was searched"):
        prediction = segmenter.predict(image)
    assert sum(rows) < 0.25 * 2 * labels.size
    assert "empty: class 2" in prediction.flags
    assert dice(prediction.to_array(), segmenter.predict(image, dense=True).to_array(), 1) > 0.99


def test_no_search_where_it_is_unsafe_on_any_scan_or_does_not_pay():
    cheap, unsafe = np.linspace(0.1, 0.2, len(CANDIDATES)), np.full(len(CANDIDATES), np.inf)
    assert choose_margins([cheap, np.where(cheap > 0.1, cheap, np.inf)]) == CANDIDATES[1]
    assert choose_margins([cheap, unsafe]) is None
    assert choose_margins([cheap + 0.5]) is None


def test_every_voxel_counts_in_the_coarse_image():
    voxels = np.random.default_rng(0).random((7, 6, 5, 2), np.float32)
    coarse = coarse_image(Image.from_array(voxels, Grid((7, 6, 5), np.diag([1, 1, 1.5, 1]))), 3)
    assert coarse.grid.shape == (3, 2, 3)
    for i, j, k in np.ndindex(3, 2, 3):
        block = voxels[3 * i : 3 * i + 3, 3 * j : 3 * j + 3, 2 * k : 2 * k + 2]
        np.testing.assert_allclose(coarse.voxels[i, j, k], block.mean(axis=(0, 1, 2)), rtol=1e-5)
