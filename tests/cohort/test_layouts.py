"""Data folders as they are distributed, and that nothing in them is passed over without a word."""

import json
import os
import shutil

import numpy as np
import pytest

import mpunet_variants as mpv
from dicom_samples import AFFINE, LABELS, VOXELS, write_series
from helpers import BALL, BAR, TINY, blob_scan, printed, rewrite, run, save
from mpunet_variants import MpvError
from mpunet_variants.cohort.discovery import images_at, scans_at
from mpunet_variants.cohort.layouts import find_dataset

# An image's path, its labels' path, and the case's name.
LAYOUTS = [
    ("images/p{n}/dess", "labels/p{n}/dess", "p{n}_dess"),
    ("00{n}/00{n}_ED", "00{n}/00{n}_ED_seg", "00{n}_ED"),
    ("case_0{n}/imaging", "case_0{n}/segmentation", "case_0{n}"),
    ("sub-0{n}/anat/sub-0{n}_T1w", "derivatives/labels/sub-0{n}/anat/sub-0{n}_T1w_dseg", "sub-0{n}"),
    ("sub-{n}/ses-a/anat/sub-{n}_ses-a_T2w", "derivatives/x/sub-{n}/ses-a/anat/sub-{n}_ses-a_dseg", "sub-{n}_ses-a"),
    ("900{n}_image", "900{n}_label_all", "900{n}_image"),
    ("volume-{n}", "segmentation-{n}", "volume-{n}"),
    ("img/img000{n}", "label/label000{n}", "img000{n}"),
    ("images/k{n}", "masks/k{n}", "k{n}"),
    ("site{n}/Images/k", "site{n}/Ground Truth/K", "site{n}_k"),
    ("images/gt_{n}", "labels/gt_{n}", "gt_{n}"),
    ("imagesTr/k{n}_0000", "labelsTr/k{n}", "k{n}"),
    ("imagesVa/k{n}", "labelsVa/k{n}", "k{n}"),
    ("rawdata/sub-v{n}/sub-v{n}_ct", "derivatives/sub-v{n}/sub-v{n}_seg-vert_msk", "sub-v{n}_ct"),
    ("k{n}/3 SAG DESS", "k{n}/Segmentation_1", "k{n}_3 SAG DESS"),
]


def write(folder, image_path, labels_path, numbers=(1, 2, 3)):
    for n in numbers:
        image, labels, affine = blob_scan(n)
        save(folder / f"{image_path.format(n=n)}.nii.gz", image, affine)
        save(folder / f"{labels_path.format(n=n)}.nii.gz", labels, affine)
    return folder


@pytest.mark.parametrize(("image", "labels", "name"), LAYOUTS)
def test_a_layout_gives_its_cases(image, labels, name, tmp_path):
    dataset = find_dataset(write(tmp_path, image, labels))
    assert dataset.problems == []
    assert [(case.name, *case.image, *case.labels) for case in dataset.cases] == [
        (name.format(n=n), *(tmp_path / f"{path.format(n=n)}.nii.gz" for path in (image, labels))) for n in (1, 2, 3)
    ]
    assert f"the case {name.format(n=1)} is {image.format(n=1)}.nii.gz with" in printed(dataset.report)


@pytest.mark.parametrize(("image", "labels", "name"), LAYOUTS[:9])
def test_prediction_takes_the_images_and_measuring_the_labels(image, labels, name, trained, tmp_path):
    data = write(tmp_path / "data", image, labels, [1])
    text = printed(mpv.predict, trained, data, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == [f"{name.format(n=1)}.nii.gz"]
    assert labels.format(n=1) in text
    assert mpv.measure(data, tmp_path / "m.csv")["label"].tolist() == [BALL, BAR]


def test_whatever_is_left_out_is_named(tmp_path):
    write(tmp_path, "p{n}/p{n}_frame01", "p{n}/p{n}_frame01_gt")
    for n in (1, 2, 3):
        shutil.copy(tmp_path / "p1/p1_frame01.nii.gz", tmp_path / f"p{n}/p{n}_4d.nii.gz")
    (tmp_path / "p1/more.npy").touch()
    text = printed(mpv.check, tmp_path)
    assert all(part in text for part in ("3 cases", "p3/p3_4d.nii.gz", "p1/more.npy"))
    shutil.copy(tmp_path / "p1/p1_frame01.nii.gz", tmp_path / "p1/p1_frame12.nii.gz")
    with pytest.raises(MpvError, match=r"p1_frame12\.nii\.gz has no labels"):
        mpv.check(tmp_path)


def test_bids_labels_choose_their_contrast(tmp_path):
    write(tmp_path, *LAYOUTS[3][:2])
    shutil.copy(tmp_path / "sub-01/anat/sub-01_T1w.nii.gz", tmp_path / "sub-01/anat/sub-01_FLAIR.nii.gz")
    dataset = find_dataset(tmp_path)
    assert (dataset.problems, dataset.cases[0].image[0].name) == ([], "sub-01_T1w.nii.gz")
    assert "sub-01_FLAIR" in printed(dataset.report)


def test_masks_beside_volumes_are_not_adopted(data):
    plain = mpv.check(data)
    shutil.copytree(data / "labels", data / "masks")
    assert "masks/case_0.nii.gz" in printed(mpv.check, data)
    assert (mpv.check(data).cases, mpv.check(data).case_properties) == (plain.cases, plain.case_properties)


def test_mpunets_lists_of_files_and_nnunets_dataset_key(blobs, tmp_path):
    expected = [(case.name, case.image, case.labels) for case in find_dataset(blobs).cases]
    for part in ("images", "labels"):
        (tmp_path / "a/train" / part).mkdir(parents=True)
        (tmp_path / "a/train" / part / "LIST_OF_FILES.txt").write_text("\n".join(map(str, (blobs / part).iterdir())))
    listed = {name: {"images": [str(image)], "label": str(labels)} for name, [image], [labels] in expected}
    (tmp_path / "b").mkdir()
    (tmp_path / "b/dataset.json").write_text(json.dumps({"dataset": listed}))
    for folder in "ab":
        assert [(case.name, case.image, case.labels) for case in find_dataset(tmp_path / folder).cases] == expected


def test_a_label_that_the_description_lacks_is_refused(data):
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "ball": BALL, "bar": BAR}}))
    rewrite(data / "labels/case_3.nii.gz", lambda labels: labels + (labels == BALL))
    with pytest.raises(MpvError, match=r"label 6 is not in dataset\.json.*case_3"):
        mpv.check(data)


def test_an_unknown_folder_is_described(data):
    with pytest.raises(MpvError, match=r"no labels.*Found: 5 images \(case_0\.nii\.gz"):
        mpv.check(data / "images")


def test_a_latin_1_name_and_a_folder_for_the_picture(trained, data, tmp_path):
    for part in ("images", "labels"):
        (data / part / "case_0.nii.gz").rename(data / part / os.fsdecode(b"Zo\xeb.nii.gz"))
    assert run("check", data, "-o", tmp_path / "results").stderr == ""
    assert (tmp_path / "results/mpv-check.png").exists()
    assert "Zoë" in mpv.predict(trained, data / "images", tmp_path / "out")


def images(folder):
    return sorted(name for name, _ in images_at([folder], [], None))


def mask(path, value, seed=1):
    _, labels, affine = blob_scan(seed)
    save(path, (labels == value).astype(np.uint8), affine)


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_name_only_raises_the_suspicion_of_labels(tmp_path):
    image, labels, affine = blob_scan(0)
    scans = ["FOV160_knee", "brain_mask", "gt_07", "images/GT_001", "k0", "k0_followup", "k0_roi_crop", "seg_01"]
    for name in scans:
        save(tmp_path / f"{name}.nii", image, affine)
    for ending in ("_seg_v2", "_seg1", "-label-1", "_mask_femur", "_lbl", "_roi", "_femur"):
        save(tmp_path / f"k0{ending}.nii", labels, affine)
    assert images(tmp_path) == sorted(name.removeprefix("images/") for name in scans)
    for name in ("p1", "p1_left_seg", "p2", "p2_seg"):
        save(tmp_path / f"maps/{name}.nii", labels, affine)
    assert len(scans_at([tmp_path / "maps"], [])) == 4


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("image", "labels", "further"),
    [
        ("images/k{n}", "labels/k{n}", "labels/old/k{n}"),
        ("k{n}/imaging", "k{n}/segmentation", "k{n}/instances/kidney_instance-1_annotation-1"),
        ("k{n}/k{n}_image", "k{n}/k{n}_label_all", "k{n}/k{n}_label_femur"),
    ],
)
def test_further_labels_of_a_case_are_left_out(image, labels, further, tmp_path):
    write(write(tmp_path, image, labels), image, further)
    dataset = find_dataset(tmp_path)
    expected = [tmp_path / f"{labels.format(n=n)}.nii.gz" for n in (1, 2, 3)]
    assert (dataset.problems, [case.labels[0] for case in dataset.cases]) == ([], expected)
    assert further.format(n=1) in printed(dataset.report)
    assert [path for _, path in scans_at([tmp_path], [])] == expected
    assert len(images(tmp_path)) == 3


def test_unpaired_subfolders_and_tables_are_named(data):
    for name in ("images/raw/x1", "images/raw/case_0", "labels/drafts/y"):
        (data / name).parent.mkdir(exist_ok=True)
        shutil.copy(data / name.split("/")[0] / "case_0.nii.gz", data / f"{name}.nii.gz")
    (data / "splits.csv").write_text("case,split")
    dataset = find_dataset(data)
    assert (dataset.problems, len(dataset.cases)) == ([], 5)
    text = printed(dataset.report)
    assert all(part in text for part in ("raw/x1", "raw/case_0", "drafts/y", "splits.csv", "--subjects"))
    assert "splits.csv" not in printed(dataset.report, data / "splits.csv")


@pytest.mark.parametrize("others", [["k1/seg_v2"], ["k1/segmentations/a_rater-1", "k1/segmentations/a_rater-2"]])
def test_two_candidates_for_the_labels_are_both_shown(others, tmp_path):
    write(tmp_path, "k1/imaging", "k1/seg" if len(others) == 1 else "k1/aggregated_MAJ_seg", [1])
    for other in others:
        mask(tmp_path / f"{other}.nii.gz", BALL)
    [problem] = find_dataset(tmp_path).problems
    assert all(part in problem for part in ("seg.nii.gz", "or else", *others))


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("labels", ["T2w_label-SC_seg", "space-T2w_dseg"])
def test_bids_contrasts(labels, tmp_path):
    for image in ("anat/sub-{n}_T1w", "anat/sub-{n}_T2w", "dwi/sub-{n}_dwi"):
        write(tmp_path, "sub-{n}/" + image, "derivatives/x/sub-{n}/anat/sub-{n}_" + labels, [1, 2])
    dataset = find_dataset(tmp_path)
    assert dataset.problems == []
    assert [path.name for case in dataset.cases for path in case.image] == ["sub-1_T2w.nii.gz", "sub-2_T2w.nii.gz"]
    shutil.rmtree(tmp_path / "derivatives/x/sub-2")
    assert images(tmp_path) == ["sub-1", "sub-2_T1w", "sub-2_T2w"]


@pytest.mark.filterwarnings("ignore:Left out")
def test_contrasts_with_one_label_map_are_channels(tmp_path):
    for contrast in ("t2w", "t1c"):
        write(tmp_path, "G-{n}/G-{n}-" + contrast, "G-{n}/G-{n}-seg")
    case = find_dataset(tmp_path).cases[0]
    assert (case.name, [path.name for path in case.image]) == ("G-1", ["G-1-t1c.nii.gz", "G-1-t2w.nii.gz"])
    assert len(scans_at([tmp_path], [])) == 3
    mpv.init_project(tmp_path / "p", tmp_path, views=1, settings=TINY)
    assert list(mpv.predict(mpv.train(tmp_path / "p", steps=1), tmp_path, tmp_path / "out")) == ["G-1", "G-2", "G-3"]
    (tmp_path / "G-2/G-2-t1c.nii.gz").unlink()
    assert find_dataset(tmp_path).problems


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("held", [["ball bar", "ball bar", "bar"], ["ball", "ball", "bar"]])
@pytest.mark.parametrize(("image", "masks"), [("images/k{n}", "labels/k{n}/{name}"), ("k{n}/image", "k{n}/{name}")])
def test_a_lone_mask_keeps_its_name(image, masks, held, tmp_path):
    for n, names in enumerate(held):
        save(tmp_path / f"{image.format(n=n)}.nii", *blob_scan(n)[::2])
        for name in names.split():
            mask(tmp_path / f"{masks.format(n=n, name=name)}.nii", BALL if name == "ball" else BAR, n)
    cohort = mpv.check(tmp_path)
    assert (cohort.class_names, cohort.case_properties["k2"].values) == ({1: "ball", 2: "bar"}, [2])
    _, labels, affine = blob_scan(2)
    volumes = mpv.measure(tmp_path).query("case == 'k2'").set_index("name")["volume_mm3"].to_dict()
    assert volumes == pytest.approx({"ball": 0, "bar": (labels == BAR).sum() * abs(np.linalg.det(affine))}, rel=1e-4)


def test_lone_masks_with_different_endings_need_a_decision(tmp_path):
    for n, name in enumerate(["ann", "bob"]):
        save(tmp_path / f"images/k{n}.nii", *blob_scan(n)[::2])
        mask(tmp_path / f"labels/k{n}_{name}.nii", BALL, n)
    with pytest.raises(MpvError, match=r"--relabel bob=2.*--relabel bob=1"):
        mpv.check(tmp_path)
    for value in (1, 2):
        cohort = mpv.check(tmp_path, settings={"relabel": {"ann": 1, "bob": value}})
        assert cohort.case_properties["k1"].values == [value]


def test_a_folder_for_each_structure(tmp_path):
    for n in (1, 2):
        save(tmp_path / f"images/k{n}.nii", *blob_scan(n)[::2])
        mask(tmp_path / f"labels/ball/k{n}.nii", BALL, n)
        mask(tmp_path / f"labels/bar/k{n}.nii", BAR, n)
    assert mpv.check(tmp_path).class_names == {1: "ball", 2: "bar"}


@pytest.mark.parametrize(("low", "high"), [(1, 65535), (255, 65535)])
def test_two_spellings_of_white_are_refused(low, high, data):
    for n in range(5):
        rewrite(data / f"labels/case_{n}.nii.gz", lambda a, n=n: (a > 0).astype(np.uint16) * (low if n else high))
    with pytest.raises(MpvError, match=f"--relabel {high}={low}"):
        mpv.check(data)


def test_an_infinite_label_in_the_description(data):
    (data / "dataset.json").write_text('{"labels": {"ball": Infinity}}')
    assert "not a valid description" in find_dataset(data).problems[0]


@pytest.mark.filterwarnings("ignore:Left out")
def test_only_the_same_voxels_make_a_converted_copy(tmp_path):
    folder = write_series(tmp_path / "k1")
    save(folder / "converted.nii", VOXELS * 0.5 + 7, AFFINE)
    save(folder / "t2_registered.nii", np.roll(VOXELS, 1, 0), AFFINE)
    save(folder / "cartilage.nii", LABELS, AFFINE)
    assert images(tmp_path) == ["k1", "k1_t2_registered"]
    assert [path.name for _, path in scans_at([tmp_path], [])] == ["cartilage.nii"]


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_dicom_segmentation_belongs_to_the_series_that_it_refers_to(trained, tmp_path):
    for n in (1, 2):
        study = tmp_path / f"data/p{n}/study"
        write_series(study / f"2-T1-{n}", SeriesInstanceUID=f"1.2.{n}")
        series = write_series(study / f"3-T2-{n}", SeriesInstanceUID=f"1.3.{n}")
        [path] = mpv.predict(trained, series, tmp_path / f"out{n}", format="dicom-seg").values()
        (study / "300-Segmentation").mkdir()
        shutil.copy(path, study / "300-Segmentation/1-1.dcm")
    dataset = find_dataset(tmp_path / "data")
    assert [(case.image[0].name, case.labels[0].parts[-4]) for case in dataset.cases] == [
        ("3-T2-1", "p1"),
        ("3-T2-2", "p2"),
    ]
    assert dataset.problems == []
