"""Cut stacks of planes from stored voxels, with one interpolation."""

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import as_strided

from mpunet_variants.settings.schema import Planes
from mpunet_variants.support.kernels import exact_kernel, kernel
from mpunet_variants.volumes.volume import Image

NO_DISPLACEMENT = np.zeros((2, 0, 0), np.float32)
PIXELS_AT_ONCE = 512  # long enough to vectorise, and short enough to stay in the first cache
REACH = np.float32(0.501)  # of a voxel. Planes often fall exactly on its face, where header rounding must not decide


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
    planes: int,
    lines: range,
    columns: int,
    shape: tuple[int, int, int],
    offsets: np.ndarray,
    fractions: np.ndarray,
    inside: np.ndarray,
) -> bool:
    """Find some lines' pixels among the voxels, in loops simple enough to vectorise; say whether any lies between two.

    Lines run through every plane's first row, then every plane's second: neighbouring planes share cache lines.
    For each axis, `offsets` gets the flat offsets of the voxels below and above, and `fractions` the way between them.
    """
    count, stride, total = len(lines) * columns, 1, np.float32(0)
    inside[:] = True
    for axis in range(2, -1, -1):
        down, across, last = matrix[axis, 1], matrix[axis, 2], np.float32(shape[axis] - 1)
        lows, highs, between = offsets[axis, 0], offsets[axis, 1], fractions[axis]
        for line in lines:
            row, plane = divmod(line, planes)
            start = matrix[axis, 0] * plane + down * row + matrix[axis, 3]
            first = np.uint64((line - lines.start) * columns)
            for column in range(columns):
                between[first + np.uint64(column)] = start + across * np.int32(column)
            if shift.size:
                for column in range(columns):
                    between[first + np.uint64(column)] += down * shift[0, row, column] + across * shift[1, row, column]
        for n in range(count):
            inside[n] &= (between[n] >= -REACH) & (between[n] <= last + REACH)
        for n in range(count):
            position = min(max(between[n], np.float32(0)), last)
            low = np.floor(position)
            lows[n] = np.uint32(np.int32(low)) * np.uint32(stride)
            highs[n] = np.uint32(np.int32(min(low + np.float32(1), last))) * np.uint32(stride)
            between[n] = position - low
            total += between[n]
        stride *= shape[axis]
    return bool(total > 0)


@njit(inline="always")
def _buffers(columns: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """How many lines to locate at once, and room for that. Unsigned offsets spare the checks for negative indices."""
    lines = max(1, PIXELS_AT_ONCE // columns)
    count = lines * columns
    return lines, np.empty((3, 2, count), np.uint32), np.empty((3, count), np.float32), np.empty(count, np.bool_)


@njit(inline="always")
def _blend(low: np.float32, high: np.float32, fraction: np.float32) -> np.float32:
    return np.float32(low) + fraction * (np.float32(high) - np.float32(low))


@kernel
def _sample_image(
    voxels: np.ndarray, matrix: np.ndarray, shift: np.ndarray, scaling: np.ndarray, bend: np.float32, out: np.ndarray
) -> None:
    planes, channels, rows, columns = out.shape
    at_once, at, fractions, inside = _buffers(columns)
    values = np.empty(len(inside), np.float32)
    for first in range(0, planes * rows, at_once):
        lines = range(first, min(first + at_once, planes * rows))
        blends = _locate(matrix, shift, planes, lines, columns, voxels.shape[:3], at, fractions, inside)
        for c in range(channels):
            run = values[: len(lines) * columns]
            _interpolate(voxels.reshape(-1, channels), c, at, fractions, blends, run)
            _scale(run, inside, scaling[c], bend)
            for line in lines:
                row, plane = divmod(line, planes)
                start = np.uint64((line - first) * columns)
                for column in range(columns):
                    out[plane, c, row, column] = values[start + np.uint64(column)]


@kernel
def _interpolate(
    flat: np.ndarray, c: int, at: np.ndarray, fractions: np.ndarray, blends: bool, values: np.ndarray
) -> None:
    if not blends:
        for n in range(len(values)):
            values[n] = flat[at[0, 0, n] + at[1, 0, n] + at[2, 0, n], c]
        return
    for n in range(len(values)):
        x0, x1, y0, y1 = at[0, 0, n], at[0, 1, n], at[1, 0, n], at[1, 1, n]
        z0, z1, fy, fz = at[2, 0, n], at[2, 1, n], fractions[1, n], fractions[2, n]
        low = _blend(flat[x0 + y0 + z0, c], flat[x0 + y0 + z1, c], fz)
        near = _blend(low, _blend(flat[x0 + y1 + z0, c], flat[x0 + y1 + z1, c], fz), fy)
        low = _blend(flat[x1 + y0 + z0, c], flat[x1 + y0 + z1, c], fz)
        far = _blend(low, _blend(flat[x1 + y1 + z0, c], flat[x1 + y1 + z1, c], fz), fy)
        values[n] = _blend(near, far, fractions[0, n])


@kernel
def _scale(values: np.ndarray, inside: np.ndarray, scaling: np.ndarray, bend: np.float32) -> None:
    outside, centre, gain, beyond = scaling[0], scaling[1], np.float32(1) / scaling[2], 0
    for n in range(len(values)):
        values[n] = ((values[n] if inside[n] else outside) - centre) * gain
        beyond += abs(values[n]) > bend
    n = 0
    while beyond:  # as a plain loop, the compiler would take every value's logarithm
        if abs(values[n]) > bend:
            values[n] = np.sign(values[n]) * bend * (np.float32(1) + np.log(abs(values[n]) / bend))
            beyond -= 1
        n += 1


@exact_kernel
def _sample_classes(
    indices: np.ndarray, lookup: np.ndarray, matrix: np.ndarray, shift: np.ndarray, linear: bool, out: np.ndarray
) -> None:
    (rows, columns, classes), one = out.shape, np.float32(1)
    flat, shares = indices.reshape(-1), out.reshape(-1, classes)
    at_once, at, fractions, inside = _buffers(columns)
    for first in range(0, rows, at_once):
        lines = range(first, min(first + at_once, rows))
        blends = _locate(matrix, shift, 1, lines, columns, indices.shape, at, fractions, inside)
        for n in range(len(lines) * columns):
            pixel, fx, fy, fz = first * columns + n, fractions[0, n], fractions[1, n], fractions[2, n]
            if not inside[n]:
                shares[pixel, 0] = 1
            elif linear and blends:
                for corner in range(8):
                    i, j, k = corner >> 2, corner >> 1 & 1, corner & 1
                    index = lookup[flat[at[0, i, n] + at[1, j, n] + at[2, k, n]]]
                    if index < classes:
                        weight = (fx if i else one - fx) * (fy if j else one - fy) * (fz if k else one - fz)
                        shares[pixel, index] += weight
            else:
                index = lookup[flat[at[0, int(fx >= 0.5), n] + at[1, int(fy >= 0.5), n] + at[2, int(fz >= 0.5), n]]]
                if index < classes:
                    shares[pixel, index] = 1
