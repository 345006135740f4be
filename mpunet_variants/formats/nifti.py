"""NIfTI-1 and -2, Analyze and MGZ, through nibabel."""

import logging
from math import prod
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.freesurfer.mghformat import MGHHeader
from nibabel.spm2analyze import Spm2AnalyzeHeader
from numpy.lib.recfunctions import structured_to_unstructured

from mpunet_variants.errors import ScanError
from mpunet_variants.formats.source import (
    Source,
    complex_voxels,
    grid_from_spacing,
    spacing_text,
    split_shape,
    truncated,
)
from mpunet_variants.volumes.grid import Grid

MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # NIfTI's metres and microns
DEFLATE_LARGEST_RATIO = 1032
HEADER_SIZES = (b"\x5c\x01", b"\x01\x5c", b"\x1c\x02", b"\x02\x1c")  # 348 and 540, in either byte order
DISAGREE = "has a qform and an sform that disagree; the sform is used."
GZIP_START = b"\x1f\x8b"
UNIT_TOLERANCE, SPACING_TOLERANCE = 1e-3, 0.01  # relative; some writers round pixdim to two or three digits
_SILENT = logging.Logger("header repairs", logging.CRITICAL + 1)


def open_nibabel(path: Path, suffix: str) -> Source:
    header_path = _partner(path, suffix, ".hdr") if suffix.startswith(".img") else path
    data_path = _partner(path, suffix, ".img") if suffix.startswith(".hdr") else path
    _check_compression(header_path, suffix)
    header = _read_header(header_path, suffix)
    stored_shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    if dtype.kind == "c":
        raise complex_voxels()
    shape, channels = split_shape(stored_shape)
    channels *= len(dtype.names or "_")  # RGB voxels
    offset = int(header.get_data_offset())
    if header_path == data_path and isinstance(header, nib.Nifti1Header):
        offset = offset or header.single_vox_offset

    def load() -> np.ndarray:
        slope, intercept = (None, None) if dtype.names else header.get_slope_inter()
        with _open(data_path) as file:
            spec = (stored_shape, dtype, offset, slope or 1.0, intercept or 0.0)
            try:
                voxels = np.asarray(ArrayProxy(file, spec, mmap=False))
                file.read(2**16)  # a gzip checksum is only verified at the end
            except EOFError:
                raise truncated() from None
            except OSError as error:
                raise (truncated() if str(error).startswith("Expected") else error) from None
        voxels = structured_to_unstructured(voxels) if dtype.names else voxels
        return voxels.reshape(*shape, channels, order="F")

    grid, oriented, notes = _geometry(header, shape)
    files = tuple(dict.fromkeys([header_path, data_path]))
    nifti_header = header if isinstance(header, nib.Nifti1Header) else None
    source = Source(
        files, grid, channels, oriented, load, nifti_header, notes, states_other_unit=_mm_per_unit(header) != 1
    )
    most_bytes = data_path.stat().st_size * (DEFLATE_LARGEST_RATIO if _is_gzip(data_path) else 1)
    if offset + prod(stored_shape) * dtype.itemsize > most_bytes:
        raise truncated()
    return source


def nibabel_source(image: Any) -> Source:
    """An image in memory, read by the rules for files. Its affine counts, where it was changed since loading."""
    stored_shape = tuple(map(int, image.shape))
    shape, channels = split_shape(stored_shape)
    if image.dataobj.dtype.kind == "c":
        raise complex_voxels()
    header = image.header.copy()
    if image.affine is not None and not np.allclose(image.affine, header.get_best_affine(), atol=1e-4):
        header = nib.Nifti1Image(image.dataobj, image.affine).header
    grid, oriented, notes = _geometry(header, shape)
    return Source(
        files=(),
        grid=grid,
        channels=channels,
        oriented=oriented,
        load=lambda: np.asarray(image.dataobj).reshape(*shape, channels, order="F"),
        nifti_header=header if isinstance(header, nib.Nifti1Header) else None,
        notes=notes,
        states_other_unit=_mm_per_unit(header) != 1,
    )


def _partner(path: Path, suffix: str, wanted: str) -> Path:
    """The other half of a .hdr/.img pair."""
    stem = path.name[: -len(suffix)]
    for ending in (wanted, wanted.upper(), f"{wanted}.gz", f"{wanted}.gz".upper()):
        if (partner := path.with_name(stem + ending)).exists():
            return partner
    raise ScanError(f"is half of a pair, and {stem}{wanted} is missing. Put it in the same folder.")


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def _check_compression(path: Path, suffix: str) -> None:
    with path.open("rb") as file:
        start = file.read(nib.Nifti2Header.sizeof_hdr)
    if start.startswith(GZIP_START) and suffix == ".nii":
        raise ScanError(f"is compressed with gzip, though its name does not say so. Rename it to {path.name}.gz.")
    is_plain = any(kind.may_contain_header(start) for kind in (nib.Nifti1Header, nib.Nifti2Header))
    if is_plain and path.suffix.lower() == ".gz":
        raise ScanError(f"is a NIfTI file that is not compressed, though its name says so. Rename it to {path.stem}.")
    if _is_gzip(path) and not GZIP_START.startswith(start[:2]):
        raise ScanError("is not compressed with gzip, though its name says so. Check what it is, or export it again.")


def _open(path: Path) -> Any:
    return igzip.open(path) if _is_gzip(path) else path.open("rb")


def _read_header(path: Path, suffix: str) -> Any:
    file: IO[bytes]
    with _open(path) as file:
        start = file.read(nib.Nifti2Header.sizeof_hdr)
    if suffix in (".mgz", ".mgh"):
        return MGHHeader(start[: MGHHeader.template_dtype.itemsize])
    for kind in (nib.Nifti2Header, nib.Nifti1Header, Spm2AnalyzeHeader):
        if kind.may_contain_header(start):
            # The fixed part alone: extensions say nothing of geometry, and must not reach the output.
            header = kind(start[: kind.sizeof_hdr], check=False)
            header.check_fix(logger=_SILENT)
            return header
    if len(start) < nib.Nifti1Header.sizeof_hdr and start[:4].strip(b"\0") in HEADER_SIZES:
        raise ScanError("is truncated: it ends within its header. Copy or export it again.")
    raise ScanError("is not a NIfTI file: it does not start with such a header. Check what it is, or export it again.")


def _mm_per_unit(header: Any) -> float:
    return MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0) if isinstance(header, nib.Nifti1Header) else 1.0


def _has_placeholder_sform(header: Any, shape: tuple[int, ...]) -> bool:
    """Whether an sform of unit scale contradicts pixdim. Where neither is of unit scale, they must agree."""
    axes, used = header.get_sform()[:3, :3], np.array(shape) > 1
    if not header["sform_code"] or not np.isfinite(axes).all() or not np.linalg.det(axes):
        return False
    lengths, pixdim = np.linalg.norm(axes, axis=0)[used], header["pixdim"][1:4][used]
    if np.allclose(pixdim, 1, rtol=UNIT_TOLERANCE):
        return False
    if np.allclose(lengths, 1, rtol=UNIT_TOLERANCE):
        return True
    # In a sheared grid, pixdim may hold the distance between planes instead.
    heights = 1 / np.linalg.norm(np.linalg.inv(axes), axis=1)[used]
    if np.any((pixdim > lengths * (1 + SPACING_TOLERANCE)) | (pixdim < heights * (1 - SPACING_TOLERANCE))):
        mm = _mm_per_unit(header)
        raise ScanError(
            f"has voxels of {spacing_text(mm * lengths)} mm by its sform, but of {spacing_text(mm * pixdim)} mm by "
            "its pixdim. Correct the one that is wrong, or export it again."
        )
    return False


def _geometry(header: Any, shape: tuple[int, ...]) -> tuple[Grid, bool, tuple[str, ...]]:
    if isinstance(header, MGHHeader):
        return Grid(shape, header.get_affine().astype(float)), True, ()
    is_nifti = isinstance(header, nib.Nifti1Header)
    mm = _mm_per_unit(header)
    if not is_nifti or not (header["qform_code"] or header["sform_code"]):
        return grid_from_spacing(shape, mm * np.array([*header.get_zooms(), 1, 1][:3], float)), False, ()
    to_mm = np.diag([mm, mm, mm, 1])
    if _has_placeholder_sform(header, shape):
        affine = header.get_qform() if header["qform_code"] else header.get_sform() * [*header["pixdim"][1:4], 1]
        grid = Grid(shape, to_mm @ affine)
        note = f"has an sform of unit scale, a placeholder; its pixdim, {spacing_text(grid.spacing)} mm, is used."
        return grid, True, (note,)
    grid = Grid(shape, to_mm @ header.get_best_affine())
    if header["qform_code"] and header["sform_code"]:
        try:
            apart = np.abs(Grid(shape, to_mm @ header.get_qform()).to_world(grid.corners) - grid.to_world(grid.corners))
        except ValueError:  # not a rotation
            return grid, True, (DISAGREE,)
        if apart.max() > 0.5 * grid.spacing.min() and not _differ_by_shear(grid, to_mm @ header.get_qform()):
            return grid, True, (DISAGREE,)
    return grid, True, ()


def _differ_by_shear(grid: Grid, qform: np.ndarray) -> bool:
    return bool(np.allclose(grid.without_shear(), qform, atol=1e-3))
