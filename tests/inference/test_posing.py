"""Scans of the other side, turned slices, and the flag for a prediction unlike validation's."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

import mpunet_variants as mpv
from helpers import ORDERS, TINY, dice, printed, random_affine, world_of, write_blobs
from mpunet_variants import MpvWarning
from mpunet_variants.inference.localiser import Sides
from mpunet_variants.inference.posing import judged_side
from mpunet_variants.planes.region import Region
from mpunet_variants.planes.views import view_steps

SMALL = TINY | {"levels": 3, "block_mm": 2.4, "budget": 0.4}


def joint(seed, *, left=False, landmark=True):
    """Twin balls, 1 and 2. Only an unlabelled rod beside the second, like a fibula, shows the side."""
    rng, shape = np.random.default_rng(seed), (40, 26, 12)
    affine = random_affine(rng, shape, turn=0.05)
    x, y, z = np.moveaxis(world_of(shape, affine) - rng.normal(0, 0.7, 3), -1, 0)
    x = -x if left else x
    labels = np.select([np.sqrt((x + 7) ** 2 + y**2 + z**2) < 4.5, np.sqrt((x - 7) ** 2 + y**2 + z**2) < 4.5], [1, 2])
    image = np.select([labels > 0, landmark & (np.hypot(x - 11, y + 8) < 4)], [200, 20], 100) + rng.normal(0, 8, shape)
    return image.astype(np.float32), labels.astype(np.uint8), affine


def predicted(segmenter, scan):
    image, labels, affine = scan
    order = ORDERS[29]
    prediction = segmenter.predict(nib.Nifti1Image(image, affine).as_reoriented(order))
    reference = nib.orientations.apply_orientation(labels, order)
    return min(dice(prediction.to_array(), reference, value) for value in (1, 2)), prediction.flags


def trained_on(make, folder, **settings):
    mpv.init_project(folder / "project", write_blobs(folder / "data", range(8), make), views=3, settings=settings)
    return printed(mpv.train, folder / "project", steps=400), mpv.Segmenter(folder / "project")


def test_medial_and_lateral_follow_the_anatomy_in_a_scan_of_the_other_side(tmp_path):
    _, segmenter = trained_on(joint, tmp_path, **SMALL)
    assert predicted(segmenter, joint(50))[0] > 0.75
    with pytest.warns(MpvWarning, match="other side"):
        score, flags = predicted(segmenter, joint(51, left=True))
    assert score > 0.75 and "the side is unsure" not in flags

    config = tmp_path / "project/config.yaml"
    config.write_text(config.read_text().replace("class 1", "left ball"))
    image, _, affine = joint(51, left=True)
    by_place = mpv.Segmenter(tmp_path / "project").predict(nib.Nifti1Image(image, affine))
    assert not by_place.source.notes


def test_a_cohort_of_both_sides_is_learnt_as_one(tmp_path):
    _, segmenter = trained_on(lambda seed: joint(seed, left=seed % 2), tmp_path, **SMALL)
    assert segmenter.manifest.localiser.sides.both
    assert min(predicted(segmenter, joint(50, left=left))[0] for left in (False, True)) > 0.75


def test_twin_organs_of_a_symmetric_body_keep_their_sides(tmp_path):
    said, segmenter = trained_on(lambda seed: joint(seed, landmark=False), tmp_path, **SMALL)
    assert "do not show their side" in said
    assert min(predicted(segmenter, joint(seed, landmark=False))[0] for seed in range(50, 54)) > 0.75


@pytest.mark.parametrize("settings", [{"classes.1": "Kidney_L"}, {"mirror": False}])
def test_sides_are_not_planned_against_the_users_word(settings, tmp_path):
    data = write_blobs(tmp_path / "data", range(4), joint)
    assert mpv.init_project(tmp_path / "a", data).tells_sides
    plan = mpv.init_project(tmp_path / "b", data, settings=settings)
    assert not plan.tells_sides and not plan.augmentation.mirror


@pytest.mark.parametrize(
    ("evidence", "both", "expected"),
    [
        (0.3, False, (False, True)),
        (-0.3, False, (True, True)),
        (-0.05, False, (False, False)),
        (-0.05, True, (True, False)),
    ],
)
def test_weak_evidence_of_the_side_is_unsure(evidence, both, expected):
    assert judged_side(evidence, Sides(usual=0.4, both=both)) == expected


def stacked_twins(seed):
    """Thick axial slices. A dark rod shows which of two bright ones is the first."""
    rng, shape = np.random.default_rng(seed), (40, 40, 5)
    affine = from_matvec(np.diag([1, 1, 6.0]), [-19.5, -19.5, -12])
    x, y, _ = np.moveaxis(world_of(shape, affine) - rng.normal(0, 1, 3), -1, 0)
    labels = np.select([np.hypot(x, y - 6) < 4.5, np.hypot(x, y + 6) < 4.5], [1, 2]).astype(np.uint8)
    image = np.select([labels > 0, np.hypot(x, y - 14) < 3], [200, 20], 100) + rng.normal(0, 8, shape)
    return image.astype(np.float32), labels, affine


def test_thick_slices_are_turned_until_the_network_is_surest(tmp_path):
    data = write_blobs(tmp_path / "data", range(6), stacked_twins)
    mpv.init_project(tmp_path / "project", data, settings=TINY | {"levels": 3, "crop": 32})
    segmenter = mpv.Segmenter(mpv.train(tmp_path / "project", steps=250))
    image, labels, affine = stacked_twins(50)
    assert min(predicted(segmenter, (np.rot90(image, k), np.rot90(labels, k), affine))[0] for k in (0, 1, 3)) > 0.8


def test_spun_slices_are_mapped_back_to_where_they_came_from(tmp_path):
    data = write_blobs(tmp_path / "data", range(6), stacked_twins)
    mpv.init_project(tmp_path / "project", data, settings=TINY | {"levels": 3, "crop": 32, "spins": [-20, 20]})
    segmenter, (image, labels, affine) = mpv.Segmenter(mpv.train(tmp_path / "project", steps=250)), stacked_twins(50)
    scan = mpv.Image.from_array(image, mpv.Grid(image.shape, affine))
    region = Region.whole(scan.grid)
    spun = [segmenter.predictor.spun(scan, None, region, 0, degrees) for degrees in (0, -20, 20)]
    np.testing.assert_allclose(
        segmenter.predictor.view_probabilities(scan, None, region, 0), np.mean(spun, 0), atol=1e-6
    )
    for rows in spun:
        region.put(canvas := region.canvas(np.uint8), rows.argmax(axis=1))
        assert dice(region.cropped(canvas) > 0, labels > 0, True) > 0.85
    assert not np.allclose(spun[0], spun[1], atol=0.01)


def test_neighbours_that_lie_side_by_side_by_chance_plan_no_localiser(tmp_path):
    def touching(seed):
        image, _, affine = joint(seed)
        x, y, z = np.moveaxis(world_of(image.shape, affine), -1, 0)
        return image, np.where((abs(x) < 9) & (np.hypot(y, z) < 4), 1 + (x > 0), 0).astype(np.uint8), affine

    assert not mpv.init_project(tmp_path / "p", write_blobs(tmp_path / "data", range(4), touching)).search.block_mm


def test_oblique_thick_slices_are_seen_alike_whichever_axis_is_nearest(tmp_path):
    planes = mpv.init_project(tmp_path / "p", write_blobs(tmp_path / "data", range(4), stacked_twins)).planes
    frames = []
    for degrees in (43, 47):
        axes = Rotation.from_rotvec([0, -degrees, 0], degrees=True).as_matrix() * [1, 1, 6]
        frames.append(view_steps(mpv.Grid((40, 40, 5), from_matvec(axes)).canonical, planes, 0))
        np.testing.assert_allclose(frames[-1][:, 0], axes[:, 2], atol=1e-6)
    np.testing.assert_allclose(*frames, atol=0.35)


@pytest.mark.parametrize(("views", "flag"), [(1, "the network is unsure"), (None, "the views disagree")])
def test_an_agreement_far_below_validations_is_flagged(views, flag, trained, unseen):
    scan, segmenter = nib.load(unseen / "images/case_50.nii.gz"), mpv.Segmenter(trained)
    assert segmenter.predict(scan, views=views).flags == []
    noise = np.random.default_rng(0).normal(0, 90, scan.shape)
    assert flag in segmenter.predict(nib.Nifti1Image(scan.get_fdata() + noise, scan.affine), views=views).flags
