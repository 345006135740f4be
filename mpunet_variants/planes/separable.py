"""Trilinear interpolation along one axis after another, for planes that run along the voxels' axes."""

from math import prod

import numpy as np
from numba import njit

from mpunet_variants.support.kernels import kernel

REACH = np.float32(0.501)  # of a voxel. Planes often fall exactly on its face, where header rounding must not decide
ALIGNED_VOXELS = 2e-5  # a drift below this is lost in a position's 32 bits anyway


def aligned_axes(plane_to_voxel: np.ndarray, shape: tuple[int, int, int]) -> list[int] | None:
    """For each voxel axis, which of plane, row and column moves along it; None if the planes are oblique."""
    steps = np.abs(plane_to_voxel[:, :3])
    axes = steps.argmax(axis=1)
    steps[range(3), axes] = 0
    return axes.tolist() if len(set(axes)) == 3 and (steps @ shape).max() < ALIGNED_VOXELS else None


def resampled(
    voxels: np.ndarray, outside: np.ndarray, plane_to_voxel: np.ndarray, shape: tuple[int, int, int], axes: list[int]
) -> np.ndarray:
    """From (x, y, z, channels) to (channels, planes, rows, columns), with each channel's `outside` beyond the scan."""
    tables = [
        _positions(plane_to_voxel[axis, 3], plane_to_voxel[axis, along], shape[along], voxels.shape[axis])
        for axis, along in enumerate(axes)
    ]
    box = tuple(slice(first, stop) for _, _, first, stop in tables)
    values = np.ascontiguousarray(voxels[box].transpose(3, 0, 1, 2), np.float32)
    for axis in (2, 1, 0):  # in the general sampler's order, so that both round alike
        before, after = values.shape[: axis + 1], values.shape[axis + 2 :]
        lines = values.reshape(-1, values.shape[axis + 1], prod(after))
        values = _interpolated(lines, tables[axis][0], box[axis].start).reshape(*before, -1, *after)
    for axis, (_, beyond, _, _) in enumerate(tables):
        if len(beyond):
            values.swapaxes(axis + 1, 1)[:, beyond] = outside[:, None, None, None]
    return np.ascontiguousarray(values.transpose(0, *(axes.index(along) + 1 for along in range(3))))


@kernel
def _positions(start: float, step: float, count: int, side: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Along one axis: the positions, held within the scan; which lay beyond it; and the range of voxels they need."""
    at, last = (start + step * np.arange(count)).astype(np.float32), np.float32(side - 1)
    held = np.minimum(np.maximum(at, np.float32(0)), last)
    return held, np.flatnonzero((at < -REACH) | (at > last + REACH)), int(held.min()), int(held.max()) + 2


@njit(inline="always")
def blend(low: np.float32, high: np.float32, fraction: np.float32) -> np.float32:
    return np.float32(low) + fraction * (np.float32(high) - np.float32(low))


@kernel
def _interpolated(lines: np.ndarray, positions: np.ndarray, first: int) -> np.ndarray:
    """Along the middle axis, whose first entry lies at position `first`."""
    count, length, inner = lines.shape
    out = np.empty((count, len(positions), inner), np.float32)
    fractions = positions - np.floor(positions)
    lows = (np.floor(positions) - first).astype(np.uint32)
    highs = np.minimum(lows + 1, length - 1).astype(np.uint32)
    for line in range(count):
        if inner == 1:
            for n in range(len(positions)):
                out[line, n, 0] = blend(lines[line, lows[n], 0], lines[line, highs[n], 0], fractions[n])
            continue
        for n in range(len(positions)):
            low, high, fraction = lows[n], highs[n], fractions[n]
            for k in range(inner):
                out[line, n, k] = blend(lines[line, low, k], lines[line, high, k], fraction)
    return out
