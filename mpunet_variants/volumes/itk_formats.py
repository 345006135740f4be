"""NRRD, MetaImage and DICOM, through SimpleITK."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from mpunet_variants.errors import MpvError
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.source import Source, complex_voxels, grid_from_spacing, split_shape, truncated

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "µm": 0.001, "micron": 0.001, "microns": 0.001}
IMAGE_IO = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
# Positions are rounded decimal strings; a missing slice is off by half a step or more.
SLICE_TOLERANCE_STEPS = 0.1
IMAGE_TYPE = "0008|0008"
# The classes of directories, presentation states, raw data, reports, documents and radiotherapy objects.
NO_IMAGE = re.compile(rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(11|66|88|104|481)(?!\d))")

sitk.ProcessObject.SetGlobalWarningDisplay(False)


def open_itk(path: Path, suffix: str) -> Source:
    reader = _header(path, IMAGE_IO.get(suffix, "GDCMImageIO"))
    if "complex" in sitk.GetPixelIDValueAsString(reader.GetPixelID()):
        raise complex_voxels()
    shape, channels = split_shape((*reader.GetSize(), 1, 1)[: max(3, reader.GetDimension())])
    channels *= reader.GetNumberOfComponents()
    fields = _text_fields(path) if suffix in IMAGE_IO else {}
    mm = MM_PER_UNIT.get(fields.get("space units", fields.get("units", "")).replace('"', " ").strip().split(" ")[0], 1)
    grid = Grid(shape, np.diag([mm, mm, mm, 1]) @ _affine(reader))
    oriented = "space" in fields or suffix not in (".nrrd", ".nhdr")
    data_name = fields.get("data file") or fields.get("datafile") or fields.get("elementdatafile")
    files = (path, path.parent / data_name) if data_name and data_name.upper() != "LOCAL" else (path,)
    if not files[-1].is_file():
        raise MpvError(f"keeps its voxels in {data_name}, which is missing. Put it in the same folder.")
    grid = grid if oriented else grid_from_spacing(shape, grid.spacing)
    source = Source(files, grid, channels, oriented, lambda: _voxels(reader, shape), states_other_unit=mm != 1)
    raw = fields.get("encoding") == "raw" or fields.get("compresseddata", "").lower() == "false"
    if grid.size * channels > files[-1].stat().st_size * (1 if raw else 1032) and fields.get("encoding") != "bzip2":
        raise truncated()
    return source


def open_dicom_series(folder: Path) -> Source:
    series = sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if not series:
        raise MpvError("holds no readable DICOM image: its files are damaged, or are no images. Copy them again.")
    if len(series) != 1:
        raise MpvError(f"holds {len(series)} DICOM series, but one was expected. Give each series its own folder.")
    files = [Path(name) for name in sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])]
    for other in sorted(set(folder.iterdir()) - set(files)):
        if _is_lost_slice(other):  # the series would just be shorter
            raise MpvError(f"has a truncated or damaged DICOM file, {other.name}. Copy it again, or remove it.")
    if len(files) == 1:
        return open_itk(files[0], ".dcm")
    readers = [_header(file, "GDCMImageIO") for file in files]
    affines = np.array([_affine(reader) for reader in readers])
    if len({reader.GetSize() for reader in readers}) > 1 or np.ptp(affines[:, :3, :2], axis=0).max() > 1e-3:
        raise MpvError("has DICOM slices of different sizes or orientations. Remove any localiser images.")
    order = np.argsort(affines[:, :3, 3] @ affines[0, :3, 2])
    positions, affine = affines[order, :3, 3], affines[order[0]]
    # From the positions, not the plane's normal: a tilted gantry shears the grid.
    affine[:3, 2] = step = (positions[-1] - positions[0]) / (len(files) - 1)
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if readers[0].GetSize()[2] > 1 or gaps.min() < 1e-3:
        raise MpvError("has several DICOM images at one position, as in a time series. Keep one volume's files.")
    if np.abs(gaps - np.linalg.norm(step)).max() > SLICE_TOLERANCE_STEPS * np.linalg.norm(step):
        raise MpvError(
            f"has DICOM slices from {gaps.min():.3g} to {gaps.max():.3g} mm apart: some may be missing. "
            "Copy the whole series, or resample it to even slices."
        )
    side = readers[0].GetSize()[:2]

    def load() -> np.ndarray:
        return np.concatenate([_voxels(readers[index], (*side, 1)).T for index in order], axis=1).T

    return Source(tuple(files), Grid((*side, len(files)), affine), readers[0].GetNumberOfComponents(), True, load)


def _is_lost_slice(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return (not start or start[128:132] == b"DICM" or path.suffix.lower() == ".dcm") and not NO_IMAGE.search(start)


def _header(path: Path, image_io: str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    if reader.HasMetaDataKey(IMAGE_TYPE) and "MOSAIC" in reader.GetMetaData(IMAGE_TYPE):
        raise MpvError("is a Siemens mosaic, which holds a time series. Convert one volume of it to NIfTI.")
    return reader


def _text_fields(path: Path) -> dict[str, str]:
    """Header fields that SimpleITK acts on, or ignores, without passing them on."""
    with path.open("rb") as file:
        text = file.read(2**16).decode(errors="replace")
    header = re.split(r"\r?\n\r?\n|(?<=LOCAL)\r?\n", text, maxsplit=1)[0]
    return {key.lower(): value.strip() for key, value in re.findall(r"^(\w[\w ]*?) *[:=] (.*)$", header, re.MULTILINE)}


def _affine(reader: Any) -> np.ndarray:
    dimension = reader.GetDimension()
    n = min(dimension, 3)
    affine = np.eye(4)
    affine[:n, :n] = (np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing())[:n, :n]
    affine[:n, 3] = reader.GetOrigin()[:n]
    return LPS_TO_RAS @ affine


def _voxels(reader: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = sitk.GetArrayFromImage(reader.Execute())  # ([time,] z, y, x[, components])
    array = array.reshape(-1, *shape[::-1], reader.GetNumberOfComponents())
    return np.asarray(array.transpose(3, 2, 1, 0, 4).reshape(*shape, -1))
