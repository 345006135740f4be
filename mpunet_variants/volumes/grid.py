"""Where voxels lie in the world."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil

import numpy as np
from nibabel import affines, orientations

# Rounding in headers shifts a grid by far less than this many voxels. It also turns it by up to about a
# milliradian, which adds up across a large scan, but must leave every voxel nearest to its twin.
SHIFT_VOXELS, DRIFT_PER_VOXEL, MOST_VOXELS = 0.05, 1e-3, 0.45
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])  # and back


@dataclass(frozen=True, eq=False)
class Grid:
    """A lattice of voxels. Indices mark voxel centres; the world is RAS+ millimetres, as in nibabel's affines.

    >>> grid = Grid((160, 384, 384), np.diag([0.7, 0.36, 0.36, 1]))
    >>> grid.extent_mm.round().tolist()
    [112.0, 138.0, 138.0]
    """

    shape: tuple[int, ...]
    voxel_to_world: np.ndarray  # (4, 4), float64

    @cached_property
    def world_to_voxel(self) -> np.ndarray:
        return np.linalg.inv(self.voxel_to_world)

    @cached_property
    def spacing(self) -> np.ndarray:
        return affines.voxel_sizes(self.voxel_to_world)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def extent_mm(self) -> np.ndarray:
        return self.spacing * self.shape

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.voxel_to_world[:3, :3])))

    @property
    def is_picture(self) -> bool:
        return min(self.shape) == 1

    @property
    def flat_axis(self) -> int:
        """The axis along which a picture has its one pixel."""
        return int(np.argmin(self.shape))

    @property
    def across(self) -> int:
        """The canonical axis that runs from side to side: the first, unless a picture is flat along it."""
        return int(self.shape[0] == 1)

    @cached_property
    def directions(self) -> np.ndarray:
        """The orthogonal matrix whose columns are nearest to the voxel axes."""
        left, _, right = np.linalg.svd(self.voxel_to_world[:3, :3] / self.spacing)
        return np.asarray(left @ right)

    @cached_property
    def corners(self) -> np.ndarray:
        """The (8, 3) indices of the corner voxels."""
        return np.array(list(product(*((0, n - 1) for n in self.shape))), float)

    def without_shear(self) -> np.ndarray:
        """The affine as ITK reads tilted slices: with their planes and spacing, stacked along their normal."""
        axes, upper = np.linalg.qr(self.voxel_to_world[:3, :3])
        return np.asarray(
            affines.from_matvec(axes * np.sign(np.diag(upper)) * self.spacing, self.voxel_to_world[:3, 3])
        )

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices @ self.voxel_to_world[:3, :3].T + self.voxel_to_world[:3, 3])

    @cached_property
    def _orientation(self) -> np.ndarray:
        # At exactly 45 degrees two axis orders are equally near. A fixed, slight turn settles that
        # the same way whatever the stored order is.
        turn = np.eye(4)
        turn[:3, :3] += np.array([[0, 3, -2], [-3, 0, 1], [2, -1, 0]]) * 1e-4
        cosines = (turn @ self.voxel_to_world)[:3, :3] / self.spacing
        orientation = np.zeros((3, 2))
        for _ in range(3):
            world, stored = np.unravel_index(np.argmax(np.abs(cosines)), (3, 3))
            orientation[stored] = world, np.sign(cosines[world, stored]) or 1
            cosines[world, :] = cosines[:, stored] = 0
        return orientation

    @cached_property
    def canonical(self) -> "Grid":
        """The same voxels, with the axes permuted and flipped to lie nearest to RAS."""
        shape = tuple(self.shape[axis] for axis in np.argsort(self._orientation[:, 0]))
        return Grid(shape, self.voxel_to_world @ orientations.inv_ornt_aff(self._orientation, self.shape))

    def to_canonical(self, stored: np.ndarray) -> np.ndarray:
        """View an array on this grid in the axis order of `canonical`."""
        return np.asarray(orientations.apply_orientation(stored, self._orientation))

    def from_canonical(self, canonical: np.ndarray) -> np.ndarray:
        """View an array on `canonical` in this grid's axis order."""
        back = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self._orientation)
        return np.asarray(orientations.apply_orientation(canonical, back))

    def same_voxels(self, other: "Grid") -> bool:
        """Whether both grids hold the same points, in any axis order and but for header rounding."""
        a, b = self.canonical, other.canonical
        if a.shape != b.shape:
            return False
        seen_from_a = affines.apply_affine(a.world_to_voxel, b.to_world(b.corners))
        apart = np.abs(seen_from_a - a.corners).max(axis=1)
        shift = apart.min() - np.ptp(apart)  # what a turn cannot explain
        allowed = min(SHIFT_VOXELS + DRIFT_PER_VOXEL * float(np.linalg.norm(a.shape)), MOST_VOXELS)
        return bool(shift < SHIFT_VOXELS and apart.max() < allowed)

    def cropped(self, box: tuple[slice, ...]) -> "Grid":
        """A part of this lattice. The box may also extend beyond the grid, from a negative start."""
        shift = affines.from_matvec(np.eye(3), [side.start for side in box])
        return Grid(tuple(int(side.stop - side.start) for side in box), self.voxel_to_world @ shift)

    def box_of(self, other: "Grid") -> tuple[slice, ...] | None:
        """Where `other` lies on this lattice, both in canonical order; None if it is on another lattice."""
        here, other = self.canonical, other.canonical
        start = np.rint(affines.apply_affine(here.world_to_voxel, other.voxel_to_world[:3, 3])).astype(int)
        box = tuple(slice(at, at + side) for at, side in zip(start.tolist(), other.shape, strict=True))
        return box if here.cropped(box).same_voxels(other) else None

    def moved(self, voxels: np.ndarray, onto: "Grid", outside: int = 0) -> np.ndarray:
        """Crop and pad (x, y, z) voxels on this grid to another on its lattice. Both are in canonical order."""
        box = onto.box_of(self)
        if box is None:
            raise ValueError(f"{self} and {onto} are on different lattices")
        shape = onto.canonical.shape
        if box == tuple(slice(0, side) for side in shape):
            return voxels
        target = tuple(slice(*np.clip([b.start, b.stop], 0, side)) for b, side in zip(box, shape, strict=True))
        source = tuple(slice(t.start - b.start, t.stop - b.start) for t, b in zip(target, box, strict=True))
        result = np.full(shape, outside, voxels.dtype)
        result[target] = voxels[source]
        return result

    def coarsened(self, block: tuple[int, ...]) -> "Grid":
        """The grid whose voxels are blocks of this one's; the last blocks may overhang."""
        size = np.array(block)
        shape = tuple(ceil(n / b) for n, b in zip(self.shape, block, strict=True))
        return Grid(shape, self.voxel_to_world @ affines.from_matvec(np.diag(size).astype(float), (size - 1) / 2))

    def __str__(self) -> str:
        axes = "".join(orientations.aff2axcodes(self.voxel_to_world))
        spacing = "x".join(f"{value:.4g}" for value in self.spacing)
        origin = ", ".join(f"{value:.2f}" for value in self.voxel_to_world[:3, 3])
        tilt = np.degrees(np.arccos(np.abs(self.directions).max(axis=0).clip(max=1)).max())
        return f"{'x'.join(map(str, self.shape))} voxels of {spacing} mm, {axes}, tilted {tilt:.1f}°, origin ({origin})"
