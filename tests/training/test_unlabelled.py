"""Learning from unlabelled scans, with a few labels or with none."""

import re
import shutil

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import BALL, BAR, TINY, blob_scan, dice, edit, printed, rewrite, save, voxels_of, write_blobs, write_pool
from mpunet_variants import MpvError, MpvWarning
from mpunet_variants.inference.model_file import ModelFile
from mpunet_variants.planning.project import Project
from mpunet_variants.support.tables import read_table
from mpunet_variants.training import rounds
from mpunet_variants.training.checkpoint import PseudoLabelled
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.mixing import paste_boxes
from mpunet_variants.training.teacher import atypical
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image

STEPS = 40


@pytest.fixture
def pool(tmp_path):
    return write_pool(tmp_path / "pool", [f"case_{n}" for n in range(20, 26)])


@pytest.fixture
def read(monkeypatch):
    """The names of the unlabelled scans whose voxels were read, in turn."""
    names, load = [], rounds.load_image
    monkeypatch.setattr(rounds, "load_image", lambda source: names.append(source.path.name[:-7]) or load(source))
    return names


def weights(project):
    return ModelFile.open(project).weights()


def visits(tmp_path):
    """Five people with labels at one visit. They and two more have a second visit without."""
    data = write_blobs(tmp_path / "visits", range(5))
    for n in range(5):
        for part in ("images", "labels"):
            (data / part / f"case_{n}.nii.gz").rename(data / part / f"patient{n}_00m.nii.gz")
    return data, write_pool(tmp_path / "later", [f"patient{n}_24m" for n in range(7)])


def test_no_scan_of_a_validation_or_test_subject_is_read(tmp_path, trained, read):
    data, later = visits(tmp_path)
    project = tmp_path / "project"
    mpv.init_project(project, data, unlabelled=later, settings=TINY | {"levels": 3, "pseudo_budget": 0.5})
    cases = Project(project).read()[1]
    [validated], tested = (
        {c.subject for c in cases if c.role == "validation"},
        next(c for c in cases if c.role == "train"),
    )
    edit(project / "cases.csv", f"{tested.subject},train", f"{tested.subject},test")
    mpv.train(project, steps=STEPS, init_from=trained)
    assert {name.partition("_")[0] for name in read} == {f"patient{n}" for n in range(7)} - {validated, tested.subject}
    assert re.search("4 labelled and [1-5] unlabelled scans", printed(mpv.info, project))  # those that it trusted
    assert not (project / rounds.POOL).exists()


def test_each_fold_leaves_out_its_own_subjects(tmp_path, monkeypatch, no_figures):
    data, later = visits(tmp_path)
    mpv.init_project(tmp_path / "project", data, unlabelled=later, views=1, settings=TINY)
    given, start = {}, rounds.Rounds.__init__

    def noting(self, pool, *others):
        given[pool.folder.parent.name[-1]] = {case.subject for case in pool.cases}
        start(self, pool, *others)

    monkeypatch.setattr(rounds.Rounds, "__init__", noting)
    mpv.cv(tmp_path / "project", folds=2, steps=6)
    rows = read_table(tmp_path / "project/cv/folds.csv", ["fold"])
    training = {fold: {r["subject"] for r in rows if (r["fold"], r["role"]) == (fold, "train")} for fold in "01"}
    assert given == {fold: subjects | {"patient5", "patient6"} for fold, subjects in training.items()}


def test_a_stopped_training_resumes_exactly_even_without_its_unpacked_scans(
    tmp_path, blobs, pool, trained, monkeypatch
):
    monkeypatch.setattr(rounds, "LEAST_SCANS", 2)
    for name in ("whole", "stopped"):
        settings = TINY | {"levels": 3, "pseudo_budget": 0.5, "quantise": False}
        mpv.init_project(tmp_path / name, blobs, unlabelled=pool, views=1, settings=settings)
    mpv.train(tmp_path / "whole", steps=4 * STEPS, init_from=trained)
    stops = [
        lambda state: state.round and state.round.first and state.round.end is None,  # while labelling
        lambda state: state.main.averaged and state.stage == "last",
    ]

    def tick(self, variables=None):
        if stops and stops[0](self.checkpoint.state):
            stops.pop(0)
            self.save(variables)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "tick", tick)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            mpv.train(tmp_path / "stopped", steps=4 * STEPS, init_from=trained)
        assert len(list((tmp_path / "stopped" / rounds.POOL).glob("*.json"))) < 6  # never the whole pool
        shutil.rmtree(tmp_path / "stopped" / rounds.POOL)
    mpv.train(tmp_path / "stopped")
    assert ModelFile.open(tmp_path / "whole").manifest.run.unlabelled == 6
    for ours, theirs in zip(weights(tmp_path / "whole"), weights(tmp_path / "stopped"), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_model_is_adapted_without_any_label(tmp_path, pool, trained, unseen):
    project = tmp_path / "project"
    noise = np.random.default_rng(0).normal(100, 6, (22, 24, 20)).astype(np.int16)
    save(pool / "case_30.nii.gz", noise, blob_scan(30)[2])
    shutil.copy(pool / "case_20.nii.gz", damaged := pool / "case_31.nii.gz")
    mpv.init_project(project, unlabelled=pool, settings={"pseudo_budget": 0.5})
    damaged.write_bytes(damaged.read_bytes()[:2000])
    with pytest.raises(MpvError, match=r"no labels. Name a model"):
        mpv.train(project, steps=STEPS)
    with pytest.warns(MpvWarning, match=r"left out.*case_31"):
        assert "nothing was validated" in printed(mpv.train, project, steps=STEPS, init_from=trained)
    manifest = ModelFile.open(project).manifest
    assert (
        manifest.settings.data.classes == Project(project).settings().data.classes == {BALL: "ball", BAR: "class 300"}
    )
    assert (manifest.run.labelled, manifest.run.unlabelled) == (0, 6)  # neither the noise nor the damaged file
    assert not np.array_equal(weights(project)[0], weights(trained)[0])
    found = mpv.Segmenter(project).predict(unseen / "images/case_50.nii.gz").to_array()
    assert dice(found, voxels_of(unseen / "labels/case_50.nii.gz"), BALL) > 0.85
    assert "already trained" in printed(mpv.train, project)
    with pytest.raises(MpvError, match="no labels to test on"):
        mpv.cv(project)


def test_a_model_of_other_anatomy_is_not_adapted(tmp_path, pool):
    mpv.init_project(tmp_path / "project", unlabelled=pool)
    with pytest.raises(MpvError, match="nothing to learn from"):
        mpv.train(tmp_path / "project", steps=5, init_from="builtin:knee")
    assert not {"model.mpv", "checkpoint.npz"} & {path.name for path in (tmp_path / "project").iterdir()}


def test_a_converted_copy_of_a_labelled_scan_is_not_learnt(tmp_path, blobs, trained):
    for n in range(5):
        rewrite(shutil.copy(blobs / f"images/case_{n}.nii.gz", tmp_path / f"other_1{n}.nii.gz"), np.float32)
    scans = sorted(tmp_path.glob("*.nii.gz"))
    mpv.init_project(tmp_path / "project", blobs, unlabelled=scans, settings=TINY | {"levels": 3})
    with pytest.warns(MpvWarning, match="is a copy of a labelled scan"):
        mpv.train(tmp_path / "project", steps=10, init_from=trained)
    assert ModelFile.open(tmp_path / "project").manifest.run.unlabelled == 0


def test_scans_that_lack_a_class_or_agree_far_less_are_not_trusted():
    agreements = [0.95, 0.94, 0.96, 0.91, 0.7, None]
    scans = [PseudoLabelled(index=index, agreement=agreement) for index, agreement in enumerate(agreements)]
    assert [scan.index for scan in rounds.trusted(scans)] == [0, 1, 2, 3]


def test_labels_are_pasted_with_their_pixels():
    pixels = np.broadcast_to(np.arange(6.0)[:, None, None, None], (6, 16, 16, 3)).copy()
    soft_labels = np.eye(6)[pixels[..., 0].astype(int)]
    paste_boxes((pixels, soft_labels), 1, np.random.default_rng(0))
    np.testing.assert_array_equal(soft_labels.argmax(axis=-1), pixels[..., 2])
    assert all(0.3 < np.mean(own == number) < 1 for number, own in enumerate(pixels))


def test_fluid_that_is_taken_for_cartilage_is_atypical_of_it():
    indices = np.zeros((12, 12, 12), np.uint8)
    indices[2:5], indices[5:9] = 1, 2
    voxels = np.array([500, 100, 300])[indices] + np.random.default_rng(0).uniform(-10, 10, indices.shape)
    fluid = np.zeros(indices.shape, bool)
    fluid[4, :5] = True
    voxels[fluid] = 300  # usual for the other class
    found = atypical(Image.from_array(voxels, Grid(indices.shape, np.eye(4))), indices, np.zeros(indices.shape, bool))
    np.testing.assert_array_equal(found, fluid)
