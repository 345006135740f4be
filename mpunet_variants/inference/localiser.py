"""The localiser, the first stage of the cascade: a small network that sees a coarse copy of the whole scan.

Its receptive field spans much more anatomy than the main network's, which gets its prior probabilities as channels.
"""

import numpy as np
from pydantic import Field

from mpunet_variants.inference.predictors import Predictor
from mpunet_variants.planes.region import Region, block_shape, dilated
from mpunet_variants.settings.schema import Section, Settings
from mpunet_variants.support.kernels import kernel
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image

CERTAIN = 10_000  # priors are stored as int16
PAYING_SHARE = 0.5  # beyond this share of the scan, the boxes around a region cover nearly all of it


class Margins(Section):
    threshold: float = Field(gt=0, lt=1)  # of the localiser's probability
    blocks: int = Field(ge=0, le=64)  # added all round

    def mask(self, priors: Image) -> np.ndarray:
        return dilated(np.einsum("xyzc->xyz", priors.voxels) > self.threshold * CERTAIN, self.blocks)


class Sides(Section):
    """How well the localiser tells a scan that lies as it learnt from the mirror image of one."""

    usual: float  # by how much it was surer of a validation scan than of its mirror image
    both: bool  # whether there were training scans of either side


class Localiser(Section):
    settings: Settings
    margins: Margins | None  # None where skipping the rest of a scan is unsafe, or does not pay
    sides: Sides | None = None  # None where every scan is shown as it lies


def coarse_image(image: Image, block_mm: float) -> Image:
    """The mean of each block."""
    block = block_shape(image.grid, block_mm)
    grid = image.grid.coarsened(block)
    means = np.zeros((*grid.shape, image.channels), np.float32)
    _block_means(image.voxels, np.array(block), means)
    return Image(means, grid, image.scaling, pose=image.pose)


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


def localiser_priors(localiser: Predictor, coarse: Image) -> Image:
    """The localiser's probability that each block holds some of each foreground class, as an image to sample."""
    region = Region.whole(coarse.grid)
    canvas = region.canvas(np.int16, localiser.classes - 1)
    for piece in region.pieces(localiser.most_rows):
        piece.put(canvas, localiser.view_probabilities(coarse, None, piece, 0)[:, 1:] * CERTAIN)
    # A certain prior is about as strong as a bright structure.
    scaling = np.tile(np.array([0, 0, CERTAIN / 2], np.float32), (localiser.classes - 1, 1))
    return Image(np.ascontiguousarray(region.cropped(canvas)), coarse.grid, scaling)


def start_region(grid: Grid, settings: Settings, margins: Margins | None, priors: Image | None) -> Region | None:
    """Where the main network begins; None if it must look everywhere."""
    if not (margins and priors and settings.search.block_mm):
        return None
    return Region.from_mask(grid, block_shape(grid, settings.search.block_mm), margins.mask(priors))
