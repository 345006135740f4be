"""Labels that carry names, are cropped, or need other values."""

import nibabel as nib
import nrrd
import numpy as np
import openpyxl
import pandas as pd
import pytest
import slicerio

import mpunet_variants as mpv
from dicom_samples import LPS
from helpers import BALL, BAR, ORDERS, TINY, blob_scan, edit, printed, rewrite, save, voxels_of
from mpunet_variants import MpvError


def write_slicer(path, layers, segments, affine, start=(0, 0, 0)):
    """`segments` are (name, layer, value); `start` is the image's voxel at which the file is cropped."""
    lps, stored = LPS @ affine, np.array(layers, np.uint8)[(slice(None), *(slice(n, None) for n in start))]
    header = {"space": "left-posterior-superior", "space origin": (lps @ [*start, 1])[:3], "kinds": ["domain"] * 3}
    header["space directions"] = lps[:3, :3].T
    if len(layers) > 1:
        header |= {"kinds": ["list", *header["kinds"]], "space directions": np.vstack([[np.nan] * 3, lps[:3, :3].T])}
    for n, (name, layer, value) in enumerate(segments):
        header |= {
            f"Segment{n}_{k}": v
            for k, v in {"ID": n, "Name": name, "Layer": layer, "LabelValue": value}.items()
            if v is not None
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), stored if len(layers) > 1 else stored[0], header)
    return path


@pytest.fixture
def slicer(tmp_path):
    """Plain, with other values for the same names, cropped, and in two layers."""
    for seed in range(4):
        image, labels, affine = blob_scan(seed)
        ball, bar, path = labels == BALL, labels == BAR, tmp_path / f"d/labels/k{seed}.seg.nrrd"
        save(tmp_path / f"d/images/k{seed}.nii", image, affine)
        save(tmp_path / f"plain/k{seed}.nii", (ball + 2 * bar).astype(np.uint8), affine)
        if seed == 1:
            write_slicer(path, [7 * ball + bar], [("Bar", 0, 1), ("ball", 0, 7)], affine)
        elif seed == 3:
            write_slicer(path, [bar, ball], [("bar", 0, 1), ("ball", 1, 1)], affine)
        else:
            start = np.argwhere(labels).min(axis=0) * (seed == 2)
            write_slicer(path, [ball + 2 * bar], [("ball", 0, 1), ("bar", 0, 2)], affine, start)
    return tmp_path / "d"


def test_segments_are_matched_by_name_in_every_command(slicer, tmp_path):
    cohort, plain = mpv.check(slicer), tmp_path / "plain"
    assert {value: name.lower() for value, name in cohort.class_names.items()} == {1: "ball", 2: "bar"}
    for name, properties in cohort.case_properties.items():
        assert properties.counts == np.bincount(voxels_of(plain / f"{name}.nii").flat)[1:].tolist()
    tables = [mpv.measure(folder, tmp_path / f"{folder.name}.csv") for folder in (slicer / "labels", plain)]
    np.testing.assert_allclose(*(table[["label", "volume_mm3"]] for table in tables), rtol=1e-5)
    with pytest.raises(MpvError, match="--relabel NAME=VALUE"):
        mpv.evaluate(plain, slicer / "labels", tmp_path / "s")
    assert (mpv.evaluate(plain, slicer / "labels", tmp_path / "s", relabel={"ball": 1, "bar": 2})["dice"] == 1).all()


def test_relabelling_that_would_do_nothing_is_told(slicer, tmp_path):
    with pytest.raises(MpvError, match="Relabel them by name, as in --relabel 'bar=1'"):
        mpv.check(slicer, relabel={2: 1})
    with pytest.warns(mpv.MpvWarning, match="names bra, but no file"):
        mpv.check(slicer, relabel={"bra": 0})
    pair = tmp_path / "plain/k0.nii", slicer / "labels/k0.seg.nrrd"
    with pytest.warns(mpv.MpvWarning, match="names bra, but no file has a label of that name, only ball, bar"):
        mpv.evaluate(*pair, tmp_path / "a", relabel={"bra": 0})
    with pytest.warns(mpv.MpvWarning, match="assumed that ball=1, bar=2.*--relabel NAME=VALUE"):
        mpv.evaluate(*pair, tmp_path / "b")


def test_no_voxel_of_a_segmentation_is_lost(tmp_path):
    _, labels, affine = blob_scan(0)
    ball, bar, path = labels == BALL, labels == BAR, tmp_path / "a.seg.nrrd"
    write_slicer(path, [255 * ball, 255 * bar], [("ball", None, None), ("bar", None, None)], affine)
    volumes = mpv.measure(path, tmp_path / "m.csv")["volume_mm3"] / abs(np.linalg.det(affine))
    assert volumes.tolist() == pytest.approx([ball.sum(), bar.sum()], rel=1e-4)
    for segments in ([("ball", 0, 1)], [("ball", 0, 1), ("bar", 1, 7)]):
        with pytest.raises(MpvError, match=f"has {bar.sum()} voxels, of value 7, that belong to none"):
            mpv.measure(write_slicer(path, [ball + 7 * bar], segments, affine), tmp_path / "n.csv")


def test_an_empty_segmentation_takes_its_images_grid(slicer, tmp_path):
    path = write_slicer(slicer / "labels/k0.seg.nrrd", [[[[0]]]], [("ball", 0, 1), ("bar", 0, 2)], np.eye(4))
    assert mpv.check(slicer).case_properties["k0"].values == []
    assert mpv.evaluate(path, slicer / "labels/k1.seg.nrrd", tmp_path / "s")["dice"].tolist() == [0, 0]


def test_a_class_from_segments_may_be_renamed(slicer, tmp_path):
    mpv.init_project(tmp_path / "p", slicer, views=1, settings=TINY | {"classes.2": "tibia"})
    edit(tmp_path / "p/config.yaml", '1: "ball"', "1: femur")
    scores = mpv.cv(tmp_path / "p", folds=2, steps=1)
    assert set(scores["name"]) == {"femur", "tibia"}
    assert scores["reference_mm3"].min() > 400


def test_overlapping_segments_are_measured_but_not_trained_on(slicer, tmp_path):
    _, labels, affine = blob_scan(0)
    segments = [("ball", 0, 1), ("bar", 0, 2), ("both", 1, 1)]
    path = write_slicer(
        slicer / "labels/k0.seg.nrrd", [(labels == BALL) + 2 * (labels == BAR), labels > 0], segments, affine
    )
    ball, bar, both = mpv.measure(path, tmp_path / "m.csv")["volume_mm3"]
    assert both == pytest.approx(ball + bar)
    with pytest.raises(MpvError, match="overlap: ball and both, bar and both"):
        mpv.check(slicer)
    assert mpv.check(slicer, relabel={"both": 0}).case_properties["k0"].values == [1, 2]


def test_a_correction_goes_to_slicer_and_back(trained, unseen, tmp_path):
    nib.save(nib.load(unseen / "images/case_50.nii.gz").as_reoriented(ORDERS[29]), tmp_path / "a.nii")
    [plain] = mpv.predict(trained, tmp_path / "a.nii", tmp_path / "out").values()
    expected = voxels_of(plain)
    [path] = mpv.predict(trained, tmp_path / "a.nii", tmp_path / "out", format="slicer").values()
    assert (path.name, plain.exists()) == ("a.seg.nrrd", False)
    theirs = slicerio.read_segmentation(str(path))
    np.testing.assert_array_equal(theirs["voxels"], expected)
    np.testing.assert_allclose(LPS @ theirs["ijkToLPS"], nib.load(tmp_path / "a.nii").affine, atol=1e-6)
    assert [(s["name"], s["labelValue"]) for s in theirs["segments"]] == [("ball", BALL), ("class 300", BAR)]
    np.testing.assert_allclose(theirs["segments"][0]["color"], np.array([47, 143, 224]) / 255, atol=1e-5)

    slicerio.write_segmentation(str(path), slicerio.extract_segments(theirs, [("class 300", 1)]))
    assert "kept as they are: a" in printed(mpv.predict, trained, tmp_path / "a.nii", tmp_path / "out", format="slicer")
    volumes = mpv.measure(tmp_path / "out", tmp_path / "m.csv").set_index("label")["volume_mm3"]
    assert (volumes[BALL], volumes[BAR] > 400) == (0, True)
    assert pd.read_csv(tmp_path / "out/qc.csv")["volume_mm3_class_300"][0] == pytest.approx(volumes[BAR], rel=1e-4)


def test_labels_cropped_on_their_images_lattice(data, tmp_path):
    whole = mpv.check(data).case_properties["case_0"]
    path = data / "labels/case_0.nii.gz"
    full = save(tmp_path / "full.nii", voxels_of(path), nib.load(path).affine)
    box = tuple(
        slice(low, high + 1)
        for low, high in zip(*np.percentile(np.argwhere(voxels_of(path)), [0, 100], axis=0).astype(int), strict=True)
    )
    nib.save(nib.load(full).slicer[box].as_reoriented(ORDERS[17]), path)
    assert mpv.check(data).case_properties["case_0"] == whole
    for number, pair in enumerate([(full, path), (path, full)]):
        assert mpv.evaluate(*pair, tmp_path / f"s{number}")["dice"].tolist() == [1, 1]


def test_one_mask_for_each_structure_in_every_command(tmp_path):
    for seed in range(3):
        image, labels, affine = blob_scan(seed)
        save(tmp_path / f"d/images/k{seed}.nii", image, affine)
        save(
            tmp_path / f"plain/k{seed}.nii", np.select([labels == BALL, labels == BAR], [1, 2]).astype(np.uint8), affine
        )
        for name, value in {"ball": BALL, "bar": BAR}.items():
            save(tmp_path / f"d/labels/k{seed}/{name}.nii", (labels == value).astype(np.uint8), affine)
    assert mpv.check(tmp_path / "d").class_names == {1: "ball", 2: "bar"}
    for folder in ("d", "d/labels"):
        table = mpv.measure(tmp_path / folder, tmp_path / "m.csv", overwrite=True)
        assert table[["case", "name"]].to_numpy().tolist()[:2] == [["k0", "ball"], ["k0", "bar"]]
    scores = mpv.evaluate(tmp_path / "plain", tmp_path / "d/labels", tmp_path / "s", relabel={"ball": 1, "bar": 2})
    assert scores["dice"].tolist() == [1] * 6


def test_values_are_merged_and_renumbered(data, tmp_path):
    counts = mpv.check(data).case_properties["case_0"].counts
    assert mpv.check(data, relabel={BALL: 1, BAR: 1}).case_properties["case_0"].counts == [sum(counts)]
    assert (
        mpv.check(data, settings={"relabel": {BALL: BAR, BAR: BALL}}).case_properties["case_0"].counts == counts[::-1]
    )
    assert mpv.measure(data / "labels", tmp_path / "m.csv", relabel={BALL: 0, BAR: 2})["label"].tolist() == [2] * 5


def test_each_source_may_have_its_own_numbering(data, tmp_path):
    expected = mpv.check(data).case_properties
    rewrite(
        data / "labels/case_0.nii.gz", lambda labels: np.select([labels == BALL, labels == BAR], [2, 1]).astype("u1")
    )
    rows = [f"images/case_{n}.nii.gz,labels/case_{n}.nii.gz,{'2=5 1=300' * (n == 0)}" for n in range(5)]
    (data / "list.csv").write_text("\n".join(["image,labels,relabel", *rows]))
    assert mpv.check(data / "list.csv").case_properties == expected
    mpv.init_project(tmp_path / "p", data / "list.csv")
    assert "2=5|1=300" in (tmp_path / "p/cases.csv").read_text()


def test_a_subject_table_may_be_a_workbook(data):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("cohort")
    for row in [["My cohort"], [], ["Case", "Patient"], *([f"case_{n}", n // 2 + 7.0] for n in range(5))]:
        sheet.append(row)
    book.save(data / "subjects.xlsx")
    assert [case.subject for case in mpv.check(data).cases] == ["7", "7", "8", "8", "9"]


def test_the_awkward_samples(real_data, tmp_path):
    folder = real_data / "awkward"
    for name, count in {"slicer": 4, "case_folders": 3, "bids": 3, "mask_per_structure": 3}.items():
        cohort = mpv.check(folder / name)
        assert len(cohort.cases) == count
        assert sorted(cohort.case_properties[cohort.cases[0].name].counts) == [320, 1364, 1455]
    (tmp_path / "a.csv").write_text(f"image,labels\n{folder}/real/CTChest4.nrrd,{folder}/real/Segmentation.seg.nrrd")
    assert len(mpv.check(tmp_path / "a.csv").class_names) == 7
    theirs = slicerio.read_segmentation(str(folder / "real/SegmentationOverlapping.seg.nrrd"))
    table = mpv.measure(folder / "real/SegmentationOverlapping.seg.nrrd", tmp_path / "m.csv").set_index("name")
    for segment in theirs["segments"]:
        count = np.sum(theirs["voxels"][segment["layer"]] == segment["labelValue"])
        assert table["volume_mm3"][segment["name"]] == pytest.approx(count * abs(np.linalg.det(theirs["ijkToLPS"])))
