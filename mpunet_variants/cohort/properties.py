"""What is measured of a case when it is read: facts for planning, and points for sampling."""

import hashlib
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED, Image, LabelMap

POINTS_PER_CLASS = 2000
APART_VOXELS = 4


class CaseProperties(BaseModel):
    """What planning and checking need of a case. Lists follow `values`, without the background."""

    version: Literal[6] = 6  # raise it when an entry's meaning changes, and old ones are made again
    key: str
    digest: str  # of the image's voxels, whatever their format and axis order
    shape: tuple[int, ...]
    voxel_to_world: list[list[float]]
    scaling: list[list[float]]
    oriented: bool
    non_finite: int
    values: list[int]
    counts: list[int]
    outline: int  # in a picture, the pixel edges between different labels
    widths_mm: list[float]  # in a volume's finest planes; a band's own, and half a disc's
    fingerprint: list[float]
    intensities: list[tuple[float, float, float]]  # the first channel's percentiles 0.5, 50 and 99.5
    lateral_mm: list[tuple[float, float]]  # mean and standard deviation of the offset to the right of the centre
    in_padding: dict[int, int] = {}  # voxels of each label that were cropped with the image's padding
    names: dict[int, str] = {}  # of the labels, where the files give them

    @property
    def source_key(self) -> str:
        """The key of the entry that this one was derived from, or its own."""
        return self.key.partition("-")[0]

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, np.array(self.voxel_to_world))


@dataclass(frozen=True, eq=False)
class CachedCase:
    image: Image
    labels: LabelMap
    points: np.ndarray  # (label values without the background, POINTS_PER_CLASS, 3) voxel indices

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"image": self.image.voxels, "labels": self.labels.indices, "points": self.points}


def describe_case(key: str, image: Image, labels: LabelMap, *, oriented: bool) -> tuple[CaseProperties, CachedCase]:
    flat = labels.indices.reshape(-1)
    where = np.flatnonzero(flat != 0)
    where = where[flat[where] != IGNORED]
    counts = np.bincount(flat[where], minlength=len(labels.values))[1:]
    voxels = np.stack(np.unravel_index(where[np.argsort(flat[where], kind="stable")], image.grid.shape), axis=-1)
    points = _sampling_points(voxels, counts)
    lateral = (points - (np.array(image.grid.shape) - 1) / 2) @ image.grid.voxel_to_world[image.grid.across, :3]
    digest = hashlib.sha256(str(image.grid.shape).encode())
    for plane in image.voxels:
        digest.update(plane.astype(np.float32).data)
    properties = CaseProperties(
        key=key,
        digest=digest.hexdigest()[:32],
        shape=image.grid.shape,
        voxel_to_world=image.grid.voxel_to_world.tolist(),
        scaling=image.scaling.tolist(),
        oriented=oriented,
        non_finite=image.non_finite,
        values=labels.values[1:].tolist(),
        counts=counts.tolist(),
        outline=_outline(labels) if image.grid.is_picture else 0,
        widths_mm=_widths_mm(image.grid, labels, points),
        fingerprint=image.fingerprint(),
        intensities=[np.percentile(image.voxels[*row.T, 0], [0.5, 50, 99.5]).tolist() for row in points],
        lateral_mm=[(float(row.mean()), float(row.std())) for row in lateral],
    )
    return properties, CachedCase(image, labels, points)


def _outline(labels: LabelMap) -> int:
    indices = np.where(labels.indices == IGNORED, 0, labels.indices)
    return sum(int(np.count_nonzero(np.diff(indices, axis=axis))) for axis in range(3))


def _widths_mm(grid: Grid, labels: LabelMap, points: np.ndarray) -> list[float]:
    """Twice the area over the outline, from how many of a class's points have a neighbour of another."""
    in_plane, own = (
        np.argsort(grid.spacing * np.where(np.array(grid.shape) > 1, 1, np.inf))[:2],
        labels.indices[*points.T],
    )
    outline = np.zeros(len(points))  # for each mm² of area
    for axis, step in product(in_plane, (-1, 1)):
        beside = (points + step * np.eye(3, dtype=int)[axis]).clip(0, np.array(grid.shape) - 1)
        outline += np.mean(labels.indices[*beside.T] != own, axis=0) / grid.spacing[axis]
    # Pixel edges overstate a length by 4 / pi.
    return list((8 / np.pi / np.maximum(outline, 1e-3)).round(2).tolist())


def _sampling_points(voxels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Draw from each class's run of `voxels`. Small pieces that lie apart get more than their size would earn."""
    cells = tuple((voxels // APART_VOXELS).T)
    occupied = np.zeros(voxels.max(axis=0, initial=0) // APART_VOXELS + 1, bool)
    occupied[cells] = True
    pieces, rng = ndimage.label(occupied, np.ones((3, 3, 3)))[0][cells], np.random.default_rng(0)
    points = np.empty((len(counts), POINTS_PER_CLASS, 3), np.int32)
    for row, run in zip(points, np.split(np.arange(len(voxels)), np.cumsum(counts)), strict=False):
        weights = np.bincount(pieces[run])[pieces[run]] ** -0.5
        row[:] = voxels[rng.choice(run, POINTS_PER_CLASS, p=weights / weights.sum())]
    return points
