"""Distances between two surfaces, weighted by area, as DeepMind's surface-distance defines them.

The areas are those of marching cubes. Searching a tree of surface points replaces its distance transforms.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import KDTree
from skimage.measure import find_contours, marching_cubes

# A distance of exactly the tolerance counts as within it, however the header was rounded.
ROUNDING = 1e-6
SLAB_VOXELS = 2**22  # coded at once: whole masks of a large scan would take gigabytes


@dataclass(frozen=True)
class Distances:
    """For each direction, every surface element's distance to the other surface in mm, and its area."""

    distances: tuple[np.ndarray, ...]
    areas: tuple[np.ndarray, ...]

    def hd95(self) -> float:
        return max(
            float(np.quantile(distances, 0.95, weights=areas, method="inverted_cdf"))
            for distances, areas in zip(self.distances, self.areas, strict=True)
        )

    def assd(self) -> float:
        return float(np.average(np.concatenate(self.distances), weights=np.concatenate(self.areas)))

    def surface_dice(self, tolerance_mm: float) -> float:
        within = np.concatenate(self.distances) <= tolerance_mm * (1 + ROUNDING)
        return float(np.average(within, weights=np.concatenate(self.areas)))


def surface_distances(a: np.ndarray, b: np.ndarray, steps_mm: np.ndarray) -> Distances:
    """Compare two masks that are not empty, in 2D or 3D. `steps_mm` has each axis's world step as a column."""
    area_of_code = element_areas(np.linalg.norm(steps_mm, axis=0))
    cells, codes = zip(_surface(a), _surface(b), strict=True)
    points = [np.stack(np.unravel_index(cell, np.add(a.shape, 1)), axis=-1) @ steps_mm.T for cell in cells]
    distances = []
    for own, other in ((0, 1), (1, 0)):
        nearest = cells[other].take(np.searchsorted(cells[other], cells[own]), mode="clip")
        apart = nearest != cells[own]  # most elements of a good prediction coincide
        found = np.zeros(len(apart))
        tree = KDTree(points[other], balanced_tree=False, compact_nodes=False)
        found[apart] = tree.query(points[own][apart])[0]
        distances.append(found)
    return Distances(tuple(distances), tuple(area_of_code[code] for code in codes))


def _surface(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat index, in rising order, and the code of each corner between voxels that the surface passes."""
    step = max(1, SLAB_VOXELS // mask[0].size)
    cells, codes = [], []
    for start in range(0, len(mask) + 1, step):
        before = min(start, 1)  # a corner touches the plane before it too
        slab = _corner_codes(mask[start - before : start + step])[before : before + step]
        found = np.flatnonzero((slab != 0) & (slab != 2**2**mask.ndim - 1))
        cells.append(found + start * slab[0].size)
        codes.append(slab.reshape(-1)[found])
    return np.concatenate(cells), np.concatenate(codes)


def _corner_codes(mask: np.ndarray) -> np.ndarray:
    """For each corner between voxels, one bit for each voxel around it; the first voxel has the highest."""
    codes: np.ndarray = np.pad(mask, 1).view(np.uint8)
    for axis in reversed(range(mask.ndim)):
        before = (slice(None),) * axis
        codes = codes[(*before, slice(-1))] << (1 << (mask.ndim - 1 - axis)) | codes[(*before, slice(1, None))]
    return np.ascontiguousarray(codes)


def element_areas(spacing_mm: np.ndarray) -> np.ndarray:
    """The surface's area in mm² around a corner with each of the 256 codes; in 2D, its length in mm for each of 16."""
    codes, normals = _unit_facets(len(spacing_mm))
    face_areas = spacing_mm.prod() / spacing_mm
    return np.bincount(codes, np.linalg.norm(normals * face_areas, axis=1), minlength=2**2 ** len(spacing_mm))


@cache
def _unit_facets(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """For unit voxels, every facet's code (n,) and its normal (n, dimensions), which is as long as its area."""
    voxels = 2**dimensions
    codes, normals = [], []
    for code in range(1, 2**voxels - 1):
        inside = np.unpackbits(np.uint8(code))[-voxels:].reshape((2,) * dimensions)
        # The surface wraps the fewer voxels, so a mask and its complement have the same one.
        wrapped = 1 - inside if inside.sum() > voxels / 2 else inside
        if dimensions == 2:
            found = [(end - start)[::-1] for start, end in find_contours(wrapped, 0.5)]
        else:
            vertices, faces, *_ = marching_cubes(wrapped, 0.5, method="lorensen")
            first, second, third = vertices[faces.T].astype(float)
            found = list(np.cross(second - first, third - first) / 2)
        codes += [code] * len(found)
        normals += found
    return np.array(codes), np.array(normals)
