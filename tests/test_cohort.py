"""Layouts, subjects, splits and the check."""

import json
import shutil
import unicodedata

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpunet_variants as mpv
from helpers import BALL, BAR, blob_scan, printed, rewrite, run, save, write_blobs
from mpunet_variants import MpvError
from mpunet_variants.cohort.cases import Case, read_cases
from mpunet_variants.cohort.splitting import with_roles
from mpunet_variants.cohort.subjects import guess_subjects
from test_reading import ORDERS, write_dicom


def rename(data, old, new):
    for part in ("images", "labels"):
        (data / part / f"{old}.nii.gz").rename(data / part / f"{new}.nii.gz")


def subjects_of(cohort):
    return {case.name: case.subject for case in cohort.cases}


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
    clean = mpv.check(data).summaries["case_0"]
    labels = nib.load(data / "labels/case_0.nii.gz").as_reoriented(ORDERS[37])
    save(data / "labels/case_0.nii.gz", np.asarray(labels.dataobj), labels.affine.round(3))
    assert mpv.check(data).summaries["case_0"] == clean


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


def test_dicom_folders_are_cases(data):
    (data / "images/case_0.nii.gz").unlink()
    save(data / "labels/case_0.nii.gz", blob_scan(0)[1], write_dicom(data / "images/case_0"))
    assert mpv.check(data).summaries["case_0"].values == [BALL, BAR]


TABLE = "case,subject\ncase_0,007\ncase_1,007\ncase_2,70\ncase_3,NA\ncase_4,Zoë\n"


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        TABLE.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.encode("cp1252"),
        ("My cohort, 2024\n\n" + TABLE.replace("\n", "\n,\n\n")).encode(),
        TABLE.replace("case,subject", " Case ID , SUBJECT ").replace("case_", "CASE_").encode(),
        TABLE.replace("_0", "_0.nii.gz").replace(",", ', "').replace("\n", '"\n').encode(),
    ],
)
def test_subject_tables_as_people_save_them(content, data):
    (data / "Subjects.csv").write_bytes(content)
    assert list(subjects_of(mpv.check(data)).values()) == ["007", "007", "70", "NA", "Zoë"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace("case_3,NA\n", ""), "no subject for case_3"),
        (TABLE + "case_2,8\n", "case_2 more than one subject"),
        (TABLE.replace("subject", "who"), "columns case, subject"),
    ],
)
def test_an_ambiguous_subject_table_is_refused(content, message, data):
    (data / "subjects.csv").write_text(content)
    with pytest.raises(MpvError, match=rf"subjects\.csv.*{message}"):
        mpv.check(data)


@pytest.mark.parametrize(
    "pair",
    ["9014797_00m 9014797_72m", "p1_L p1_R", "Image_01L Image_01R", "a-left-V00 a-right-V01", "s3_baseline s3_fu2",
     "sub-01_ses-1_T1w sub-01_ses-2_T1w", "9001_visit1_dess 9001_visit2_dess",
     "k7_pre k7_post", "P01_20190304 P01_20210506"],
)  # fmt: skip
def test_visits_and_sides_are_one_subject(pair):
    assert len(set(guess_subjects(pair.split()))) == 1


@pytest.mark.parametrize(
    "pair",
    ["hippocampus_001 hippocampus_003", "a.1 a.2", "case_m01 case_m02", "1_L 2_L", "la_003 la_004", "s1_v1 s2_v1",
     "femur femul", "mouse_M01 mouse_M02", "prostate_MR1 prostate_MR2", "oai_v1 oai_v2", "left_01 left_02"],
)  # fmt: skip
def test_other_names_are_not(pair):
    assert len(set(guess_subjects(pair.split()))) == 2


def test_visits_of_named_subjects_are_grouped():
    assert guess_subjects(["ash_v1", "ash_v2", "elm_v1", "oak"]) == ["ash", "ash", "elm", "oak"]


def test_grouping_by_name_is_announced_and_a_pattern_overrides_it(data, tmp_path):
    for index, name in enumerate(["11_00m", "11_72m", "12_00m", "12_36m", "23_00m"]):
        rename(data, f"case_{index}", name)
    assert "11_00m + 11_72m" in printed(mpv.init_project, tmp_path / "p", data)
    assert len({(case.subject, case.role) for case in read_cases(tmp_path / "p/cases.csv")}) == 3
    assert list(subjects_of(mpv.check(data, subject_pattern=r"^(\d)")).values()) == ["1", "1", "1", "1", "2"]


@given(st.lists(st.integers(0, 60), min_size=2, max_size=150).filter(lambda s: len(set(s)) > 1), st.integers(0, 99))
def test_a_split_keeps_subjects_whole_and_about_a_tenth_for_validation(subjects, seed):
    cases = [Case(str(index), (), None, f"s{subject}") for index, subject in enumerate(subjects)]
    values = {case.name: {1, 2} if case.subject == cases[0].subject else {1} for case in cases}
    split = with_roles(cases, values, seed)
    held = {case.subject for case in split if case.role == "validation"}
    assert len(held) == max(1, round(len(set(subjects)) / 10))
    assert not held & {case.subject for case in split if case.role != "validation"}
    assert cases[0].subject not in held  # the only one with class 2
    assert split == with_roles(cases[::-1], values, seed)[::-1]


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


def without_orientation(path):
    old = nib.load(path)
    image = nib.Nifti1Image(np.asarray(old.dataobj), None)
    image.header.set_zooms(old.header.get_zooms())
    nib.save(image, path)


def test_scans_without_orientation_must_be_all_alike_or_have_it_stated(data):
    for path in data.glob("*/case_0.nii.gz"):
        without_orientation(path)
    with pytest.raises(MpvError, match=r"case_0\.nii\.gz: no orientation.*orientation=RAS"):
        mpv.check(data)
    assert mpv.check(data, settings={"orientation": "ras"}).summaries["case_0"].oriented
    for path in data.glob("*/*.nii.gz"):
        without_orientation(path)
    assert not mpv.check(data).summaries["case_1"].oriented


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
