"""Cross-validation, evaluation and their reports."""

import json
import re
import shutil
from collections import Counter

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpunet_variants as mpv
from helpers import BALL, BAR, ORDERS, TINY, dice, printed, rename, rewrite, run, voxels_of, write_blobs
from mpunet_variants import MpvError
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.splitting import folds_of
from mpunet_variants.cohort.survey import survey
from mpunet_variants.errors import MpvWarning
from mpunet_variants.evaluation.leaks import check_start
from mpunet_variants.inference.model_file import ModelFile
from mpunet_variants.inference.prediction_folder import CORRECTED, read_classes
from mpunet_variants.planning.project import Project
from mpunet_variants.training.job import Job

pytestmark = pytest.mark.xdist_group("study")
STUDY = {"folds": 3, "models": ["unet", "unet2plus"], "views": [2], "steps": 110}
HOSTILE = "=<img src=x onerror=alert(1)>&_$"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = write_blobs(tmp_path_factory.mktemp("study"), range(7))
    rename(folder, "case_0", "s1_00m")
    rename(folder, "case_1", "s1_12m")
    rename(folder, "case_2", HOSTILE)
    mpv.init_project(folder / "p", folder, settings=TINY | {"classes.5": "<b>50% ball</b>"})
    mpv.cv(folder / "p", **STUDY)
    return folder


@pytest.fixture
def copy(study, tmp_path, no_figures):
    return shutil.copytree(study, tmp_path / "moved") / "p"


@given(st.integers(5, 80), st.integers(2, 5), st.integers(0, 99))
def test_folds_test_each_subject_once(subjects, count, seed):
    cases = [Case(str(index), (), None, f"s{index // 2}") for index in range(2 * subjects)]
    folds = folds_of(cases, count, seed)
    assert sorted(case.name for fold in folds for case in fold if case.role == "test") == sorted(c.name for c in cases)
    for fold in folds:
        roles = Counter(role for _, role in {(case.subject, case.role) for case in fold})
        assert (roles.total(), len(roles)) == (subjects, 3)
        assert abs(roles["validation"] - subjects / 5) < 1
    assert folds == [fold[::-1] for fold in folds_of(cases[::-1], count, seed)]


def test_the_tables_hold_the_true_scores_of_the_kept_predictions(study):
    scores, folds, tests = (pd.read_csv(study / f"p/cv/{name}.csv") for name in ("scores", "folds", "tests"))
    assert list(scores)[:6] == ["model", "views", "fold", "case", "label", "dice"]
    assert list(folds) == ["fold", "case", "subject", "role"]
    assert list(tests)[:5] == ["model_a", "model_b", "views", "p_t_test", "p_wilcoxon"]
    assert tests[["model_a", "model_b", "views", "subjects"]].to_numpy().tolist() == [["unet", "unet2plus", 2, 6]]
    assert (len(scores), set(scores["label"])) == (2 * 7 * 2, {BALL, BAR})
    assert scores["dice"].mean() > 0.8
    fold_of = folds[folds["role"] == "test"].set_index("case")["fold"]
    for row in scores.itertuples():
        name = row.case.lstrip("'") + ".nii.gz"
        guess, truth = voxels_of(study / f"p/cv/{row.model}_2v/predictions" / name), voxels_of(study / "labels" / name)
        assert (row.dice, row.fold) == (pytest.approx(dice(guess, truth, row.label)), fold_of[row.case])


def test_each_fold_is_planned_without_its_test_cases_and_keeps_the_users_edits(study):
    folds = pd.read_csv(study / "p/cv/folds.csv").query("role != 'test'")
    for number, rows in folds.groupby("fold"):
        settings = ModelFile.open(study / f"p/cv/unet_2v/fold_{number}").manifest.settings
        zooms = [
            nib.load(study / "images" / f"{case.lstrip(chr(39))}.nii.gz").header.get_zooms() for case in rows["case"]
        ]
        assert settings.planes.step_mm == pytest.approx(np.median(np.max(zooms, axis=1)), rel=1e-5)
        assert (settings.network.width, len(settings.planes.views)) == (8, 2)


def test_the_report_is_self_contained_and_names_stay_text(study):
    folder = study / "p/cv"
    page = (folder / "report.html").read_text()
    assert "=&lt;img src=x" in page
    assert not re.search(r"<img src=x|<b>|<script|<link|href=", page)
    figures = {"boxes", "class_boxes", "volume_agreement", "median_case", "errors", "curves"}
    assert page.count('src="data:image/png') == len(figures)
    assert {path.name for path in (folder / "figures").iterdir()} == {
        f"{n}.{s}" for n in figures for s in ("png", "pdf")
    }
    assert r"\textless{}b\textgreater{}50\% ball" in (folder / "tables/classes.tex").read_text()
    assert not any(re.search(r"(^|,)\"?=", path.read_text(), re.MULTILINE) for path in folder.rglob("*.csv"))


def test_a_moved_study_repeats_nothing_and_a_failed_fold_spares_the_others(copy, monkeypatch):
    before = (copy / "cv/scores.csv").read_text()
    assert "6 already done" in printed(mpv.cv, copy, **STUDY)
    for fold in ("fold_0", "fold_1"):
        shutil.rmtree(copy / "cv/unet_2v" / fold)
    trained, train = [], Job.run

    def failing(job, *arguments):
        trained.append(job.folder.name)
        return 1 / 0 if trained == ["fold_0"] else train(job, *arguments)

    monkeypatch.setattr(Job, "run", failing)
    with pytest.raises(MpvError, match=r"unet, views: 2, fold 0 failed: ZeroDivisionError"):
        mpv.cv(copy, **STUDY)
    assert "Incomplete" in (copy / "cv/report.html").read_text()
    mpv.cv(copy, **STUDY)
    assert trained == ["fold_0", "fold_1", "fold_0"]
    assert (copy / "cv/scores.csv").read_text() == before


def test_corrections_and_renamed_classes_reach_a_finished_study(copy, tmp_path):
    predictions, before = copy / "cv/unet_2v/predictions", pd.read_csv(copy / "cv/scores.csv")
    shutil.copy(copy.parent / "labels/case_3.nii.gz", predictions)
    with pytest.warns(MpvWarning, match="1 of the 7 predictions were corrected by hand"):
        mpv.evaluate(predictions, copy.parent / "labels", tmp_path / "scored")
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("<b>50% ball</b>", "sphere"))
    scores = mpv.cv(copy, **STUDY)
    assert scores["dice"].tolist() == pytest.approx(before["dice"].tolist())
    assert (predictions / CORRECTED / "case_3.nii.gz").read_bytes() == (
        copy.parent / "labels/case_3.nii.gz"
    ).read_bytes()
    assert "sphere" in set(scores["name"]) & set(read_classes(copy / "cv/unet2plus_2v/predictions").classes.values())


def test_a_restart_keeps_the_users_files_and_evaluate_gives_the_same_scores(copy, tmp_path):
    """The bar is no longer a class, and only one subject has the class 7."""
    labels, run_folder = copy.parent / "labels", copy / "cv/unet_2v"
    rewrite(labels / "case_4.nii.gz", lambda values: np.where(values == BALL, 7, values).astype(values.dtype))
    config = copy / "config.yaml"
    config.write_text(re.sub(rf"\b{BAR}: ", "7: ", config.read_text()))
    mine = [run_folder / "notes.txt", run_folder / "fold_0/notes.txt", run_folder / "predictions/notes.txt"]
    for path in mine:
        path.write_text("mine")
    with pytest.warns(MpvWarning) as warned:
        scores = mpv.cv(copy, folds=2, views=2, steps=20, restart=True)
    assert any(re.search(r"No training subject of fold.*label 7", str(each.message)) for each in warned)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(mpv.Segmenter(run_folder).members) == 2
    page = (copy / "cv/report.html").read_text()
    assert "No training subject of fold" in page
    assert f"label {BAR} is not among" in page
    with pytest.warns(MpvWarning, match=f"label {BAR} is not among"):
        again = mpv.evaluate(run_folder / "predictions", labels, tmp_path / "scored")
    own, again = (table.set_index(["case", "label"]).sort_index().loc[:, "dice":] for table in (scores, again))
    pd.testing.assert_frame_equal(own, again)


@pytest.mark.parametrize(("change", "message"), [({"steps": 71}, "one budget"), ({"folds": 2}, "number of folds")])
def test_another_study_is_not_mixed_in(change, message, copy):
    with pytest.raises(MpvError, match=f"{message}.*--restart"):
        mpv.cv(copy, **STUDY | change)


def test_an_earlier_formats_folds_are_scored_again_and_not_trained(copy, monkeypatch):
    before = (copy / "cv/scores.csv").read_text()
    path = copy / "cv/unet_2v/fold_1/result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1, "scores": []}))
    monkeypatch.delattr(Job, "run")
    assert "5 already done" in printed(mpv.cv, copy, **STUDY)
    assert (copy / "cv/scores.csv").read_text() == before


def test_the_methods_are_those_of_the_folds(study):
    text = (study / "p/cv/text/methods.txt").read_text()
    sizes = pd.read_csv(study / "p/cv/trainings.csv").groupby("model")["parameters"].max()
    for words in (
        "3-fold cross-validation on 7 scans of 6 subjects",
        f"UNet ({sizes['unet']:,} parameters) and UNet2+ ({sizes['unet2plus']:,} parameters)",
        "in 2 views",
        "started from random weights",
        "for 110 steps",
        "16 \N{MULTIPLICATION SIGN} 16 pixels",
        "As subjects had several scans",
    ):
        assert words in text
    assert not re.search("thickness|fine-tuned|first network|synthe|numbers of views", text)


def test_every_fold_fine_tunes_the_start_and_starts_are_not_mixed(trained, study, tmp_path, monkeypatch, no_figures):
    project = tmp_path / "p"
    mpv.init_project(project, write_blobs(tmp_path / "data", range(60, 64)), views=1, settings=TINY)
    scores = mpv.cv(project, folds=2, steps=5, init_from=trained)
    assert scores.groupby("fold")["dice"].mean().min() > 0.7  # out of reach in five steps from nothing
    assert f"fine-tuned the model {trained.name}/model.mpv" in (project / "cv/text/methods.txt").read_text()
    assert not (project / "cv/caveats.csv").exists()

    for start, message in {None: "a model", study / "p/cv/unet_2v/fold_0": "another model"}.items():
        with pytest.raises(MpvError, match=f"started from {message}.*share one start.*--restart"):
            mpv.cv(project, folds=2, steps=5, init_from=start)
    with pytest.raises(MpvError, match="is a unet, but"):
        mpv.cv(project, folds=2, steps=5, init_from=trained, models="unet2plus")

    loose = shutil.copy(trained / "model.mpv", tmp_path / "knee.mpv")
    with pytest.warns(MpvWarning, match="cannot all be traced"):
        mpv.cv(project, folds=2, steps=5, init_from=loose)
    assert "cannot all be traced" in (project / "cv/report.html").read_text()
    monkeypatch.setattr("mpunet_variants.inference.model_file.BUILTIN_FOLDER", tmp_path)
    mpv.cv(project, folds=2, steps=5, init_from="builtin:knee")
    assert "fine-tuned the ready model builtin:knee" in (project / "cv/text/methods.txt").read_text()
    assert not (project / "cv/caveats.csv").exists()


def test_a_start_that_learnt_from_the_studys_scans_is_refused_before_anything_is_removed(trained, copy):
    for start in (trained, trained / "model.mpv", copy / "cv/unet_2v/fold_0"):
        with pytest.raises(MpvError, match="trains on 7 of this study's 7 scans"):
            mpv.cv(copy, folds=3, views=2, steps=110, init_from=start, restart=True)
    assert len(list(copy.glob("cv/unet_2v/fold_*/model.mpv"))) == 3


def test_a_start_with_other_scans_of_the_studys_subjects_is_named(trained, tmp_path):
    write_blobs(tmp_path / "data", range(60, 64))
    rename(tmp_path / "data", "case_60", "case_3")
    mpv.init_project(tmp_path / "p", tmp_path / "data", settings=TINY)
    settings, cases = Project(tmp_path / "p").read()
    scans = survey(cases, settings.data, None)
    [caveat] = check_start(trained, [(case, scans[case.name]) for case in cases])
    assert "also has subjects called case_3." in caveat


def test_a_study_from_nothing_takes_no_start(copy, tmp_path):
    loose = shutil.copy(copy / "cv/unet_2v/fold_0/model.mpv", tmp_path)
    with pytest.raises(MpvError, match=r"started from random weights.*leave out --init-from"), pytest.warns(MpvWarning):
        mpv.cv(copy, folds=3, views=2, steps=110, init_from=loose)


def test_the_folds_predict_as_an_ensemble(study, unseen, tmp_path):
    assert len(mpv.Segmenter(study / "p/cv/unet_2v").members) == 3
    for path in mpv.predict(study / "p/cv/unet_2v", unseen / "images", tmp_path).values():
        assert dice(voxels_of(path), voxels_of(unseen / "labels" / path.name), BALL) > 0.9
    with pytest.raises(MpvError, match="several cross-validations"):
        mpv.Segmenter(study / "p")


def test_another_tools_predictions_are_scored_and_compared(study, tmp_path):
    other = shutil.copytree(study / "labels", tmp_path / "other")
    for path in other.iterdir():
        rewrite(path, lambda labels: np.roll(labels, 1, 0).astype(np.float32))
        nib.save(nib.load(path).as_reoriented(ORDERS[21]), path)
    result = run("evaluate", other, study / "labels", "-o", tmp_path / "scored")
    assert (result.returncode, result.stderr) == (0, "")
    truth = voxels_of(study / "labels/case_3.nii.gz")
    scores = pd.read_csv(tmp_path / "scored/scores.csv").set_index(["case", "label"])
    assert scores.loc[("case_3", BAR), "dice"] == pytest.approx(dice(np.roll(truth, 1, 0), truth, BAR))

    mpv.evaluate(study / "labels/case_3.nii.gz", study / "labels/case_3.nii.gz", tmp_path / "one")
    result = run("compare", study / "p", tmp_path / "scored", tmp_path / "one", "-o", tmp_path / "both")
    assert (result.returncode, result.stderr) == (0, "")
    tests = pd.read_csv(tmp_path / "both/tables/1_model_tests.csv")
    assert tests[["model_b", "subjects"]].to_numpy().tolist() == [["unet2plus", 6], ["other", 6], ["other", 6]]
    assert len(pd.read_csv(tmp_path / "both/tables/summary.csv")) == 4


def test_evaluate_lists_what_it_cannot_score_and_overwrites_no_other_work(data, tmp_path, no_figures):
    guesses = shutil.copytree(data / "labels", tmp_path / "guesses")
    (guesses / "case_0.nii.gz").unlink()
    rewrite(guesses / "case_1.nii.gz", lambda labels: labels[1:])
    with pytest.raises(MpvError, match=r"(?s)case_0.*no prediction.*case_1.*different grids"):
        mpv.evaluate(guesses, data / "labels", tmp_path / "out")
    assert set(pd.read_csv(tmp_path / "out/scores.csv")["case"]) == {"case_2", "case_3", "case_4"}
    with pytest.raises(MpvError, match="--overwrite"):
        mpv.evaluate(data / "labels", data / "labels", tmp_path / "out")


def test_evaluate_takes_masks_and_the_models_class_names(trained, unseen, tmp_path, no_figures):
    mpv.predict(trained, unseen / "images", tmp_path / "guesses")
    masks = shutil.copytree(unseen / "labels", tmp_path / "masks")
    scores = mpv.evaluate(tmp_path / "guesses", unseen / "labels", tmp_path / "out", masks=masks)
    assert set(scores["name"]) == {"ball", "class 300"}
    assert scores["volume_error_mm3"].max() <= 0
