import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import mpunet_variants as mpv
from helpers import TINY, grids, printed
from mpunet_variants.inference.components import Components
from mpunet_variants.inference.model_file import ModelFile
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.training import validation
from mpunet_variants.training.island_rules import dice_gains, learn_rules, without_losses
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED

BONE, PLATE, ORGAN = 1, 2, 3
SHAPE, SPACING = (110, 90, 64), np.array([1.1, 0.9, 1.3])
GRID = Grid(SHAPE, from_matvec(Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix() * SPACING * [-1, 1, 1], [5, 6, 7]))
X, Y, Z = (index * mm for index, mm in zip(np.ogrid[tuple(map(slice, SHAPE))], SPACING, strict=True))


def ball(x, y, z, radius):
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < radius**2


def joint(seed, x=30):
    """A round bone, a thin plate over half of it, and a solid organ that touches neither."""
    radius = 20 + np.random.default_rng(seed).uniform(-1, 1)
    parts = [ball(x, 30, 30, radius), ball(x, 30, 30, radius + 2.2) & (Z > 30), ball(x, 68, 30, radius / 2.5)]
    return np.select(parts, [BONE, PLATE, ORGAN]).astype(np.uint8)


@pytest.fixture(scope="module")
def rules():
    return learn_rules([(joint(seed), GRID) for seed in range(6)], 3)


def cleaned(rules, indices, grid=GRID):
    result = indices.copy()
    rules.remove_islands(result, grid)
    return result


def count(mask):
    return ndimage.label(mask, np.ones((3, 3, 3)))[1]


@given(grids(), st.integers(0, 1000), st.sampled_from([0.05, 0.15, 0.4]))
def test_components_agree_with_scipy(grid, seed, share):
    indices = np.random.default_rng(seed).choice([0, 1, 2], grid.shape, p=[1 - 2 * share, share, share])
    components = Components.of(indices.astype(np.uint8), grid)
    painted = np.zeros(grid.shape, int)
    for member in range(len(components.classes)):
        components.paint([member], painted, member + 1)
    np.testing.assert_array_equal(np.append(0, components.classes)[painted], indices)
    assert components.voxels.tolist() == np.bincount(painted.ravel())[1:].tolist()
    for index in (1, 2):
        expected, number = ndimage.label(indices == index, np.ones((3, 3, 3)))
        pairs = set(zip(expected[expected > 0], painted[expected > 0], strict=True))
        assert len(pairs) == len(components.largest_first(index)) == number
    for member in components.largest_first(1)[:3] if (indices == 2).any() else []:
        nearest = cdist(*(grid.to_world(np.argwhere(mask)) for mask in (painted == member + 1, indices == 2))).min()
        others = components.runs_of(components.largest_first(2))
        assert components.distance_mm(member, others) == pytest.approx(nearest)
        assert [components.is_near(member, others, nearest * factor) for factor in (0.99, 1.01)] == [False, True]


def test_far_islands_go_and_their_volume_is_reported(rules):
    islands = {BONE: ball(100, 60, 70, 5), PLATE: ball(100, 20, 20, 3), ORGAN: ball(70, 70, 30, 2)}
    labels = np.select(list(islands.values()), list(islands), joint(9).astype(int)).astype(np.uint8)
    removed = rules.remove_islands(labels, GRID)
    np.testing.assert_array_equal(labels, joint(9))
    np.testing.assert_allclose(removed, [0, *(mask.sum() * SPACING.prod() for mask in islands.values())])


def test_a_large_island_goes_if_it_lacks_the_neighbours_of_its_class(rules):
    island = ball(95, 40, 40, 14)
    assert island.sum() * GRID.voxel_mm3 > rules.rules[BONE - 1].part_mm3
    np.testing.assert_array_equal(cleaned(rules, np.where(island, BONE, joint(9))), joint(9))


def test_a_piece_of_plate_that_is_near_but_on_no_bone_goes(rules):
    np.testing.assert_array_equal(cleaned(rules, np.where(ball(30, 30, 63, 2), PLATE, joint(9))), joint(9))


def test_islands_inside_another_class_leave_no_hole(rules):
    nested = np.select([ball(30, 30, 22, 2.5), ball(30, 30, 22, 4.2)], [PLATE, ORGAN], joint(9).astype(int)).astype(
        np.uint8
    )
    np.testing.assert_array_equal(cleaned(rules, nested), joint(9))


@pytest.mark.parametrize("worn", [False, True])
def test_two_knees_survive_a_model_of_one(rules, worn):
    second = joint(8, x=90)
    if worn:
        second[(second == PLATE) & ~ball(90, 30, 51, 7)] = 0
        assert np.sum(second == PLATE) * GRID.voxel_mm3 < rules.rules[PLATE - 1].part_mm3
    np.testing.assert_array_equal(cleaned(rules, joint(9) + second), joint(9) + second)


@pytest.mark.parametrize("with_bone", [True, False])
def test_a_plate_parted_by_bare_bone_survives_though_training_shows_none(with_bone):
    def labelled(labels):
        return labels if with_bone else np.where(labels == BONE, 0, labels)

    rules, worn = learn_rules([(labelled(joint(seed)), GRID) for seed in range(6)], 3), labelled(joint(9))
    worn[(worn == PLATE) & ball(30, 30, 51, 15) & ~ball(30, 30, 51, 3)] = 0
    assert rules.rules[PLATE - 1]
    assert count(worn == PLATE) == 2
    np.testing.assert_array_equal(cleaned(rules, worn), worn)


def test_structures_survive_in_thick_slices_of_which_every_other_is_missed(rules):
    grid = Grid((28, 90, 64), GRID.voxel_to_world @ np.diag([4, 1, 1, 1]))
    thick = joint(9)[::4].copy()
    thick[::2] = 0
    assert count(thick == PLATE) > 3
    np.testing.assert_array_equal(cleaned(rules, thick, grid), thick)


@pytest.mark.parametrize("in_training", [1, 3])
def test_many_small_lesions_survive_though_training_shows_few(in_training):
    rng = np.random.default_rng(0)

    def lesions(number, radius):
        return np.any([ball(*rng.uniform(10, 70, 3), radius) for _ in range(number)], axis=0).astype(np.uint8)

    rules, many = learn_rules([(lesions(in_training, 5), GRID) for _ in range(5)], 1), lesions(20, 1.5) | lesions(1, 9)
    np.testing.assert_array_equal(cleaned(rules, many), many)


def test_a_class_keeps_its_only_component_however_odd(rules):
    labels = np.where(joint(9) == ORGAN, 0, joint(9))
    labels[-1, -1, -1] = ORGAN
    np.testing.assert_array_equal(cleaned(rules, labels), labels)
    assert not rules.remove_islands(np.zeros(SHAPE, np.uint8), GRID).any()


def test_fragments_like_those_in_training_survive():
    def with_satellite(seed, x):
        return np.where(ball(x, 68, 30, 2), ORGAN, joint(seed))

    rules = learn_rules([(with_satellite(seed, 55), GRID) for seed in range(6)], 3)
    np.testing.assert_array_equal(cleaned(rules, with_satellite(9, 58)), with_satellite(9, 58))
    np.testing.assert_array_equal(cleaned(rules, with_satellite(9, 100)), joint(9))


def test_fewer_scans_give_wider_margins_and_one_gives_no_rule(rules):
    two, one = (learn_rules([(joint(seed), GRID) for seed in seeds], 3) for seeds in ((3, 4), (3,)))
    assert two.rules[BONE - 1].part_mm3 < rules.rules[BONE - 1].part_mm3 / 2
    assert one.rules == [None] * 3


def test_a_rule_that_costs_dice_in_validation_is_dropped(rules):
    true_piece, false_piece = ball(100, 68, 30, 3), ball(100, 20, 60, 4)
    reference = np.where(true_piece, ORGAN, joint(9))
    prediction = np.where(false_piece, BONE, reference)
    gains = dice_gains(rules, prediction, reference, GRID)
    bone, organ = np.sum(reference == BONE), np.sum(reference == ORGAN)
    lost = true_piece.sum() / (2 * organ - true_piece.sum())
    np.testing.assert_allclose(gains, [false_piece.sum() / (2 * bone + false_piece.sum()), 0, -lost])
    assert without_losses(rules, [gains]).rules == [*rules.rules[:2], None]
    unlabelled = np.where(true_piece | false_piece, IGNORED, reference)
    assert without_losses(rules, [dice_gains(rules, prediction, unlabelled, GRID)]) == rules


def test_an_ensemble_uses_the_most_lenient_rule_of_classes_that_most_folds_kept(rules):
    bone, plate, _ = rules.rules
    lenient = bone.model_copy(update={"part_mm3": 1, "anatomy_mm": None})
    folds = [rules, Postprocessing(rules=[lenient, plate, None]), None]
    assert Postprocessing.of_ensemble(folds).rules == [lenient, plate, None]
    assert Postprocessing.of_ensemble([rules]) == rules
    assert Postprocessing.of_ensemble([None]) is None


def test_a_trained_model_has_rules_and_says_so(trained):
    assert all(ModelFile.open(trained).manifest.postprocessing.rules)
    assert "ball: if under" in printed(mpv.info, trained)


@pytest.mark.parametrize(("remove_islands", "checked"), [(True, 1), (False, 0)])
def test_training_keeps_no_rule_that_validation_faults(remove_islands, checked, blobs, tmp_path, monkeypatch):
    scans = []

    def losses(_, prediction, reference, grid):
        scans.append(prediction.shape == reference.shape == grid.shape)
        return np.full(2, -0.01)

    monkeypatch.setattr(validation, "dice_gains", losses)
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY | {"remove_islands": remove_islands})
    mpv.train(tmp_path, steps=2)
    assert scans == [True] * checked
    assert "none are removed" in printed(mpv.info, tmp_path)
