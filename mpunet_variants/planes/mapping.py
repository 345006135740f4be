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
    size, (_, height, width, classes) = block[0] * block[1] * block[2], probabilities.shape
    source, target = probabilities.reshape(-1), rows.reshape(-1)
    strides = np.array([height * width, width, 1]) * classes
    within = np.empty((3, size))  # from a block's first voxel to each other, in planes, rows and columns
    for voxel in range(size):
        x, y, z = voxel // (block[1] * block[2]), voxel // block[2] % block[1], voxel % block[2]
        for axis in range(3):
            within[axis, voxel] = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z
    # Unsigned offsets spare numba's checks for negative indices.
    first, at, weights = np.empty(3), np.empty((3, 2, size), np.uint32), np.empty((3, 2, size), np.float32)
    for n in range(len(blocks)):
        x, y, z = blocks[n, 0] * block[0], blocks[n, 1] * block[1], blocks[n, 2] * block[2]
        touches = True
        for axis in range(3):
            first[axis] = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3]
            touches &= own[0, axis] - 1 - reach[1, axis] < first[axis] < own[1, axis] - reach[0, axis]
        if not touches:
            continue
        for axis in range(3):
            _neighbours(first, within, own, axis, strides[axis], linear, at, weights)
        for voxel in range(size):
            row = np.uint64((n * size + voxel) * classes)
            for i in range(2):
                for j in range(2):
                    weight = weights[0, i, voxel] * weights[1, j, voxel]
                    if weight:
                        line = at[0, i, voxel] + at[1, j, voxel]
                        left, right = line + at[2, 0, voxel], line + at[2, 1, voxel]
                        of_left, of_right = weight * weights[2, 0, voxel], weight * weights[2, 1, voxel]
                        for c in range(np.uint64(classes)):
                            target[row + c] += of_left * source[left + c] + of_right * source[right + c]


@njit(inline="always")
def _neighbours(
    first: np.ndarray,
    within: np.ndarray,
    own: np.ndarray,
    axis: int,
    stride: int,
    linear: bool,
    at: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Along one axis, the points below and above each voxel of a block. Only the box's own have weight."""
    start, last, origin = np.float32(own[0, axis]), np.float32(own[1, axis] - 1), first[axis]
    for voxel in range(within.shape[1]):
        position = origin + within[axis, voxel]
        nearest = np.floor(position + 0.5 + SLACK)
        position = position if linear & (abs(position - nearest) > SLACK) else nearest
        low, fraction = np.float32(np.floor(position)), np.float32(position - np.floor(position))
        high = low + np.float32(1)
        own_low, own_high = min(max(low, start), last), min(max(high, start), last)
        weights[axis, 0, voxel] = np.float32(1) - fraction if own_low == low else np.float32(0)
        weights[axis, 1, voxel] = fraction if own_high == high else np.float32(0)
        at[axis, 0, voxel] = np.uint32(np.int32(own_low)) * np.uint32(stride)
        at[axis, 1, voxel] = np.uint32(np.int32(own_high)) * np.uint32(stride)
