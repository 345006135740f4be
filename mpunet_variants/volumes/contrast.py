"""The retina paper's pre-processing of a picture."""

import numpy as np

from mpunet_variants.volumes.volume import Image

GREY_WEIGHTS = (0.299, 0.587, 0.114)
CLIP_LIMIT, TILES, GAMMA = 2.0, (8, 8), 1.2


def equalised(image: Image) -> Image:
    """Grey, stretched to 8 bits, CLAHE and gamma. The network sees the result divided by 255."""
    import cv2  # Deferred: only this preset needs it.

    flat = int(np.argmin(image.grid.shape))
    # Upright, since CLAHE pads the bottom and the right.
    plane = np.rot90(image.voxels.squeeze(flat)).astype(float)
    grey = plane @ GREY_WEIGHTS if image.channels == 3 else plane.mean(axis=-1)
    stretched = np.ascontiguousarray((grey - grey.min()) / (np.ptp(grey) or 1) * 255, np.uint8)
    gamma = (255 * (np.arange(256) / 255) ** (1 / GAMMA)).astype(np.int16)
    result = gamma[np.asarray(cv2.createCLAHE(CLIP_LIMIT, TILES).apply(stretched), np.uint8)]
    voxels = np.ascontiguousarray(np.expand_dims(np.rot90(result, -1), (flat, 3)))
    return Image(voxels, image.grid, np.array([[0, 0, 255]], np.float32))
