"""Which cases are one subject's: tables, DICOM, folders and names."""

import os
import random
import re
import shlex
from pathlib import Path

import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpunet_variants as mpv
from helpers import printed, rename
from mpunet_variants import MpvError
from mpunet_variants.cohort.case_rows import rows_by_case
from mpunet_variants.cohort.cases import Case, cases_bytes, read_cases
from mpunet_variants.cohort.splitting import with_roles
from mpunet_variants.cohort.subjects import subject_spellings, with_subjects
from mpunet_variants.support.tables import read_table


def subjects_of(cohort):
    return {case.name: case.subject for case in cohort.cases}


def cases_at(paths):
    """Cases named as those found in subfolders are."""
    return [Case(path.replace("/", "_"), (Path("/data/images", path + ".nii"),), ()) for path in paths]


def by_names(names, **options):
    return [case.subject for case in with_subjects(cases_at(names), **options)]


def shape(subjects):
    """The grouping alone, as a digit for each case."""
    order = list(dict.fromkeys(subjects))
    return "".join(str(order.index(subject)) for subject in subjects)


def listing(folder, text):
    (folder / "list.csv").write_text(text)
    return read_cases(folder / "list.csv", ("image", "labels"))


TABLE = "case,subject\ncase_0,007\ncase_1,007\ncase_2,7\ncase_3,NA\ncase_4,Zoë\n"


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
    assert list(subjects_of(mpv.check(data)).values()) == ["007", "007", "007", "NA", "Zoë"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace("case_3,NA\n", ""), "no subject for case_3"),
        (TABLE.replace("NA", "#N/A"), "no subject for case_3"),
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
    assert len(set(by_names(pair.split()))) == 1


@pytest.mark.parametrize(
    "pair",
    ["hippocampus_001 hippocampus_003", "a.1 a.2", "case_m01 case_m02", "1_L 2_L", "la_003 la_004", "s1_v1 s2_v1",
     "femur femul", "mouse_M01 mouse_M02", "prostate_MR1 prostate_MR2", "oai_v1 oai_v2", "left_01 left_02"],
)  # fmt: skip
def test_other_names_are_not(pair):
    assert len(set(by_names(pair.split()))) == 2


def test_visits_of_named_subjects_are_grouped():
    assert by_names(["ash_v1", "ash_v2", "elm_v1", "oak"]) == ["ash", "ash", "elm", "oak"]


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


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("patient001_frame01 patient001_frame12 patient002_frame01", "001"),
        ("9000100_20050110_SAG_3D_DESS_LEFT_0166100004 9000100_20060215_SAG_3D_DESS_LEFT_0166100005 "
         "9000101_20050110_SAG_3D_DESS_LEFT_0166100083", "001"),
        ("k1_ED K1_es k2_ED", "001"), ("ED_001 ES_001 ED_002", "001"), ("P01V1 P01V2 P02V1", "001"),
        ("k01_xyz1 k01_xyz2 k02_xyz1 k03_xyz1", "0012"), ("rest_patient1 stress_patient1 rest_patient2", "001"),
        ("BraTS-GLI-00000-000 BraTS-GLI-00000-001 BraTS-GLI-00002-000", "001"),
        ("anna_00m anna_24m bob_12m carl", "0012"), ("anna_scan1 anna_scan2 bob_scan1", "001"),
        ("k7_a k7_b 9000100_1 9000100_2 hippocampus_001 hippocampus_003", "001123"),
        ("knee scan a.1 a.2 hip2", "01234"), ("scan1 scan2 scan3", "012"),
        ("mouse_M01_L mouse_M01_R mouse_M02_L", "001"),
        ("siteA_1 siteA_2 siteB_3 siteB_4 siteC_5 siteC_6", "012345"), ("train_1 train_2 test_1", "012"),
        ("0.C.2/9000099/20050531/10424405 1.E.1/9000099/20060531/10424406 0.C.2/9000296/20040909/10693717", "001"),
        ("01-03-2020_k01 11-04-2021_k01 5.3.2020_k02 7Mar2021_k02", "0011"), ("control_1 patient_1 control_2", "012"),
        ("SmithLeft SmithRight annaL annaR bobPre bobPost cyED cyES", "00112233"), ("caseA caseB McCoy", "012"),
        ("val_169377 train_169377 train_204511", "001"),
        ("siteA/001 siteA/002 siteB/003 siteB/004", "0123"), ("visit1/k1 visit1/k2 visit2/k1", "010"),
    ],
)  # fmt: skip
def test_names_with_one_reading(names, expected):
    assert shape(by_names(names.split())) == expected


@pytest.mark.parametrize(
    ("names", "readings"),
    [
        ("001_1 001_2 002_1 002_2", {"0011", "0101"}),
        ("siteA_001 siteA_002 siteB_001 siteB_002", {"0011", "0101"}),
        ("anna_x anna_y bob_x bob_y", {"0011", "0101"}),
        ("0001_k07 0002_k07 0003_k08 0004_k08", {"0011"}),
        ("siteA_patient1 siteB_patient1 siteA_patient2 siteB_patient3", {"0012"}),
        ("2019/k1 2019/k2 2020/k1 2020/k2", {"0011"}),
        ("a_266 b_266 c_301 d_417", {"0012"}),
    ],
)
def test_two_readings_are_shown_with_options_that_give_them(names, readings):
    with pytest.raises(MpvError, match="4 subjects, with one case each: --independent-cases") as refusal:
        by_names(names.split())
    patterns = [shlex.split(text)[0] for text in re.findall(r"--subject-pattern (.*)", str(refusal.value))]
    assert {shape(by_names(names.split(), pattern=pattern)) for pattern in patterns} == readings
    assert shape(by_names(names.split(), independent=True)) == "0123"


@pytest.mark.parametrize(
    "names",
    ["train_patient01_ED test_patient01_ES", "normal_patient01 lowdose_patient01", "test_01 retest_01 test_02",
     "smith_1 smith_2 jones_3 jones_4", "smith_a smith_b jones_c jones_e", "annaKnee annaHip bobKnee",
     "01_03_20_k01 11_04_21_k01 02_03_20_k02 12_05_21_k02",
     " ".join(f"{'anna' if n < 5 else 'bob'}_{n}" for n in range(10))],
)  # fmt: skip
def test_names_that_may_hide_a_subject_are_refused(names):
    with pytest.raises(MpvError, match="more than one reading"):
        by_names(names.split())


def test_folders_that_may_be_subjects_are_refused_at_any_size():
    cases = [Case(f"IMG{n}", (Path(f"/data/{'anna' if n % 2 else 'bob'}/IMG{n}.nii"),), ()) for n in range(100, 140)]
    with pytest.raises(MpvError, match=r"2 subjects, joining IMG100 \+ IMG102"):
        with_subjects(cases)


def test_an_option_does_not_drop_the_data_folders_table(data):
    rows = "".join(f"case_{n},p{n},{'test' if n == 3 else ''}\n" for n in range(5))
    (data / "subjects.csv").write_text("case,patient,split\n" + rows)
    for option in ({"independent_cases": True}, {"subject_pattern": r"\d"}):
        assert [case.name for case in mpv.check(data, **option).cases if case.role == "test"] == ["case_3"]
    assert "not used: patient" in printed(mpv.check, data, subject_pattern=r"\d")
    (data / "subjects.csv").write_text(TABLE)
    with pytest.raises(MpvError, match=r"contradicts the table subjects\.csv"):
        mpv.check(data, independent_cases=True)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("P1/visit1/scan P1/visit2/scan P2/visit1/scan", "001"),
        ("anna/baseline/t1 anna/followup/t1 bob/baseline/t1", "001"),
        ("sub-a/ses-x/anat/T1w sub-a/ses-y/anat/T1w sub-b/anat/T1w", "001"),
        ("train/P1/foo test/P1/bar train/P2/foo", "001"),
        ("patient1_ED/scan patient1_ES/scan patient2_ED/scan", "001"),
        ("train/images/foo train/images/bar test/images/baz", "012"),
        ("siteA/foo siteA/bar siteB/baz", "012"),
    ],
)
def test_folders_speak_where_names_do_not(paths, expected):
    cases = [Case(f"case_{n}", case.image, ()) for n, case in enumerate(cases_at(paths.split()))]
    assert shape([case.subject for case in with_subjects(cases)]) == expected


IDENTIFIERS = ["patient{:03d}", "P{:02d}", "k{}", "{:03d}", "90{:05d}", "sub-{:02d}", "OAS1_{:04d}", "knee_{:03d}",
               "BraTS-GLI-{:05d}", "Image_{:02d}", "siteA_{:03d}", "scan{:03d}", "Task04_heart-{}"]  # fmt: skip
SCANS = ["{id}_frame{n:02d}", "{id}_{word}", "{id}_{n}", "{id}-{n:03d}", "{id}V{n}", "{id}_run-{n}_T1w", "{id}{letter}",
         "{id}_{word}{n}", "{id}_2005011{n}_SAG_3D_DESS_{serial}", "{word}_{id}", "visit{n}_{id}", "2019030{n}_{id}",
         "{id}_{serial}", "{id}.{n}", "{id}/{word}", "{id}/visit{n}/scan", "{id}/{serial}", "{word}/{id}",
         "{id} ({n})", "{id}_{n}_{word}"]  # fmt: skip


@pytest.mark.parametrize("scheme", SCANS)
def test_no_subject_is_split_or_the_names_are_refused(scheme):
    for seed, identifier in enumerate(IDENTIFIERS * 3):
        rng = random.Random(f"{scheme}{seed}")
        words = rng.sample(["ED", "ES", "rest", "stress", "foo", "morning", "sharp", "again"], 3)
        truth = {}
        for person in rng.sample(range(1, 300), rng.choice([3, 6, 30])):
            for n in range(rng.choice([1, 2, 2, 3])):
                parts = {"n": n + 1, "word": words[n], "letter": "abc"[n], "serial": rng.randrange(10**7, 10**8)}
                name = scheme.format(id=identifier.format(person), **parts)
                truth[name.upper() if rng.random() < 0.1 and "/" not in name else name] = person
        try:
            subjects = by_names(list(truth))
        except MpvError:
            continue
        pairs = set(zip(truth.values(), subjects, strict=True))
        assert len(pairs) == len(set(truth.values())) == len(set(subjects)), list(truth)


@pytest.mark.parametrize("ending", ["", "_0000", "_T1w", "_frame01", "-000", "_20190304", "_3D_1mm", "/imaging"])
def test_one_scan_a_subject_is_never_refused(ending):
    rng = random.Random(ending)
    for count in (2, 3, 12, 200):
        cohorts = [[form.format(n) for n in rng.sample(range(999), count)] for form in [*IDENTIFIERS, "amos_{:04d}"]]
        cohorts += [[f"{rng.getrandbits(bits):0{bits // 4}x}" for _ in range(count)] for bits in (32, 128)]
        for names in cohorts:
            assert len(set(by_names([name + ending for name in names]))) == count, names


def dicom_cases(folder, patients):
    cases = []
    for name, patient in patients.items():
        header = pydicom.Dataset()
        header.PatientID, header.SOPClassUID, header.SOPInstanceUID = patient, pydicom.uid.MRImageStorage, "1.2"
        (folder / name).mkdir()
        header.save_as(folder / name / "IM1", implicit_vr=True, little_endian=True, enforce_file_format=True)
        cases.append(Case(name, (folder / name,), ()))
    return cases


@pytest.mark.parametrize(
    ("patients", "expected", "origin"),
    [
        ({"ash": "Z81", "elm": "Z81", "oak": "Z82"}, ["ash", "ash", "oak"], "DICOM's patient IDs"),
        ({"ash": "Z81", "elm": "Z81", "oak": "Z81"}, ["ash", "elm", "oak"], "the case names"),
        (
            {"ash": "", "elm": "", "oak": "Anonymous", "yew": "Anonymous"},
            ["ash", "elm", "oak", "yew"],
            "the case names",
        ),
        ({"1_1": "Z81", "1_2": "Z82", "2_1": "Z81"}, ["1_1", "1_2", "1_1"], "DICOM's patient IDs"),
        ({"p1_a": "Z81", "p1_b": "Z82", "p2_a": "Z83"}, ["p1", "p1", "p2"], "DICOM's patient IDs and the case names"),
    ],
)
def test_dicoms_patient_ids_group_and_are_not_shown(patients, expected, origin, tmp_path):
    found = dicom_cases(tmp_path, patients)
    cases = with_subjects(found)
    assert [case.subject for case in cases] == expected
    assert {case.subject_from for case in cases} == {origin}
    assert "z8" not in printed(with_subjects, found).lower()


def test_one_person_has_one_spelling():
    subjects = ["001", "1", "7", "7.0", "B 2", "b\u00a02", "1.1", "1.10", "NA"]
    assert subject_spellings(subjects) == ["001", "001", "7", "7", "B 2", "B 2", "1.1", "1.10", "NA"]


def test_a_users_columns_go_by_their_usual_names_and_the_rest_are_named(tmp_path):
    text = "Filename,Seg,PatientID,Set,fold,age\na1.nii,l/a1.nii,4,Training,0,61\na2.nii,l/a2.nii,5,hold-out,1,70\n"
    assert [(c.name, c.subject, c.role) for c in listing(tmp_path, text)] == [("a1", "4", "train"), ("a2", "5", "test")]
    assert "not used: fold, age." in printed(listing, tmp_path, text)
    [case] = listing(tmp_path, "ID,image,mask,label,split\n1,a1.nii,m/a1.nii,0,3\n")
    assert (case.labels, case.mask, case.role, case.subject) == ((tmp_path / "m/a1.nii",), None, "", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,labels,subject,patient\na1.nii,b1.nii,1,x\na2.nii,b2.nii,2,x\n", "'subject' and 'patient'"),
        ("image,labels,role,split\na1.nii,b1.nii,train,test\n", "'role' and 'split'"),
        ("image,labels,split\na1.nii,b1.nii,later\n", "the role 'later'"),
        ("image,labels,mask\na1.nii,b1.nii,m.nii|n.nii\n", "2 masks"),
    ],
)
def test_a_list_with_two_readings_is_refused(text, message, tmp_path):
    with pytest.raises(MpvError, match=message):
        listing(tmp_path, text)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ("images/k0.nii,labels/k0/femur.nii|labels/k0/tibia.nii", "k0"),
        ("images/anna.nii,labels/anna/femur.nii", "anna"),
        ("case_1/imaging.nii.gz,case_1/segmentation.nii.gz", "case_1"),
        ("P1/visit2/t1.nii,P1/visit2/t1_seg.nii", "P1_visit2"),
        ("images/k1_0000.nii|images/k1_0001.nii,labels/k1.nii", "k1"),
        ("images/anna.nii,labels/anna_seg.nii", "anna_seg"),
    ],
)
def test_a_row_without_a_case_is_named_by_its_own_files(row, name, tmp_path):
    assert [case.name for case in listing(tmp_path, f"image,labels\n{row}\n")] == [name]


def test_a_blank_subject_joins_the_one_that_its_name_shows(tmp_path):
    cases = listing(tmp_path, "image,labels,patient\na.nii,k1_ED.nii,Ann\nb.nii,k1_ES.nii,\nc.nii,k2_ED.nii,\n")
    assert [case.subject for case in with_subjects(cases)] == ["Ann", "Ann", "k2"]


def test_a_subject_table_gives_roles_and_visits_and_spare_rows_are_named(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("file,ID,Months,knee,split\nx/1.nii,5,0,L,test\n2.nii,5,12,L,test\n9.nii,6,0,R,train\n")
    rows = rows_by_case(table, ["001", "002"], ["subject"], ["visit", "side"])
    assert [(row["subject"], row["visit"], row["side"]) for row in rows] == [("5", f"{n} months", "L") for n in (0, 12)]
    cases = cases_at(["001", "002"])
    assert {(case.role, case.subject_from) for case in with_subjects(cases, table)} == {("test", "the table t.csv")}
    assert "match no case, and are not used: 9.nii" in printed(with_subjects, cases, table)
    with pytest.raises(MpvError, match=r"--independent-cases contradicts the table t\.csv"):
        with_subjects(cases, table, independent=True)


def test_a_projects_own_table_is_read_as_written(tmp_path):
    path, scan = tmp_path / "cases.csv", (tmp_path / os.fsdecode(b"g\xe9nou.nii"),)
    cases = [Case("é", scan, scan, "007", "train", None, "the folders"), Case("b", scan, scan, "7", "test")]
    path.write_bytes(cases_bytes(cases, tmp_path))
    assert read_cases(path) == cases
    path.write_text("case,label,name,fold\na,1,femur,0\n")
    assert read_table(path, ["case"]) == [{"case": "a", "label": "1", "name": "femur", "fold": "0"}]
    assert not printed(read_table, path, ["case"])
