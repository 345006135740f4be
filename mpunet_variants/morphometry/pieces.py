"""A label cut out of its scan, and the far islands that are no part of its plate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from mpunet_variants.volumes.grid import Grid

MARGIN_VOXELS = 2
GAP_VOXELS = 33  # empty stretches are shortened to this, which is still wider than any smoothing
MAIN_SHARE = 0.25  # a piece with this share of the largest's volume belongs, however far it is: it may be another knee
NEAR, NEAR_PER_SHARE = 5, 200  # a smaller one belongs within NEAR + NEAR_PER_SHARE x its share, in plate thicknesses
LUMP = 0.6  # thickness over width: a cube or a rod has 1. A lump, however large, belongs only within NEAR


@dataclass(frozen=True, eq=False)
class Cutout:
    """A mask with a margin of background, and without the long empty stretches between its pieces."""

    mask: np.ndarray
    planes: list[np.ndarray]  # for each axis, the scan's index of each of the mask's planes
    grid: Grid  # the scan's

    @classmethod
    def of(cls, mask: np.ndarray, planes: list[np.ndarray], grid: Grid) -> "Cutout":
        """Take a mask that is not empty, and lies on these planes of `grid`."""
        margin, kept = np.arange(1, MARGIN_VOXELS + 1), []
        for axis, indices in enumerate(planes):
            used = mask.any(axis=tuple({0, 1, 2} - {axis}))
            wanted = ndimage.maximum_filter1d(used, GAP_VOXELS)
            first, last = np.flatnonzero(used)[[0, -1]]
            wanted[:first] = wanted[last + 1 :] = False
            mask = mask if wanted.all() else mask.compress(wanted, axis)
            kept.append(np.concatenate([indices[first] - margin[::-1], indices[wanted], indices[last] + margin]))
        return cls(np.pad(mask, MARGIN_VOXELS), kept, grid)

    def to_world(self, places: np.ndarray) -> np.ndarray:
        """Take (n, 3) places in the mask's voxels."""
        in_scan = [np.interp(at, np.arange(len(on)), on) for at, on in zip(places.T, self.planes, strict=True)]
        return self.grid.to_world(np.stack(in_scan, -1))

    @cached_property
    def volume_mm3(self) -> float:
        return float(np.count_nonzero(self.mask) * self.grid.voxel_mm3)

    @cached_property
    def face_of_axis(self) -> np.ndarray:
        """A voxel face's area along its normal; these are the rows of the inverse, also on a sheared grid."""
        return self.grid.world_to_voxel[:3, :3] * self.grid.voxel_mm3

    @cached_property
    def changes(self) -> list[np.ndarray]:
        return [np.diff(self.mask, axis=axis) for axis in range(3)]

    @cached_property
    def rough_mm(self) -> float:
        """About the thickness, were this a plate."""
        staircase = np.linalg.norm(self.face_of_axis, axis=1) @ [np.count_nonzero(c) for c in self.changes]
        return float(2.6 * self.volume_mm3 / staircase)  # a staircase is 1 to 1.7 times its surface


def cut_out(indices: np.ndarray, index: int, box: tuple[slice, ...], grid: Grid) -> Cutout:
    return Cutout.of(indices[box] == index, [np.arange(side.start, side.stop) for side in box], grid)


def without_islands(cutout: Cutout) -> Cutout:
    """Drop the small pieces and lumps that are far from all that belong. The smaller, the nearer one must be."""
    pieces, count = ndimage.label(cutout.mask, np.ones((3, 3, 3)))
    if count == 1:
        return cutout
    voxels = np.flatnonzero(cutout.mask)
    piece_of_voxel = pieces.ravel()[voxels] - 1
    sizes = np.bincount(piece_of_voxel)
    points = cutout.to_world(np.stack(np.unravel_index(voxels, pieces.shape), -1))
    lengths_mm, widths_mm = _extents_mm(points, piece_of_voxel, cutout.grid)
    stoutness = sizes * cutout.grid.voxel_mm3 / (lengths_mm * widths_mm**2)
    shares = sizes / sizes.max() * (stoutness < max(LUMP, 1.5 * stoutness[sizes.argmax()]))
    belongs = shares >= MAIN_SHARE
    if belongs.all():
        return cutout
    thickness_mm = max(cutout.rough_mm, cutout.grid.spacing.max())
    near_mm = np.minimum(
        thickness_mm * (NEAR + NEAR_PER_SHARE * shares), max(lengths_mm[sizes.argmax()], NEAR * thickness_mm)
    )
    added = belongs.copy()
    while added.any() and not belongs.all():  # a piece that belongs vouches for the next
        tree = KDTree(points[added[piece_of_voxel]], balanced_tree=False, compact_nodes=False)
        undecided = ~belongs[piece_of_voxel]
        gaps, _ = tree.query(points[undecided], distance_upper_bound=near_mm[~belongs].max())
        owners = piece_of_voxel[undecided]
        added = np.bincount(owners[gaps <= near_mm[owners]], minlength=count) > 0
        belongs |= added
    if belongs.all():
        return cutout
    return Cutout.of(np.append(False, belongs)[pieces], cutout.planes, cutout.grid)


def _extents_mm(points: np.ndarray, piece_of_point: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's length and width: those of a box with the same second moments."""

    def means(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(piece_of_point, values) / np.bincount(piece_of_point))

    offsets = [along - means(along)[piece_of_point] for along in points.T]
    moments = np.array([[means(a * b) for a in offsets] for b in offsets]).T
    edges = grid.voxel_to_world[:3, :3]
    sides = np.sqrt(np.linalg.eigvalsh(12 * moments + edges @ edges.T))
    return sides[:, 2], sides[:, 1]
