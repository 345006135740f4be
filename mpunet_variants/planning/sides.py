"""Whether classes keep to a side, as a left kidney or a knee's medial cartilage does."""

from collections.abc import Collection, Iterable
from itertools import combinations

import numpy as np

from mpunet_variants.cohort.properties import CaseProperties

SCAN = 0  # its centre, in the place of a class
# How many standard deviations of its voxels a class lies beside another, or the centre, in nearly every scan.
BESIDE_CLASS, BESIDE_CENTRE, NEARLY_ALL = 2.5, 1.25, 0.9
FAR_BESIDE_CLASS = 4  # a few hearts' ventricles pass the first bound by chance, but not this


def _apart(scans: list[CaseProperties], a: int, b: int) -> np.ndarray:
    """How far `a` lies to the right of `b`, in the wider one's standard deviations, in the scans that have both."""
    places = [dict(zip(scan.values, scan.lateral_mm, strict=True)) | {SCAN: (0.0, 0.0)} for scan in scans]
    both = np.array([(*place[a], *place[b]) for place in places if a in place and b in place]).reshape(-1, 4)
    return np.asarray((both[:, 0] - both[:, 2]) / both[:, [1, 3]].max(axis=1, initial=1e-9))


def _keeps_a_side(apart: np.ndarray, least: float, share: float) -> bool:
    return bool(len(apart) and max(np.mean(apart > least), np.mean(-apart > least)) >= share)


def has_sided_class(scans: list[CaseProperties], classes: Iterable[int]) -> bool:
    """Whether some class mostly keeps to one side of the scan or of another class.

    Mirroring would then teach the network to confuse the sides.
    """
    return any(_keeps_a_side(_apart(scans, a, b), 1, 0.75) for a, b in combinations([SCAN, *classes], 2))


def has_handedness(scans: list[CaseProperties], classes: Collection[int], *, beyond_doubt: bool) -> bool:
    """Whether the labels of nearly every scan would show if it were mirrored."""
    foreground = [_apart(scans, value, SCAN) for value in classes]
    aside = _keeps_a_side(np.concatenate(foreground), BESIDE_CENTRE, NEARLY_ALL)  # as in one compartment
    return aside or _side_by_side(scans, classes, FAR_BESIDE_CLASS if beyond_doubt else BESIDE_CLASS) is not None


def _side_by_side(
    scans: list[CaseProperties], classes: Iterable[int], least: float = BESIDE_CLASS
) -> tuple[int, int] | None:
    """The two classes that lie beside each other in most scans, in either order, and most clearly."""
    pairs = {pair: np.abs(_apart(scans, *pair)) for pair in combinations(classes, 2)}
    beside = [
        p for p, apart in pairs.items() if 2 * len(apart) > len(scans) and _keeps_a_side(apart, least, NEARLY_ALL)
    ]
    return max(beside, key=lambda pair: (len(pairs[pair]), pairs[pair].min()), default=None)


def of_the_rarer_side(scans: list[CaseProperties], classes: Iterable[int]) -> set[str]:
    """The keys of the scans whose labels are a mirror image of most."""
    if not (pair := _side_by_side(scans, classes)):
        return set()
    places = [dict(zip(scan.values, scan.lateral_mm, strict=True)) for scan in scans]
    # Where one of the two is missing, the other's side of the scan tells.
    signs = np.sign([place.get(pair[0], (0, 0))[0] - place.get(pair[1], (0, 0))[0] for place in places])
    return {scan.source_key for scan, sign in zip(scans, signs, strict=True) if sign == (-1 if signs.sum() >= 0 else 1)}
