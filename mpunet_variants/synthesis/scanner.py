"""What a scanner does to a stack of planes, (planes, rows, columns), whose zero is no signal."""

import numpy as np

from mpunet_variants.support.kernels import kernel
from mpunet_variants.synthesis.noise import Texture, smooth_noise

NEGLIGIBLE = 2e-3  # of a filter's weight


def blurred(planes: np.ndarray, sigmas: tuple[float, ...], sharpening: float = 0) -> np.ndarray:
    """By Gaussians along the last axes, in their samples.

    `sharpening` adds the overshoot at edges that truncation and vendors' filters leave.
    """
    for axis, sigma in enumerate(sigmas, 3 - len(sigmas)):
        matrix = _gaussian(planes.shape[axis], sigma)
        if sharpening:
            matrix = matrix + np.float32(sharpening) * (matrix - _gaussian(len(matrix), 1.5 * sigma + 0.6))
        planes = _filtered(planes, matrix, axis)
    return planes


def resliced(planes: np.ndarray, axis: int, spacing: float, rng: np.random.Generator) -> np.ndarray:
    """As if acquired in slices `spacing` pixels apart along an axis of the planes, and interpolated linearly."""
    pixels = np.arange(planes.shape[axis], dtype=np.float32)
    apart = np.abs(pixels - np.arange(-rng.uniform(0, spacing), len(pixels) + spacing, spacing)[:, None])
    profile = np.clip(rng.uniform(0.35, 0.5) * spacing + 0.5 - apart, 1e-6, 1)
    slices = _filtered(planes, profile / profile.sum(axis=1, keepdims=True), axis)
    return _filtered(slices, np.maximum(0, 1 - apart / spacing).T, axis)


def bias_field(shape: tuple[int, int], sigma: float, strength: float, rng: np.random.Generator) -> np.ndarray:
    """A coil's uneven gain. `strength` is the standard deviation of its logarithm."""
    return np.asarray(np.exp(np.float32(strength) * smooth_noise(rng, shape, sigma)))


def with_rician_noise(planes: np.ndarray, level: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`level` is its standard deviation in each part of the complex signal. Some is smooth, as in enlarged scans."""
    grain = rng.choice([0, 0.6])
    real, imaginary = (
        np.stack([texture.plane(depth, planes.shape[1:]) for depth in range(len(planes))]) * np.float32(level)
        for texture in (Texture(rng, (0, grain, grain)) for _ in range(2))
    )
    real += planes
    return np.asarray(np.sqrt(real * real + imaginary * imaginary))


def _gaussian(length: int, sigma: float) -> np.ndarray:
    pixels = np.arange(length, dtype=np.float32)
    weights = np.exp(np.maximum(np.square(pixels - pixels[:, None]) * np.float32(-0.5 / sigma**2), -30))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _filtered(planes: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
    """Multiply each line along an axis by a banded matrix."""
    rows = np.ascontiguousarray(planes.swapaxes(1, axis), np.float32)
    return np.asarray(_mixed_rows(rows, np.ascontiguousarray(matrix, np.float32))).swapaxes(1, axis)


@kernel
def _mixed_rows(planes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    out = np.zeros((len(planes), len(matrix), planes.shape[2]), np.float32)
    for row in range(len(matrix)):
        for other in range(matrix.shape[1]):
            weight = matrix[row, other]
            if abs(weight) > NEGLIGIBLE:
                for plane in range(len(planes)):
                    for column in range(planes.shape[2]):
                        out[plane, row, column] += weight * planes[plane, other, column]
    return out
