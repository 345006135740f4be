"""Write results on their input's grid."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

import nibabel as nib
import numpy as np
from isal import igzip

from mpunet_variants.formats.pictures import png_bytes
from mpunet_variants.formats.reading import is_picture_file
from mpunet_variants.formats.slicer import slicer_bytes
from mpunet_variants.formats.source import Source
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap, c_ordered

GEOMETRY_FIELDS = (
    *("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z", "xyzt_units"),
)
LABEL_FORMATS = {"nifti": ".nii.gz", "slicer": ".seg.nrrd", "dicom-seg": ".dcm"}
WHOLE = 2**16 - 1  # a fraction of 1, as stored
HELD_BYTES = 128 * 2**20  # of maps; more go to a temporary file
F = TypeVar("F", bound=IO[bytes])


def fractions(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(values, 0, 1) * np.float32(WHOLE) + np.float32(0.5), np.uint16)


def output_suffix(scan: Path, label_format: str = "nifti") -> str:
    return ".png" if is_picture_file(scan) else LABEL_FORMATS[label_format]


def labels_bytes(labels: LabelMap, like: Source, suffix: str, classes: Mapping[int, str], colours: np.ndarray) -> bytes:
    """The file with this suffix. Slicer's and DICOM's also hold the classes' names and (n, 3) colours."""
    if suffix == LABEL_FORMATS["slicer"]:
        return slicer_bytes(labels, classes, colours, like.grid)
    if suffix == LABEL_FORMATS["dicom-seg"]:
        from mpunet_variants.formats.dicom_seg import dicom_seg_bytes  # Deferred: pydicom is slow to load.

        return dicom_seg_bytes(labels, classes, colours, like)
    voxels = labels.to_array(like.grid)
    return png_bytes(voxels) if like.is_picture_file else nifti_bytes(voxels, like)


def fractions_file(maps: Iterable[np.ndarray], count: int, like: Source) -> IO[bytes]:
    """A file of `count` 16-bit maps on the canonical grid. NIfTI's slope makes them read as 0 to 1."""
    stored = (c_ordered(like.grid.from_canonical(each).T, np.uint16).T for each in maps)
    if like.is_picture_file:
        return io.BytesIO(png_bytes(next(stored)))
    header = _header(like, like.grid.shape + (count,) * (count > 1), np.dtype(np.uint16))
    header.set_slope_inter(1 / WHOLE, 0)
    return _gzipped(header, stored, SpooledTemporaryFile(HELD_BYTES))


def nifti_bytes(voxels: np.ndarray, like: Source | Grid) -> bytes:
    """A .nii.gz file of (x, y, z) voxels in the stored order of `like`."""
    return _gzipped(_header(like, voxels.shape, voxels.dtype), [voxels], io.BytesIO()).getvalue()


def _gzipped(header: Any, volumes: Iterable[np.ndarray], content: F) -> F:
    with igzip.IGzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as file:
        header.write_to(file)
        for volume in volumes:
            file.write(volume.ravel(order="F").data)
    return content


def _header(like: Source | Grid, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """A NIfTI input's qform, sform and codes are copied bit for bit, and nothing else of its header."""
    original = like.nifti_header if isinstance(like, Source) else None
    grid = like.grid if isinstance(like, Source) else like
    header: Any = nib.Nifti2Header() if isinstance(original, nib.Nifti2Header) else nib.Nifti1Header()
    header.set_data_shape(original.get_data_shape()[:3] if original is not None and len(shape) == 3 else shape)
    header.set_data_dtype(dtype)
    if original is not None:
        for name in GEOMETRY_FIELDS:
            header[name] = original[name]
        header["pixdim"][:4] = original["pixdim"][:4]
    else:
        header.set_xyzt_units("mm")
        header["pixdim"][1:4] = grid.spacing
        if isinstance(like, Grid) or like.oriented:
            header.set_sform(grid.voxel_to_world, "scanner")
            header.set_qform(grid.without_shear(), "scanner")  # ITK falls back on it where the sform is sheared
    return header
