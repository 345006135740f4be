"""Map planes of probabilities back to voxels."""

import numpy as np
from numba import njit

from mpunet_variants.planes.stacks import SLACK, Box, Stack
from mpunet_variants.support.kernels import kernel


def map_back(stack: Stack, box: Box, probabilities: np.ndarray, rows: np.ndarray, *, linear: bool) -> None:
    """Add a box's share of the interpolated (planes, rows, columns, classes) to the region's `rows`.

    Each pixel is one box's own, so the shares of all boxes sum to a full interpolation.
    """
    matrix = stack.voxel_to_plane.copy()
    matrix[:, 3] -= box.start
    own = np.array([box.own_start, box.own_stop]) - box.start
    region = stack.region
    _map_back(region.blocks, np.array(region.block), matrix, stack.reach, own, probabilities, linear, rows)


@njit(inline="always")
def _coordinate(matrix: np.ndarray, axis: int, x: int, y: int, z: int) -> float:
    return float(matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3])


@njit(inline="always")
def _support(position: float, start: int, stop: int, linear: bool) -> tuple[int, int, float]:
    """The own points that a position lies between, as a range, and the position to weigh them by."""
    nearest = np.floor(position + 0.5 + SLACK)
    if not linear or abs(position - nearest) <= SLACK:
        position = nearest
    return max(int(np.floor(position)), start), min(int(np.ceil(position)) + 1, stop), position


@kernel
def _map_back(
    blocks: np.ndarray,
    block: np.ndarray,
    matrix: np.ndarray,
    reach: np.ndarray,
    own: np.ndarray,
    probabilities: np.ndarray,
    linear: bool,
    rows: np.ndarray,
) -> None:
    for n in range(len(blocks)):
        x0, y0, z0 = blocks[n, 0] * block[0], blocks[n, 1] * block[1], blocks[n, 2] * block[2]
        touches = True
        for axis in range(3):
            at = _coordinate(matrix, axis, x0, y0, z0)
            if at + reach[1, axis] <= own[0, axis] - 1 or at + reach[0, axis] >= own[1, axis]:
                touches = False
                break
        if not touches:
            continue
        row = n * block[0] * block[1] * block[2]
        for x in range(x0, x0 + block[0]):
            for y in range(y0, y0 + block[1]):
                for z in range(z0, z0 + block[2]):
                    p0, p1, p = _support(_coordinate(matrix, 0, x, y, z), own[0, 0], own[1, 0], linear)
                    u0, u1, u = _support(_coordinate(matrix, 1, x, y, z), own[0, 1], own[1, 1], linear)
                    v0, v1, v = _support(_coordinate(matrix, 2, x, y, z), own[0, 2], own[1, 2], linear)
                    for i in range(p0, p1):
                        for j in range(u0, u1):
                            for k in range(v0, v1):
                                weight = np.float32((1 - abs(p - i)) * (1 - abs(u - j)) * (1 - abs(v - k)))
                                for c in range(rows.shape[1]):
                                    rows[row, c] += weight * probabilities[np.uint64(i), np.uint64(j), np.uint64(k), c]
                    row += 1
