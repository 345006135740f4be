"""The scout's training data, and margins around its findings that lose nothing."""

from itertools import product

import numpy as np
from scipy import ndimage

from mpunet_variants.cohort.cache import Cache, CaseProperties, describe_case
from mpunet_variants.inference.localiser import PAYING_SHARE, Margins, coarse_image
from mpunet_variants.inference.postprocessing import SPECK_VOXELS
from mpunet_variants.planes.region import block_shape
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.files import digest_text
from mpunet_variants.volumes.volume import IGNORED, Image, LabelMap

CANDIDATES = [Margins(threshold=t, blocks=b) for t, b in product((0.2, 0.05, 0.01), (1, 2, 3))]
COVERED_SHARE = 0.998  # of each class in each scan: at most 0.001 of Dice, even before the region grows


def coarse_case(cache: Cache, properties: CaseProperties, settings: Settings) -> CaseProperties:
    """Cache a scan's block means, labelled with the commonest foreground class in each block, however little."""
    data, block_mm = settings.data, settings.search.block_mm
    assert block_mm
    key = f"{properties.key}-{digest_text(block_mm, list(data.classes), data.ignore_label)[:8]}"
    if stored := cache.properties(key):
        return stored
    image = coarse_image(cache.scan(properties).image, block_mm)
    blocks, classes = _labelled_blocks(cache, properties, settings)
    marks = np.zeros(image.grid.shape, np.uint8)
    pairs, counts = np.unique(blocks * 256 + classes, return_counts=True)
    blocks, classes = np.divmod(pairs[np.argsort(-counts * (pairs % 256 != IGNORED), kind="stable")], 256)
    blocks, commonest = np.unique(blocks, return_index=True)
    marks.flat[blocks] = classes[commonest]
    coarse, scan = describe_case(key, image, LabelMap.from_array(marks, image.grid), oriented=properties.oriented)
    cache.put(coarse, scan)
    return coarse


def _labelled_blocks(cache: Cache, properties: CaseProperties, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The flat block index and the class of every voxel that is not background."""
    labels, data = cache.scan(properties).labels, settings.data
    assert settings.search.block_mm
    block = block_shape(labels.grid, settings.search.block_mm)
    where = np.flatnonzero(labels.indices != 0)
    classes = labels.lookup(data.classes, data.ignore_label)[labels.indices.reshape(-1)[where]]
    voxels = np.unravel_index(where[classes > 0], labels.grid.shape)
    blocks = [index // size for index, size in zip(voxels, block, strict=True)]
    return np.ravel_multi_index(blocks, labels.grid.coarsened(block).shape), classes[classes > 0]


def safe_shares(priors: Image, cache: Cache, properties: CaseProperties, settings: Settings) -> np.ndarray:
    """For each candidate, the share of the scan that it searches; infinite if it misses a structure."""
    blocks, classes = _labelled_blocks(cache, properties, settings)
    blocks, classes = blocks[classes != IGNORED], classes[classes != IGNORED]
    occupied = np.zeros(priors.grid.shape, bool)
    occupied.flat[blocks] = True
    pieces = ndimage.label(occupied, np.ones((3, 3, 3)))[0].flat[blocks]
    shares = []
    for margins in CANDIDATES:
        mask = margins.mask(priors)
        inside = mask.flat[blocks]
        covered = np.bincount(classes, inside) >= COVERED_SHARE * np.bincount(classes)
        touched = (np.bincount(pieces, inside) > 0) | (np.bincount(pieces) < SPECK_VOXELS)
        shares.append(mask.mean() if covered.all() and touched.all() else np.inf)
    return np.array(shares)


def choose_margins(shares: list[np.ndarray]) -> Margins | None:
    """The candidate that is safe on every scan and searches least; None if none is safe and pays."""
    means = np.mean(shares, axis=0)
    return CANDIDATES[int(means.argmin())] if means.min() < PAYING_SHARE else None
