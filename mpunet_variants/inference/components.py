"""The connected components of all classes at once, held as runs of voxels along the last axis."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpunet_variants.support.kernels import exact_kernel
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED


@dataclass(frozen=True, eq=False)
class Components:
    """Voxels of one class that share a face, an edge or a corner are connected."""

    grid: Grid
    runs: np.ndarray  # (n, 4), in C order: x, y, the first z and the last z
    owners: np.ndarray  # the component of each run
    classes: np.ndarray  # the class index of each component

    @classmethod
    def of(cls, indices: np.ndarray, grid: Grid) -> "Components":
        flat, (_, ny, nz) = indices.reshape(-1), indices.shape
        changes = np.empty(flat.size, bool)
        np.not_equal(flat[1:], flat[:-1], out=changes[1:])
        changes[::nz] = True
        starts = np.flatnonzero(changes)
        lengths, classes = np.diff(starts, append=flat.size), flat[starts]
        labelled = (classes != 0) & (classes != IGNORED)
        lines, first = np.divmod(starts[labelled], nz)
        runs = np.stack([*np.divmod(lines, ny), first, first + lengths[labelled] - 1], axis=1)
        line_starts = np.append(0, np.bincount(lines, minlength=flat.size // nz).cumsum())
        roots = _roots(runs, classes[labelled], line_starts, ny)
        is_root = roots == np.arange(len(roots))
        return cls(grid, runs, (is_root.cumsum() - 1)[roots], classes[labelled][is_root])

    @cached_property
    def voxels(self) -> np.ndarray:
        return np.bincount(self.owners, self.runs[:, 3] - self.runs[:, 2] + 1, len(self.classes)).astype(int)

    @cached_property
    def mm3(self) -> np.ndarray:
        return self.voxels * self.grid.voxel_mm3

    def largest_first(self, index: int) -> list[int]:
        """The components of a class."""
        members = np.flatnonzero(self.classes == index)
        return list(members[np.argsort(-self.voxels[members], kind="stable")])

    def runs_of(self, members: list[int]) -> np.ndarray:
        order, bounds = self._by_owner
        rows = [order[bounds[member] : bounds[member + 1]] for member in members]
        return np.asarray(self.runs[np.concatenate([order[:0], *rows])])

    @cached_property
    def _by_owner(self) -> tuple[np.ndarray, np.ndarray]:
        return np.argsort(self.owners, kind="stable"), np.append(0, np.bincount(self.owners).cumsum())

    def extent_mm(self, members: list[int]) -> float:
        """The diagonal of the box around them."""
        runs = self.runs_of(members)
        sides = runs[:, [0, 1, 3]].max(axis=0) - runs[:, :3].min(axis=0) + 1
        return float(np.linalg.norm(sides * self.grid.spacing))

    def centre_mm(self, members: list[int]) -> np.ndarray:
        x, y, first, last = self.runs_of(members).T
        return self.grid.to_world(np.average([x, y, (first + last) / 2], axis=1, weights=last - first + 1))

    def distance_mm(self, member: int, runs: np.ndarray, within_mm: float = 0) -> float:
        """Between the nearest voxel centres. With `within_mm`, only the side of that limit is right, which is quick."""
        axes = self.grid.voxel_to_world[:3, :3]
        return float(_distance(self.runs_of([member]), runs, axes.T @ axes, self._layer_mm, float(within_mm)))

    def is_near(self, member: int, runs: np.ndarray, within_mm: float) -> bool:
        return self.distance_mm(member, runs, within_mm) <= within_mm

    def borders_mm2(self, members: list[int], indices: np.ndarray) -> np.ndarray:
        """The area over which they face each of the 256 values in `indices`; 0 for their own."""
        return np.asarray(_borders(self.runs_of(members), indices, self.grid.voxel_mm3 / self._layer_mm))

    def paint(self, members: list[int], indices: np.ndarray, index: int) -> None:
        x, y, first, last = self.runs_of(members).T
        lengths = last - first + 1
        z = np.arange(lengths.sum()) + np.repeat(first + lengths - lengths.cumsum(), lengths)
        indices[np.repeat(x, lengths), np.repeat(y, lengths), z] = index

    @cached_property
    def _layer_mm(self) -> np.ndarray:
        """The distance between layers of voxels along each axis: the spacing, unless the grid is sheared."""
        return np.asarray(1 / np.linalg.norm(self.grid.world_to_voxel[:3, :3], axis=1))


@exact_kernel
def _roots(runs: np.ndarray, classes: np.ndarray, line_starts: np.ndarray, ny: int) -> np.ndarray:
    """The first run of each run's component, by union-find."""
    parents = np.arange(len(runs))
    for run in range(len(runs)):
        for dx, dy in ((0, -1), (-1, -1), (-1, 0), (-1, 1)):
            x, y = runs[run, 0] + dx, runs[run, 1] + dy
            if x < 0 or not 0 <= y < ny:
                continue
            for other in range(line_starts[x * ny + y], line_starts[x * ny + y + 1]):
                touching = runs[other, 2] <= runs[run, 3] + 1 and runs[run, 2] <= runs[other, 3] + 1
                if touching and classes[other] == classes[run]:
                    a, b = run, other
                    while parents[a] != parents[b]:
                        if parents[a] < parents[b]:
                            a, b = b, a
                        above = parents[a]
                        parents[a] = parents[b]
                        a = above if above != a else b
    for run in range(len(runs)):
        parents[run] = parents[parents[run]]
    return parents


@exact_kernel
def _distance(own: np.ndarray, others: np.ndarray, gram: np.ndarray, layer_mm: np.ndarray, within_mm: float) -> float:
    """`own` is sorted by x. `gram` holds the dot products of the voxel's axes."""
    low_y, high_y, low_z, high_z = own[0, 1], own[0, 1], own[0, 2], own[0, 3]
    for run in range(len(own)):
        low_y, high_y = min(low_y, own[run, 1]), max(high_y, own[run, 1])
        low_z, high_z = min(low_z, own[run, 2]), max(high_z, own[run, 3])
    best = 1.001 * within_mm if within_mm else np.inf
    for other in range(len(others)):
        x, y, first, last = others[other, 0], others[other, 1], others[other, 2], others[other, 3]
        if (
            max(own[0, 0] - x, x - own[-1, 0]) * layer_mm[0] >= best
            or max(low_y - y, y - high_y) * layer_mm[1] >= best
            or max(low_z - last, first - high_z) * layer_mm[2] >= best
        ):
            continue
        for run in range(len(own)):
            dx, dy = own[run, 0] - x, own[run, 1] - y
            if dx * layer_mm[0] >= best:
                break
            if -dx * layer_mm[0] >= best or abs(dy) * layer_mm[1] >= best:
                continue
            slant = gram[0, 2] * dx + gram[1, 2] * dy
            dz = min(max(round(-slant / gram[2, 2]), own[run, 2] - last), own[run, 3] - first)
            across = gram[0, 0] * dx * dx + 2 * gram[0, 1] * dx * dy + gram[1, 1] * dy * dy
            best = min(best, (across + 2 * slant * dz + gram[2, 2] * dz * dz) ** 0.5)
        if best <= within_mm:
            break
    return best


@exact_kernel
def _borders(runs: np.ndarray, indices: np.ndarray, face_mm2: np.ndarray) -> np.ndarray:
    areas = np.zeros(256)
    nx, ny, nz = indices.shape
    for run in range(len(runs)):
        x, y, first, last = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        own = indices[x, y, first]
        for z in (first - 1, last + 1):
            if 0 <= z < nz and indices[x, y, z] != own:
                areas[indices[x, y, z]] += face_mm2[2]
        for i, j in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)):
            if 0 <= i < nx and 0 <= j < ny:
                for z in range(first, last + 1):
                    if indices[i, j, z] != own:
                        areas[indices[i, j, z]] += face_mm2[int(i == x)]
    return areas
