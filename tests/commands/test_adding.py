"""Closing the loop: which scans to label, and taking labels and reviewed predictions into a project."""

import shutil

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import BALL, BAR, TINY, edit, labels_at, printed, rename, rewrite, write_blobs
from mpunet_variants import MpvError, MpvWarning
from mpunet_variants.inference.label_next import label_next
from mpunet_variants.inference.model_file import ModelFile, models_digest
from mpunet_variants.inference.quality import Quality
from mpunet_variants.planning.project import Project
from mpunet_variants.support.tables import read_table


def cases_of(project):
    return {case.name: case for case in Project(project).read()[1]}


@pytest.fixture
def project(data, tmp_path):
    mpv.init_project(tmp_path / "project", data, views=1, settings=TINY | {"classes.5": "ball", "quantise": False})
    return tmp_path / "project"


@pytest.fixture
def reviewed(trained, tmp_path):
    """One prediction is corrected, one accepted, one rejected, and one not judged."""
    scans, folder = write_blobs(tmp_path / "new", range(60, 64)) / "images", tmp_path / "predicted"
    mpv.predict(trained, scans, folder)
    shutil.copy(tmp_path / "new/labels/case_60.nii.gz", folder)
    (folder / "review.csv").write_text("case,verdict\ncase_61,accept\ncase_62,reject\n")
    return folder


def test_reviewed_predictions_join_and_training_goes_on_from_the_kept_model(project, reviewed, no_figures):
    mpv.train(project, steps=4)
    before, old = cases_of(project), (project / "model.mpv").read_bytes()
    assert "1 corrected, 1 accepted; left out: 1 rejected, 1 without a verdict" in printed(mpv.add, project, reviewed)
    after = cases_of(project)
    assert {name: after[name] for name in before} == before
    marks = {name: case.labels_from for name, case in after.items() if name not in before}
    assert marks == {"case_60": "corrected prediction", "case_61": "accepted prediction"}
    np.testing.assert_array_equal(labels_at(after["case_60"].labels[0]), labels_at(reviewed / "case_60.nii.gz"))
    assert mpv.add(project, reviewed) == []

    shutil.rmtree(reviewed)
    mpv.train(project, steps=4)
    run, kept = ModelFile.open(project).manifest.run, project / "earlier/model_1.mpv"
    assert kept.read_bytes() == old and run.labelled == 7
    assert run.origin.digest == models_digest([ModelFile.open(kept)])
    assert "already trained" in printed(mpv.train, project)
    with pytest.warns(MpvWarning, match="2 of the 7 cases began as a model's predictions"):
        mpv.cv(project, folds=2, steps=2)
    assert "flatter the model" in (project / "cv/report.html").read_text()


def test_a_later_correction_replaces_the_accepted_labels_and_survives_planning_again(project, reviewed, data):
    mpv.add(project, reviewed)
    rewrite(reviewed / "case_61.nii.gz", lambda labels: np.roll(labels, 1, 0))
    with pytest.warns(MpvWarning):  # the verdict is of the earlier label map
        assert mpv.add(project, reviewed) == ["case_61"]
    mpv.init_project(project, data, overwrite=True)
    case = cases_of(project)["case_61"]
    assert case.labels_from == "corrected prediction"
    np.testing.assert_array_equal(labels_at(case.labels[0]), labels_at(reviewed / "case_61.nii.gz"))


def test_classes_are_matched_by_name_and_never_guessed(data, reviewed, tmp_path):
    project = tmp_path / "project"
    mpv.init_project(project, data, relabel={BALL: 2, BAR: BALL}, settings={"classes.2": "Ball"})
    table = (project / "cases.csv").read_bytes()
    with pytest.raises(MpvError, match=r"5 class 5, which .* lacks"):
        mpv.add(project, reviewed)
    assert (project / "cases.csv").read_bytes() == table and not (project / "labels").exists()
    mpv.add(project, reviewed, relabel={BAR: BALL})
    case, data = cases_of(project)["case_60"], Project(project).settings().data
    read, drawn = case.open_labels(data, data.classes).load()[..., 0], mpv.read_labels(reviewed / "case_60.nii.gz")
    assert [np.sum(read == value) for value in (2, BALL)] == list(drawn.counts().values())


def test_moved_scans_are_asked_for_and_changed_ones_refused(project, reviewed, tmp_path):
    moved = (tmp_path / "new/images").rename(tmp_path / "moved")
    with pytest.raises(MpvError, match=r"case_60, case_61.*--scans"):
        mpv.add(project, reviewed)
    original = (moved / "case_61.nii.gz").read_bytes()
    rewrite(moved / "case_61.nii.gz", np.flip)
    with pytest.raises(MpvError, match="predicted as case_61 in"):
        mpv.add(project, reviewed, scans=moved)
    (moved / "case_61.nii.gz").write_bytes(original)
    assert mpv.add(project, reviewed, scans=moved) == ["case_60", "case_61"]


def test_a_test_subject_never_enters_training_and_validation_keeps_its_share(data, tmp_path):
    for n in range(5):
        rename(data, f"case_{n}", f"patient{n}_00m")
    more, project = write_blobs(tmp_path / "more", range(10, 25)), tmp_path / "project"
    mpv.init_project(project, data)
    tested = next(case.subject for case in cases_of(project).values() if case.role == "train")
    edit(project / "cases.csv", f"{tested},train", f"{tested},test")
    before = cases_of(project)
    for n in range(10, 25):
        rename(more, f"case_{n}", f"{tested}_24m" if n == 10 else f"patient{n}_00m")
    with pytest.warns(MpvWarning, match="test cases too"):
        mpv.add(project, more)
    after = cases_of(project)
    assert {name: after[name] for name in before} == before
    assert (after[f"{tested}_24m"].subject, after[f"{tested}_24m"].role) == (tested, "test")
    assert [case.role for case in after.values()].count("validation") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels + (labels == BALL), "labels 6, which the project lacks"),
        (lambda labels: labels * (labels == BALL), "No new case has the labels 300"),
        (None, "other scans called case_0"),
    ],
)
def test_cases_that_do_not_fit_change_nothing(project, tmp_path, change, message):
    more = write_blobs(tmp_path / "more", [10])
    if change:
        rewrite(more / "labels/case_10.nii.gz", change)
    else:
        rename(more, "case_10", "case_0")
    table = (project / "cases.csv").read_bytes()
    with pytest.raises(MpvError, match=message):
        mpv.add(project, more)
    assert (project / "cases.csv").read_bytes() == table


def test_a_project_without_labels_is_planned_by_its_first(reviewed, tmp_path):
    project = tmp_path / "project"
    mpv.init_project(project, unlabelled=tmp_path / "new/images", settings={"width": 8})
    mpv.add(project, reviewed)
    settings, cases = Project(project).read()
    assert sorted(case.role for case in cases) == ["train", "validation"]
    assert [case.name for case in Project(project).pool()] == ["case_62", "case_63"]
    assert settings.data.classes[BALL] == "ball" and settings.network.width == 8 and settings.planes.context


def test_predicting_says_which_to_label_next(reviewed, trained, tmp_path):
    mpv.predict(trained, tmp_path / "new/images", reviewed)
    turns = {row["case"]: row["label_next"] for row in read_table(reviewed / "qc.csv", ["case"])}
    assert turns["case_60"] == turns["case_61"] == "" and {turns["case_62"], turns["case_63"]} == {"1", "2"}


def test_the_choice_is_doubtful_varied_and_of_the_right_sequence():
    rng = np.random.default_rng(0)

    def scan(agreement, look, volume=100):
        appearance = (look + rng.normal(0, 0.02, 4)).tolist()
        return Quality(agreement=agreement, entropy=0, flags=[], unit="", volumes={"a": volume}, appearance=appearance)

    scans = {f"patient1{n:02}_00m": scan(0.97, 0) for n in range(40)}
    scans |= {f"patient2{n:02}_00m": scan(0.7, 0.15) for n in range(12)}
    scans |= {f"patient3{n:02}_{visit}m": scan(0.8, -0.15, 40) for n in range(3) for visit in ("00", "24")}
    scans |= {f"patient4{n:02}_00m": scan(0.2, 2) for n in range(5)}
    chosen = label_next(scans)
    assert {name[7] for name in chosen[:2]} == {"2", "3"}
    assert "4" not in {name[7] for name in chosen} and len({name[:10] for name in chosen}) == len(chosen) == 10


def test_training_does_not_go_on_from_a_model_that_knows_a_test_subject(project, tmp_path):
    mpv.train(project, steps=2)
    mpv.add(project, write_blobs(tmp_path / "more", [10]))
    learnt = next(case.subject for case in cases_of(project).values() if case.role == "train")
    edit(project / "cases.csv", f"{learnt},train", f"{learnt},test")
    with pytest.raises(MpvError, match="has learnt from the subjects of these test cases"):
        mpv.train(project, steps=2)
