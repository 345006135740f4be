"""Distances between two surfaces, weighted by area, as DeepMind's surface-distance defines them.

Its table of areas is used as it is. Searching a tree of surface points replaces its distance transforms.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from surface_distance import lookup_tables

# A distance of exactly the tolerance counts as within it, however the header was rounded.
ROUNDING = 1e-6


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
    area_of_code = _areas(tuple(np.linalg.norm(steps_mm, axis=0).tolist()))
    codes = [_corner_codes(mask) for mask in (a, b)]
    borders = [(code != 0) & (code != len(area_of_code) - 1) for code in codes]
    cells = [np.flatnonzero(border) for border in borders]
    points = [np.stack(np.unravel_index(cell, codes[0].shape), axis=-1) @ steps_mm.T for cell in cells]
    distances = []
    for own, other in ((0, 1), (1, 0)):
        apart = ~borders[other].reshape(-1)[cells[own]]  # most elements of a good prediction coincide
        found = np.zeros(len(apart))
        tree = KDTree(points[other], balanced_tree=False, compact_nodes=False)
        found[apart] = tree.query(points[own][apart])[0]
        distances.append(found)
    areas = (area_of_code[code.reshape(-1)[cell]] for code, cell in zip(codes, cells, strict=True))
    return Distances(tuple(distances), tuple(areas))


def _corner_codes(mask: np.ndarray) -> np.ndarray:
    """For each corner between voxels, one bit for each voxel around it; the first voxel has the highest."""
    codes: np.ndarray = np.pad(mask, 1).view(np.uint8)
    for axis in reversed(range(mask.ndim)):
        before = (slice(None),) * axis
        codes = codes[(*before, slice(-1))] << (1 << (mask.ndim - 1 - axis)) | codes[(*before, slice(1, None))]
    return np.ascontiguousarray(codes)


@lru_cache(8)
def _areas(spacing_mm: tuple[float, ...]) -> Any:
    if len(spacing_mm) == 2:
        return lookup_tables.create_table_neighbour_code_to_contour_length(spacing_mm)
    return lookup_tables.create_table_neighbour_code_to_surface_area(spacing_mm)
