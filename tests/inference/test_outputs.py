"""Nothing of the user's is lost, and a folder never mixes two pieces of work."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import mpunet_variants as mpv
from helpers import BALL, TINY, blob_scan, printed, rewrite, run, save, voxels_of
from mpunet_variants import MpvError
from mpunet_variants.inference.prediction_folder import PredictionFolder
from mpunet_variants.support.provenance import OutputFolder


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_an_unchanged_file_of_our_own_is_replaced_or_removed(tmp_path):
    files = OutputFolder(tmp_path, "this")
    for name in ("a/plain.csv", "edited.csv"):
        files.write(name, b"first")
    (tmp_path / "edited.csv").write_bytes(b"edited")
    (tmp_path / "stranger.csv").write_bytes(b"stranger")
    files.claim(["a/plain.csv", "new.csv"], overwrite=False)
    for folder, name in [(files, "edited.csv"), (files, "stranger.csv"), (OutputFolder(tmp_path, "x"), "a/plain.csv")]:
        with pytest.raises(MpvError, match="--overwrite"):
            folder.claim([name], overwrite=False)
    with pytest.raises(MpvError, match="is an input"):
        files.claim(["stranger.csv"], overwrite=True, inputs=[tmp_path / "stranger.csv"])
    files.remove("stranger.csv")
    assert (tmp_path / "stranger.csv").read_bytes() == b"stranger"
    for name in ("a/plain.csv", "edited.csv", "stranger.csv"):
        files.write(name, b"second")
        files.remove(name)
    assert {path.name: path.read_bytes() for path in tmp_path.rglob("*.csv")} == {
        "edited_yours1.csv": b"edited",
        "stranger_yours1.csv": b"stranger",
    }


def test_a_table_stamped_by_format_1_is_known(tmp_path):
    (tmp_path / ".mpv").mkdir()
    (tmp_path / ".mpv/m.csv.stamp").write_text(hashlib.sha256(b"purposetable").hexdigest())
    (tmp_path / "m.csv").write_bytes(b"table")
    OutputFolder(tmp_path, "purpose").claim(["m.csv"], overwrite=False)
    OutputFolder(tmp_path, "purpose").write("m.csv", b"new")
    assert [path.name for path in tmp_path.glob("*.csv")] == ["m.csv"]


def test_training_keeps_the_users_files(blobs, tmp_path):
    mpv.init_project(tmp_path, blobs, views=1, settings=TINY)
    names = ["history.csv", "history.png", "model.mpv", "checkpoint.npz", "cache/a.npy", "cache/a.json", ".a.part"]
    for name in names:
        (tmp_path / name).write_text(f"my {name}")
    mpv.train(tmp_path, steps=2, restart=True)
    assert {f"my {name}".encode() for name in names} <= contents(tmp_path)


def test_only_finished_work_is_skipped(trained, data, tmp_path):
    out = tmp_path / "out"
    mpv.predict(trained, data / "images", out)
    assert "Wrote 0 " in printed(mpv.predict, trained, shutil.copytree(data / "images", tmp_path / "moved"), out)
    shutil.copy(data / "images/case_1.nii.gz", data / "images/case_0.nii.gz")
    (out / "case_2.nii.gz").unlink()
    assert "Wrote 2 " in printed(mpv.predict, trained, data / "images", out)
    np.testing.assert_array_equal(voxels_of(out / "case_0.nii.gz"), voxels_of(out / "case_1.nii.gz"))


def test_other_work_is_replaced_only_on_request(trained, data, tmp_path):
    scan, out = data / "images/case_0.nii.gz", tmp_path / "out"
    mpv.predict(trained, scan, out)
    namesake = shutil.copy(data / "images/case_1.nii.gz", tmp_path / scan.name)
    (out / "case_2.nii.gz").write_bytes(b"mine")
    for other in (namesake, data / "images/case_2.nii.gz"):
        with pytest.raises(MpvError, match="--overwrite"):
            mpv.predict(trained, other, out)
        mpv.predict(trained, other, out, overwrite=True)
    assert b"mine" in contents(out)


def test_a_correction_is_kept_skipped_and_listed_with_its_own_volumes(trained, data, tmp_path):
    out = tmp_path / "out"
    path = mpv.predict(trained, data / "images", out)["case_0"]
    picture = (out / "qc/case_0.js").read_bytes()
    rewrite(path, lambda labels: labels * (labels != BALL))
    corrected = path.read_bytes()
    assert "kept as they are: case_0" in printed(mpv.predict, trained, data / "images", out)
    row = pd.read_csv(out / "qc.csv", index_col="case").loc["case_0"]
    assert (row["corrected"], row["volume_mm3_ball"], row["volume_mm3_class_300"] > 400) == ("yes", 0, True)
    assert (path.read_bytes(), (out / "qc/case_0.js").read_bytes() != picture) == (corrected, True)

    rewrite(data / "images/case_0.nii.gz", lambda image: image + 1)
    with pytest.raises(MpvError, match="corrected by hand, but its scan"):
        mpv.predict(trained, data / "images", out)
    mpv.predict(trained, data / "images", out, overwrite=True)
    assert ((out / "corrected/case_0.nii.gz").read_bytes(), BALL in voxels_of(path)) == (corrected, True)
    assert mpv.measure(out, tmp_path / "m.csv")["case"].nunique() == 5


def test_a_folder_holds_one_model_with_one_set_of_options(trained, data, tmp_path):
    first, second, out = data / "images/case_0.nii.gz", data / "images/case_1.nii.gz", tmp_path / "out"
    mpv.predict(trained, first, out)
    for overwrite in (False, True):
        with pytest.raises(MpvError, match="another model or with other options: case_0"):
            mpv.predict(trained, second, out, views=1, overwrite=overwrite)
    assert [path.name for path in out.glob("*.nii.gz")] == ["case_0.nii.gz"]
    mpv.predict(trained, [first, second], out, views=1, overwrite=True)
    assert pd.read_csv(out / "qc.csv")["agreement"].between(0, 1).all()


def test_a_simultaneous_run_with_other_options_is_turned_away(trained, data, tmp_path):
    with PredictionFolder(tmp_path / "out").reserved(["another"], [], overwrite=False):
        result = run("predict", trained, data / "images", "-o", tmp_path / "out")
    assert (result.returncode, "Another mpv process is predicting" in result.stderr) == (1, True)
    assert len(mpv.predict(trained, data / "images", tmp_path / "out")) == 5


def test_a_stated_orientation_is_no_other_option_for_scans_that_have_their_own(trained, data, tmp_path):
    mpv.predict(trained, data / "images", tmp_path / "out")
    assert "Wrote 0 " in printed(mpv.predict, trained, data / "images", tmp_path / "out", orientation="RAS")


def test_a_cases_name_does_not_depend_on_its_neighbours(trained, tmp_path):
    image, _, affine = blob_scan(0)
    names = []
    for stem in ("p1_0000", "p2_0000", "other", "case_0000", "case_0001"):
        save(tmp_path / f"in/{stem}.nii", image, affine)
        names.append(set(mpv.predict(trained, tmp_path / "in", tmp_path / f"out_{stem}")))
    assert names[-1] == {"p1", "p2", "other", "case_0000", "case_0001"}
    assert all(some <= names[-1] for some in names)


def test_a_scan_keeps_its_name_however_it_is_reached(trained, tmp_path):
    image, _, affine = blob_scan(0)
    save(tmp_path / "in/anna/dess.nii", image, affine)
    for given in ("in", "in/anna", "in/anna/dess.nii"):
        assert list(mpv.predict(trained, tmp_path / given, tmp_path / "out")) == ["anna_dess"]


def test_a_project_predicts_its_own_scans_of_several_channels(tmp_path):
    for seed in range(2):
        image, labels, affine = blob_scan(seed)
        save(tmp_path / f"images/k_000{seed}.nii", np.stack([image, -image], -1), affine)
        save(tmp_path / f"labels/k_000{seed}.nii", labels, affine)
    mpv.init_project(tmp_path / "p", tmp_path, views=1, settings=TINY)
    model = mpv.train(tmp_path / "p", steps=2)
    assert list(mpv.predict(model, tmp_path / "images", tmp_path / "out")) == ["k_0000", "k_0001"]


def test_an_input_is_never_overwritten(trained, data, tmp_path):
    before = (data / "images/case_0.nii.gz").read_bytes()
    with pytest.raises(MpvError, match="never overwritten"):
        mpv.predict(trained, data / "images", data / "labels/../images", overwrite=True)
    assert (data / "images/case_0.nii.gz").read_bytes() == before


def test_two_inputs_with_one_name_are_refused(trained, data, tmp_path):
    with pytest.raises(MpvError, match="same case name"):
        mpv.predict(trained, [data / "images", data / "labels"], tmp_path / "out")
    assert len(mpv.predict(trained, [data / "images", data / "images/case_0.nii.gz"], tmp_path / "out")) == 5


def test_a_damaged_record_protects_its_label_map(trained, data, tmp_path):
    [path] = mpv.predict(trained, data / "images/case_0.nii.gz", tmp_path / "out").values()
    (tmp_path / "out/.mpv/case_0.json").write_text(json.dumps({"recipe": 1}))
    rewrite(path, lambda labels: labels * 0)
    with pytest.raises(MpvError, match="edited since"):
        mpv.predict(trained, data / "images/case_0.nii.gz", tmp_path / "out")


def test_a_moved_scan_is_not_counted_twice(trained, unseen, tmp_path):
    (tmp_path / "nest/P1").mkdir(parents=True)
    shutil.copy(min((unseen / "images").iterdir()), tmp_path / "nest/P1/t1.nii.gz")
    first = mpv.predict(trained, tmp_path / "nest/P1", tmp_path / "out")
    assert mpv.predict(trained, (tmp_path / "nest").rename(tmp_path / "moved"), tmp_path / "out") == first
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["t1.nii.gz"]
