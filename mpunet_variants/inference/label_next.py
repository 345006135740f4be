"""Choose the scans whose labels would teach most: doubtful, unlike each other, and of the cohort's own kind."""

from collections.abc import Collection, Mapping

import numpy as np
from scipy.spatial.distance import cdist

from mpunet_variants.cohort.name_structure import group_names
from mpunet_variants.inference.quality import OTHER_KIND, Quality

CHOSEN, CANDIDATES = 10, 500
OUTLYING, LEAST_SPREAD = 6, 0.05  # robust standard deviations; and the least of one, for a cohort that hardly varies
FURTHEST = 3  # robust standard deviations: no single measure may outweigh the rest


def label_next(scans: Mapping[str, Quality], accepted: Collection[str] = ()) -> list[str]:
    """The most useful first, and one for each subject that names show.

    Each stands for doubtful scans that are like it and unlike those before it, so a lone oddity is not chosen first.
    """
    known = {name: scan for name, scan in sorted(scans.items()) if scan.appearance and scan.agreement is not None}
    if not known:
        return []
    names, qualities = np.array(list(known)), list(known.values())
    appearance = _standardised(np.array([quality.appearance for quality in qualities]))
    volumes = np.array([list(quality.volumes.values()) for quality in qualities])
    flagged = np.array([not OTHER_KIND.isdisjoint(quality.flags) for quality in qualities])
    # Where most are unlike the training scans, theirs is the sequence to learn.
    is_odd = (np.abs(appearance).max(axis=1) > OUTLYING) | (flagged & (flagged.mean() < 0.5))
    is_odd |= ~volumes.any(axis=1) & (volumes.any(axis=1).mean() > 0.5)
    doubt = np.array([1 - (quality.agreement or 0) for quality in qualities]) + 1e-6
    open_ones = np.flatnonzero(~is_odd & ~np.isin(names, list(accepted)))
    rows = open_ones[np.argsort(-doubt[open_ones], kind="stable")[:CANDIDATES]]
    if not len(rows):
        return []
    parts = appearance, _standardised(np.log1p(volumes))
    features = np.hstack([part[rows].clip(-FURTHEST, FURTHEST) / np.sqrt(part.shape[1]) for part in parts])
    subjects = np.array(group_names(names[rows].tolist()).subjects)
    return list(names[rows][_covering(cdist(features, features), doubt[rows], subjects)].tolist())


def _standardised(values: np.ndarray) -> np.ndarray:
    centred = values - np.median(values, axis=0)
    return np.asarray(centred / np.maximum(1.48 * np.median(np.abs(centred), axis=0), LEAST_SPREAD))


def _covering(distances: np.ndarray, doubt: np.ndarray, subjects: np.ndarray) -> list[int]:
    """Greedy facility location, with each scan and each choice weighted by its doubt."""
    likeness = np.exp(-np.square(distances / (np.median(distances) / 2 + 1e-9)))
    covered, free, chosen = np.zeros(len(doubt)), np.ones(len(doubt), bool), list[int]()
    while free.any() and len(chosen) < CHOSEN:
        gains = doubt * (np.maximum(likeness - covered, 0) @ doubt)
        chosen.append(int(np.where(free, gains, -1).argmax()))
        covered = np.maximum(covered, likeness[chosen[-1]])
        free &= subjects != subjects[chosen[-1]]
    return chosen
