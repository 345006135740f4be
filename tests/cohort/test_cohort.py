"""Layouts, subjects, splits and the check."""

import json
import shutil
import unicodedata

import nibabel as nib
import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import BALL, BAR, ORDERS, blob_scan, rename, rewrite, run, save, without_orientation, write_blobs
from mpunet_variants import MpvError
from mpunet_variants.cohort.cases import read_cases


def test_names_are_kept_and_litter_is_skipped(data, tmp_path):
    names = ["a.1", "a.2", "genou é [b]", "膝 $x$|y", "=1+1"]
    for index, name in enumerate(names):
        rename(data, f"case_{index}", name)
    accented = data / "labels/genou é [b].nii.gz"
    accented.rename(unicodedata.normalize("NFD", str(accented)))
    nib.save(nib.load(data / "labels/a.2.nii.gz"), data / "labels/A.2.nii")
    (data / "labels/a.2.nii.gz").unlink()
    for litter in ("._a.1.nii.gz", ".DS_Store", "Thumbs.db", "a.1.json"):
        (data / "images" / litter).write_text("litter")
    (data / "images").rename(data / "Images")
    mpv.init_project(tmp_path / "p", data)
    assert sorted(case.name for case in read_cases(tmp_path / "p/cases.csv")) == sorted(names)
    assert all(case.image[0].exists() for case in read_cases(tmp_path / "p/cases.csv"))
    assert "\n'=1+1,'=1+1," in (tmp_path / "p/cases.csv").read_text()


def test_labels_in_another_axis_order_and_with_a_rounded_header_are_paired(data):
    clean = mpv.check(data).case_properties["case_0"]
    labels = nib.load(data / "labels/case_0.nii.gz").as_reoriented(ORDERS[37])
    save(data / "labels/case_0.nii.gz", np.asarray(labels.dataobj), labels.affine.round(3))
    assert mpv.check(data).case_properties["case_0"] == clean


def test_mpunets_split_is_kept(tmp_path):
    for role, seeds in {"train": [0, 1, 2], "val": [3, 4], "test": [5]}.items():
        write_blobs(tmp_path / "data" / role, seeds)
    rewrite(tmp_path / "data/test/labels/case_5.nii.gz", lambda labels: labels + 1)
    plan = mpv.init_project(tmp_path / "p", tmp_path / "data")
    roles = {case.name[-1]: case.role for case in read_cases(tmp_path / "p/cases.csv")}
    assert roles == {"0": "train", "1": "train", "2": "train", "3": "validation", "4": "validation", "5": "test"}
    assert list(plan.data.classes) == [BALL, BAR]  # nothing is planned from test cases


@pytest.mark.parametrize(
    "description",
    [
        {
            "labels": {"background": 0, "ball": BALL, "bar": BAR, "both": [BALL, BAR]},
            "channel_names": {"0": "a", "1": "b"},
        },
        {"labels": {"0": "background", str(BALL): "ball", str(BAR): "bar"}, "modality": {"0": "a", "1": "b"}},
    ],
)
def test_nnunets_and_the_decathlons_layouts(description, tmp_path):
    for seed in range(3):
        image, labels, affine = blob_scan(seed)
        save(tmp_path / f"labelsTr/k_000{seed}.nii.gz", labels, affine)
        if "modality" in description:
            save(tmp_path / f"imagesTr/k_000{seed}.nii.gz", np.stack([image, -image], -1), affine)
        else:
            save(tmp_path / f"imagesTr/k_000{seed}_0000.nii.gz", image, affine)
            save(tmp_path / f"imagesTr/k_000{seed}_0001.nii.gz", -image, affine)
    save(tmp_path / "imagesTs/other.nii.gz", image, affine)
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    plan = mpv.init_project(tmp_path / "p", tmp_path)
    assert (plan.data.channels, plan.data.classes) == (2, {BALL: "ball", BAR: "bar"})
    assert [case.name for case in read_cases(tmp_path / "p/cases.csv")] == ["k_0000", "k_0001", "k_0002"]


def test_a_csv_of_paths(data):
    rows = [f"images\\case_{n}.nii.gz;{data}/labels/case_{n}.nii.gz;s{n // 2};{'Val' * (n == 0)}" for n in range(5)]
    (data / "list.csv").write_text("\n".join(["Image;Labels;Subject;Role", *rows]))
    mpv.init_project(data / "p", data / "list.csv")
    cases = read_cases(data / "p/cases.csv")
    assert [(case.subject, case.role) for case in cases[:3]] == [("s0", "validation")] * 2 + [("s1", "train")]


def test_every_problem_is_listed_at_once_and_no_project_is_left(data, tmp_path):
    write_blobs(data, range(5, 9))
    (data / "labels/case_0.nii.gz").unlink()
    (data / "images/case_1.nii.gz").unlink()
    nib.save(nib.load(data / "images/case_2.nii.gz"), data / "images/case_2.nii")
    rewrite(data / "labels/case_3.nii.gz", lambda labels: labels[1:])
    rewrite(data / "labels/case_4.nii.gz", lambda labels: labels / 10)
    rewrite(data / "images/case_5.nii.gz", lambda image: np.stack([image] * 20, -1))
    rewrite(data / "labels/case_6.nii.gz", lambda labels: labels.astype(np.int16) - 1)
    for part in ("images", "labels"):
        shutil.copy(data / part / "case_7.nii.gz", data / part / "twin.nii.gz")
    result = run("init-project", tmp_path / "p", "--data", data)
    assert result.returncode == 1
    for part in [
        "8 problems", "case_0.nii.gz has no labels", "case_1.nii.gz has no image", "same case name, case_2",
        "22x24x20", "21x24x20", "0.5", "channels=20", "ignore_label=-1", "case_7, twin are the same scan",
    ]:  # fmt: skip
        assert part in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "p").exists()


def test_scans_without_orientation_must_be_all_alike_or_have_it_stated(data):
    for path in data.glob("*/case_0.nii.gz"):
        without_orientation(path)
    with pytest.raises(MpvError, match=r"case_0\.nii\.gz: no orientation.*orientation=RAS"):
        mpv.check(data)
    assert mpv.check(data, settings={"orientation": "ras"}).case_properties["case_0"].oriented
    for path in data.glob("*/*.nii.gz"):
        without_orientation(path)
    assert not mpv.check(data).case_properties["case_1"].oriented


def test_a_long_fourth_axis_needs_a_setting(data):
    for path in data.glob("images/*"):
        rewrite(path, lambda image: np.stack([image] * 5, -1))
    with pytest.raises(MpvError, match="channels=5"):
        mpv.check(data)
    assert mpv.check(data, settings={"channels": 5}).reading.channels == 5


def test_check_summarises_and_draws(data, tmp_path):
    rewrite(data / "images/case_0.nii.gz", lambda image: np.where(np.indices(image.shape)[0] == 0, np.nan, image))
    rewrite(data / "labels/case_1.nii.gz", lambda labels: labels * 0)
    result = run("check", data, "--set", "classes.5=no", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for part in ("22 x 24 x 20", "case_0 (480)", "No foreground in the labels: case_1"):
        assert part in result.stdout
    assert ["no", "5", "4"] in [line.split() for line in result.stdout.splitlines()]
    assert (tmp_path / "mpv-check.png").read_bytes().startswith(b"\x89PNG")
