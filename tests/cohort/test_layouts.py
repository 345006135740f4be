"""Data folders as they are distributed, and that nothing in them is passed over without a word."""

import json
import os
import shutil

import pytest

import mpunet_variants as mpv
from helpers import BALL, BAR, blob_scan, printed, rewrite, run, save
from mpunet_variants import MpvError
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
