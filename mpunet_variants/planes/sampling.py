"""Cut stacks of planes from stored voxels, with one interpolation."""

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import as_strided

from mpunet_variants.settings.schema import Planes
from mpunet_variants.support.kernels import exact_kernel, kernel
from mpunet_variants.volumes.volume import Image

NO_DISPLACEMENT = np.zeros((2, 0, 0), np.float32)


def sample_image(
    image: Image,
    plane_to_voxel: np.ndarray,
    shape: tuple[int, int, int],
    displacement: np.ndarray = NO_DISPLACEMENT,
    *,
    compress_above: float | None = None,
) -> np.ndarray:
    """Return scaled intensities, (planes, channels, rows, columns), interpolated trilinearly.

    `plane_to_voxel` is (3, 4). `displacement`, (2, rows, columns) in pixels, is added to every plane's
    row and column. A voxel reaches half a step beyond its centre; farther out lies the background.
    """
    out = np.empty((shape[0], image.channels, *shape[1:]), np.float32)
    _sample_image(image.voxels, plane_to_voxel, displacement, image.scaling, np.float32(compress_above or 3e38), out)
    return out


def sample_input(
    image: Image,
    priors: Image | None,
    planes: Planes,
    plane_to_voxel: np.ndarray,
    shape: tuple[int, int, int],
    displacement: np.ndarray = NO_DISPLACEMENT,
) -> np.ndarray:
    """Return what the network sees of each plane, (planes, channels, rows, columns).

    The channels are those of the neighbouring planes in order, then those of `priors`, which has its own grid.
    """
    count, rows, columns = shape
    wider = plane_to_voxel.copy()
    wider[:, 3] -= planes.context * wider[:, 0]
    slab_shape = count + 2 * planes.context, rows, columns
    slab = sample_image(image, wider, slab_shape, displacement, compress_above=planes.compress_above)
    # Each plane's channels run on into those of the following planes.
    parts = [as_strided(slab, (count, (2 * planes.context + 1) * image.channels, rows, columns), slab.strides)]
    if priors:
        to_priors = priors.grid.world_to_voxel[:3] @ image.grid.voxel_to_world
        to_priors = to_priors[:, :3] @ plane_to_voxel + to_priors * [0, 0, 0, 1]
        parts.append(sample_image(priors, to_priors, shape, displacement))
    return np.concatenate(parts, axis=1)


def sample_classes(
    indices: np.ndarray,
    lookup: np.ndarray,
    plane_to_voxel: np.ndarray,
    shape: tuple[int, int, int],
    displacement: np.ndarray = NO_DISPLACEMENT,
    *,
    linear: bool = True,
) -> np.ndarray:
    """Return plane 0's share of each class of `lookup[indices]`, in `shape`: (rows, columns, classes).

    Ignored voxels add to no class, so a pixel's shares sum to its weight. Outside is class 0.
    """
    out = np.zeros(shape, np.float32)
    _sample_classes(indices, lookup, plane_to_voxel, displacement, linear, out)
    return out


@kernel
def _locate(
    matrix: np.ndarray,
    shift: np.ndarray,
    plane: int,
    row: int,
    shape: tuple[int, int, int],
    offsets: np.ndarray,
    fractions: np.ndarray,
    inside: np.ndarray,
) -> None:
    """Find a row's pixels among the voxels, in loops simple enough to vectorise.

    For each axis, `offsets` gets the flat offsets of the voxels below and above, and `fractions` the way between them.
    """
    columns, stride = len(inside), 1
    inside[:] = True
    for axis in range(2, -1, -1):
        start = matrix[axis, 0] * plane + matrix[axis, 1] * row + matrix[axis, 3]
        down, across, last = matrix[axis, 1], matrix[axis, 2], shape[axis] - 1
        lows, highs, between = offsets[axis, 0], offsets[axis, 1], fractions[axis]
        for column in range(columns):
            between[column] = start + across * np.int32(column)
        if shift.size:
            for column in range(columns):
                between[column] += down * shift[0, row, column] + across * shift[1, row, column]
        for column in range(columns):
            # Planes often fall exactly on a voxel's face; the slack keeps header rounding from deciding.
            inside[column] &= abs(between[column] - last / 2) <= last / 2 + 0.501
        for column in range(columns):
            position = min(max(between[column], np.float32(0)), np.float32(last))
            low = np.int32(position)
            lows[column], highs[column] = low * stride, (low + (low < last)) * stride
            between[column] = position - np.float32(low)
        stride *= shape[axis]


@njit(inline="always")
def _blend(low: np.float32, high: np.float32, fraction: np.float32) -> np.float32:
    return np.float32(low) + fraction * (np.float32(high) - np.float32(low))


@kernel
def _sample_image(
    voxels: np.ndarray, matrix: np.ndarray, shift: np.ndarray, scaling: np.ndarray, bend: np.float32, out: np.ndarray
) -> None:
    flat, columns = voxels.reshape(-1, voxels.shape[3]), out.shape[3]
    # Unsigned offsets spare numba's checks for negative indices.
    at, fractions = np.empty((3, 2, columns), np.uint32), np.empty((3, columns), np.float32)
    inside = np.empty(columns, np.bool_)
    for row in range(out.shape[2]):
        for plane in range(out.shape[0]):  # within a row, neighbouring planes share cache lines
            _locate(matrix, shift, plane, row, voxels.shape[:3], at, fractions, inside)
            for c in range(flat.shape[1]):
                outside, centre, gain = scaling[c, 0], scaling[c, 1], np.float32(1) / scaling[c, 2]
                for n in range(columns):
                    value = outside
                    if inside[n]:
                        x0, x1, y0, y1 = at[0, 0, n], at[0, 1, n], at[1, 0, n], at[1, 1, n]
                        z0, z1, fy, fz = at[2, 0, n], at[2, 1, n], fractions[1, n], fractions[2, n]
                        low = _blend(flat[x0 + y0 + z0, c], flat[x0 + y0 + z1, c], fz)
                        near = _blend(low, _blend(flat[x0 + y1 + z0, c], flat[x0 + y1 + z1, c], fz), fy)
                        low = _blend(flat[x1 + y0 + z0, c], flat[x1 + y0 + z1, c], fz)
                        far = _blend(low, _blend(flat[x1 + y1 + z0, c], flat[x1 + y1 + z1, c], fz), fy)
                        value = _blend(near, far, fractions[0, n])
                    value = (value - centre) * gain
                    if abs(value) > bend:
                        value = np.sign(value) * bend * (np.float32(1) + np.log(abs(value) / bend))
                    out[plane, c, row, n] = value


@exact_kernel
def _sample_classes(
    indices: np.ndarray, lookup: np.ndarray, matrix: np.ndarray, shift: np.ndarray, linear: bool, out: np.ndarray
) -> None:
    flat, columns = indices.reshape(-1), out.shape[1]
    at, fractions = np.empty((3, 2, columns), np.uint32), np.empty((3, columns), np.float32)
    inside, one = np.empty(columns, np.bool_), np.float32(1)
    for row in range(out.shape[0]):
        _locate(matrix, shift, 0, row, indices.shape, at, fractions, inside)
        for n in range(columns):
            fx, fy, fz = fractions[0, n], fractions[1, n], fractions[2, n]
            if not inside[n]:
                out[row, n, 0] = 1
            elif linear:
                for corner in range(8):
                    i, j, k = corner >> 2, corner >> 1 & 1, corner & 1
                    index = lookup[flat[at[0, i, n] + at[1, j, n] + at[2, k, n]]]
                    if index < out.shape[2]:
                        out[row, n, index] += (
                            (fx if i else one - fx) * (fy if j else one - fy) * (fz if k else one - fz)
                        )
            else:
                index = lookup[flat[at[0, int(fx >= 0.5), n] + at[1, int(fy >= 0.5), n] + at[2, int(fz >= 0.5), n]]]
                if index < out.shape[2]:
                    out[row, n, index] = 1
