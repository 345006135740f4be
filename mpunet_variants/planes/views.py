"""Views are lines through the scan; planes are cut across them."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from mpunet_variants.errors import ScanError
from mpunet_variants.settings.schema import Planes
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.pose import UPRIGHT, Pose

MAX_PIXELS_PER_VIEW = 2**32
THICK_RATIO = 3  # slices this many pixels apart show little in any other plane
LEAST_COSINE = 0.35  # between a scan's slices and the planned ones, for those to count as the same plane
GOLDEN = (1 + 5**0.5) / 2
ICOSAHEDRON_DIAGONALS = [np.roll([0, 1, sign * GOLDEN], shift) for sign in (1, -1) for shift in range(3)]
FACE_DIAGONALS = [(1, 1, 0), (0, 1, -1), (1, 0, -1), (1, -1, 0), (0, 1, 1), (1, 0, 1)]
# A square's quarter turns, and a step along its columns that may flip it first; the most unlike come first.
SYMMETRIES = [(0, 1), (3, -1), (2, 1), (1, -1), (1, 1), (0, -1), (3, 1), (2, -1)]


def unit(vectors: np.ndarray | Sequence[object]) -> np.ndarray:
    array = np.asarray(vectors, float)
    return np.asarray(array / np.linalg.norm(array, axis=-1, keepdims=True))


def _extended(views: np.ndarray, count: int) -> np.ndarray:
    """The first `count` views, adding whichever line is farthest from those so far."""
    candidates = unit([line for line in product(range(5), range(-4, 5), range(-4, 5)) if any(line)])
    while len(views) < count:
        nearest = np.abs(candidates @ views.T).max(axis=1).round(9)
        views = np.vstack([views, candidates[nearest.argmin()]])
    return views[:count]


def paper_views(count: int, seed: int) -> np.ndarray:
    """Sagittal for one view; otherwise lines at least 60° apart (up to six), turned at random."""
    from scipy.spatial.transform import Rotation  # Deferred: prediction does without SciPy's import time.

    if count == 1:
        return np.eye(3)[:1]
    lines = np.eye(3) if count <= 3 else unit(ICOSAHEDRON_DIAGONALS)
    return np.asarray(Rotation.random(None, np.random.default_rng(seed)).apply(_extended(lines, count)))


def fast_views(count: int, first_axis: int = 0) -> np.ndarray:
    """The three axes, starting from `first_axis`, then oblique lines between them."""
    return _extended(np.vstack([np.roll(np.eye(3), -first_axis, axis=0), unit(FACE_DIAGONALS)]), count)


def view_axes(normal: np.ndarray) -> np.ndarray:
    """Return a 3x3 matrix whose columns are the normal and a plane's row and column directions.

    Rows run towards the feet. A view is a line, so `normal` and `-normal` give the same axes.

    >>> (view_axes(np.array([-1.0, 0, 0])).T + 0).tolist()
    [[1.0, 0.0, 0.0], [0.0, 0.0, -1.0], [0.0, 1.0, 0.0]]
    """
    normal = unit(normal)
    normal = normal * np.sign(normal[np.abs(normal) > 1e-6][0])
    down = np.array([0.0, 0, -1]) if abs(normal[2]) < 1 - 1e-6 else np.array([1.0, 0, 0])
    rows = unit(down - (down @ normal) * normal)
    return np.column_stack([normal, rows, np.cross(normal, rows)])


def check_extent(grid: Grid, planes: Planes) -> None:
    """Refuse a scan that would take hours to cover, which is nearly always a wrong unit."""
    if np.prod(grid.extent_mm / planes.pixel_mm + 1) * planes.pixel_mm / planes.step_mm > MAX_PIXELS_PER_VIEW:
        raise ScanError(
            f"spans {grid.extent_mm.max():.0f} mm, too much for pixels of {planes.pixel_mm:.3g} mm. "
            "Check the spacing and its unit in the header, or crop the scan."
        )


def coarsest_first(grid: Grid) -> list[int]:
    """The canonical axes. Among nearly equal ones, sagittal planes lead."""
    return sorted(range(3), key=lambda axis: bool(grid.spacing[axis] < 0.9 * grid.spacing.max()))


def has_thick_slices(grid: Grid, planes: Planes) -> bool:
    """Whether they lie so many pixels apart that they show little in any other plane."""
    return bool(grid.spacing.max() >= THICK_RATIO * max(planes.pixel_mm, grid.spacing.min()))


def _axes(grid: Grid, planes: Planes, view: int) -> np.ndarray:
    if planes.pictures or planes.views_by_scan:
        return view_axes(np.eye(3)[grid.flat_axis if planes.pictures else coarsest_first(grid)[view]])
    planned, own = view_axes(np.array(planes.views[view])), np.eye(3)[grid.spacing.argmax()]
    if not (planes.stored_slices and view == 0 and has_thick_slices(grid, planes)) or abs(own @ planned[:, 0]) > 0.5:
        return planned
    # Slices as oblique as a heart's lie nearest to one anatomical axis in one scan, and to another in the next.
    cosine = grid.directions @ own @ planned[:, 0]
    if abs(cosine) < LEAST_COSINE:
        return planned
    facing = view_axes(own) * [np.sign(cosine), 1, np.sign(cosine)]
    turned = [Pose(turns=turns).matrix(own) @ facing for turns in range(4)]
    return np.asarray(max(turned, key=lambda axes: np.sum(grid.directions @ axes * planned)))


def view_steps(grid: Grid, planes: Planes, view: int, pose: Pose = UPRIGHT) -> np.ndarray:
    """Return the world steps, in mm, to a view's next plane, row and column, as a matrix's columns."""
    axes = _axes(grid, planes, view)
    if pose != UPRIGHT:
        axes = pose.matrix(_axes(grid, planes, 0)[:, 0]) @ axes
    if planes.pictures or planes.views_by_scan or (planes.stored_slices and view == 0):
        slice_mm = float(np.abs(axes[:, 0]) @ grid.spacing)
        step_mm = slice_mm * max(1, round(planes.step_mm / slice_mm))
        frame = grid.voxel_to_world[:3, :3] / grid.spacing  # with any shear
    else:
        # Across thick slices the scan is fine, so the planes are close.
        step_mm = min(planes.step_mm, 2 * planes.pixel_mm) if planes.stored_slices else planes.step_mm
        tilt = np.degrees(np.arccos(np.clip((np.trace(grid.directions) - 1) / 2, -1, 1)))
        # Planes that follow the grid hit stored voxels, so interpolation blurs nothing.
        frame = grid.directions if planes.stored_slices or tilt <= planes.align_degrees else np.eye(3)
    return np.asarray(frame @ axes * [step_mm, planes.pixel_mm, planes.pixel_mm])


def plane_to_voxel(grid: Grid, steps_mm: np.ndarray, voxel: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The (3, 4) map from (plane, row, column) to voxel indices that takes the point `at` to `voxel`."""
    steps = grid.world_to_voxel[:3, :3] @ steps_mm
    return np.column_stack([steps, voxel - steps @ at])
