"""Scans in memory give the labels of their files, on their own grid and in their own axis order."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import mpunet_variants as mpv
from helpers import BALL, ORDERS, blob_scan, dice, save, voxels_of


@pytest.fixture(scope="module")
def segmenter(trained):
    return mpv.Segmenter(trained)


@pytest.mark.parametrize("order", ORDERS[5::14])
def test_every_kind_of_scan_gives_the_same_labels_on_its_own_grid(order, segmenter, tmp_path):
    voxels, labels, affine = blob_scan(60)
    scan, reference = (nib.Nifti1Image(array, affine).as_reoriented(order) for array in (voxels, labels))
    array = np.asarray(scan.dataobj)
    path = save(tmp_path / "a.nii.gz", array, scan.affine)
    expected = segmenter.predict(path).to_array()
    assert dice(expected, np.asarray(reference.dataobj), BALL) > 0.85
    itk = sitk.ReadImage(path)
    for given in (scan, itk, mpv.Image.from_array(array, mpv.Grid(array.shape, scan.affine)), mpv.read_image(path)):
        prediction = segmenter.predict(given)
        np.testing.assert_array_equal(prediction.to_array(), expected)
        np.testing.assert_allclose(prediction.to_nibabel().affine, scan.affine, atol=1e-4)
        result = prediction.to_sitk()
        np.testing.assert_array_equal(sitk.GetArrayFromImage(result).T, expected)
        for part in ("GetOrigin", "GetSpacing", "GetDirection"):
            np.testing.assert_allclose(getattr(result, part)(), getattr(itk, part)(), atol=1e-4)


def test_probabilities_are_floats_whose_likeliest_class_is_the_label(segmenter):
    prediction = segmenter.predict(nib.Nifti1Image(*blob_scan(61)[::2]))
    probabilities = prediction.probabilities()
    assert probabilities.dtype == np.float32
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-4)
    np.testing.assert_array_equal(prediction.labels.values[probabilities.argmax(axis=-1)], prediction.to_array())
    np.testing.assert_array_equal(prediction.probability("ball"), probabilities[..., 1])


def test_what_does_not_say_where_its_voxels_lie_is_refused(segmenter):
    voxels, _, affine = blob_scan(0)
    with pytest.raises(mpv.MpvError, match="does not say where its voxels lie"):
        segmenter.predict(voxels)
    with pytest.raises(mpv.MpvError, match="shape"):
        mpv.Image.from_array(voxels.T, mpv.Grid(voxels.shape, affine))
    with pytest.raises(mpv.MpvError, match=r"unit|metres"):
        segmenter.predict(nib.Nifti1Image(voxels, np.diag([1e-3, 1e-3, 1e-3, 1]) @ affine))
    with pytest.raises(mpv.MpvError, match="no orientation"):
        segmenter.predict(nib.Nifti1Image(voxels, None))


def test_saving_spares_the_scan_and_the_library_is_silent(segmenter, trained, tmp_path, capfd):
    path = save(tmp_path / "a.nii.gz", *blob_scan(62)[::2])
    prediction = segmenter.predict(path)
    for name in ("b.nii", "b.seg.nrrd"):
        np.testing.assert_array_equal(
            mpv.read_labels(prediction.save(tmp_path / name)).to_array(), prediction.to_array()
        )
    with pytest.raises(mpv.MpvError, match="input"):
        prediction.save(path)
    np.testing.assert_array_equal(voxels_of(mpv.predict(trained, path, tmp_path / "o")["a"]), prediction.to_array())
    assert capfd.readouterr() == ("", "")
