import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import mpunet_variants as mpv
from helpers import ORDERS, run, save, world_of
from mpunet_variants import MpvError, MpvWarning
from plate_phantoms import BONE, CARTILAGE, OAI_SPACING, curved_plate


def measured(tmp_path, labels, affine, **options):
    path = save(tmp_path / "a.nii", labels, affine)
    return mpv.measure(path, tmp_path / "m.csv", **options).set_index("label")


@pytest.mark.parametrize("thickness", [1, 1.7, 2.8, 4])
@pytest.mark.parametrize(
    ("kind", "options"), [("ball", {}), ("rod", {"radius": 16, "shear": 0.2}), ("hollow", {"radius": 30, "gap": 0.6})]
)
def test_curved_plates_of_known_size(kind, options, thickness, tmp_path):
    labels, affine, volume, middle, covered = curved_plate(int(100 * thickness), kind, thickness, **options)
    alone = measured(tmp_path, labels * (labels == CARTILAGE), affine).loc[CARTILAGE]
    on_bone = measured(tmp_path, labels, affine, bone=[BONE]).loc[CARTILAGE]
    neutral = ["volume", "mid-surface", "thickness (mid-surface)"]
    for row, area, names in ((alone, middle, neutral), (on_bone, covered, ["VC", "cAB", "ThCcAB"])):
        assert row["volume_mm3"] == pytest.approx(volume, rel=0.02)
        assert row["area_mm2"] == pytest.approx(area, rel=0.05)
        assert row["thickness_mm"] == pytest.approx(thickness, abs=0.1)
        assert row[["volume_name", "area_name", "thickness_name"]].tolist() == names


def test_axis_order_changes_nothing(tmp_path):
    labels, affine, *_ = curved_plate(0, "ball", 2, half_width=8)
    for index in (0, 13, 47):
        nib.save(nib.Nifti1Image(labels, affine).as_reoriented(ORDERS[index]), tmp_path / f"{index}.nii")
    table = mpv.measure(tmp_path, tmp_path / "m.csv", bone=[BONE]).query("label == @CARTILAGE")
    np.testing.assert_allclose(table[["area_mm2", "thickness_mm"]].std(), 0, atol=1e-2)


def joint():
    """Flat plates of 3 and 1.4 mm that touch, each on its bone; the first overhangs its bone by half."""
    affine = np.diag([*OAI_SPACING, 1])
    x, y, z = np.moveaxis(world_of((60, 110, 50), affine), -1, 0)
    within = (abs(x - 21) < 15) & (abs(y - 20) < 15)
    parts = [(z < 6) & (y < 20), (z >= 6) & (z < 9) & within, (z >= 9) & (z < 10.4) & within, z >= 10.4]
    return np.select(parts, [1, 2, 3, 4]).astype(np.uint8), affine


def test_only_the_bone_under_a_plate_is_covered(tmp_path):
    labels, affine = joint()
    table = measured(tmp_path, np.where(labels == 4, 0, labels), affine, cartilage=[2], bone=[1])
    assert table["area_mm2"][2] == pytest.approx(450, rel=0.07)
    assert np.isnan(table["area_mm2"][3])
    labels[:, :, :17] = 1
    table = measured(tmp_path, labels, affine, bone=[1, 4])
    assert table["area_mm2"][[2, 3]].tolist() == pytest.approx([900, 900], rel=0.03)


def test_a_plate_away_from_the_named_bone_keeps_its_mid_surface(tmp_path):
    labels, affine, _, middle, _ = curved_plate(0, "ball", 2, gap=8)
    with pytest.warns(MpvWarning, match="does not lie on the named bone"):
        row = measured(tmp_path, labels, affine, bone=[BONE]).loc[CARTILAGE]
    assert (row["area_name"], row["area_mm2"]) == ("mid-surface", pytest.approx(middle, rel=0.05))


def test_balls_rods_and_specks_get_only_a_volume(tmp_path):
    affine = np.diag([*OAI_SPACING, 1])
    x, y, z = np.moveaxis(world_of((70, 130, 130), affine), -1, 0)
    ball, lump = (np.sqrt((x - at) ** 2 + (y - at) ** 2 + (z - at) ** 2) < r for at, r in ((6, 4), (33, 13)))
    rods = [(np.hypot(x - 6, y - at) < r) for at, r in ((20, 1), (35, 3))]
    labels = np.select([ball, lump, *rods], [1, 2, 3, 4]).astype(np.uint8)
    labels[-1, 0, 0] = 5
    table = measured(tmp_path, labels, affine)
    assert table["area_mm2"].isna().all()
    np.testing.assert_allclose(table["volume_mm3"], np.bincount(labels.flat)[1:] * np.prod(OAI_SPACING), rtol=1e-5)
    assert np.isfinite(measured(tmp_path, labels, affine, cartilage=[1, 3, 5])["thickness_mm"][[1, 3, 5]]).all()


def test_the_mesh_lies_on_the_plate_and_carries_its_thickness(tmp_path):
    labels, affine, volume, *_ = curved_plate(3, "ball", 2.5)
    measured(tmp_path, labels, affine, bone=[BONE], maps=tmp_path / "maps")
    head, _, rest = (tmp_path / "maps/a/label_2.vtk").read_bytes().partition(b" float\n")
    count = int(head.split()[-1])
    points = np.frombuffer(rest, ">f4", 3 * count).reshape(-1, 3)
    line, _, rest = rest[12 * count + 1 :].partition(b"\n")
    corners = points[np.frombuffer(rest, ">i4", int(line.split()[-1])).reshape(-1, 4)[:, 1:]]
    assert b"SPACE=RAS" in head
    assert np.abs(np.linalg.norm(points + np.array([0, 0, 19]), axis=1) - 21.25).max() < 1.7
    assert np.linalg.det(corners.astype(float)).sum() / 6 == pytest.approx(volume, rel=0.05)
    assert np.median(np.frombuffer(rest[-4 * count - 1 : -1], ">f4")) == pytest.approx(2.5, abs=0.1)
    assert (tmp_path / "maps/a.png").exists()


@pytest.fixture
def visits(tmp_path):
    for name, thickness in {"p_L_b": 2, "p_L_a": 2.5, "p_R_a": 3, "q": 2, "gone": 0}.items():
        labels, affine, *_ = curved_plate(1, "ball", thickness, half_width=9)
        save(tmp_path / f"labels/{name}.nii", labels, affine)
    return tmp_path


@pytest.mark.parametrize(("first", "later"), [("V2", "V10"), ("Baseline", "12m"), ("6 months", "1 year"), ("0", "1,5")])
def test_each_side_of_a_subject_changes_from_its_first_visit(first, later, visits):
    rows = [f"p_L_b;007;{later}", f"p_L_a;007;{first}", f"p_R_a;007;{first}", f"q;NA;{first}", f"gone;NA;{later}"]
    (visits / "s.csv").write_text("\n".join(["Case;Subject;Visit", *rows]))
    result = run("measure", visits / "labels", "-o", visits / "m.csv", "--subjects", visits / "s.csv", "--bone", BONE)
    assert (result.returncode, result.stderr) == (0, "")
    table = pd.read_csv(visits / "m_change.csv", dtype={"subject": str}, keep_default_na=False).query("label == 2")
    thinned, vanished = table.to_dict("records")
    assert [thinned[name] for name in ("subject", "side", "first_case", "case")] == ["007", "left", "p_L_a", "p_L_b"]
    assert float(thinned["change_thickness_mm"]) == pytest.approx(-0.5, abs=0.1)
    assert (float(vanished["change_volume_percent"]), vanished["change_thickness_mm"]) == (-100, "")


@pytest.mark.parametrize(("a", "b"), [("01/02/2020", "03/01/2020"), ("1", "1"), ("V1", "12m")])
def test_visits_with_no_clear_order_are_refused(a, b, visits):
    (visits / "s.csv").write_text(f"case,subject,visit\nq,x,{a}\ngone,x,{b}")
    with pytest.raises(MpvError, match=r"s\.csv.*order"):
        mpv.measure([visits / "labels/q.nii", visits / "labels/gone.nii"], visits / "m.csv", subjects=visits / "s.csv")


def test_a_bad_file_stops_no_other_and_other_work_is_kept(visits):
    (visits / "labels/p_L_a.nii").write_bytes(b"")
    with pytest.raises(MpvError, match=r"p_L_a\.nii is empty"):
        mpv.measure(visits / "labels", visits / "m.csv")
    assert pd.read_csv(visits / "m.csv")["case"].nunique() == 4
    with pytest.raises(MpvError, match="--overwrite"):
        mpv.measure(visits / "labels/q.nii", visits / "m.csv")
    with pytest.raises(MpvError, match="must be a CSV"):
        mpv.measure(visits / "labels/q.nii", visits / "labels/q.nii", overwrite=True)


def test_a_real_knee_has_three_plates(real_data, tmp_path):
    table = mpv.measure(real_data / "knee_labels/9031930_00m.nii.gz", tmp_path / "m.csv").dropna(subset="area_mm2")
    assert table["label"].tolist() == [2, 4, 6]
    assert table["thickness_mm"].between(1.3, 3.5).all()


def test_a_real_hippocampus_is_no_plate(real_data, tmp_path):
    table = mpv.measure(sorted(real_data.glob("hippocampus/labels/*"))[:10], tmp_path / "m.csv")
    assert table["volume_mm3"].min() > 500
    assert table["thickness_mm"].isna().all()


def test_a_stubby_plate_of_even_thickness_is_one(tmp_path):
    labels, affine, *_ = curved_plate(2, "ball", 4, half_width=8)
    assert measured(tmp_path, labels, affine)["thickness_mm"][CARTILAGE] == pytest.approx(4, rel=0.1)


def test_a_label_map_in_metres_is_warned_of_but_not_micro_ct(recwarn):
    labels = np.zeros((400, 8, 8), np.uint8)
    labels[2:6, 2:6, 2:6] = 1
    affine = np.diag([0.003, 0.003, 0.003, 1])
    mpv.measure(nib.Nifti1Image(labels, affine))
    assert not recwarn
    with pytest.warns(mpv.MpvWarning, match=r"only 0\.3 mm wide"):
        mpv.measure(nib.Nifti1Image(labels[:100], affine))
