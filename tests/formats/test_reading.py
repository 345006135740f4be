"""Files as real tools write them give the same result as a clean one, or a message with the reason."""

import gzip
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow
from scipy import stats

from helpers import ORDERS, blob_scan, grids, image_at, labels_at, save, world_of
from mpunet_variants import MpvError
from mpunet_variants.formats.labels import load_labels
from mpunet_variants.formats.reading import open_scan, split_name
from mpunet_variants.formats.source import PICTURE_SUFFIXES, SUFFIXES
from mpunet_variants.formats.writing import nifti_bytes
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image, LabelMap

VOXELS, LABELS, AFFINE = blob_scan(0)
CLEAN = Image.from_array(VOXELS, Grid(VOXELS.shape, AFFINE))


def assert_same(image, clean=CLEAN):
    np.testing.assert_allclose(image.voxels, clean.voxels, atol=0.01)
    np.testing.assert_allclose(image.grid.voxel_to_world, clean.grid.voxel_to_world, atol=1e-3)


@given(grids(1), st.sampled_from(ORDERS))
def test_any_axis_order_gives_one_canonical_grid_with_voxels_in_place(grid, order):
    world = world_of(grid.shape, grid.voxel_to_world)
    turned = nib.Nifti1Image(world, grid.voxel_to_world).as_reoriented(order)
    other = Grid(turned.shape[:3], turned.affine)
    canonical = other.to_canonical(np.asarray(turned.dataobj))
    np.testing.assert_array_equal(canonical, grid.to_canonical(world))
    np.testing.assert_allclose(canonical, world_of(other.canonical.shape, other.canonical.voxel_to_world), atol=1e-9)
    np.testing.assert_array_equal(other.from_canonical(canonical), turned.dataobj)
    assert other.same_voxels(grid)


def test_a_grid_at_exactly_45_degrees_has_one_canonical_order():
    affine = np.array([[1, -1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    turned = [nib.Nifti1Image(VOXELS, affine).as_reoriented(order) for order in ORDERS]
    assert len({Image.from_array(np.asarray(t.dataobj), Grid(t.shape, t.affine)).voxels.tobytes() for t in turned}) == 1


def test_header_rounding_on_a_large_grid_is_the_same_grid_and_a_small_shift_is_not():
    affine = AFFINE @ np.diag([0.6, 0.3, 0.3, 1])
    grid = Grid((160, 384, 384), affine)
    assert grid.same_voxels(Grid(grid.shape, affine.round(4)))
    assert not grid.same_voxels(Grid(grid.shape, affine @ (np.eye(4) + 0.2 * np.eye(4, k=3))))
    assert not grid.same_voxels(Grid(grid.shape, affine @ np.diag([1, 1.003, 1, 1])))


@given(grids(), st.sets(st.integers(1, 2**31 - 1), min_size=1, max_size=9))
def test_label_values_come_back_unchanged(grid, values):
    stored = np.random.default_rng(0).choice([0, *values], grid.shape)
    written = LabelMap.from_array(stored, grid).to_array(grid)
    np.testing.assert_array_equal(written, stored)
    assert written.dtype == np.min_scalar_type(stored.max())


def as_big_endian(path):
    header = nib.Nifti1Header(endianness=">")
    nib.save(nib.Nifti1Image(VOXELS, AFFINE, header, dtype=">i2"), path)


def with_slope(path):
    image = nib.Nifti1Image(VOXELS * 2 - 20, AFFINE)
    image.header.set_slope_inter(0.5, 10)
    nib.save(image, path)


def in_unit(unit, mm):
    def write(path):
        image = nib.Nifti1Image(VOXELS, np.diag([1 / mm] * 3 + [1]) @ AFFINE)
        image.header.set_xyzt_units(unit, "sec")
        nib.save(image, path)

    return write


def qform_only(path):
    image = nib.Nifti1Image(VOXELS, None)
    image.set_qform(AFFINE, 1)
    nib.save(image, path)


def through_itk(path):
    clean = save(path.with_name("clean.nii"), VOXELS, AFFINE)
    written = path.with_suffix(path.suffix.lower())
    sitk.WriteImage(sitk.ReadImage(clean), written, path.suffix != ".mhd")
    written.rename(path)


def renamed(path):
    save(path.with_name("clean.nii.gz"), VOXELS, AFFINE).rename(path)


WRITERS = {
    "trailing_axis.nii": lambda path: save(path, VOXELS[..., None], AFFINE),
    "nifti2.nii.gz": lambda path: nib.save(nib.Nifti2Image(VOXELS, AFFINE), path),
    "big_endian.nii": as_big_endian,
    "pair.hdr": lambda path: nib.save(nib.Nifti1Pair(VOXELS, AFFINE), path),
    "pair.img": lambda path: nib.save(nib.Nifti1Pair(VOXELS, AFFINE), path),
    "pair.img.gz": lambda path: nib.save(nib.Nifti1Pair(VOXELS, AFFINE), path),
    "pair.hdr.gz": lambda path: nib.save(nib.Nifti1Pair(VOXELS, AFFINE), path),
    "a.mgh": lambda path: nib.save(nib.MGHImage(VOXELS, AFFINE), path),
    "UPPER.NII.GZ": renamed,
    "Mixed.Nii.gz": renamed,
    "slope.nii": with_slope,
    "int64.nii": lambda path: save(path, VOXELS.astype(np.int64), AFFINE),
    "metres.nii": in_unit("meter", 1000),
    "microns.nii": in_unit("micron", 0.001),
    "qform.nii": qform_only,
    "free surfer.mgz": lambda path: nib.save(nib.MGHImage(VOXELS, AFFINE), path),
    "膝.nrrd": through_itk,
    "a.NRRD": through_itk,
    "a.nhdr": through_itk,
    "a.mha": through_itk,
    "a.mhd": through_itk,
}


@pytest.mark.parametrize("name", WRITERS)
def test_reads_as_the_clean_file_and_writes_on_its_grid(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_same(image_at(tmp_path / name))
    source = open_scan(tmp_path / name)
    (tmp_path / "out.nii.gz").write_bytes(nifti_bytes(LABELS, source))
    output = nib.load(tmp_path / "out.nii.gz")
    assert open_scan(tmp_path / "out.nii.gz").grid.same_voxels(source.grid)
    assert np.asarray(output.dataobj).dtype == np.uint16
    np.testing.assert_array_equal(output.dataobj, LABELS)
    if source.nifti_header is not None:
        for field in ("qform_code", "sform_code", "srow_x", "quatern_b", "qoffset_z", "xyzt_units"):
            np.testing.assert_array_equal(output.header[field], source.nifti_header[field])


def test_disagreeing_forms_give_one_note_and_both_are_written_back(tmp_path):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    image.set_qform(np.diag([*nib.affines.voxel_sizes(AFFINE), 1]), 1, update_affine=False)
    image.set_sform(AFFINE, 4)
    nib.save(image, tmp_path / "a.nii")
    source = open_scan(tmp_path / "a.nii")
    assert source.notes == (f"{tmp_path / 'a.nii'} has a qform and an sform that disagree; the sform is used.",)
    assert_same(image_at(tmp_path / "a.nii"))
    output = nib.Nifti1Image.from_bytes(gzip.decompress(nifti_bytes(LABELS, source)))
    np.testing.assert_array_equal(output.get_qform(), image.get_qform())
    np.testing.assert_array_equal(output.get_sform(), image.get_sform())


def test_a_scan_without_orientation_is_read_by_its_spacing(tmp_path):
    image = nib.Nifti1Image(VOXELS, None)
    image.header.set_zooms((1, 2, 3))
    nib.save(image, tmp_path / "a.nii")
    assert not open_scan(tmp_path / "a.nii").oriented
    np.testing.assert_allclose(open_scan(tmp_path / "a.nii").grid.voxel_to_world, nib.load(tmp_path / "a.nii").affine)
    stated = open_scan(tmp_path / "a.nii", "PIR")
    assert (stated.oriented, nib.aff2axcodes(stated.grid.voxel_to_world)) == (True, ("P", "I", "R"))
    assert stated.grid.canonical.spacing.tolist() == [3, 1, 2]


def test_nrrd_in_ras_microns_with_a_shear(tmp_path):
    header = (
        "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2 3 4\nencoding: raw\nspace: right-anterior-superior\n"
        'space directions: (500,0,0) (100,500,0) (0,0,2000)\nspace origin: (1000,0,0)\nspace units: "um" "um" "um"\n\n'
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bytes(range(24)))
    expected = [[0.5, 0.1, 0, 1], [0, 0.5, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(image_at(tmp_path / "a.nrrd").grid.voxel_to_world, expected, atol=1e-9)


def test_channels_as_an_axis_as_files_and_as_vectors_agree(tmp_path):
    both = np.stack([VOXELS, -VOXELS], -1)
    clean = image_at(save(tmp_path / "axis.nii", both, AFFINE))
    nib.save(nib.Nifti1Image(-VOXELS, AFFINE).as_reoriented(ORDERS[29]), tmp_path / "1.nii")
    assert_same(image_at([save(tmp_path / "0.nii", VOXELS, AFFINE), tmp_path / "1.nii"]), clean)
    assert_same(image_at(save(tmp_path / "5d.nii", both[:, :, :, None], AFFINE)), clean)
    parts = [sitk.ReadImage(save(tmp_path / "part.nii", both[..., c], AFFINE)) for c in range(2)]
    for name, joined in (("vector.nrrd", sitk.Compose(parts)), ("series.mha", sitk.JoinSeries(parts))):
        sitk.WriteImage(joined, tmp_path / name)
        assert_same(image_at(tmp_path / name), clean)


def test_float_labels_are_rounded(tmp_path):
    noise = np.random.default_rng(0).uniform(-1e-3, 1e-3, LABELS.shape)
    rounded = labels_at(save(tmp_path / "float.nii", LABELS + noise, AFFINE))
    np.testing.assert_array_equal(rounded, labels_at(save(tmp_path / "int.nii", LABELS, AFFINE)))


@pytest.mark.parametrize(
    ("voxels", "message"),
    [(LABELS * 0.1, r"0\.5.*swapped"), (VOXELS, "like an image.*swapped"), (np.stack([LABELS] * 2, -1), "2 channels")],
)
def test_bad_labels_are_refused(voxels, message, tmp_path):
    with pytest.raises(MpvError, match=rf"a\.nii .*{message}"):
        load_labels(open_scan(save(tmp_path / "a.nii", voxels, AFFINE)))


def test_scaling_follows_the_paper():
    above = VOXELS[VOXELS > np.percentile(VOXELS, 1, method="lower")]  # noqa: SIM300
    np.testing.assert_allclose(CLEAN.scaling[0, 1:], [np.median(above), stats.iqr(above)])


def test_nan_reads_as_a_zero_mask_does():
    outside = np.indices(VOXELS.shape)[0] < 9
    masked, zeroed = (Image.from_array(np.where(outside, fill, abs(VOXELS)), CLEAN.grid) for fill in (np.nan, 0))
    assert_same(masked, zeroed)
    np.testing.assert_array_equal(masked.scaling, zeroed.scaling)
    assert masked.non_finite == outside.sum()
    below_zero = Image.from_array(np.where(outside, np.nan, VOXELS), CLEAN.grid)
    assert np.sum(below_zero.voxels == VOXELS[~outside].min()) >= outside.sum()


@pytest.mark.parametrize("channel", [np.minimum(VOXELS, 60), VOXELS > 205, VOXELS * 0])
def test_a_saturated_or_constant_channel_scales_to_finite_values(channel):
    scaling = Image.from_array(np.stack([VOXELS, channel], -1), CLEAN.grid).scaling
    assert np.isfinite(scaling).all()
    assert (scaling[:, 2] >= 1).all()


def claiming(shape):
    def write(path):
        header = nib.Nifti2Header()
        header.set_data_shape(shape)
        path.write_bytes(gzip.compress(header.binaryblock + bytes(2000)))

    return write


def cut(share):
    def write(path):
        through_itk(path) if path.suffix in (".nrrd", ".mha") else save(path, VOXELS, AFFINE)
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])

    return write


def singular(path):
    image = nib.Nifti1Image(VOXELS, None)
    image.header["sform_code"], image.header["srow_x"], image.header["srow_y"] = 1, [1, 1, 0, 0], [1, 1, 0, 0]
    nib.save(image, path)


def flipped_bit(path):
    content = bytearray(gzip.compress(nib.Nifti1Image(VOXELS, AFFINE).to_bytes(), 0))
    content[5000] ^= 1
    path.write_bytes(content)


REFUSED = {
    "empty.nii.gz": (cut(0), "is empty"),
    "header.nii": (cut(0.005), "truncated"),
    "half.nii": (cut(0.5), "truncated"),
    "half.nii.gz": (cut(0.5), "truncated"),
    "half.nrrd": (cut(0.5), "truncated"),
    "half.mha": (cut(0.5), "truncated"),
    "bit.nii.gz": (flipped_bit, "damaged"),
    "text.nii.gz": (lambda path: path.write_text("hello " * 200), "not compressed with gzip"),
    "text.nii": (lambda path: path.write_text("hello " * 200), "not a NIfTI file"),
    "text.nrrd": (lambda path: path.write_text("hello " * 200), "cannot be read as its format"),
    "lfs.nii.gz": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
    "nifti.nrrd": (lambda path: path.write_bytes(nib.Nifti1Image(VOXELS, AFFINE).to_bytes()), "is a NIfTI file"),
    "bz.nrrd": (lambda path: path.write_text("NRRD0004\nencoding: bzip2\n\n"), "bzip2"),
    "huge.nii.gz": (claiming((2**40, 2**40, 2**40)), "above the limit"),
    "large.nii.gz": (claiming((1000, 1000, 1000)), "truncated"),
    "constant.nii": (lambda path: save(path, VOXELS * 0 + 7, AFFINE), "constant"),
    "nan.nii": (lambda path: save(path, VOXELS * np.nan, AFFINE), "constant"),
    "complex.nii": (lambda path: save(path, VOXELS.astype(np.complex64), AFFINE), "complex"),
    "singular.nii": (singular, "singular"),
    "5d.nii": (lambda path: save(path, np.ones((4, 4, 4, 2, 2)), AFFINE), "three axes"),
    "alone.hdr": (lambda path: path.write_bytes(nib.Nifti1Header().binaryblock), r"alone\.img is missing"),
    "notes.txt": (lambda path: path.write_text("x"), "known format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_with_its_name_and_the_reason(name, tmp_path):
    write, reason = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(MpvError, match=reason) as error:
        image_at(tmp_path / name)
    assert str(error.value).startswith(str(tmp_path / name))
    assert "truncated" not in str(error.value) or reason in ("truncated", "damaged")


def test_files_from_real_tools_agree_with_nibabel(real_data):
    paths = [p for p in (real_data / "headers").rglob("*") if p.name.endswith((".nii", ".nii.gz", ".mgz", ".hdr"))]
    assert len(paths) > 60
    for path in paths:
        if "complex" in path.name:
            with pytest.raises(MpvError, match="complex"):
                open_scan(path)
            continue
        source, reference = open_scan(path), nib.load(path)
        expected = np.asarray(reference.dataobj)
        if expected.dtype.names:
            expected = np.stack([expected[name] for name in expected.dtype.names], -1)
        np.testing.assert_allclose(source.load(), expected.reshape(source.load().shape), rtol=1e-6, err_msg=str(path))
        np.testing.assert_allclose(source.grid.voxel_to_world, reference.affine, atol=1e-4, err_msg=str(path))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("pynrrd/BallBinary30x30x30_gz.nrrd", "pynrrd/BallBinary30x30x30.nii.gz"),
        ("pynrrd/BallBinary30x30x30.nhdr", "pynrrd/BallBinary30x30x30.nii.gz"),
        ("dcm_qa_sag/2_gre_field_mapping", "dcm_qa_sag/2_gre_field_mapping_PMUlog.nii"),
    ],
)
def test_real_nrrd_and_dicom_agree_with_their_nifti(name, reference, real_data):
    assert_same(image_at(real_data / "headers" / name), image_at(real_data / "headers" / reference))


def test_a_real_flat_nrrd_has_no_orientation(real_data, tmp_path):
    source = open_scan(shutil.copy(real_data / "headers/pynrrd/test2d_ascii.nrrd", tmp_path / "a.nrrd"))
    assert (source.grid.shape, source.oriented) == ((3, 9, 1), False)
    assert source.load().ravel(order="F").tolist() == list(range(1, 28))


@pytest.mark.parametrize("suffix", PICTURE_SUFFIXES)
def test_every_picture_format_opens(suffix, tmp_path):
    pixels = np.add.outer(np.arange(40), np.arange(50)).astype(np.uint8)
    Pillow.fromarray(pixels).save(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(open_scan(tmp_path / f"a{suffix}").load()[:, :, 0, 0].T, pixels, atol=2)


def test_every_suffix_is_tested_and_in_the_manual():
    elsewhere = {".dcm", ".seg.nrrd"}  # in test_dicom.py and test_segments.py
    assert {split_name(name)[1] for name in WRITERS} | {*PICTURE_SUFFIXES} | elsewhere == set(SUFFIXES)
    manual = "".join((Path(__file__).parents[2] / f"docs/{page}.md").read_text() for page in ("data", "pictures"))
    assert [suffix for suffix in SUFFIXES if f"`{suffix}`" not in manual] == []
