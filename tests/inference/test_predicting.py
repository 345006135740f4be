import json
import shutil
import subprocess
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest

import mpunet_variants as mpv
from helpers import (
    BALL,
    BAR,
    ORDERS,
    TINY,
    blob_scan,
    dice,
    image_at,
    labels_at,
    random_affine,
    rewrite,
    run,
    save,
    thick_scan,
    voxels_of,
    without_orientation,
    write_blobs,
)
from mpunet_variants import MpvError, MpvWarning
from mpunet_variants.inference import model_file
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image


def assert_right(guess, truth, least=0.9):
    assert min(dice(guess, truth, BALL), dice(guess, truth, BAR)) > least
    assert set(np.unique(guess)) == {0, BALL, BAR}


@pytest.mark.parametrize("views", [None, 1, 2])
def test_unseen_scans_get_the_users_labels_on_their_own_grid(views, trained, unseen, tmp_path):
    for path in mpv.predict(trained, unseen / "images", tmp_path, views=views).values():
        assert_right(voxels_of(path), voxels_of(unseen / "labels" / path.name))
        np.testing.assert_array_equal(nib.load(path).affine, nib.load(unseen / "images" / path.name).affine)


def test_all_48_axis_orders_give_the_same_labels(trained, unseen, tmp_path):
    for index, order in enumerate(ORDERS):
        nib.save(nib.load(unseen / "images/case_50.nii.gz").as_reoriented(order), tmp_path / f"{index}.nii")
    paths = mpv.predict(trained, tmp_path, tmp_path / "out").values()
    assert len(paths) == 48
    assert len({np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj).tobytes() for path in paths}) == 1


def test_one_real_brain_in_48_axis_orders_gives_the_same_labels(real_data, tmp_path):
    brain = nib.load(real_data / "headers/niftispace/RAS.nii.gz")
    voxels = np.asarray(brain.dataobj)
    for name, shifted in {"a": voxels[1:], "b": voxels[:-1]}.items():
        save(tmp_path / f"images/{name}.nii", shifted, brain.affine)
        save(tmp_path / f"labels/{name}.nii", (shifted > np.percentile(voxels, 80)).astype(np.uint8), brain.affine)
    mpv.init_project(
        tmp_path / "p", tmp_path, settings=TINY | {"stem": 2, "views": [[1, 0, 0], [1, 2, 3]], "step_mm": 9}
    )
    model = mpv.train(tmp_path / "p", steps=40)
    paths = mpv.predict(model, real_data / "headers/niftispace", tmp_path / "out").values()
    results = [np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj) for path in paths]
    assert (len(results), len({result.tobytes() for result in results}), results[0].any()) == (48, 1, True)


def test_a_steep_sheared_finer_and_larger_scan_is_segmented_with_a_warning(trained, tmp_path):
    affine = np.diag([0.55, 0.55, 0.55, 1]) @ random_affine(np.random.default_rng(1), (70, 60, 50), shear=0.3)
    image, labels, _ = blob_scan(9, (70, 60, 50), affine)
    with pytest.warns(MpvWarning, match="far from the training scans"):
        [path] = mpv.predict(trained, save(tmp_path / "a.nii", image, affine), tmp_path / "out").values()
    assert_right(voxels_of(path), labels, 0.85)


@pytest.mark.filterwarnings("ignore:.*far from")
def test_two_knees_are_both_segmented_in_pieces_as_in_one(trained):
    image, labels, affine = blob_scan(9)
    both = Image.from_array(np.tile(image, (3, 1, 1)), Grid((66, 24, 20), affine))
    segmenter = mpv.Segmenter(trained)
    whole = segmenter.segment(both)
    assert_right(whole.to_array(Grid((66, 24, 20), affine)), np.tile(labels, (3, 1, 1)))
    segmenter.predictor.most_rows = 5000
    assert np.mean(segmenter.segment(both).indices == whole.indices) > 0.999


def test_a_model_works_alone_without_keras_and_names_no_cases(trained, unseen, tmp_path):
    shutil.copy(trained / "model.mpv", tmp_path)
    program = (
        f"import sys, os, mpunet_variants as m; m.predict('model.mpv', {str(unseen / 'images')!r}, 'out');"
        "assert not {'keras', 'tensorflow'} & set(sys.modules); assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run(["env", "-u", "ORT_DISABLE_TELEMETRY", sys.executable, "-c", program], cwd=tmp_path, check=True)
    content = (tmp_path / "model.mpv").read_bytes()
    assert b"case_" not in content
    assert str(trained.parent).encode() not in content


def test_info(trained):
    text = run("info", trained / "model.mpv").stdout
    for part in ("unet, fast preset", "5 ball, 300 class 300", "400 steps", "view 4", "average", "fusion"):
        assert part in text


def test_help_loads_nothing_heavy():
    program = "import sys, mpunet_variants.cli.main; assert not {'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert run("--version").stdout == f"mpv {mpv.__version__}\n"


def test_bad_scans_do_not_stop_the_others(trained, data, tmp_path):
    (data / "images/case_0.nii.gz").write_bytes(b"")
    rewrite(data / "images/case_1.nii.gz", lambda image: np.stack([image] * 2, -1))
    without_orientation(data / "images/case_2.nii.gz")
    save(data / "images/case_3.nii.gz", blob_scan(3)[0], np.diag([1000, 1000, 1000, 1]))
    result = run("predict", trained, data / "images", "absent.nii", "-o", tmp_path / "out")
    assert result.returncode == 1
    for part in ("5 problems", "is empty", "2 channels", "--orientation", "its unit", "absent.nii does not exist"):
        assert part in result.stderr
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["case_4.nii.gz"]


def test_a_stated_orientation_lets_a_bare_scan_be_predicted(trained, unseen, tmp_path):
    scan = shutil.copy(unseen / "images/case_50.nii.gz", tmp_path / "a.nii.gz")
    codes = "".join(nib.aff2axcodes(nib.load(scan).affine))
    without_orientation(scan)
    [path] = mpv.predict(trained, scan, tmp_path / "out", orientation=codes).values()
    assert_right(voxels_of(path), voxels_of(unseen / "labels/case_50.nii.gz"))
    assert nib.load(path).header["sform_code"] == nib.load(path).header["qform_code"] == 0


def test_channels_empty_labels_and_an_ignore_label_are_trained_and_predicted(data, unseen, tmp_path):
    def two_channels(image):  # each shows one class
        return np.stack([np.maximum(image, 90), np.minimum(image, 110)], -1)

    for path in write_blobs(data, range(10, 20)).glob("images/*"):
        rewrite(path, two_channels)
    for path in data.glob("labels/*"):  # were this taught as background, every structure would go missing
        rewrite(path, lambda labels: np.where(np.indices(labels.shape)[2] % 3 > 0, 9, labels).astype(np.uint16))
    image, labels, affine = blob_scan(7)
    save(data / "images/empty.nii", two_channels(np.where(labels, 100, image)), affine)
    save(data / "labels/empty.nii", labels * 0, affine)
    mpv.init_project(tmp_path / "p", data, views=3, settings=TINY | {"ignore_label": 9, "levels": 3, "foreground": 0.5})
    mpv.train(tmp_path / "p", steps=300)
    assert min(mpv.info(tmp_path / "p").validation.fusion) > 0.85
    scan = nib.load(unseen / "images/case_50.nii.gz")
    both = two_channels(np.asarray(scan.dataobj))
    for name, voxels in {"axis": both, "files_0000": both[..., 0], "files_0001": both[..., 1]}.items():
        save(tmp_path / "new" / f"{name}.nii", voxels, scan.affine)
    paths = mpv.predict(tmp_path / "p", tmp_path / "new", tmp_path / "out")
    assert_right(voxels_of(paths["axis"]), voxels_of(unseen / "labels/case_50.nii.gz"), 0.85)
    np.testing.assert_array_equal(labels_at(paths["axis"]), labels_at(paths["files"]))


def test_more_views_do_no_harm_on_thick_slices(tmp_path):
    write_blobs(tmp_path / "data", range(5), thick_scan)
    mpv.init_project(tmp_path / "p", tmp_path / "data", views=3, settings=TINY)
    model = mpv.train(tmp_path / "p", steps=200)
    image, labels, affine = thick_scan(9)
    scan, scores = save(tmp_path / "new.nii", image, affine), []
    for views in (1, 3):
        [path] = mpv.predict(model, scan, tmp_path / str(views), views=views).values()
        scores.append(np.mean([dice(voxels_of(path), labels, value) for value in (BALL, BAR)]))
    assert scores[1] >= scores[0] > 0.9


def test_too_many_views_are_refused(trained, unseen):
    with pytest.raises(MpvError, match="from 1 to 4"):
        mpv.Segmenter(trained).segment(image_at(unseen / "images/case_50.nii.gz"), views=5)


def with_member(name, change):
    def edit(path):
        with zipfile.ZipFile(path) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, change(content) if member == name else content)

    return edit


def with_manifest(**values):
    return with_member("manifest.json", lambda content: json.dumps(json.loads(content) | values))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes((b := path.read_bytes())[:-1000] + b"\1\2\3" + b[-997:]), "damaged"),
        (with_member("network.onnx", lambda content: content[:500]), "damaged"),
        (with_manifest(fusions=[]), "damaged"),
        (with_manifest(format=3, novelty=1), "newer format 3"),
    ],
)
def test_a_damaged_model_and_a_newer_one_are_told_apart(edit, message, trained, tmp_path):
    edit(shutil.copy(trained / "model.mpv", tmp_path / "m.mpv"))
    with pytest.raises(MpvError, match=rf"m\.mpv.*{message}"):
        mpv.Segmenter(tmp_path / "m.mpv")


def test_a_model_that_would_unpack_past_the_limit_is_refused(trained, tmp_path, monkeypatch):
    path = shutil.copy(trained / "model.mpv", tmp_path / "m.mpv")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(2**21))
    monkeypatch.setattr(model_file, "MAX_MODEL_BYTES", 2**20)
    with pytest.raises(MpvError, match="above the limit"):
        mpv.Segmenter(path)


def test_a_graph_cannot_read_other_files(trained, tmp_path, monkeypatch):
    import onnx

    def external(content):
        graph = onnx.load_from_string(content)
        onnx.save(graph, tmp_path / "g.onnx", save_as_external_data=True, location="secret", size_threshold=100)
        return (tmp_path / "g.onnx").read_bytes()

    with_member("network.onnx", external)(shutil.copy(trained / "model.mpv", tmp_path / "m.mpv"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MpvError, match="damaged"):
        mpv.Segmenter("m.mpv")
