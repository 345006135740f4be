"""NRRD and MetaImage, through SimpleITK."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from mpunet_variants.errors import ScanError
from mpunet_variants.formats.slicer import as_segmentation
from mpunet_variants.formats.source import Source, complex_voxels, grid_from_spacing, split_shape, truncated
from mpunet_variants.volumes.grid import LPS_TO_RAS, Grid

MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 0.001, "µm": 0.001, "micron": 0.001, "microns": 0.001}
IMAGE_IO = {
    ".seg.nrrd": "NrrdImageIO",
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}

sitk.ProcessObject.SetGlobalWarningDisplay(False)


def open_itk(path: Path, suffix: str) -> Source:
    fields, reader = _text_fields(path), sitk.ImageFileReader()
    if fields.get("encoding") in ("bzip2", "bz2"):
        raise ScanError("is compressed with bzip2, which mpv cannot read. Save it with gzip, or raw.")
    reader.SetImageIO(IMAGE_IO[suffix])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    if "complex" in sitk.GetPixelIDValueAsString(reader.GetPixelID()):
        raise complex_voxels()
    shape, channels = split_shape((*reader.GetSize(), 1, 1)[: max(3, reader.GetDimension())])
    channels *= reader.GetNumberOfComponents()
    mm = MM_PER_UNIT.get(fields.get("space units", fields.get("units", "")).replace('"', " ").strip().split(" ")[0], 1)
    grid = Grid(shape, np.diag([mm, mm, mm, 1]) @ _affine(reader))
    oriented = "space" in fields or suffix in (".mha", ".mhd")
    data_name = fields.get("data file") or fields.get("datafile") or fields.get("elementdatafile")
    files = (path, path.parent / data_name) if data_name and data_name.upper() != "LOCAL" else (path,)
    if not files[-1].is_file():
        raise ScanError(f"keeps its voxels in {data_name}, which is missing. Put it in the same folder.")
    grid = grid if oriented else grid_from_spacing(shape, grid.spacing)
    source = Source(files, grid, channels, oriented, lambda: _voxels(reader, shape), states_other_unit=mm != 1)
    raw = fields.get("encoding") == "raw" or fields.get("compresseddata", "").lower() == "false"
    if grid.size * channels > files[-1].stat().st_size * (1 if raw else 1032):
        raise truncated()
    if reader.HasMetaDataKey("Segment0_ID"):
        return as_segmentation(source, {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()})
    return source


def itk_source(image: Any) -> Source:
    """A SimpleITK image in memory. Its LPS world becomes RAS."""
    if "complex" in image.GetPixelIDTypeAsString():
        raise complex_voxels()
    shape, channels = split_shape((*image.GetSize(), 1, 1)[: max(3, image.GetDimension())])
    channels *= image.GetNumberOfComponentsPerPixel()
    return Source((), Grid(shape, _affine(image)), channels, True, lambda: _array(image, shape))


def itk_image(voxels: np.ndarray, grid: Grid) -> Any:
    """A SimpleITK image of (x, y, z) voxels."""
    image, lps = sitk.GetImageFromArray(voxels.T), LPS_TO_RAS @ grid.voxel_to_world
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetSpacing(grid.spacing.tolist())
    image.SetDirection((lps[:3, :3] / grid.spacing).ravel().tolist())
    return image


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
    try:
        return _array(reader.Execute(), shape)
    except RuntimeError as error:  # the header was sound
        raise ScanError("is truncated or damaged: its voxels cannot all be read. Copy or export it again.") from error


def _array(image: Any, shape: tuple[int, ...]) -> np.ndarray:
    """(x, y, z, channels), from ITK's ([time,] z, y, x[, components])."""
    array = sitk.GetArrayFromImage(image).reshape(-1, *shape[::-1], image.GetNumberOfComponentsPerPixel())
    return np.asarray(array.transpose(3, 2, 1, 0, 4).reshape(*shape, -1))
