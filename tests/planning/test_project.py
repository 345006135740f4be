"""An edit of a project does what it says, or is refused."""

import os
import shutil

import pandas as pd
import pytest

import mpunet_variants as mpv
from helpers import BALL, TINY, edit, printed, rename, write_blobs
from interrupting import interrupt
from mpunet_variants import MpvError, MpvWarning
from mpunet_variants.cohort.cases import read_cases
from mpunet_variants.planning.project import Project


@pytest.fixture
def project(data, tmp_path):
    mpv.init_project(tmp_path / "p", data, views=1, settings=TINY | {"classes.5": "ball"})
    return tmp_path / "p"


@pytest.mark.parametrize("stored", [True, False], ids=["format 2", "format 1"])
def test_another_architecture_in_the_config_is_that_architecture(stored, blobs, tmp_path):
    asked = mpv.init_project(tmp_path / "a", blobs, model="busu", settings={"batch_size": 4})
    mpv.init_project(tmp_path / "b", blobs, settings={"batch_size": 4})
    edit(tmp_path / "b/config.yaml", 'core: "unet"', "core: busu")
    if not stored:
        (tmp_path / "b/plan.json").unlink()
    assert Project(tmp_path / "b").settings() == asked
    scans = list(mpv.check(blobs).case_properties.values())
    assert Project(tmp_path / "b").overrides(scans) == {"training.batch_size": 4}


def test_an_override_is_kept_though_it_equals_the_plan(blobs, tmp_path):
    mpv.init_project(tmp_path, blobs, settings={"width": 32})
    edit(tmp_path / "config.yaml", "zoom: 0.1", "zoom: 0.2")
    assert Project(tmp_path).overrides([]) == {"network.width": 32, "augmentation.zoom": 0.2}


def test_edits_that_would_do_nothing_are_named(project):
    edit(project / "config.yaml", "patience: 15", "patience: 3")
    assert "no effect: training.patience" in printed(Project(project).name_what_is_unused, Project(project).read()[1])
    edit(project / "config.yaml", 'preset: "fast"', "preset: paper")
    with pytest.raises(MpvError, match="--preset paper"):
        mpv.train(project)


def test_a_renamed_class_reaches_the_measures_and_the_model(trained, unseen, tmp_path):
    project = shutil.copytree(trained, trained.with_name("renamed"))
    mpv.predict(project, unseen / "images", tmp_path / "out")
    edit(project / "config.yaml", '"ball"', "femur")
    assert "Wrote 0 " in printed(mpv.predict, project, unseen / "images", tmp_path / "out")
    assert "volume_mm3_femur" in pd.read_csv(tmp_path / "out/qc.csv")
    assert set(mpv.measure(tmp_path / "out", tmp_path / "m.csv")["name"]) == {"femur", "class 300"}
    model = shutil.copy(mpv.train(project), tmp_path / "copy.mpv")
    assert mpv.info(model).settings.data.classes[BALL] == "femur"
    assert "Wrote 0 " in printed(mpv.predict, model, unseen / "images", tmp_path / "out")


def test_an_edited_budget_counts_on_resuming(project, monkeypatch):
    interrupt(project, monkeypatch, after=1)
    edit(project / "config.yaml", "minutes: 10", "minutes: 25")
    assert "takes 25 minutes" in printed(interrupt, project, monkeypatch, after=1, steps=None)


def test_an_unfinished_restart_does_not_pass_for_finished(project, unseen, monkeypatch):
    model = mpv.train(project, steps=2)
    interrupt(project, monkeypatch, after=1, restart=True)
    with pytest.raises(MpvError, match=r"unfinished.*model\.mpv"):
        mpv.predict(project, unseen / "images", project / "out")
    assert len(mpv.predict(model, unseen / "images", project / "out")) == 3


def test_planning_again_keeps_test_cases_subjects_and_names(project, data):
    table = pd.read_csv(project / "cases.csv")
    table.loc[:1, ["subject", "role"]] = "anna", "test"
    table.to_csv(project / "cases.csv", index=False)
    write_blobs(data, [7])
    plan = mpv.init_project(project, data, overwrite=True)
    cases = read_cases(project / "cases.csv")
    assert [case.name for case in cases if case.role == "test"] == ["case_0", "case_1"]
    assert (len(cases), cases[0].subject, plan.data.classes[BALL]) == (6, cases[1].subject, "ball")
    assert "anna" in (project / "cases_yours1.csv").read_text()


def test_planning_again_follows_renamed_and_copied_scans_and_keeps_or_names_removals(project, data):
    table = pd.read_csv(project / "cases.csv").set_index("case")
    table.loc[["case_0", "case_1"], "role"] = "test"
    table.drop("case_2").to_csv(project / "cases.csv")
    edit(project / "config.yaml", '    300: "class 300"\n', "")
    copy = shutil.copytree(data, data.with_name(os.fsdecode(b"lat\xe9")))
    write_blobs(copy, [7])
    rename(copy, "case_0", "case_50")
    for path in copy.glob("*/case_1.*"):
        path.unlink()
    with pytest.warns(MpvWarning) as caught:
        mpv.init_project(project, copy, overwrite=True)
    said = " ".join(str(warning.message) for warning in caught)
    assert "no longer found: case_1." in said
    assert "lacked the classes 300." in said
    assert mpv.init_project(project, copy, overwrite=True).data.classes[BALL] == "ball"
    roles = {case.name: case.role == "test" for case in read_cases(project / "cases.csv")}
    assert roles == {"case_50": True, "case_3": False, "case_4": False, "case_7": False}
    assert (project / Project(project).plan().data).samefile(copy)


def test_new_scans_in_the_data_folder_are_named(project, data):
    write_blobs(data, [7, 8])
    (data / "labels/case_8.nii.gz").unlink()
    with pytest.warns(MpvWarning, match="not used: case_7, case_8"):
        mpv.train(project, steps=1)


def test_a_long_budget_widens_the_network_and_is_no_edit(blobs, tmp_path):
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY | {"width": 6, "wider_from_minutes": 0.02})
    mpv.train(tmp_path, minutes=0.02)
    assert mpv.info(tmp_path).settings.network.width == 8
    assert "already trained" in printed(mpv.train, tmp_path)
