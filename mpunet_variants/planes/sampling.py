"""Cut stacks of planes from stored voxels, with one interpolation."""

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import as_strided

from mpunet_variants.settings.schema import Planes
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
    hints: Image | None,
    planes: Planes,
    plane_to_voxel: np.ndarray,
    shape: tuple[int, int, int],
    displacement: np.ndarray = NO_DISPLACEMENT,
) -> np.ndarray:
    """Return what the network sees of each plane, (planes, channels, rows, columns).

    The channels are those of the neighbouring planes in order, then those of `hints`, which has its own grid.
    """
    count, rows, columns = shape
    wider = plane_to_voxel.copy()
    wider[:, 3] -= planes.context * wider[:, 0]
    slab_shape = count + 2 * planes.context, rows, columns
    slab = sample_image(image, wider, slab_shape, displacement, compress_above=planes.compress_above)
    # Each plane's channels run on into those of the following planes.
    parts = [as_strided(slab, (count, (2 * planes.context + 1) * image.channels, rows, columns), slab.strides)]
    if hints:
        to_hints = hints.grid.world_to_voxel[:3] @ image.grid.voxel_to_world
        to_hints = to_hints[:, :3] @ plane_to_voxel + to_hints * [0, 0, 0, 1]
        parts.append(sample_image(hints, to_hints, shape, displacement))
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


@njit(inline="always")
def _position(matrix: np.ndarray, shift: np.ndarray, plane: int, row: int, column: int) -> tuple[float, float, float]:
    u, v = float(row), float(column)
    if shift.size:
        u += shift[0, row, column]
        v += shift[1, row, column]
    return (
        matrix[0, 0] * plane + matrix[0, 1] * u + matrix[0, 2] * v + matrix[0, 3],
        matrix[1, 0] * plane + matrix[1, 1] * u + matrix[1, 2] * v + matrix[1, 3],
        matrix[2, 0] * plane + matrix[2, 1] * u + matrix[2, 2] * v + matrix[2, 3],
    )


@njit(inline="always")
def _inside(x: float, y: float, z: float, nx: int, ny: int, nz: int) -> bool:
    # Planes often fall exactly on a voxel's face; the slack keeps header rounding from deciding.
    return -0.501 <= x <= nx - 0.499 and -0.501 <= y <= ny - 0.499 and -0.501 <= z <= nz - 0.499


@njit(inline="always")
def _neighbours(position: float, length: int, stride: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Offsets of the two voxels around a position, unsigned to spare numba's wrap-around checks."""
    position = min(max(position, 0.0), length - 1.0)
    low = int(position)
    return np.uint64(low * stride), np.uint64(min(low + 1, length - 1) * stride), np.float32(position - low)


@njit(inline="always")
def _between(values: np.ndarray, low: np.uint64, high: np.uint64, fraction: np.float32) -> np.float32:
    start = np.float32(values[low])
    return start + fraction * (np.float32(values[high]) - start)


@njit(cache=True, nogil=True, fastmath=True)
def _sample_image(
    voxels: np.ndarray, matrix: np.ndarray, shift: np.ndarray, scaling: np.ndarray, bend: np.float32, out: np.ndarray
) -> None:
    nx, ny, nz, channels = voxels.shape
    flat = voxels.reshape(-1)
    for channel in range(channels):
        c, outside, centre = np.uint64(channel), scaling[channel, 0], scaling[channel, 1]
        gain = np.float32(1) / scaling[channel, 2]
        for row in range(out.shape[2]):
            for plane in range(out.shape[0]):  # within a row, neighbouring planes share cache lines
                line = out[plane, channel, row]
                for column in range(len(line)):
                    x, y, z = _position(matrix, shift, plane, row, column)
                    value = outside
                    if _inside(x, y, z, nx, ny, nz):
                        x0, x1, fx = _neighbours(x, nx, ny * nz * channels)
                        y0, y1, fy = _neighbours(y, ny, nz * channels)
                        z0, z1, fz = _neighbours(z, nz, channels)
                        z0, z1 = z0 + c, z1 + c
                        near = _between(flat, x0 + y0 + z0, x0 + y0 + z1, fz)
                        near += fy * (_between(flat, x0 + y1 + z0, x0 + y1 + z1, fz) - near)
                        far = _between(flat, x1 + y0 + z0, x1 + y0 + z1, fz)
                        far += fy * (_between(flat, x1 + y1 + z0, x1 + y1 + z1, fz) - far)
                        value = near + fx * (far - near)
                    value = (value - centre) * gain
                    if abs(value) > bend:
                        value = np.sign(value) * bend * (np.float32(1) + np.log(abs(value) / bend))
                    line[column] = value


@njit(cache=True, nogil=True)
def _sample_classes(
    indices: np.ndarray, lookup: np.ndarray, matrix: np.ndarray, shift: np.ndarray, linear: bool, out: np.ndarray
) -> None:
    nx, ny, nz = indices.shape
    flat = indices.reshape(-1)
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            x, y, z = _position(matrix, shift, 0, row, column)
            if not _inside(x, y, z, nx, ny, nz):
                out[row, column, 0] = 1
                continue
            if not linear:
                x, y, z = np.floor(x + 0.5), np.floor(y + 0.5), np.floor(z + 0.5)
            x0, x1, fx = _neighbours(x, nx, ny * nz)
            y0, y1, fy = _neighbours(y, ny, nz)
            z0, z1, fz = _neighbours(z, nz, 1)
            for corner in range(8 if linear else 1):
                i, wx = (x1, fx) if corner & 4 else (x0, np.float32(1) - fx)
                j, wy = (y1, fy) if corner & 2 else (y0, np.float32(1) - fy)
                k, wz = (z1, fz) if corner & 1 else (z0, np.float32(1) - fz)
                index = lookup[flat[i + j + k]]
                if index < out.shape[2]:
                    out[row, column, index] += wx * wy * wz
