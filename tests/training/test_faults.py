"""Whatever goes wrong, nothing is lost and nothing is mixed."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import COMMAND, TINY, edit, printed, rewrite, run
from interrupting import interrupt
from mpunet_variants import MpvError
from mpunet_variants.inference.model_file import ModelFile
from mpunet_variants.support import files
from mpunet_variants.training import checkpointer
from mpunet_variants.training.checkpoint import Checkpoint, State

STEPS = 120
# With a scout and short epochs, so that a run passes through every stage.
EVERY_STAGE = TINY | {"block_mm": 2, "budget": 0.05, "epoch_slices": 80, "validation_slices": 8}


@pytest.fixture
def project(data, tmp_path):
    mpv.init_project(tmp_path / "p", data, views=2, settings=TINY)
    return tmp_path / "p"


def test_twenty_kills_at_random_moments_change_nothing(blobs, tmp_path):
    for name in ("calm", "killed"):
        mpv.init_project(tmp_path / name, blobs, views=2, settings=EVERY_STAGE)
    driver = [sys.executable, Path(__file__).with_name("killer.py"), tmp_path, str(STEPS), "20"]
    result = subprocess.run(driver, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    stages = result.stdout.split()
    assert len(stages) == 20
    assert len(set(stages)) >= 3
    calm, killed = (ModelFile.open(tmp_path / name) for name in ("calm", "killed"))
    np.testing.assert_equal(killed.weights(), calm.weights())
    assert killed.manifest.model_dump(exclude={"run"}) == calm.manifest.model_dump(exclude={"run"})
    assert sorted(os.listdir(tmp_path / "killed")) == sorted(os.listdir(tmp_path / "calm"))


def test_a_checkpoint_is_never_older_than_15_seconds(trained, tmp_path, monkeypatch):
    clock, saves = [0.0], [0.0]
    monkeypatch.setattr(checkpointer.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Checkpoint, "save", lambda *_: saves.append(clock[0]))
    settings = ModelFile.open(trained).manifest.settings
    state = State(settings=settings, data_digest="", minutes=1, steps=None, scale=1, mixed_precision=False, origin=None)
    saver = checkpointer.Checkpointer(tmp_path / "c.npz", Checkpoint(state), 0)
    for clock[0] in range(100):
        saver.tick()
    assert np.diff([*saves, 100]).max() < 15


def test_ctrl_c_saves_the_very_step_and_the_budget_is_remembered(project, monkeypatch):
    interrupt(project, monkeypatch)
    assert Checkpoint.load(project / "checkpoint.npz").state.main.step == 6
    assert "Resuming from step 6" in printed(mpv.train, project)
    assert mpv.info(project).run.steps == 12


def test_sigterm_saves_and_a_second_train_is_turned_away(project):
    command = [*COMMAND, "train", project, "--steps", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("Device: CPU")
        second = run("train", project, "--restart")
        process.terminate()
        out, err = process.communicate()
    assert (second.returncode, "Another mpv process" in second.stderr) == (1, True)
    assert (process.returncode, err, "saved" in out) == (143, "", True)
    assert Checkpoint.load(project / "checkpoint.npz").state.main.step > 0


CHANGES = {
    "settings": lambda p: edit(p / "config.yaml", "batch_size: 12", "batch_size: 4"),
    "labels": lambda p: rewrite(p / "../data/labels/case_0.nii.gz", lambda labels: np.roll(labels, 1, 0)),
    "roles": lambda p: edit(p / "cases.csv", ",train,", ",validation,"),
}


@pytest.mark.parametrize("what", CHANGES)
def test_changes_are_never_mixed_into_a_run(what, project, monkeypatch):
    interrupt(project, monkeypatch, after=1)
    before = (project / "checkpoint.npz").read_bytes()
    CHANGES[what](project)
    with pytest.raises(MpvError, match=rf"{what}.*changed.*--restart"):
        mpv.train(project)
    assert (project / "checkpoint.npz").read_bytes() == before


def test_a_finished_model_is_replaced_only_by_a_finished_restart(project, monkeypatch):
    before = mpv.train(project, steps=3).read_bytes()
    assert "already trained" in printed(mpv.train, project, steps=9)
    CHANGES["settings"](project)
    with pytest.raises(MpvError, match="--restart"):
        mpv.train(project)
    interrupt(project, monkeypatch, restart=True)
    assert (project / "model.mpv").read_bytes() == before
    assert ModelFile.open(mpv.train(project)).manifest.run.steps == 12


def test_a_project_moved_with_its_data_resumes_without_its_cache(project, tmp_path, monkeypatch):
    interrupt(project, monkeypatch)
    for name in ("p", "data"):
        shutil.move(tmp_path / name, tmp_path / "else where" / name)
    arrays = sorted((tmp_path / "else where/p/cache").glob("*.image.npy"))
    arrays[0].unlink()
    arrays[1].write_bytes(arrays[1].read_bytes()[:500])
    assert "Resuming" in printed(mpv.train, tmp_path / "else where/p")


def test_a_subject_edited_into_two_roles_is_refused(project):
    rows = [row.split(",") for row in (project / "cases.csv").read_text().splitlines()]
    (project / "cases.csv").write_text(
        "\n".join(",".join([r[0], "one" if n else r[1], *r[2:]]) for n, r in enumerate(rows))
    )
    with pytest.raises(MpvError, match="Subject one has cases in more than one role"):
        mpv.train(project)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_leaves_the_last_good_state(code, project, monkeypatch):
    def failing(_):
        raise OSError(code, os.strerror(code))

    interrupt(project, monkeypatch)
    before = {path: path.read_bytes() for path in project.iterdir() if path.is_file()}
    with (
        monkeypatch.context() as patch,
        pytest.raises(MpvError, match=f"Cannot write.*checkpoint.*{os.strerror(code)}"),
    ):
        patch.setattr(files.os, "fsync", failing)
        mpv.train(project)
    assert {path: path.read_bytes() for path in project.iterdir() if path.is_file()} == before
    assert mpv.train(project).exists()


def test_an_output_folder_that_cannot_be_made_fails_before_the_work(trained, unseen, tmp_path):
    (tmp_path / "file").touch()
    result = run("predict", trained, unseen / "images", "-o", tmp_path / "file/out")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: Cannot write")


def test_a_non_finite_loss_is_an_error_and_is_not_saved(project, monkeypatch):
    edit(project / "config.yaml", "learning_rate: 0.02", "learning_rate: 1e30")
    monkeypatch.setattr(checkpointer, "SAVE_SECONDS", 0)
    with pytest.raises(MpvError, match=r"non-finite.*learning_rate"):
        mpv.train(project, steps=20)
    variables = Checkpoint.load(project / "checkpoint.npz").variables
    assert all(np.isfinite(array).all() for array in variables)
    assert not (project / "model.mpv").exists()


def test_a_damaged_checkpoint_names_the_remedy(project):
    (project / "checkpoint.npz").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(MpvError, match=r"damaged.*--restart"):
        mpv.train(project)
