"""Finding a project's unlabelled scans, and whose they are."""

import shutil

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import blob_scan, printed, rename, save, write_pool
from mpunet_variants import MpvError
from mpunet_variants.planning.project import Project


def subjects(project, data, pool, **options):
    mpv.init_project(project, data, unlabelled=pool, **options)
    return {case.name: case.subject for case in Project(project).pool()}


def table(path, rows):
    path.write_text("case,subject,role\n" + "".join(f"{row}\n" for row in rows))
    return path


def test_the_data_folder_may_hold_the_unlabelled_scans_too(data, tmp_path):
    write_pool(data / "images", ["case_7", "case_8"])
    with pytest.raises(MpvError, match="--unlabelled"):
        mpv.init_project(tmp_path / "project", data)
    said = printed(mpv.init_project, tmp_path / "project", data, unlabelled=data)
    assert "4 train, 1 validation, 2 unlabelled" in said
    assert [case.name for case in Project(tmp_path / "project").pool()] == ["case_7", "case_8"]
    mpv.init_project(tmp_path / "project", data, overwrite=True)
    assert len(Project(tmp_path / "project").pool()) == 2


def test_a_renamed_copy_shows_whose_the_scans_beside_it_are(data, tmp_path):
    pool = write_pool(tmp_path / "pool", ["anna_24m", "bob_00m", "bob_24m"])
    shutil.copy(data / "images/case_3.nii.gz", pool / "anna_00m.nii.gz")
    found = subjects(tmp_path / "project", data, pool)
    assert found == {"anna_24m": "case_3", "bob_00m": "bob", "bob_24m": "bob"}


def test_a_table_that_names_cannot_replace_must_list_the_pool(data, tmp_path):
    rows = ["case_0,a", "case_1,a", "case_2,b", "case_3,c", "case_4,d"]
    table(data / "subjects.csv", rows)
    pool = write_pool(tmp_path / "pool", ["case_5", "case_6", "case_7"])
    with pytest.raises(MpvError, match="names cannot tell whose these are"):
        subjects(tmp_path / "project", data, pool)
    assert len(set(subjects(tmp_path / "each", data, pool, independent_cases=True).values())) == 3
    table(pool / "subjects.csv", ["case_5,B", "case_6,e", "case_7,f,test"])
    with pytest.warns(mpv.MpvWarning, match="validation or testing: case_7"):
        assert subjects(tmp_path / "project", data, pool) == {"case_5": "b", "case_6": "e"}


def test_names_join_a_pool_whose_table_calls_people_otherwise(data, tmp_path):
    for n in range(5):
        rename(data, f"case_{n}", f"patient00{n}_ED")
    pool = write_pool(tmp_path / "pool", ["patient001_ES", "patient009_ED", "patient009_ES"])
    table(pool / "subjects.csv", ["patient001_ES,x", "patient009_ED,y", "patient009_ES,y"])
    found = subjects(tmp_path / "project", data, pool)
    known = {case.name: case.subject for case in Project(tmp_path / "project").read()[1]}
    assert list(found.values()) == [known["patient001_ED"], "y", "y"]


def test_bad_scans_of_a_pool_are_named_at_once(data, tmp_path):
    pool = write_pool(tmp_path / "pool", ["case_7"])
    image, _, affine = blob_scan(8)
    save(pool / "case_8.nii.gz", np.stack([image, image], -1), affine)
    (pool / "case_9.nii.gz").write_text("no scan")
    with pytest.raises(MpvError, match=r"(?s)case_9.*case_8.nii.gz has 2 channels"):
        mpv.init_project(tmp_path / "project", data, unlabelled=pool)
    assert not (tmp_path / "project").exists()
    with pytest.raises(MpvError, match=r"--data.*--unlabelled"):
        mpv.init_project(tmp_path / "project")
