"""DICOM as scanners and archives give it."""

import shutil
import subprocess

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

import mpunet_variants as mpv
from dicom_samples import AFFINE, LABELS, LPS, TILTED, VOXELS, dataset_of, item, write, write_enhanced, write_series
from helpers import BALL, BAR, TINY, blob_scan, image_at, printed, random_affine, run, save, voxels_of
from mpunet_variants import MpvError
from mpunet_variants.cohort.discovery import images_at
from mpunet_variants.formats.reading import load_image, open_scan
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image
from test_reading import assert_same


def clean(voxels=VOXELS, affine=AFFINE):
    return Image.from_array(voxels, Grid(voxels.shape[:3], affine))


@pytest.mark.parametrize("affine", [AFFINE, TILTED], ids=["oblique", "tilted gantry"])
def test_slices_and_shuffled_rescaled_frames_give_the_clean_scan(affine, tmp_path):
    assert_same(image_at(write_series(tmp_path / "s", affine=affine)), clean(affine=affine))
    assert_same(image_at(write_enhanced(tmp_path / "a.dcm", affine=affine)), clean(affine=affine))


@pytest.mark.parametrize("seed", range(4))
def test_160_frames_with_rounded_positions_agree_with_highdicom(seed, tmp_path):
    rng = np.random.default_rng(seed)
    affine = random_affine(rng, (6, 5, 160)) @ np.diag([0.3, 0.3, 0.6, 1])
    path = write_enhanced(tmp_path / "a.dcm", [rng.integers(999, size=(6, 5, 160))], affine, places=2)
    theirs = hd.imread(path).get_volume(rtol=0.05)
    image = image_at(path)
    assert image.grid.same_voxels(Grid((6, 5, 160), affine))
    np.testing.assert_allclose(image.grid.directions * image.grid.spacing, image.grid.voxel_to_world[:3, :3], atol=1e-9)
    oracle = Image.from_array(theirs.array, Grid(theirs.array.shape, LPS @ theirs.affine))
    np.testing.assert_array_equal(image.voxels, oracle.voxels)
    assert image.grid.same_voxels(oracle.grid)


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="dcm2niix is not installed")
def test_a_series_agrees_with_dcm2niix(tmp_path):
    write_series(tmp_path / "s")
    subprocess.run(["dcm2niix", "-f", "out", "-o", tmp_path, tmp_path / "s"], check=True, capture_output=True)
    assert_same(image_at(tmp_path / "s"), image_at(tmp_path / "out.nii"))


def test_a_gap_is_named(tmp_path):
    for path in (write_series(tmp_path / "s", skip=[7]), write_enhanced(tmp_path / "a.dcm", skip=[7])):
        with pytest.raises(MpvError, match=r"a gap of 2\.\d+ mm after slice (7|12),.*some may be missing"):
            open_scan(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-300],
        lambda data: data[:200],
        lambda data: data[:420],
        lambda data: data[:100],
        lambda data: b"",
    ],
)
def test_a_damaged_last_slice_is_not_dropped_silently(damage, tmp_path):
    last = min(write_series(tmp_path).iterdir())
    last.write_bytes(damage(last.read_bytes()))
    with pytest.raises(MpvError, match=f"truncated.*{last.name}"):
        image_at(tmp_path)


def two_echoes(folder, voxels=VOXELS, affine=AFFINE):
    write_series(folder, -voxels, affine, prefix="A", EchoTime=12, EchoNumbers=2)
    return write_series(folder, voxels, affine, prefix="B", EchoTime=5, EchoNumbers=1)


def test_echoes_become_channels(tmp_path):
    write_enhanced(tmp_path / "parts/b.dcm")
    write_enhanced(tmp_path / "parts/a.dcm", [-VOXELS], first_time=12)
    for path in (two_echoes(tmp_path / "s"), write_enhanced(tmp_path / "a.dcm", [VOXELS, -VOXELS]), tmp_path / "parts"):
        assert open_scan(path).echo_times_ms == (5, 12)
        assert_same(image_at(path), clean(np.stack([VOXELS, -VOXELS], -1)))
        assert_same(load_image(open_scan(path, echo=2)), clean(-VOXELS))
        with pytest.raises(MpvError, match="has no echo 3"):
            open_scan(path, echo=3)


def test_a_missing_echo_and_a_time_series_are_refused(tmp_path):
    (two_echoes(tmp_path / "a") / "A999").unlink()
    write_series(write_series(tmp_path / "b"), prefix="again")
    for folder, message in {"a": "39 images for 2 echoes of 20 slices", "b": "at one position"}.items():
        with pytest.raises(MpvError, match=message):
            open_scan(tmp_path / folder)


def test_maps_and_phases_are_no_echoes(tmp_path):
    folder = write_series(two_echoes(tmp_path / "s"), prefix="C", EchoTime=9, ImageType=["ORIGINAL", "M", "T2 MAP"])
    assert (open_scan(folder).echo_times_ms, "T2 MAP" in open_scan(folder).notes[0]) == ((5, 12), True)
    dataset = pydicom.dcmread(write_enhanced(tmp_path / "a.dcm", [VOXELS, -VOXELS]))
    for group in dataset.PerFrameFunctionalGroupsSequence:
        part = "MAGNITUDE" if group.MREchoSequence.pop().EffectiveEchoTime == 5 else "PHASE"
        group.MRImageFrameTypeSequence = [item(FrameType=["ORIGINAL", "PRIMARY"], ComplexImageComponent=part)]
    assert_same(image_at(write(tmp_path / "a.dcm", dataset)), clean())
    for part in "WF":
        write_series(tmp_path / "dixon", prefix=part, ImageType=["DERIVED", "PRIMARY", part])
    with pytest.raises(MpvError, match=r"several types of image.*PRIMARY/F, DERIVED/PRIMARY/W"):
        open_scan(tmp_path / "dixon")


@pytest.mark.parametrize("form", ["private class", "implicit", "explicit"])
def test_slices_of_a_private_class_or_without_a_preamble(form, tmp_path):
    for path in write_series(tmp_path).iterdir():
        dataset = pydicom.dcmread(path)
        if form == "private class":
            dataset.SOPClassUID = "1.2.840.113619.4.2"
            write(path, dataset)
        else:
            dataset.preamble = None
            del dataset.file_meta
            dataset.save_as(path, implicit_vr=form == "implicit", little_endian=True)
    assert_same(image_at(tmp_path), clean())


def names_in(folder):
    return [name for name, _ in images_at([folder], [], None)]


def test_stray_objects_block_nothing(tmp_path):
    other = {"SeriesInstanceUID": "1.55", "SeriesNumber": 9}
    screenshot = dataset_of(uid.SecondaryCaptureImageStorage, np.zeros((8, 8), "u2"), **other)
    film = dataset_of(uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, np.zeros((3, 8, 8), "u2"), **other)
    empty = [dataset_of(kind, **other) for kind in (uid.MRImageStorage, uid.RealWorldValueMappingStorage)]
    folder = write_series(tmp_path / "a")
    (folder / "LOCKFILE").touch()
    for number, stray in enumerate([screenshot, film, *empty]):
        for path in (f"a/{number}.dcm", f"{number}.dcm", f"stray{number}/x.dcm"):
            write(tmp_path / path, stray)
    write_enhanced(tmp_path / "b.dcm")
    assert_same(image_at(folder), clean())
    with pytest.warns(mpv.MpvWarning, match="screenshots.*stray0"):
        assert names_in(tmp_path) == ["a", "b"]


def test_the_slabs_of_one_series_are_one_case(tmp_path):
    for number, skip in enumerate([range(8), range(8, 20)]):
        write_enhanced(tmp_path / f"knee/{number}.dcm", skip=skip)
    assert names_in(tmp_path) == ["knee"]
    assert_same(image_at(tmp_path / "knee"), clean())


def test_a_scout_by_description_is_left_out_only_beside_a_better_series(tmp_path):
    write_series(tmp_path / "a", SeriesDescription="skeletal survey", StudyInstanceUID="1.8", SeriesNumber=1)
    write_series(tmp_path / "b")
    write_series(tmp_path / "c/scout", SeriesDescription="AAHead_Scout", SeriesNumber=1)
    write_series(tmp_path / "c/dess")
    write_series(tmp_path / "d", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    with pytest.warns(mpv.MpvWarning, match=r"--series takes one\): c/scout, d"):
        assert names_in(tmp_path) == ["a", "b", "c_dess"]
    assert names_in(tmp_path / "c/scout") == ["scout"]


@pytest.mark.parametrize("names", [["001", "002"], ["s1", "s2"]])
def test_numbered_case_folders_keep_their_names(names, tmp_path):
    for name in names:
        write_series(tmp_path / "knees" / name)
    assert names_in(tmp_path / "knees") == names


@pytest.mark.parametrize(
    ("patient", "folder", "kept"),
    [
        ("García^José", "Garcia_Jose", ""),
        ("Müller^Hans", "MUELLER_HANS_left", "left_"),
        ("MUELLER^HANS", "Müller", ""),
        ("SMITH^JOHN^2ND", "SMITH_JOHN", ""),
        ("Case^Justin", "Case_Justin", ""),
        ("Baker^Anona", "Anona_Baker", ""),
        ("Smith^John", "jsmith_2", "2_"),
        ("Li^Bo", "limb", None),
        ("Case^Justin", "case_7", None),
        ("Anonymous^Patient", "anonymous_7", None),
        ("TCGA-AB-1234", "TCGA-AB-1234", None),
    ],
)
def test_patients_names_are_found_in_other_spellings(patient, folder, kept, tmp_path):
    write_series(tmp_path / folder, VOXELS[:, :, :3], PatientName=patient, SpecificCharacterSet="ISO_IR 192")
    [name] = names_in(tmp_path)
    assert name == folder if kept is None else name[:-8] == f"{kept}scan-"


def test_a_project_of_one_echo_predicts_that_echo(trained, tmp_path):
    for seed in range(2):
        image, labels, affine = blob_scan(seed)
        two_echoes(tmp_path / f"images/k{seed}", image, affine)
        save(tmp_path / f"labels/k{seed}.nii", labels, affine)
    assert "echoes, at 5, 12 ms" in printed(mpv.check, tmp_path)
    with pytest.raises(MpvError, match="--echo"):
        mpv.predict(trained, tmp_path / "images", tmp_path / "a")
    assert run("predict", trained, tmp_path / "images", "-o", tmp_path / "a", "--echo", 1).returncode == 0
    assert mpv.evaluate(tmp_path / "a", tmp_path / "labels", tmp_path / "s")["dice"].min() > 0.9
    assert mpv.init_project(tmp_path / "p", tmp_path, echo=2, views=1, settings=TINY).data.channels == 1
    assert len(mpv.predict(mpv.train(tmp_path / "p", steps=1), tmp_path / "images", tmp_path / "b")) == 2


@pytest.fixture
def export(tmp_path):
    """A volume among a localiser, a phase image, a private object, a report, a copy of a slice and a converted copy."""
    folder = write_series(tmp_path / "export", SeriesDescription="SAG_3D_DESS")
    write_series(folder, VOXELS[:, :, :3], prefix="L", SeriesInstanceUID="1.5", SeriesDescription="3-Plane Loc")
    write_series(folder, -VOXELS, prefix="P", SeriesDescription="SAG_3D_DESS", ImageType=["ORIGINAL", "PRIMARY", "P"])
    write(folder / "XX_0001", dataset_of("1.3.46.670589.11.0.0.12.2"))
    write(folder / "report.dcm", dataset_of(uid.BasicTextSRStorage))
    shutil.copy(folder / "IM999", folder / "IM999 (copy)")
    save(folder / "converted.nii", VOXELS, AFFINE)
    return folder


def test_the_one_volume_of_an_export_is_taken_and_the_rest_is_named(export, trained, tmp_path):
    assert_same(image_at(export))
    result = run("predict", trained, export, "-o", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["export.nii.gz"]
    for part in ("3-Plane Loc", "phase", "XX_0001", "report.dcm", "converted.nii"):
        assert part in result.stdout + result.stderr


def test_several_series_are_listed_and_an_option_chooses(export):
    write_series(export, -VOXELS, prefix="T", SeriesInstanceUID="1.7", SeriesNumber=7, SeriesDescription="COR T1")
    with pytest.raises(
        MpvError, match=r"2 DICOM series: .*4 SAG_3D_DESS \(22x24x40\).*7 COR T1 \(22x24x20\).*--series"
    ):
        open_scan(export)
    for series, expected in {"dess": VOXELS, "7": -VOXELS}.items():
        assert_same(load_image(open_scan(export, series=series)), clean(expected))


def test_a_folder_for_each_series_is_filtered_by_the_option(tmp_path):
    for seed in range(2):
        image, labels, affine = blob_scan(seed)
        for name in ("dess", "t1"):
            write_series(tmp_path / f"images/k{seed}/{name}", image, affine, SeriesDescription=name)
        save(tmp_path / f"labels/k{seed}.nii", labels, affine)
    assert [case.name for case in mpv.check(tmp_path, series="DESS").cases] == ["k0_dess", "k1_dess"]


def test_each_multi_frame_file_is_a_case(trained, tmp_path):
    for name in ("a.dcm", "b"):
        write_enhanced(tmp_path / "in" / name)
    assert list(mpv.predict(trained, tmp_path / "in", tmp_path / "out")) == ["a", "b"]


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, "JPEG", "JPEG2000"])
def test_compressed_slices(syntax, tmp_path):
    for path in write_series(tmp_path, VOXELS + 200).iterdir():
        if isinstance(syntax, uid.UID):
            dataset = pydicom.dcmread(path)
            dataset.compress(syntax)
            dataset.save_as(path)
        else:
            compress_with_gdcm(path, syntax)
        assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert_same(image_at(tmp_path), clean(VOXELS + 200))


def compress_with_gdcm(path, syntax):
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    reader.Read()
    code = gdcm.TransferSyntax.JPEGLosslessProcess14_1 if syntax == "JPEG" else gdcm.TransferSyntax.JPEG2000Lossless
    change.SetTransferSyntax(gdcm.TransferSyntax(code))
    change.SetInput(reader.GetImage())
    change.Change()
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    writer.SetFileName(str(path))
    writer.Write()


def test_case_names_are_useful_and_hold_no_patients_name(trained, tmp_path):
    write_series(tmp_path / "knee7/01")
    write_series(tmp_path / "knee8/Data")
    write_series(tmp_path / "Doe_Jane/sag", PatientName="DOE^JANE")
    write_series(tmp_path / "OAI9000/sag", PatientName="OAI9000")
    inputs = [tmp_path / "knee7/01", tmp_path / "knee8", tmp_path / "Doe_Jane"]
    assert list(mpv.predict(trained, inputs, tmp_path / "out"))[:2] == ["knee7_01", "knee8"]
    names = sorted(mpv.predict(trained, tmp_path, tmp_path / "all"))
    assert (names[3].startswith("sag_scan-"), names[:3]) == (True, ["OAI9000_sag", "knee7_01", "knee8"])
    assert not any(b"jane" in path.read_bytes().lower() for path in (tmp_path / "all").rglob("*.*") if path.is_file())


def test_a_cohort_named_after_its_patients_is_paired_and_renamed(trained, tmp_path):
    for seed, name in enumerate(["Doe_Jane", "Roe_Richard"]):
        image, labels, affine = blob_scan(seed)
        write_series(
            tmp_path / f"d/images/{name}",
            image,
            affine,
            PatientName=name.replace("_", "^"),
            SeriesInstanceUID=f"1.{seed}",
        )
        save(tmp_path / f"d/labels/{name}.nii", labels, affine)
    cases = mpv.check(tmp_path / "d").cases
    assert not any("oe" in case.name + case.subject for case in cases)
    assert "Jane" not in printed(mpv.check, tmp_path / "d")
    assert set(mpv.measure(tmp_path / "d/labels", tmp_path / "m.csv")["case"]) == {case.name for case in cases}
    mpv.predict(trained, tmp_path / "d/images", tmp_path / "out")
    assert set(mpv.evaluate(tmp_path / "out", tmp_path / "d/labels", tmp_path / "s")["case"]) == {c.name for c in cases}


def test_a_prediction_from_tilted_slices_opens_in_itk_and_keeps_its_shear(trained, tmp_path):
    [path] = mpv.predict(trained, write_series(tmp_path / "tilted", affine=TILTED), tmp_path / "out").values()
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, voxels_of(path))
    assert Grid(VOXELS.shape, nib.load(path).affine).same_voxels(Grid(VOXELS.shape, TILTED))
    assert open_scan(path).notes == ()


@pytest.mark.parametrize("make", [write_series, two_echoes, write_enhanced])
def test_a_written_seg_is_read_back_by_highdicom_and_by_name(make, trained, tmp_path):
    scan = make(tmp_path / "scan")
    [plain] = mpv.predict(trained, scan, tmp_path / "a", echo=1).values()
    [path] = mpv.predict(trained, scan, tmp_path / "b", echo=1, format="dicom-seg").values()
    theirs = hd.seg.segread(path)
    assert [theirs.get_segment_description(n).segment_label for n in (1, 2)] == ["ball", "class 300"]
    volume = theirs.get_volume(combine_segments=True)
    grid, stored = Grid(volume.array.shape, LPS @ volume.affine), open_scan(plain)
    found = grid.moved(grid.to_canonical(np.array([0, BALL, BAR])[volume.array]), stored.grid)
    np.testing.assert_array_equal(found, stored.grid.to_canonical(voxels_of(plain)))
    assert theirs.StudyInstanceUID == "1.2.3"
    assert mpv.evaluate(path, plain, tmp_path / "s")[["label", "dice"]].to_numpy().tolist() == [[BALL, 1], [BAR, 1]]
    tables = (mpv.measure(tmp_path / folder, tmp_path / f"{folder}.csv") for folder in "ab")
    np.testing.assert_allclose(*(table[["label", "volume_mm3"]] for table in tables), rtol=1e-4)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_highdicoms_segmentations_are_labels_of_their_series(kind, tmp_path):
    tags = dict.fromkeys(["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"], "")
    tags |= {"StudyID": "", "StudyDate": "", "StudyTime": "", "FrameOfReferenceUID": "1.9", "SliceThickness": 1}
    images = [pydicom.dcmread(path) for path in sorted(write_series(tmp_path / "k1", **tags).iterdir(), reverse=True)]
    tissue = pydicom.sr.codedict.codes.SCT.Tissue
    segments = [hd.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in ((1, "ball"), (2, "bär"))]
    numbered = np.select([LABELS == BALL, LABELS == BAR], [1, 2]).astype(np.uint8).T.copy()
    arguments = (hd.UID(), 9, hd.UID(), 1, "maker", "model", "1", "1")
    segmentation = hd.seg.Segmentation(
        images, numbered, kind, segments, *arguments, specific_character_set="ISO_IR 192"
    )
    segmentation.save_as(tmp_path / "k1/outline.dcm")
    cohort = mpv.check(tmp_path)
    assert cohort.class_names == {1: "ball", 2: "bär"}
    assert cohort.case_properties["k1"].counts == [np.sum(LABELS == BALL), np.sum(LABELS == BAR)]


def test_a_seg_is_named_and_paired_by_its_series(trained, tmp_path):
    scan = write_series(tmp_path / "in/Doe_Jane/sag", PatientName="Doe^Jane").parent.parent
    [name] = mpv.predict(trained, scan, tmp_path / "a")
    [path] = mpv.predict(trained, scan, tmp_path / "b", format="dicom-seg").values()
    (tmp_path / "drawn").mkdir()
    shutil.copy(path, tmp_path / "drawn/Jane Doe.dcm")
    scores = mpv.evaluate(tmp_path / "a", tmp_path / "drawn", tmp_path / "s")
    assert scores[["case", "dice"]].to_numpy().tolist() == [[name, 1]] * 2
    assert set(mpv.measure(tmp_path / "drawn", tmp_path / "m.csv")["case"]) == {name.removeprefix("sag_")}


@pytest.mark.parametrize("thickness_steps", [1, 0.5, 0])
def test_a_sparse_seg_without_a_slice_spacing(thickness_steps, tmp_path):
    labels = np.zeros(VOXELS.shape, np.uint8)
    labels[3:9, 4:7, [1, 3, 7]] = 1
    dataset = pydicom.dcmread(write_enhanced(tmp_path / "a.dcm", [labels], skip=set(range(20)) - {1, 3, 7}))
    dataset.SOPClassUID, dataset.SegmentationType = uid.SegmentationStorage, "BINARY"
    dataset.SegmentSequence = [item(SegmentNumber=1, SegmentLabel="femur")]
    dataset.PixelData = np.repeat(labels[None, :, :, 1].astype("i2").transpose(0, 2, 1), 3, axis=0).tobytes()
    shared, grid = dataset.SharedFunctionalGroupsSequence[0], Grid(labels.shape, AFFINE)
    shared.SegmentIdentificationSequence = [item(ReferencedSegmentNumber=1)]
    shared.PixelMeasuresSequence[0].SliceThickness = f"{grid.spacing[2] * thickness_steps:.6f}"
    pair = [write(tmp_path / "a.dcm", dataset), save(tmp_path / "a.nii", labels, AFFINE)]
    for number, order in enumerate([pair, pair[::-1]]):
        assert mpv.evaluate(*order, tmp_path / f"s{number}")["dice"].tolist() == [1]
    with pytest.warns(mpv.MpvWarning, match="states no slice spacing"):
        [volume] = mpv.measure(pair[0], tmp_path / "m.csv")["volume_mm3"]
    assert volume == pytest.approx(54 * grid.voxel_mm3 * (thickness_steps or 2), rel=1e-4)


def test_rtstruct_is_named_with_a_converter(data):
    contours = write(data / "labels/case_0.dcm", dataset_of(uid.RTStructureSetStorage))
    (data / "labels/case_0.nii.gz").unlink()
    with pytest.raises(MpvError, match=r"is a DICOM RTSTRUCT.*dcmrtstruct2nii"):
        mpv.measure(contours, data / "m.csv")
    assert "RTSTRUCT contours (convert" in run("check", data).stdout


def test_the_awkward_samples(real_data, tmp_path):
    folder, expected = real_data / "awkward/dicom", image_at(real_data / "awkward/clean/image.nii.gz")
    for name in ("frames_in_packages.dcm", "beside_nifti"):
        assert_same(image_at(folder / name), expected)
    assert open_scan(folder / "two_echoes").channels == 2
    with pytest.raises(MpvError, match="a gap of 2 mm"):
        open_scan(folder / "frame_missing.dcm")
    table = mpv.measure(folder / "segmentation.dcm", tmp_path / "m.csv")
    volumes = dict(zip(table["name"], table["volume_mm3"], strict=True))
    assert volumes == pytest.approx({"part 1": 1455, "part 2": 1364, "part 3": 320})
