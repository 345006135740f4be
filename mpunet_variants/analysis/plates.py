"""Area and thickness of a thin, curved plate, from its voxels.

A mask's surface is a staircase, far larger than the surface that it stands for. But the flux of the plate's smooth
normal through that staircase is the true area, whatever the voxels' shape and tilt, and the rim adds nothing to it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from mpunet_variants.volumes.grid import Grid

THICKEST_MM = 7  # of what passes for a plate unasked; bones are thicker
LEAST_ASPECT, STUBBY_ASPECT = 12, 48  # area over squared thickness; a hippocampus lies between them
LEAST_FACING = 0.7  # share of the surface that faces along the normal: a rod has 0.64
MOST_DEPTH = 1.35  # mean depth along the normal, over volume per area: a ball has 3
MOST_STUBBY_DEPTH = 1.03  # only an even thickness makes a stubby shape a plate
BONE_REACH_MM = 3  # label maps often leave the dark cortex between bone and cartilage blank
LEAST_COVERED = 0.25  # share of a plate that must lie on bone for that to be its bone
RIM_FACING = (0.45, 0.75)  # cosines between which a face turns from rim to side; the corner is at 0.71
MAP_MM = 0.8  # smoothing of the thickness map


class _Cells:
    """Smooth values given at points, on a lattice as coarse as the smoothing allows."""

    def __init__(self, points: np.ndarray, sigma_mm: float) -> None:
        cells = ((points - points.min(axis=0)) / sigma_mm).astype(int)
        self._shape = tuple(cells.max(axis=0) + 1)
        self._flat = np.ravel_multi_index(tuple(cells.T), self._shape)
        self._used = np.flatnonzero(np.bincount(self._flat))
        self.of_point = np.searchsorted(self._used, self._flat)

    def means(self, values: np.ndarray, weights: np.ndarray, spread: float = 1) -> np.ndarray:
        """For each cell in use, the weighted mean of the (points, n) values within about `spread` cells."""

        def total(amounts: np.ndarray) -> np.ndarray:
            sums = np.bincount(self._flat, amounts, int(np.prod(self._shape))).reshape(self._shape).astype(np.float32)
            return np.asarray(ndimage.gaussian_filter(sums, spread, mode="constant", truncate=2.5).flat[self._used])

        return np.stack([total(column * weights) for column in values.T], -1) / (total(weights) + 1e-12)[:, None]


@dataclass(frozen=True)
class Measures:
    area_mm2: float
    thickness_mm: float
    on_bone: bool  # the area is then the covered bone's; otherwise the mid-surface's


class Plate:
    """A mask, as the faces between its voxels and the rest. `mask` has a margin of background, and lies on `grid`."""

    def __init__(self, mask: np.ndarray, grid: Grid) -> None:
        self.mask, self.grid = mask, grid
        self.volume_mm3 = np.count_nonzero(mask) * grid.voxel_mm3
        # A face's area along its outward normal; these are the rows of the inverse, also on a sheared grid.
        self._face_of_axis = grid.world_to_voxel[:3, :3] * grid.voxel_mm3
        self._changes = [np.diff(mask, axis=axis) for axis in range(3)]
        staircase = np.linalg.norm(self._face_of_axis, axis=1) @ [np.count_nonzero(c) for c in self._changes]
        self._rough_mm = 2.6 * self.volume_mm3 / staircase  # a staircase is 1 to 1.7 times its surface

    @cached_property
    def _faces(self) -> tuple[np.ndarray, np.ndarray]:
        """Each face's place in voxels, and its area vector."""
        places, vectors = [], []
        for axis, change in enumerate(self._changes):
            below = np.unravel_index(np.flatnonzero(change), change.shape)
            places.append(np.stack(below, -1) + np.eye(3)[axis] / 2)
            vectors.append(np.where(self.mask[below], 1, -1)[:, None] * self._face_of_axis[axis])
        return np.concatenate(places), np.concatenate(vectors)

    @cached_property
    def points(self) -> np.ndarray:
        return self.grid.to_world(self._faces[0])

    @cached_property
    def smooth(self) -> np.ndarray:
        """The mask, blurred just enough to hide its steps."""
        sigma_mm = 0.8 * max(self.grid.spacing.max() ** 0.5 * self.grid.spacing.min() ** 0.5, self._rough_mm / 4)
        return np.asarray(
            ndimage.gaussian_filter(self.mask, sigma_mm / self.grid.spacing, output=np.float32, truncate=3)
        )

    @cached_property
    def _surface(self) -> tuple[np.ndarray, np.ndarray]:
        """At each face, the smooth surface's outward direction and the area of it that the face stands for."""
        places, vectors = self._faces
        slopes = [
            np.subtract(*(ndimage.map_coordinates(self.smooth, (places + s * step).T, order=1) for s in (-0.5, 0.5)))
            for step in np.eye(3)
        ]
        outward = np.stack(slopes, -1) @ self.grid.world_to_voxel[:3, :3]
        outward /= np.linalg.norm(outward, axis=1, keepdims=True) + 1e-12
        return outward, np.abs(_dot(outward, vectors))

    @cached_property
    def _cells(self) -> _Cells:
        return _Cells(self.points, max(1.2 * self.grid.spacing.max(), 0.8 * self._rough_mm, 1.5) / 1.5)

    @cached_property
    def _cell_normals(self) -> np.ndarray:
        """The line along which most of the nearby surface faces. Further rounds play down the rim."""
        outward, areas = self._surface
        rows, columns = np.tril_indices(3)
        weights = areas
        for spread in (2.5, 1.5, 1.5):
            means = self._cells.means(outward[:, rows] * outward[:, columns], weights, spread)
            tensors = np.zeros((len(means), 3, 3))
            tensors[:, rows, columns] = means
            normals = np.linalg.eigh(tensors)[1][..., -1]
            weights = areas * _dot(outward, normals[self._cells.of_point]) ** 12
        return np.asarray(normals)

    @cached_property
    def normals(self) -> np.ndarray:
        """At each face, the plate's normal, pointing out of the side that the face is on."""
        normals = self._cell_normals[self._cells.of_point]
        return np.asarray(normals * np.where(_dot(self._surface[0], normals) < 0, -1, 1)[:, None])

    @cached_property
    def _facing(self) -> np.ndarray:
        """1 on the plate's two sides, and 0 on its rim."""
        return _dot(self._surface[0], self.normals)

    @cached_property
    def _flux(self) -> np.ndarray:
        """Each face's share of the area of its side. The rim's would only cancel if its normals were exact."""
        return np.asarray(_dot(self._faces[1], self.normals) * np.interp(self._facing, RIM_FACING, (0, 1)))

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.asarray(self._flux.clip(min=0) * self._facing**2)

    @cached_property
    def _depths(self) -> np.ndarray:
        """The way through the plate from each face, along the normal."""
        step_mm, rays = self.grid.spacing.min() / 2, np.flatnonzero(self._weights)
        steps = (-step_mm * self.grid.world_to_voxel[:3, :3] @ self.normals[rays].T).astype(np.float32)
        # Each ray starts at its own phase of a step, so that whole steps average to the true length.
        at = (self._faces[0][rays].T + 0.5 + steps * (rays * 0.618034 % 1)).astype(np.float32)
        depths, outside = np.zeros(len(self._weights)), np.zeros(len(rays), np.int16)
        while len(rays):
            for _ in range(4):
                inside = self.mask.ravel()[np.ravel_multi_index(tuple(at.astype(np.int32)), self.mask.shape, "clip")]
                depths[rays[inside]] += step_mm
                outside = (outside + 1) * ~inside
                at += steps
            going = outside * step_mm <= self.grid.spacing.max()  # a ray may graze a step on its way
            rays, at, steps, outside = rays[going], at[:, going], steps[:, going], outside[going]
        return depths

    @cached_property
    def mid_area_mm2(self) -> float:
        return max(float(self._flux.sum()) / 2, 1e-9)

    @cached_property
    def _depth_ratio(self) -> float:
        return float(self._depths @ self._weights / (self._weights.sum() + 1e-12) * self.mid_area_mm2 / self.volume_mm3)

    @cached_property
    def thickness_map(self) -> np.ndarray:
        """At each face, in mm. It is scaled to add up to the volume, which voxels give more exactly than any depth."""
        cells = _Cells(self.points, max(MAP_MM, self.grid.spacing.max() / 2))
        depths = cells.means(self._depths[:, None], self._weights)[cells.of_point, 0]
        return np.asarray(depths * 2 * self.volume_mm3 / max(depths @ self._flux, 1e-9))

    def is_plate(self) -> bool:
        if self._rough_mm > 1.5 * THICKEST_MM:  # spares the work on bones
            return False
        thickness = self.volume_mm3 / self.mid_area_mm2
        facing = np.average(self._facing, weights=self._surface[1] + 1e-12)
        aspect = self.mid_area_mm2 / thickness**2
        even = self._depth_ratio < (MOST_DEPTH if aspect > STUBBY_ASPECT else MOST_STUBBY_DEPTH)
        return bool(even and facing > LEAST_FACING and thickness < THICKEST_MM and aspect > LEAST_ASPECT)

    def measures(self, bone: np.ndarray | None = None) -> Measures:
        """`bone` is a mask on the same grid."""
        covered = self._on(bone) if bone is not None and bone.any() else np.zeros(len(self._flux), bool)
        area = float(self._flux[covered].sum())
        if area < LEAST_COVERED * self.mid_area_mm2:
            return Measures(self.mid_area_mm2, self.volume_mm3 / self.mid_area_mm2, on_bone=False)
        return Measures(area, float(self.thickness_map[covered] @ self._flux[covered]) / area, on_bone=True)

    def _on(self, bone: np.ndarray) -> np.ndarray:
        """The faces of the side that is nearer to bone, where bone lies under it."""
        cells, normals = self._cells, self._cell_normals
        inside = ndimage.minimum_filter(bone, 3, mode="nearest")
        tree = KDTree(self.grid.to_world(np.argwhere(bone & ~inside)), balanced_tree=False, compact_nodes=False)
        sides = np.sign(_dot(self.normals, normals[cells.of_point]))
        # Each cell's own faces lie on one side or both; half a thickness inwards is the middle.
        middles = self.points - self.normals * self.thickness_map[:, None] / 2
        local = cells.means(np.column_stack([middles, self.thickness_map]), self._surface[1] + 1e-9, 0)
        gaps = []
        for side in (1, -1):
            ends = local[:, :3] + side * normals * local[:, 3:] / 2
            distance, nearest = tree.query(ends, distance_upper_bound=BONE_REACH_MM + self.grid.spacing.max())
            offset = tree.data[np.minimum(nearest, tree.n - 1)] - ends
            outwards, voxel_mm = side * _dot(offset, normals), self.grid.spacing.max()
            # Bone beside the end does not count, nor does bone on the plate's other side.
            beside = np.linalg.norm(np.cross(offset, normals), axis=1) > 0.75 * voxel_mm + abs(outwards) / 2
            gaps.append(np.where(beside | (outwards < -voxel_mm), np.inf, distance))
        wanted = np.where(gaps[0] < gaps[1], 1, -1) * np.isfinite(np.minimum(*gaps))
        return np.asarray(sides == wanted[cells.of_point])


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ni,ni->n", a, b))


def cut_out(indices: np.ndarray, box: tuple[slice, ...], grid: Grid) -> tuple[np.ndarray, Grid]:
    """A box of an array with room around it for the bone, padded with zeros where the scan ends; and its grid."""
    margin = np.ceil(BONE_REACH_MM / grid.spacing).astype(int) + 2
    low, high = np.array([s.start for s in box]) - margin, np.array([s.stop for s in box]) + margin
    part = indices[tuple(slice(max(a, 0), b) for a, b in zip(low, high, strict=True))]
    part = np.pad(part, np.column_stack([-low, high - grid.shape]).clip(min=0))
    affine = grid.voxel_to_world.copy()
    affine[:3, 3] = grid.to_world(low)
    return part, Grid(part.shape, affine)
