"""Headers that are plainly wrong, labels that carry names, and the cache."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image as Pillow

from helpers import BALL, BAR, blob_scan, save
from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.survey import label_names, survey
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.headers import header_problems
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels
from mpunet_variants.formats.reading import open_scan
from mpunet_variants.formats.writing import nifti_bytes
from mpunet_variants.settings.schema import Data, Reading
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap

VOXELS, LABELS, AFFINE = blob_scan(0)


def with_pixdim(path, sform, pixdim):
    image = nib.Nifti1Image(VOXELS, sform)
    image.header["pixdim"][1:4] = pixdim
    path.write_bytes(image.header.binaryblock + bytes(4) + VOXELS.tobytes("F"))
    return path


def case_of(folder, name, labels):
    image = save(folder / "images" / f"{name}.nii", blob_scan(int(name[-1]))[0], AFFINE)
    return Case(name, (image,), tuple(save(folder / file, voxels, AFFINE) for file, voxels in labels.items()), name)


def test_a_unit_sform_yields_to_pixdim(tmp_path):
    sform = np.diag([-1.0, -1, 1, 1])
    source = open_scan(with_pixdim(tmp_path / "a.nii", sform, [1.5, 1.5, 10]))
    np.testing.assert_allclose(source.grid.spacing, sitk.ReadImage(tmp_path / "a.nii").GetSpacing())
    assert "1.5x1.5x10 mm, is used" in source.notes[0]
    (tmp_path / "b.nii.gz").write_bytes(nifti_bytes(LABELS, source))
    assert open_labels(tmp_path / "b.nii.gz").grid.same_voxels(source.grid)
    assert on_grid_of(open_labels(save(tmp_path / "c.nii", LABELS, sform)), source).grid.voxel_mm3 == pytest.approx(
        22.5
    )


def test_two_other_spacings_are_refused(tmp_path):
    with pytest.raises(MpvError, match=r"2x2x3 mm by its sform, but of 1\.5x1\.5x10 mm by its pixdim"):
        open_scan(with_pixdim(tmp_path / "a.nii", np.diag([2.0, 2, 3, 1]), [1.5, 1.5, 10]))
    assert open_scan(with_pixdim(tmp_path / "b.nii", np.diag([2.0, 2, 3, 1]), 1)).grid.voxel_mm3 == pytest.approx(12)


@pytest.mark.parametrize(
    ("spacings", "message"),
    [
        ([0.5, 50], "a hundred times"),
        ([0.5, 0.0005, 0.6], "1.nii has voxels of 0.0005x0.0005x0.0005 mm, but"),
        ([0.0005, 0.0006], "or of 0.5x0.5x0.5 mm if metres"),
        ([500, 600], "12 metres wide"),
        ([0.5, 1], "1.nii: an identity affine"),
        ([0.005, 0.006], ""),
        ([1, 1], ""),
    ],
)
def test_headers_are_checked_together(spacings, message, tmp_path):
    paths = [save(tmp_path / f"{n}.nii", LABELS, np.diag([mm, mm, mm, 1])) for n, mm in enumerate(spacings)]
    problems = header_problems([open_labels(path) for path in paths])
    assert len(problems) == bool(message)
    assert message in "".join(problems)


def test_labels_with_an_identity_affine_are_told_how_to_copy_the_header(tmp_path):
    image = open_scan(save(tmp_path / "a.nii", VOXELS, AFFINE))
    with pytest.raises(MpvError, match=r"image\.affine, image\.header"):
        on_grid_of(open_labels(save(tmp_path / "b.nii", LABELS, np.eye(4))), image)


def test_a_name_that_belies_the_compression_is_told(tmp_path):
    content = save(tmp_path / "a.nii", VOXELS, AFFINE).read_bytes()
    for name, stored, right in [("b.nii.gz", content, "b.nii"), ("c.nii", gzip.compress(content), "c.nii.gz")]:
        (tmp_path / name).write_bytes(stored)
        with pytest.raises(MpvError, match=rf"Rename it to {right}\.$"):
            open_scan(tmp_path / name)


@pytest.mark.parametrize(
    "pattern", ["{case}/{name}.nii", "{case}_{name}.nii", "{name}-{case}.nii", "{name}/{case}.nii"]
)
def test_masks_are_numbered_by_name_in_every_case(pattern, tmp_path):
    masks = {"left_bar": (LABELS == BAR) * np.uint8(255), "left_ball": (LABELS == BALL) * np.uint8(1)}
    names = {"k0": ["left_bar", "left_ball"], "k1": ["left_ball", "left_bar"], "k2": ["left_bar"]}
    cases = [
        case_of(tmp_path, case, {pattern.format(case=case, name=name): masks[name] for name in names[case]})
        for case in names
    ]
    cache, bar = Cache(tmp_path / "cache"), int(np.sum(LABELS == BAR))
    case_properties = survey(cases, Reading(), cache)
    assert label_names(case_properties) == {1: "left_ball", 2: "left_bar"}
    assert [dict(zip(s.values, s.counts, strict=True))[2] for s in case_properties.values()] == [bar] * 3
    classes = {3: "left_bar", 7: "left_ball"}
    later = survey(cases, Data(classes=classes), cache)
    assert [cache.scan(properties).labels.counts()[3] for properties in later.values()] == [bar] * 3
    assert load_labels(open_labels(cases[2].labels, case="k2", classes=classes), classes).counts() == {3: bar}
    with pytest.raises(MpvError, match="named left_ball, which are no classes, and none named sphere"):
        survey(cases, Data(classes={3: "left_bar", 7: "sphere"}), cache)


def test_overlapping_masks_are_refused_by_name(tmp_path):
    case = case_of(tmp_path, "k0", {"ball.nii": np.uint8(LABELS == BALL), "both.nii": np.uint8(LABELS > 0)})
    with pytest.raises(MpvError, match="overlap: ball and both"):
        survey([case], Reading(), None)


def test_volumes_that_mix_1_and_255_are_named(tmp_path):
    cases = [case_of(tmp_path, f"k{n}", {f"{n}.nii": (LABELS > 0) * np.uint8(v)}) for n, v in enumerate([1, 255])]
    with pytest.raises(MpvError, match=r"255 is in \S*1\.nii, and the label 1 in \S*0\.nii"):
        survey(cases, Reading(), None)


@pytest.mark.parametrize("normal", [(0, 0, 1), (1, 1, 1), (0.3, 0.5, 0.8)])
def test_many_thin_labels_are_no_image(normal):
    layers = (np.moveaxis(np.indices((30, 30, 40)), 0, -1) @ normal).astype(np.uint8)
    grid = Grid(layers.shape, AFFINE)
    np.testing.assert_array_equal(LabelMap.from_array(layers, grid).to_array(grid), layers)


def test_a_colour_is_one_class_in_any_palette(tmp_path):
    colours, cases = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0]], np.uint8), []
    truth = np.repeat([0, 0, 0, 1, 1, 2], 24).reshape(12, 12)
    for n, order in enumerate([[0, 1, 2], [1, 2, 0], [0, 2, 1]]):
        picture = Pillow.fromarray(np.argsort(order)[truth].astype(np.uint8))
        picture.putpalette(colours[order].tobytes())
        picture.save(tmp_path / f"labels{n}.png")
        Pillow.fromarray(np.random.default_rng(n).integers(256, size=(12, 12), dtype=np.uint8)).save(
            tmp_path / f"{n}.png"
        )
        cases.append(Case(str(n), (tmp_path / f"{n}.png",), (tmp_path / f"labels{n}.png",), str(n)))
    case_properties = survey(cases, Reading(), None)
    classes = label_names(case_properties)
    assert classes == {1: "#00ff00", 2: "#ff0000"}
    assert [properties.counts for properties in case_properties.values()] == [[24, 48]] * 3
    assert load_labels(open_labels(cases[1].labels, classes=classes), classes).counts() == {1: 24, 2: 48}


@pytest.mark.parametrize("part", ["image", "labels", "points"])
def test_a_zeroed_entry_is_made_again(part, tmp_path):
    case = case_of(tmp_path, "k0", {"a.nii": LABELS})
    survey([case], Reading(), Cache(tmp_path / "cache"))
    (path,) = (tmp_path / "cache").glob(f"*.{part}.npy")
    whole = path.read_bytes()
    np.save(path, np.zeros_like(np.load(path)))
    survey([case], Reading(), Cache(tmp_path / "cache"))
    assert path.read_bytes() == whole


def test_the_store_deletes_only_its_own_entries(tmp_path):
    cache = Cache(tmp_path / "cache")
    survey([case_of(tmp_path, "k0", {"a.nii": LABELS})], Reading(), cache)
    own = {cache.folder / name for name in ("a.npy", "a.json", "a.part", "a" * 32 + ".json", "a" * 32 + ".image.npy")}
    for path in own:
        path.write_text("{}")
    cache.keep_only(set(), with_derived=False)
    assert set(cache.folder.iterdir()) == own
