"""Random smooth displacement fields."""

import numpy as np


def draw_displacement(shape: tuple[int, int], alpha: float, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return (2, rows, columns) displacements in pixels.

    The field is distributed as `alpha` times per-pixel uniform noise in ±1 under a zero-padded Gaussian
    of `sigma` pixels. So wide a Gaussian cannot tell a cell's pixels apart, and one draw per cell with
    their summed variance costs a hundredth as much.
    """
    rows, columns = (_gaussians(length, sigma) for length in shape)
    noise = rng.standard_normal((2, rows.shape[1], columns.shape[1]), np.float32) * np.float32(alpha / 3**0.5)
    return np.asarray(rows @ noise @ columns.T)


def _gaussians(length: int, sigma: float) -> np.ndarray:
    """Return (length, cells): each cell's effect on each pixel."""
    cells = min(length, int(np.ceil(2 * length / sigma)))
    cell = length / cells
    distance = np.arange(length)[:, None] + 0.5 - cell * (np.arange(cells) + 0.5)
    return np.asarray(np.exp(-0.5 * (distance / sigma) ** 2) * np.sqrt(cell / (2 * np.pi)) / sigma, np.float32)
