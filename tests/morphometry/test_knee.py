"""The knee's regions, on a phantom of known thickness and on real label maps."""

import json
import re
import shlex
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import from_matvec
from scipy.optimize import curve_fit
from scipy.spatial.transform import Rotation
from typer.main import get_command

import mpunet_variants as mpv
from helpers import printed, save
from knee_phantom import FEMORAL_MM, LATERAL, LATERAL_MM, MEDIAL, MEDIAL_MM, NAMES, PATELLAR_MM, image, knee
from mpunet_variants import MpvError, MpvWarning
from mpunet_variants.cli.app import app
from mpunet_variants.formats.objects import source_of
from mpunet_variants.morphometry.change import series_of, with_visits_from_names, years_between
from mpunet_variants.morphometry.knee.progression import summary_rows
from mpunet_variants.morphometry.knee.quantitative import open_maps
from mpunet_variants.morphometry.knee.regions import FURTHER, SIXTEEN, VALUES
from mpunet_variants.morphometry.knee.relaxation import fitted_t2
from mpunet_variants.morphometry.knee.tissues import tissue_named
from mpunet_variants.settings.schema import Reading

pytestmark = pytest.mark.filterwarnings("ignore::mpunet_variants.MpvWarning")
MIRROR = np.diag([-1.0, 1, 1, 1])
ECHOES_MS = np.arange(10.0, 60, 10)


def regions(labels, names=NAMES, **options):
    """Naming one small plate spares the work on the others."""
    return mpv.measure(labels, names=names, knee=True, cartilage=[6], **options).set_index("region")


def with_hole(middle, radius_mm):
    labels, _, world, _ = knee()
    return np.where((labels == 4) & (np.linalg.norm(world[..., :2] - middle, axis=-1) < radius_mm), 0, labels)


@pytest.fixture(scope="module")
def whole():
    return regions(image())


def test_the_phantom_has_its_side_thicknesses_and_shares(whole):
    labels, affine, world, _ = knee()
    assert set(whole["side"]) == {"right"}
    wanted = {"cMT": MEDIAL_MM, "cLT": LATERAL_MM, "ccMF": FEMORAL_MM, "ccLF": FEMORAL_MM, "P": PATELLAR_MM}
    assert whole["ThCtAB_mm"][list(wanted)].to_dict() == pytest.approx(wanted, abs=0.15)
    assert whole["dAB_percent"].max() < 2
    areas = whole["tAB_mm2"]
    assert [areas["cMT"] / areas["MT"], areas["cLT"] / areas["LT"]] == pytest.approx([0.2, 0.2], abs=0.002)
    assert (areas[["ecMF", "ccMF", "icMF"]] / areas["cMF"]).tolist() == pytest.approx([1 / 3] * 3, abs=0.002)
    assert whole["ThCtAB_mm"]["MFTC"] == pytest.approx(whole["ThCtAB_mm"][["MT", "cMF"]].sum())
    voxel_mm3 = abs(np.linalg.det(affine))
    cartilage_mm3 = np.isin(labels, (2, 4, 6)).sum() * voxel_mm3
    assert whole["VC_mm3"][[*SIXTEEN, *FURTHER]].sum() == pytest.approx(cartilage_mm3, rel=0.02)
    assert whole["meniscus_mm3"]["MT"] == pytest.approx(((labels == 7) & (world[..., 0] < 0)).sum() * voxel_mm3)
    half_ring_mm2 = np.pi * (17**2 - 11**2) / 2
    assert whole["meniscus_coverage_percent"]["MT"] == pytest.approx(100 * half_ring_mm2 / areas["MT"], rel=0.2)


def test_a_mirror_image_in_another_axis_order_is_a_left_knee_with_the_same_regions(whole):
    mirrored = regions(image(motion=MIRROR).as_reoriented([[2, -1], [0, 1], [1, 1]]))
    assert set(mirrored["side"]) == {"left"}
    np.testing.assert_allclose(mirrored["ThCtAB_mm"], whole["ThCtAB_mm"], atol=0.01)


def test_the_axes_come_from_the_anatomy(whole):
    turned = regions(image(motion=from_matvec(Rotation.from_rotvec([1.2, -1.5, 0.4]).as_matrix())))
    assert set(turned["side"]) == {"right"}
    np.testing.assert_allclose(turned["ThCtAB_mm"], whole["ThCtAB_mm"], atol=0.03)
    assert turned["note"].str.contains("header's axes are doubtful").all()


@pytest.mark.parametrize(
    ("middle", "region", "area_mm2"),
    [(MEDIAL, "cMT", np.pi * 36), (LATERAL + np.array([15, 0]), "eLT", None)],
    ids=["inside", "rim"],
)
def test_a_hole_is_bare_bone_in_its_subregion_and_raises_no_thickness(whole, middle, region, area_mm2):
    holed = regions(image(with_hole(middle, 6)))
    found = (holed["dAB_mm2"] - whole["dAB_mm2"])[SIXTEEN]
    lost_mm = whole["ThCtAB_mm"] - holed["ThCtAB_mm"]
    assert found.idxmax() == lost_mm[SIXTEEN].idxmax() == region
    assert found.sum() == pytest.approx(area_mm2 or lost_mm["LT"] * whole["tAB_mm2"]["LT"] / LATERAL_MM, rel=0.12)
    assert lost_mm.min() >= 0
    pd.testing.assert_series_equal(holed["tAB_mm2"], whole["tAB_mm2"])


def test_lesions_islands_and_split_plates_change_nothing(whole):
    labels, _, world, tibia = knee()
    labels = np.where((labels == 4) & (world[..., 0] > 0), 8, labels)
    labels[(tibia < 0) & (np.linalg.norm(world - [*MEDIAL, -2], axis=-1) < 7)] = 9
    labels[3:6, 3:6, -6:-3], labels[-6:-3, 3:6, -6:-3] = 4, 1
    split = regions(image(labels), NAMES | {4: "tibial_cartilage_medial", 8: "LTC"})
    for column in ("ThCtAB_mm", "VC_mm3"):
        np.testing.assert_allclose(split[column], whole[column], rtol=0.02)
    with pytest.raises(MpvError, match=r"'MTC' \(label 8\) in the lateral half"):
        regions(image(labels), NAMES | {4: "tibial cartilage", 8: "MTC"})


def test_what_the_labels_cannot_give_is_empty(whole):
    labels, _, world, _ = knee()
    labels = np.where((labels == 4) & (world[..., 0] > 0), 0, labels)
    table = regions(image(labels), {2: "femoral cartilage", 4: "medial tibial cartilage"})
    assert set(table["side"]) == {"right"}
    assert table[["ThCtAB_mm", "tAB_mm2", "dAB_percent"]].isna().all(axis=None)
    assert table["VC_mm3"][["LT", "cLT", "LFTC", "P"]].isna().all()
    assert table["ThCcAB_mm"][["cMT", "ccMF"]].tolist() == pytest.approx([MEDIAL_MM, FEMORAL_MM], abs=0.15)


def test_a_scan_that_cuts_a_plate_says_so(whole):
    cut = regions(image().slicer[18:, :, :72])
    assert "reaches the scan's edge" in cut["note"]["eMT"]
    assert cut["ThCtAB_mm"]["LT"] == pytest.approx(whole["ThCtAB_mm"]["LT"], abs=0.05)
    assert np.isnan(cut["ThCtAB_mm"]["P"])
    assert "cut off" in cut["note"]["P"]


def test_a_side_that_disagrees_is_an_error_and_spares_the_other_knees(tmp_path):
    (tmp_path / "s.csv").write_text("case,subject,side\na_left,1,left\nb,2,L\nc,3,L\n")
    knees = {"a_left": image(), "b": image(), "c": image(motion=MIRROR)}
    with pytest.raises(MpvError, match=r"(?s)right knee by its anatomy, but its name says left.*the table says left"):
        mpv.measure(knees, tmp_path / "m.csv", names=NAMES, knee=True, cartilage=[6], subjects=tmp_path / "s.csv")
    assert set(pd.read_csv(tmp_path / "m_regions.csv")["case"]) == {"c"}


def test_the_manuals_example_follows_a_knee_and_fits_its_t2(tmp_path, monkeypatch):
    """The second visit is moved, has a hole, and has grown an osteophyte."""
    monkeypatch.chdir(tmp_path)
    labels, affine, world, tibia = knee()
    later = with_hole(MEDIAL, 6)
    later[(np.linalg.norm(world - [-38, 0, -3], axis=-1) < 5) & (later == 0)] = 3
    motion = from_matvec(Rotation.from_rotvec([0.1, 0.15, -0.1]).as_matrix(), [5, -3, 8])
    for folder in ("predictions", "t2"):
        Path(folder).mkdir()
    nib.save(image(), "predictions/k7_00m.nii")
    nib.save(image(later, motion), "predictions/k7_24m.nii")
    t2_ms = np.select([labels == 2, labels == 4], [45, 20 + 20 * tibia / LATERAL_MM], 90)
    echoes = np.exp(-ECHOES_MS / t2_ms[::3, ..., None]).astype(np.float32)
    nib.save(nib.Nifti1Image(echoes, affine @ np.diag([3, 1, 1, 1])), "t2/k7_00m_T2.nii")
    Path("t2/k7_00m_T2.json").write_text(json.dumps({"EchoTime": list(ECHOES_MS / 1000)}))
    page = (Path(__file__).parents[2] / "docs/knee.md").read_text()
    words = shlex.split(re.findall(r"^mpv measure (predictions .*--map .*)", page, re.MULTILINE)[0])
    command = get_command(app).commands["measure"]
    named = [f"--name={value}={name}" for value, name in NAMES.items()]
    with pytest.warns(MpvWarning, match="no T2 map for k7_24m"):
        said = printed(command.invoke, command.make_context("measure", words + named))
    assert "mono-exponential" in said

    table = pd.read_csv("knees_regions.csv").set_index(["case", "region"])
    assert list(table)[:7] == ["side", "ThCtAB_mm", "ThCcAB_mm", "tAB_mm2", "cAB_mm2", "dAB_percent", "VC_mm3"]
    assert table["T2_mean"]["k7_00m", "cMF"] == pytest.approx(45, rel=1e-3)
    assert table.loc[("k7_00m", "cLT"), ["T2_deep", "T2_superficial"]].tolist() == pytest.approx([25, 35], rel=0.03)
    change = pd.read_csv("knees_regions_change.csv").set_index("region")
    lost_mm = MEDIAL_MM * np.pi * 36 / table["tAB_mm2"]["k7_00m", "cMT"]
    rates = change["change_ThCtAB_mm_per_year"]
    assert rates[["cMT", "thinning score"]].tolist() == pytest.approx([-lost_mm / 2] * 2, rel=0.1)
    assert rates[["LFTC", "cMF", "P", "thickening score"]].abs().max() < 0.02
    assert change["change_tAB_mm2"].abs().max() == 0

    saved = nib.load("maps/k7_00m_regions.nii.gz")
    np.testing.assert_allclose(saved.affine, affine, atol=1e-4)
    values = np.asarray(saved.dataobj)
    middle = {name: world[values == value].mean(axis=0) for name, value in VALUES.items()}
    for axis, order in ((0, "eMT cMT iMT iLT cLT eLT"), (0, "ecMF ccMF icMF icLF ccLF ecLF"), (0, "MM LM")):
        assert np.all(np.diff([middle[name][axis] for name in order.split()]) > 0), order
    for order in ("pMT cMT aMT", "pLT cLT aLT", "pMF ccMF TrF P", "pLF ccLF TrF"):
        assert np.all(np.diff([middle[name][1] for name in order.split()]) > 0), order
    assert Path("maps/k7_24m_change.png").is_file()

    Path("predictions/k7_24m.nii").unlink()
    mpv.measure("predictions", "knees.csv", maps="maps", bone=[1, 3, 5], cartilage=[6])
    assert not [*Path().glob("knees_*"), *Path("maps").glob("*_regions.nii.gz"), *Path("maps").glob("*_change.png")]


def test_echoes_in_files_of_their_own_are_found_by_the_longest_case_name(tmp_path):
    for case, first_ms in (("k1", 10), ("k1_b", 20)):
        for echo in (1, 2, 10):
            save(tmp_path / f"{case}_t2_e{echo}.nii", np.random.default_rng(echo).random((9, 9, 9)), knee()[1])
            (tmp_path / f"{case}_t2_e{echo}.json").write_text(json.dumps({"EchoTime": echo * first_ms / 1000}))
    save(tmp_path / "k1_dess.nii", np.random.default_rng(0).random((9, 9, 9)), knee()[1])
    labels = dict.fromkeys(["k1_seg", "k1_b_seg"], source_of(image(), Reading()))
    with pytest.warns(MpvWarning, match="not used: k1_dess.nii"):
        found = open_maps({"T2": tmp_path}, labels, Reading())
    assert [sorted(maps[0].echo_times_ms) for maps in found.values()] == [[10, 20, 100], [20, 40, 200]]


def test_t2_is_the_least_squares_fit_without_the_first_echo():
    signals = 500 * np.exp(-ECHOES_MS / 35) + np.random.default_rng(0).normal(0, 12, (5, 5))
    wanted = [
        curve_fit(lambda t, s, t2: s * np.exp(-t / t2), ECHOES_MS[1:], row[1:], (500, 35))[0][1] for row in signals
    ]
    np.testing.assert_allclose(fitted_t2(signals, ECHOES_MS), wanted, rtol=1e-4)


def test_bad_input_is_refused_with_its_remedy(tmp_path):
    cube = nib.Nifti1Image(np.pad(np.ones((30, 30, 30), np.uint8), 3), np.diag([1.1, 1, 1, 1]))
    with pytest.raises(MpvError, match="--name 1=femur"):
        mpv.measure(cube, knee=True)
    with pytest.raises(MpvError, match="Add --knee"):
        mpv.measure(cube, quantitative_maps={"T2": tmp_path})
    with pytest.raises(MpvError, match="not shaped like a human one"):
        regions(cube)
    nib.save(nib.Nifti1Image(np.random.default_rng(0).random((9, 9, 9, 2)), cube.affine), tmp_path / "k.nii")
    with pytest.raises(MpvError, match=r"echo times.*k\.json"):
        regions({"k": cube}, quantitative_maps={"T2": tmp_path})
    (tmp_path / "k.json").write_text('{"EchoTime": [0.005, 0.03]}')
    with pytest.raises(MpvError, match="as a DESS does"):
        regions({"k": cube}, quantitative_maps={"T2": tmp_path})
    with pytest.raises(MpvError, match="No T2 map is named after a case"):
        regions({"other": cube}, quantitative_maps={"T2": tmp_path})


def test_names_give_tissues():
    wanted = {
        "FemoralCartilage": "femoral cartilage",
        "Cartilage (tibia, lat.)": "tibial cartilage",
        "PC": "patellar cartilage",
    }
    wanted |= {"femur_bone": "femur", "Medial Meniscus": "menisci", "patellar_ligament": "", "tibialis nerve": ""}
    wanted |= {"femoral cartilage lesion": "", "meniscofemoral ligament": "", "cartilage": "", "biceps femoris": ""}
    assert {name: tissue_named(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("cases", "years"),
    [
        (["p3_L_baseline", "p3_L_18_months"], 1.5),
        (["p3_2020-03-01", "p3_2022-03-01"], 2),
        (["p3_20200301_right", "p3_20210301_right"], 1),
        (["9014797_V00", "9014797_V10"], None),
        (["sub-3_ses-2_dseg", "sub-3_ses-10_dseg"], None),
    ],
)
def test_names_give_visits(cases, years):
    everyone = [*cases[::-1], *(case.replace("3_", "4_", 1).replace("797", "800") for case in cases)]
    visits = with_visits_from_names({}, everyone)
    assert series_of(everyone, visits)[0] == cases
    assert years_between(*map(visits.get, cases)) == (years and pytest.approx(years, abs=0.002))


def test_the_summary_takes_each_knees_last_rate():
    steps = [("a", "12m", -9.0), ("a", "24m", -0.1), ("b", "24m", -0.3), ("c", "36m", -0.2)]
    changes = [
        {
            "first_case": case,
            "region": "MT",
            "first_visit": "0m",
            "visit": visit,
            "change_x": 1.0,
            "change_x_per_year": rate,
        }
        for case, visit, rate in steps
    ]
    yearly, shared = summary_rows([], changes, ["x"])
    assert [yearly[key] for key in ("knees", "mean", "SD", "SRM")] == pytest.approx([3, -0.2, 0.1, -2])
    assert (shared["statistic_of"], shared["knees"]) == ("change from 0m to 24m", 2)


def test_real_knees(real_data):
    paths = sorted((real_data / "knee_labels").glob("9014797_*"))
    names = {value: NAMES[value] for value in range(1, 7)}
    table = mpv.measure([*paths, real_data / "knee_real/labels.nii.gz"], names=names, knee=True)
    assert table.groupby("case")["side"].first().tolist() == ["right", "right", "left"]
    first, later, clinical = (rows.set_index("region") for _, rows in table.groupby("case"))
    assert (later["ThCtAB_mm"] - first["ThCtAB_mm"])[SIXTEEN].idxmin() == "ccMF"
    assert later["registration_mm"].max() < 0.5
    assert "thick slices" in clinical["note"]["MT"]
