"""From the positions of DICOM frames to a grid."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.formats.dicom_frames import Frame
from mpunet_variants.volumes.grid import LPS_TO_RAS, Grid

# Positions are rounded decimal strings; a missing slice is off by half a step or more.
TOLERANCE_STEPS = 0.1
SAME_PLACE_MM = 0.011  # two roundings to two decimals


def same_place_mm(frame: Frame) -> float:
    """A microscope's slices lie closer than clinical positions are rounded."""
    return min(SAME_PLACE_MM, TOLERANCE_STEPS * min(frame.pixel_mm or (1,)))


def plane_axes(frame: Frame) -> np.ndarray:
    """The directions along a row, along a column and across the plane, as columns; rounding is taken out."""
    along_row, along_column = np.reshape(frame.orientation, (2, 3))
    left, _, right = np.linalg.svd(np.column_stack([along_row, along_column, np.cross(along_row, along_column)]))
    return np.asarray(left @ right)


def positions(frames: Sequence[Frame]) -> np.ndarray:
    unplaced = [frame for frame in frames if frame.position is None or frame.pixel_mm is None]
    if unplaced and len(frames) > 1:
        raise ScanError(
            f"has DICOM frames without a position or a pixel spacing, as a film has, in {unplaced[0].file.name}. "
            "Export a volume, with its geometry."
        )
    return np.array([frame.position or (0, 0, 0) for frame in frames], float)


def depths(frames: Sequence[Frame]) -> np.ndarray:
    """How far each frame lies along the planes' normal, in mm."""
    return np.asarray(positions(frames) @ plane_axes(frames[0])[:, 2])


def lie_apart(stacks: Sequence[Sequence[Frame]]) -> bool:
    """Whether stacks are parallel, and no two of one echo and image type cover the same depths."""
    normal = plane_axes(stacks[0][0])[:, 2]
    if any(abs(plane_axes(stack[0])[:, 2] @ normal) < 0.9999 for stack in stacks):
        return False
    spans = [({(f.echo, f.image_type) for f in stack}, positions(stack) @ normal) for stack in stacks]
    pairs = combinations(spans, 2)
    return all(not a & b or max(x.min(), y.min()) > min(x.max(), y.max()) + SAME_PLACE_MM for (a, x), (b, y) in pairs)


def stack_grid(frames: Sequence[Frame], slices: np.ndarray) -> Grid:
    """The grid on which each frame is the slice with that index. Refuses frames that stray from it."""
    first, axes, places = frames[0], plane_axes(frames[0]), positions(frames)
    pixel_mm, count = np.array(first.pixel_mm or (1, 1)), int(slices.max()) + 1
    origin, step = places[0], axes[:, 2] * next(filter(None, first.stated_steps_mm), 1)
    if count > 1:
        # From the positions, not the plane's normal: a tilted gantry shears the grid.
        offsets = slices - slices.mean()
        step = offsets @ (places - places[0]) / (offsets @ offsets)  # least squares
        sideways = (step @ axes[:, :2]) * (count - 1)
        if (np.abs(sideways) < TOLERANCE_STEPS * pixel_mm).all():  # just rounding
            step = axes[:, 2] * (step @ axes[:, 2])
        origin = (places - slices[:, None] * step).mean(axis=0)
        strays = np.linalg.norm(places - origin - slices[:, None] * step, axis=1)
        if strays.max() > TOLERANCE_STEPS * np.linalg.norm(step):
            raise _uneven(np.unique(depths(frames).round(3)))
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes[:, :2] * pixel_mm, step, origin])
    return Grid((*first.shape[:2], count), LPS_TO_RAS @ affine)


def _uneven(depths_mm: np.ndarray) -> MpvError:
    gaps = np.diff(depths_mm)
    usual, after = np.median(gaps), int(np.abs(gaps - np.median(gaps)).argmax())
    if abs(gaps[after] - usual) < TOLERANCE_STEPS * usual:
        return ScanError("has DICOM slices that do not lie evenly along one line. Resample them to one grid.")
    return ScanError(
        f"has a gap of {gaps[after]:.3g} mm after slice {after + 1}, where its other DICOM slices are {usual:.3g} mm "
        "apart: some may be missing. Copy the whole series, or resample it to even slices."
    )
