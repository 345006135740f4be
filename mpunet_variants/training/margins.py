"""Find the tightest margins around the localiser's findings that lose nothing."""

import time
from itertools import product

import numpy as np
from scipy import ndimage

from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.inference.localiser import PAYING_SHARE, Margins
from mpunet_variants.inference.postprocessing import SPECK_VOXELS
from mpunet_variants.support.console import say
from mpunet_variants.training.budget import validation_seconds
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.localiser import labelled_blocks
from mpunet_variants.volumes.volume import IGNORED

CANDIDATES = [Margins(threshold=t, blocks=b) for t, b in product((0.2, 0.05, 0.01), (1, 2, 3))]
COVERED_SHARE = 0.998  # of each class in each scan: at most 0.001 of Dice, even before the region grows
CHECKED_SCANS = 8  # validation scans, topped up with training scans


def find_margins(data: TrainingData, checkpointer: Checkpointer) -> Margins | None:
    shares, seconds_left = [], validation_seconds(checkpointer.checkpoint.state) / 2
    unchecked = set(data.settings.data.classes)
    for index, case in enumerate(data.validation + data.training):
        wanted = index < 2 or (seconds_left > 0 and index < max(CHECKED_SCANS, len(data.validation)))
        if wanted or unchecked & set(case.values):  # a rare class must not go untested
            began = time.monotonic()
            shares.append(_safe_shares(data, case))
            unchecked -= set(case.values)
            seconds_left -= time.monotonic() - began
            checkpointer.tick()
    if not (margins := choose_margins(shares)):
        say("The localiser missed structures or saved too little, so this model predicts whole scans.")
    return margins


def _safe_shares(data: TrainingData, case: CaseProperties) -> np.ndarray:
    """For each candidate, the share of the scan that it selects; infinite if it misses a structure."""
    priors = data.cache.scan(data.priors[case.key]).image
    blocks, classes = labelled_blocks(data.cache, case, data.settings)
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
    """The candidate that is safe on every scan and selects least; None if none is safe and pays."""
    means = np.mean(shares, axis=0)
    return CANDIDATES[int(means.argmin())] if means.min() < PAYING_SHARE else None
