"""Find where the foreground can be, so that the network runs only there.

A small network, the scout, looks at a coarse copy of the scan in which every voxel has a part. It sees
much more of the anatomy at once than the main network, which gets its answer as further channels.
"""

from itertools import product

import numpy as np
from pydantic import Field
from scipy import ndimage

from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.planes.region import Region, block_shape, in_blocks
from mpunet_variants.settings.schema import Section, Settings
from mpunet_variants.support.kernels import kernel
from mpunet_variants.volumes.volume import Image

CERTAIN = 10_000  # priors are stored as int16
PAYING_SHARE = 0.5  # beyond this share of the scan, the boxes around a region cover nearly all of it


class Margins(Section):
    threshold: float = Field(gt=0, lt=1)  # of the scout's probability
    blocks: int = Field(ge=0, le=64)  # added all round

    def mask(self, priors: Image) -> np.ndarray:
        return dilated(np.einsum("xyzc->xyz", priors.voxels) > self.threshold * CERTAIN, self.blocks)


class Localiser(Section):
    settings: Settings
    margins: Margins | None  # None where skipping the rest of a scan is unsafe, or does not pay


def dilated(mask: np.ndarray, steps: int) -> np.ndarray:
    return np.asarray(ndimage.maximum_filter(mask, 2 * steps + 1, mode="constant"))


def coarse_image(image: Image, block_mm: float) -> Image:
    """The mean of each block."""
    block = block_shape(image.grid, block_mm)
    grid = image.grid.coarsened(block)
    means = np.zeros((*grid.shape, image.channels), np.float32)
    _block_means(image.voxels, np.array(block), means)
    return Image(means, grid, image.scaling)


@kernel
def _block_means(voxels: np.ndarray, block: np.ndarray, means: np.ndarray) -> None:
    nx, ny, nz, channels = voxels.shape
    line = np.zeros(nz * channels, np.float32)
    for i in range(means.shape[0]):
        for j in range(means.shape[1]):
            line[:] = 0
            lines = 0
            for x in range(i * block[0], min((i + 1) * block[0], nx)):
                for y in range(j * block[1], min((j + 1) * block[1], ny)):
                    stored = voxels[x, y].reshape(-1)
                    lines += 1
                    for index in range(len(line)):
                        line[index] += stored[index]
            for k in range(means.shape[2]):
                first, last = k * block[2], min((k + 1) * block[2], nz)
                for c in range(channels):
                    for z in range(first, last):
                        means[i, j, k, c] += line[z * channels + c]
                    means[i, j, k, c] /= lines * (last - first)


def localiser_priors(scout: Runtime, coarse: Image) -> Image:
    """The scout's probability that each block holds some of each foreground class, as an image to sample."""
    region = Region.whole(coarse.grid)
    canvas = region.canvas(np.int16, scout.classes - 1)
    for piece in region.pieces(scout.most_rows):
        piece.put(canvas, scout.view_probabilities(coarse, None, piece, 0)[:, 1:] * CERTAIN)
    # A certain hint is about as strong as a bright structure.
    scaling = np.tile(np.array([0, 0, CERTAIN / 2], np.float32), (scout.classes - 1, 1))
    return Image(np.ascontiguousarray(region.cropped(canvas)), coarse.grid, scaling)


def touched_neighbours(labels: np.ndarray, region: Region, searched: np.ndarray) -> np.ndarray:
    """The blocks not yet searched against which foreground of `region` lies. `labels` is a canvas."""
    foreground = in_blocks(labels, region.block)[tuple(region.blocks.T)] > 0
    touched = np.zeros_like(searched)
    for axis, side in product(range(3), (-1, 1)):
        face = foreground.take(min(0, -side), axis + 1)
        neighbours = region.blocks[face.any(axis=(1, 2))]
        neighbours[:, axis] = np.clip(neighbours[:, axis] + side, 0, searched.shape[axis] - 1)
        touched[tuple(neighbours.T)] = True
    return touched & ~searched
