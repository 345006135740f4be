"""The one interface to every file format: a header now, voxels on request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.volumes.grid import Grid

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".hdr", ".img", ".hdr.gz", ".img.gz", ".mgz", ".mgh")
ITK_SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd", ".dcm")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".gif", ".bmp", ".ppm")
SUFFIXES = NIBABEL_SUFFIXES + ITK_SUFFIXES + PICTURE_SUFFIXES
MAX_VOXELS = 2**30  # channels included: 1024 x 1024 x 1024


@dataclass(frozen=True, eq=False)
class Source:
    """A scan whose header has been read."""

    files: tuple[Path, ...]  # every file that holds a part of it
    grid: Grid
    channels: int
    oriented: bool  # whether the header says which way the axes point
    load: Callable[[], np.ndarray]  # the stored voxels, (x, y, z, channels)
    nifti_header: Any = None
    notes: tuple[str, ...] = ()
    label_names: dict[int, str] = field(default_factory=dict)  # where the file itself names its labels
    load_picture_labels: Callable[[], np.ndarray] | None = None  # a palette is read otherwise as labels
    label_colours: dict[int, str] = field(default_factory=dict)  # of a palette's labels, as #rrggbb
    states_other_unit: bool = False  # than millimetres, so its writer did think of the unit
    load_layers: Callable[[], list[np.ndarray]] | None = None  # segments that overlap, in as many maps as that takes
    is_segmentation_file: bool = False  # Slicer's or DICOM's
    is_step_assumed: bool = False  # a DICOM SEG that leaves out slices need not say how far apart they lie
    stored_names: tuple[str, ...] = ()  # of its labels, where `relabel` has changed them
    relabelled: tuple[tuple[int, int], ...] = ()  # stored values, and what `load` gives for them
    echo: int | None = None  # the one that `load` keeps
    echo_times_ms: tuple[float, ...] = ()  # of the channels
    dicom_frames: tuple[Any, ...] = ()  # one for each slice
    folder: Path | None = None  # of a DICOM series

    @property
    def path(self) -> Path:
        """The path by which users know a scan."""
        return self.folder or next(iter(self.files), Path("The image in memory"))

    @property
    def is_picture_file(self) -> bool:
        return self.load_picture_labels is not None

    def __post_init__(self) -> None:
        shape, affine = self.grid.shape, self.grid.voxel_to_world
        if min(*shape, self.channels) < 1:
            raise ScanError(f"is empty: its header gives the shape {shape}. Export it again.")
        if (voxels := prod(shape) * self.channels) > MAX_VOXELS:
            raise ScanError(
                f"has a header that claims {voxels:,} voxels, above the limit of {MAX_VOXELS:,}. "
                "Crop or downsample it; if the header is damaged, export it again."
            )
        lengths = np.linalg.norm(affine[:3, :3], axis=0)
        if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) <= 1e-6 * lengths.prod():
            raise ScanError(
                f"has a singular affine, {affine[:3, :3].round(4).tolist()}, so its voxels have no place in the "
                "world. Correct the header, or export it again."
            )


def grid_from_spacing(shape: tuple[int, ...], spacing: np.ndarray, axis_codes: str = "LAS") -> Grid:
    """The grid of a scan with no orientation, centred on the origin. LAS is also nibabel's assumption."""
    affine = np.diag([0.0, 0, 0, 1])
    for axis, code in enumerate(axis_codes):
        index = "RASLPI".index(code)
        affine[index % 3, axis] = spacing[axis] * (1 if index < 3 else -1)
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return Grid(shape, affine)


def split_shape(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Return three spatial sides and a channel count."""
    if sum(side > 1 for side in shape[3:]) > 1:
        raise ScanError(f"has the shape {shape}, but three axes and at most one of channels were expected. Split it.")
    return tuple(int(side) for side in (*shape, 1, 1)[:3]), prod(int(side) for side in shape[3:])


def spacing_text(spacing: np.ndarray) -> str:
    return "x".join(f"{value:.4g}" for value in spacing)


def complex_voxels() -> MpvError:
    return ScanError("holds complex numbers, but real intensities were expected. Save its magnitude.")


def truncated() -> MpvError:
    return ScanError("is truncated: it holds fewer voxels than its header claims. Copy or export it again.")
