"""Scores and measures of label maps in memory equal those of their files."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import mpunet_variants as mpv

AFFINE = np.eye(4)
AFFINE[:3] = np.c_[Rotation.from_euler("xyz", [70, 15, -20], degrees=True).as_matrix() * [-0.5, 0.7, 1.1], [4, -7, 2]]
FORMS = {
    "nibabel": nib.load,
    "SimpleITK": sitk.ReadImage,
    "LabelMap": mpv.read_labels,
}


@pytest.fixture
def files(tmp_path):
    labels = np.zeros((44, 36, 12), np.uint8)
    labels[2:42, 2:34, 7:9], labels[5:15, 4:12, 1:6] = 2, 5
    paths = tmp_path / "prediction.nii.gz", tmp_path / "reference.nii.gz"
    nib.save(nib.Nifti1Image(np.roll(labels, 1, axis=1), AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]]), paths[0])
    nib.save(nib.Nifti1Image(labels, AFFINE), paths[1])
    return paths


@pytest.mark.parametrize("read", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_tables_of_the_files(files, read, tmp_path):
    scores = mpv.score(*map(read, files))
    measures = mpv.measure({"reference": read(files[1])})
    assert sorted(tmp_path.iterdir()) == list(files)
    assert scores["dice"].tolist() == pytest.approx([31 / 32, 7 / 8])
    assert measures["volume_mm3"].tolist() == pytest.approx(np.array([2560, 400]) * 0.5 * 0.7 * 1.1)
    assert measures["thickness_mm"][0] == pytest.approx(2.2, rel=0.1)
    names = ["model", "case", "subject"]
    for of_files in (mpv.score(*files), mpv.evaluate(*files, tmp_path / "out")):
        pd.testing.assert_frame_equal(scores.drop(columns=names), of_files.drop(columns=names), rtol=1e-4)
    assert list(scores) == list(pd.read_csv(tmp_path / "out" / "scores.csv"))
    pd.testing.assert_frame_equal(measures, mpv.measure(files[1], tmp_path / "measures.csv"), rtol=1e-4)


def test_the_options_apply_in_memory(files):
    prediction, reference = map(sitk.ReadImage, files)
    assert mpv.score(prediction, reference, ignore_label=5)["label"].tolist() == [2]
    assert mpv.score(prediction, reference, mask=reference)["precision"].tolist() == [1, 1]
    table = mpv.measure([prediction, files[1]], relabel={5: 0}, names={2: "cartilage"})
    assert table[["case", "name"]].to_numpy().tolist() == [["case_1", "cartilage"], ["case_2", "cartilage"]]


def test_the_checks_apply_in_memory(files):
    reference = nib.load(files[1])
    voxels = np.asarray(reference.dataobj)
    with pytest.raises(mpv.MpvError, match="different grids"):
        mpv.score(nib.Nifti1Image(voxels.T, AFFINE), reference)
    with pytest.raises(mpv.MpvError, match="does not say where its voxels lie"):
        mpv.measure(voxels)
    in_metres = nib.Nifti1Image(voxels, np.diag([1e-3, 1e-3, 1e-3, 1]))
    for attempt in (lambda: mpv.measure(in_metres), lambda: mpv.score(in_metres, in_metres)):
        with pytest.raises(mpv.MpvError, match="metres"):
            attempt()


def test_a_prediction_brings_its_classes_and_flags(trained, unseen):
    scan, reference = (min((unseen / folder).iterdir()) for folder in ("images", "labels"))
    prediction = mpv.Segmenter(trained).predict(scan)
    prediction.flags.append("a reason to look")
    scores, measures = mpv.score(prediction, reference), mpv.measure(prediction)
    assert scores["name"].tolist() == measures["name"].tolist() == list(prediction.classes.values())
    assert scores["predicted_mm3"].tolist() == pytest.approx(measures["volume_mm3"].tolist())
    assert measures["flags"].str.endswith("a reason to look").all()
    assert set(measures["case"]) == {scan.name.partition(".")[0]}
