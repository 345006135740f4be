"""What counts as a plate's bone, as cartilage and as part of a plate, at any scale."""

import tracemalloc

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from helpers import world_of
from mpunet_variants.morphometry.measures import Roles, measure_labels
from mpunet_variants.reports.thickness import mesh_bytes
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap
from plate_phantoms import BONE, CARTILAGE, curved_plate

FEMUR, FEMORAL, TIBIA, TIBIAL = 1, 2, 3, 4
TIBIAL_CAB = 2 * np.pi * (1 - np.cos(0.6)) * 20**2


def rows_of(labels, affine, **roles):
    return measure_labels(LabelMap.from_array(labels, Grid(labels.shape, affine)), Roles(**roles))[0]


def oblique(side_mm, spacing=(0.7, 0.4, 0.5)):
    axes = Rotation.from_rotvec([0.3, -0.2, 0.4]).as_matrix() * spacing * [1, -1, 1]
    shape = tuple(np.divide(side_mm, spacing).astype(int).tolist())
    affine = from_matvec(axes, -axes @ shape / 2)
    return np.moveaxis(world_of(shape, affine), -1, 0), affine


def closed_joint(worn):
    """2 mm of tibial cartilage, 1 mm off a ball of tibia. Within the angle `worn`, the femur itself rests on it."""
    (x, y, z), affine = oblique(36)
    r = np.sqrt(x**2 + y**2 + (z + 19) ** 2)
    angle = np.arccos((z + 19) / r)
    parts = [r < 19, (r >= 20) & (r < 22) & (angle < 0.6), (r >= 23.5) | ((r >= 22) & (angle < worn)), r >= 22]
    return np.select(parts, [TIBIA, TIBIAL, FEMUR, FEMORAL]).astype(np.uint8), affine


@pytest.mark.parametrize("worn", [0, 0.35, 0.52])
def test_a_plate_lies_on_its_own_bone_only(worn):
    labels, affine = closed_joint(worn)
    on_femur = rows_of(labels, affine, cartilage=[TIBIAL], bone=[FEMUR])[TIBIAL]
    assert (on_femur["area_name"], on_femur["thickness_name"]) == ("mid-surface", "ThCcAB (mid-surface)")
    on_tibia = rows_of(labels, affine, cartilage=[TIBIAL], bone=[TIBIA])[TIBIAL]
    assert (on_tibia["area_mm2"], on_tibia["thickness_mm"]) == pytest.approx((TIBIAL_CAB, 2), rel=0.03)
    assert rows_of(labels, affine, cartilage=[TIBIAL], bone=[FEMUR, TIBIA])[TIBIAL] == on_tibia
    one_label = rows_of(np.where(labels == FEMUR, TIBIA, labels), affine, cartilage=[TIBIAL], bone=[TIBIA])
    assert one_label[TIBIAL]["area_mm2"] == pytest.approx(on_tibia["area_mm2"], rel=0.005)


@pytest.mark.parametrize("seen_through", ["a gap", "a hole"])
def test_the_bone_across_the_joint_is_not_a_plates_own(seen_through):
    (x, y, z), affine = oblique(36)
    parts = {FEMUR: z < -2.8, TIBIAL: (z > 0) & (z < 1.5)}
    parts |= {TIBIA: z >= 1.5} if seen_through == "a gap" else {FEMORAL: (z < -0.8) & (np.hypot(x, y) > 9)}
    labels = np.select(list(parts.values()), list(parts)) * (np.maximum(abs(x), abs(y)) < 10)
    row = rows_of(labels.astype(np.uint8), affine, cartilage=[TIBIAL], bone=[FEMUR])[TIBIAL]
    assert (row["area_name"], row["area_mm2"]) == ("mid-surface", pytest.approx(400, rel=0.04))


def test_names_settle_a_plate_that_two_bones_cover_alike():
    labels, affine = closed_joint(worn=1)
    roles = {"cartilage": [TIBIAL], "bone": [FEMUR, TIBIA]}
    assert rows_of(labels, affine, **roles)[TIBIAL]["area_name"] == "mid-surface"
    row = rows_of(labels, affine, **roles, names={FEMUR: "Femur", TIBIA: "Tibia", TIBIAL: "tibial_cartilage"})[TIBIAL]
    assert (row["area_name"], row["area_mm2"]) == ("cAB", pytest.approx(TIBIAL_CAB, rel=0.03))


@pytest.mark.parametrize(
    ("roles", "names"),
    [
        ({}, ("volume", "thickness (mid-surface)")),
        ({"names": {2: "Medial meniscus"}, "bone": [1]}, ("volume", "thickness (bone side)")),
        ({"names": {2: "fat pad"}, "bone": [1]}, ("volume", "thickness (bone side)")),
        ({"names": {2: "class 2"}, "bone": [1]}, ("VC", "ThCcAB")),
        ({"names": {2: "fibrocartilage"}}, ("volume", "thickness (mid-surface)")),
        ({"names": {2: "Femoral_Cartilage"}}, ("VC", "ThCcAB (mid-surface)")),
        ({"cartilage": [2]}, ("VC", "ThCcAB (mid-surface)")),
        ({"bone": [1]}, ("VC", "ThCcAB")),
    ],
)
def test_only_cartilage_gets_its_names(roles, names):
    row = rows_of(*curved_plate(0, "ball", 2, half_width=9)[:2], **roles)[CARTILAGE]
    assert (row["volume_name"], row["thickness_name"]) == names
    assert row["thickness_mm"] == pytest.approx(2, abs=0.1)


def with_peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scale", [1e-2, 1e-4])
@pytest.mark.parametrize("kind", ["ball", "hollow"])
def test_a_small_joint_has_the_scaled_measures(kind, scale):
    labels, affine, volume, middle, covered = curved_plate(4, kind, 2, gap=0.6)
    affine[:3] *= scale
    for bone, area in (([], middle), ([BONE], covered)):
        rows, peak = with_peak_bytes(lambda bone=bone: rows_of(labels, affine, cartilage=[CARTILAGE], bone=bone))
        found = [rows[CARTILAGE][column] for column in ("volume_mm3", "area_mm2", "thickness_mm")]
        np.testing.assert_allclose(found, [volume * scale**3, area * scale**2, 2 * scale], rtol=0.03)
        assert peak < 40 * labels.size


def test_specks_in_opposite_corners_cost_no_more_than_the_scan():
    labels = np.zeros((200, 200, 200), np.uint8)
    labels[:2, :2, :2] = labels[-2:, -2:, -2:] = 1
    scan = LabelMap.from_array(labels, Grid(labels.shape, np.diag([2.0, 2, 2, 1])))
    (rows, plates), peak = with_peak_bytes(lambda: measure_labels(scan, Roles(cartilage=[1])))
    assert peak < 3 * labels.size
    assert rows[1]["volume_mm3"] == pytest.approx(128)
    assert (plates[1].points.min(), plates[1].points.max()) == (-1, 399)


@pytest.mark.parametrize("roles", [{}, {"cartilage": [1]}])
def test_a_far_island_changes_only_the_volume(roles):
    (x, y, z), affine = oblique((70, 70, 70))
    plate = (abs(z + 12) < 1) & (np.hypot(x, y) < 20)
    island = np.sqrt(x**2 + y**2 + (z - 28) ** 2) < 2.5
    scans = [LabelMap.from_array(m.astype(np.uint8), Grid(m.shape, affine)) for m in (plate, plate | island)]
    (clean, clean_plates), (stray, stray_plates) = (measure_labels(scan, Roles(**roles)) for scan in scans)
    island_mm3 = island.sum() * 0.7 * 0.4 * 0.5
    changed = {"volume_mm3": clean[1]["volume_mm3"] + island_mm3, "islands_mm3": island_mm3}
    assert stray[1] == pytest.approx(clean[1] | changed)
    assert mesh_bytes(stray_plates[1]) == mesh_bytes(clean_plates[1])


@pytest.mark.parametrize(
    ("sides", "gap", "belongs"),
    [((3.4, 3.4, 3.4), 30, False), ((5, 5, 5), 15, False), ((7, 7, 7), 30, False), ((8, 8, 2), 30, False),
     ((8, 8, 2), 15, True), ((12, 12, 2), 30, True)],
)  # fmt: skip
def test_a_lump_or_a_piece_beyond_the_plates_extent_is_an_island(sides, gap, belongs):
    (x, y, z), affine = oblique((80, 50, 50))
    plate = (abs(x + 20) < 10) & (abs(y) < 10) & (abs(z) < 1)
    piece = (abs(x + 10 - gap - sides[0] / 2) < sides[0] / 2) & (abs(y) < sides[1] / 2) & (abs(z) < sides[2] / 2)
    row = rows_of((plate | piece).astype(np.uint8), affine, cartilage=[1])[1]
    assert row["islands_mm3"] == pytest.approx(0 if belongs else piece.sum() * 0.7 * 0.4 * 0.5)
    assert row["area_mm2"] == pytest.approx(400 + belongs * sides[0] * sides[1], rel=0.04)


def test_a_plate_in_several_pieces_is_measured_whole():
    """One plate, a smaller one as far off as another knee, and a remnant beyond bare bone beside that."""
    affine = np.diag([0.7, -0.4, 0.5, 1])
    x, y, z = np.moveaxis(world_of((300, 100, 10), affine), -1, 0)
    discs = [(20, 18), (160, 12), (187, 4)]
    mask = sum(np.hypot(x - at, y + 20) < radius for at, radius in discs) * (abs(z - 2.2) < 1)
    row = rows_of(mask.astype(np.uint8), affine)[1]
    assert row["islands_mm3"] == 0
    assert row["area_mm2"] == pytest.approx(sum(np.pi * radius**2 for _, radius in discs), rel=0.02)
