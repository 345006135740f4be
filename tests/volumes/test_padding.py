"""Constant borders and fill change neither labels nor training."""

from pathlib import Path

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage

import helpers
from helpers import save
from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.fingerprint import span
from mpunet_variants.cohort.survey import survey
from mpunet_variants.errors import MpvError
from mpunet_variants.inference.segmenter import Segmenter
from mpunet_variants.settings.schema import Reading
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.padding import unpadded
from mpunet_variants.volumes.volume import Image, LabelMap

FORMAT_1 = Path(__file__).parents[1] / "saved/format_1/finished/model.mpv"


def blob_scan(*arguments):
    """With one constant plane of its own."""
    voxels, labels, affine = helpers.blob_scan(*arguments)
    voxels[:, :, 0] = -30
    return voxels, labels, affine


def image_of(voxels, affine):
    return Image.from_array(voxels, Grid(voxels.shape[:3], affine))


def padded(voxels, affine, rng, values=(0, -1024, 100, 3000.5, np.nan), least=0):
    """Borders of random thickness and value, added side by side. Also returns where the scan lies."""
    voxels, shape, start = voxels.astype(np.float32), voxels.shape, np.zeros(3, int)
    for side in rng.permutation(6):
        widths = np.zeros((voxels.ndim, 2), int)
        widths[side // 2, side % 2] = rng.integers(least, 6)
        voxels, start = np.pad(voxels, widths, constant_values=rng.choice(values)), start + widths[:3, 0]
    box = tuple(slice(at, at + side) for at, side in zip(start, shape, strict=False))
    return voxels, affine @ from_matvec(np.eye(3), -start), box


@pytest.mark.parametrize("seed", range(40))
def test_any_borders_leave_the_same_image(seed):
    voxels, _, affine = blob_scan(seed)
    voxels = np.stack([voxels, -voxels], axis=-1) if seed % 2 else voxels
    plain = unpadded(image_of(voxels, affine))
    found = unpadded(image_of(*padded(voxels, affine, np.random.default_rng(seed))[:2]))
    np.testing.assert_array_equal(found.voxels, plain.voxels)
    np.testing.assert_array_equal(found.scaling, plain.scaling)
    np.testing.assert_allclose(found.grid.voxel_to_world, plain.grid.voxel_to_world, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_padding_changes_no_label_or_map(seed, trained):
    segmenter, rng = Segmenter(trained if seed % 2 else FORMAT_1), np.random.default_rng(seed)
    voxels, _, affine = blob_scan(seed)
    larger, moved, box = padded(voxels, affine, rng, *([] if seed % 2 else [(-1024, 3000), 2]))
    plain, found = segmenter.predict(image_of(voxels, affine)), segmenter.predict(image_of(larger, moved))
    assert plain.to_array().any()
    for read, outside in [
        (lambda prediction: prediction.to_array(), 0),
        (lambda prediction: prediction.probability(0), 1),
        (lambda prediction: prediction.uncertainty(), 0),
    ]:
        expected = np.full(larger.shape, outside, np.float32)
        expected[box] = read(plain)
        np.testing.assert_array_equal(read(found), expected)
    assert (found.flags, found.source.notes) == (plain.flags, plain.source.notes)


def test_maps_are_right_without_being_asked_for():
    voxels, _, affine = blob_scan(1)
    segmenter, image = Segmenter(FORMAT_1), image_of(voxels, affine)
    plain, asked = segmenter.predict(image), segmenter.predict(image, probabilities=True, uncertainty=True)
    assert asked.probability(1).any()
    np.testing.assert_array_equal(plain.probability(1), asked.probability(1))
    np.testing.assert_array_equal(plain.uncertainty(), asked.uncertainty())


@pytest.mark.parametrize("kind", ["circle", "oblique"])
def test_the_value_of_fill_makes_no_difference(kind):
    voxels, _, affine = blob_scan(0, (40, 40, 30))
    voxels = voxels[:, :, 1:]
    x, y, _ = np.indices(voxels.shape) - 19.5
    turned = ndimage.rotate(ndimage.rotate(np.ones(x.shape), 20, order=0, reshape=False), 9, (1, 2), False, order=0)
    outside = np.hypot(x, y) > 20 if kind == "circle" else turned == 0
    first, *others = (unpadded(image_of(np.where(outside, fill, voxels), affine)) for fill in (-3024, -1024, 2000))
    np.testing.assert_array_equal(first.fill, Grid(voxels.shape, affine).to_canonical(outside))
    np.testing.assert_allclose(first.scaling[0, 1:], image_of(voxels, affine).scaling[0, 1:], atol=1)
    for other in others:
        np.testing.assert_array_equal(other.voxels, first.voxels)
        np.testing.assert_array_equal(other.scaling, first.scaling)


def test_fill_that_resampling_blurred_stays_out_of_the_scaling():
    voxels, _, affine = blob_scan(0, (40, 40, 30))
    x, y, _ = np.indices((40, 40, 29)) - 19.5
    share = np.clip(np.hypot(x, y) - 19, 0, 1)
    found = unpadded(image_of((1 - share) * voxels[:, :, 1:] - 3024 * share, affine))
    assert found.scaling[0, 0] > 0


def test_clipped_air_inside_the_body_is_no_fill():
    voxels, _, affine = blob_scan(0, (40, 40, 30))
    x, y, z = np.indices(voxels.shape) - 19.5
    lung = (abs(x - 9) < 4) & (abs(y) < 4) & (abs(z) < 5)
    found = unpadded(image_of(np.where((np.hypot(x, y) > 20) | lung, 0, voxels)[:, :, 1:], affine))
    assert not Grid(voxels[:, :, 1:].shape, affine).from_canonical(found.fill)[lung[:, :, 1:]].any()


def test_a_format_1_model_sees_the_borders_that_scans_come_with():
    voxels, _, affine = blob_scan(0)
    zero_planes = np.pad(abs(voxels[:, :, 1:]), [(1, 0), (0, 3), (0, 0)])
    masked = np.where(np.linalg.norm(np.indices(voxels.shape) - 10, axis=0) < 8, voxels, 0)
    for own in (voxels, zero_planes, masked):
        image, other = image_of(own, affine), image_of(own[:, :, :-1], affine)
        assert format_1_fingerprint([other]).as_trained(image) is image


def format_1_fingerprint(images):
    grids = [image.grid for image in images]
    ranges = {
        "extent_mm": span([grid.extent_mm for grid in grids]),
        "fingerprint": span([image.fingerprint() for image in images]),
    }
    return Segmenter(FORMAT_1).manifest.fingerprint.model_copy(update=ranges)


def test_the_training_scans_tell_a_format_1_model_whose_zero_planes_they_are():
    scans = [helpers.blob_scan(seed) for seed in range(4)]
    plain = [unpadded(image_of(abs(voxels) + 1, affine)) for voxels, _, affine in scans]
    with_zeros = [
        [image_of(np.pad(image.voxels[..., 0], widths), image.grid.voxel_to_world) for image in plain]
        for widths in ([(2, 2), (0, 0), (0, 0)], (0, 20))
    ]
    for images in with_zeros:
        assert format_1_fingerprint(images).as_trained(images[0]) is images[0]
    np.testing.assert_array_equal(format_1_fingerprint(plain).as_trained(with_zeros[1][0]).voxels, plain[0].voxels)


def test_a_picture_padded_to_a_square_is_the_same_picture():
    pixels = np.random.default_rng(0).integers(1, 255, (30, 20, 1))
    found = unpadded(image_of(np.pad(pixels, [(0, 10), (0, 20), (0, 0)]), np.eye(4)))
    np.testing.assert_array_equal(found.voxels[..., 0], pixels)
    np.testing.assert_array_equal(found.scaling, image_of(pixels, np.eye(4)).scaling)


def surveyed(folder, voxels, labels, affine):
    case = Case("a", (save(folder / "a.nii", voxels, affine),), (save(folder / "b.nii", labels, affine),), "a")
    cache = Cache(folder / "cache")
    return cache.scan(survey([case], Reading(), cache)["a"])


def test_training_sees_the_unpadded_scan(tmp_path):
    voxels, labels, affine = blob_scan(0)
    larger, moved, box = padded(voxels, affine, np.random.default_rng(0), least=2)
    wide = np.zeros(larger.shape, labels.dtype)
    wide[box] = labels
    plain, found = surveyed(tmp_path / "1", voxels, labels, affine), surveyed(tmp_path / "2", larger, wide, moved)
    for name, array in plain.arrays.items():
        np.testing.assert_array_equal(found.arrays[name], array)
    wide[0, :2] = 9
    with pytest.raises(MpvError, match="most of its label 9 in the constant border"):
        surveyed(tmp_path / "3", larger, wide, moved)


def test_labels_move_between_grids_of_one_lattice():
    _, labels, affine = blob_scan(0)
    other = Grid((20, 20, 25), affine @ from_matvec(np.eye(3), [-3, 6, 0]))
    moved = LabelMap.from_array(labels, Grid(labels.shape, affine)).on(other)
    np.testing.assert_array_equal(moved.to_array(other), np.pad(labels, [(3, 0), (0, 2), (0, 5)])[:20, 6:])
    assert moved.grid.box_of(Grid((5, 5, 5), affine @ from_matvec(np.eye(3), [0.5, 0, 0]))) is None
