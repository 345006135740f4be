"""Learn from the training labels which components are plausible, and check that on validation scans."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.inference.components import Components
from mpunet_variants.inference.postprocessing import SPECK_VOXELS, IslandRule, Postprocessing
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.fusion_samples import dice_of
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED

PART_SHARE = 0.1  # of a class's largest component in a scan; a smaller one is a fragment
SLIP_SHARE = 0.001  # and one below this is a slip of the brush
MOST_SCANS, MOST_VOXELS = 200, 1e9  # rules are learnt from no more than this, which takes a few seconds
SCANS_OF_CLASS = 20  # unless a rare class needs further scans
ODD_SCANS = 0.05  # this share of the scans may be mislabelled, and sets no limit
SIZE_MARGIN, GAP_MARGIN = 4, 1.5  # factors beyond what the training labels show
CONFIDENCE = 0.975  # of the log-normal bound on a part's volume, which is the lower one with few or varied scans
SCATTERED_SPREAD = 0.5  # of a part's extent: a class whose place varies more, as a lesion's does, has no rule
THIN_SHARE = 0.06  # thickness to extent: 0.02 to 0.05 in plates and walls, above 0.1 in solid organs
THIN_GAP = 0.25  # of its extent: a thin class may wear through, though no training scan shows it
SOLID_FRAGMENT = 0.02  # of the smallest part, for a solid class that is always whole
LINING_CONTACT = 1 / 3  # of the surface; a plate that covers a bone has nearly half
EMBEDDED_CONTACT = 0.7  # with one other class
ANATOMY_GAP = 0.05  # of its extent, for a class that always touches another
ROUNDING_DICE = 0.0005  # a smaller loss does not show in three decimals


@dataclass(frozen=True)
class Shape:
    """One class in one scan."""

    parts_mm3: list[float]
    part_extents_mm: list[float]
    places_mm: np.ndarray  # (parts, 2, 3): each centre, from that of the scan and from that of the other classes
    fragment_mm: float  # the widest gap from a fragment to the larger components; 0 without fragments
    extent_mm: float
    thickness_mm: float
    contact: float  # the share of its surface that faces other classes
    inside: float  # and that which faces a single one


def learn_island_rules(data: TrainingData) -> Postprocessing | None:
    if data.settings.planes.pictures:  # a structure that leaves the plane and returns has any number of components
        return None
    classes, chosen, voxels = data.settings.data.classes, list[CaseProperties](), 0
    shown: Counter[int] = Counter()
    for index in np.random.default_rng(data.settings.seed).permutation(len(data.training)):
        case = data.training[index]
        rare = any(shown[value] < SCANS_OF_CLASS for value in case.values if value in classes)
        if rare or (len(chosen) < MOST_SCANS and voxels < MOST_VOXELS):
            chosen.append(case)
            shown.update(case.values)
            voxels += case.grid.size
    return learn_rules(((data.reference(case), case.grid) for case in chosen), len(classes))


def learn_rules(scans: Iterable[tuple[np.ndarray, Grid]], classes: int) -> Postprocessing:
    """`scans` hold C-ordered class indices, and `classes` counts those of the foreground."""
    shapes: list[list[Shape]] = [[] for _ in range(classes)]
    for indices, grid in scans:
        components = Components.of(indices, grid)
        for index in np.unique(components.classes):
            shapes[index - 1].append(_shape(components, indices, index))
    return Postprocessing(rules=[_rule(of_class) for of_class in shapes])


def _shape(components: Components, indices: np.ndarray, index: int) -> Shape:
    members, voxels, grid = components.largest_first(index), components.voxels, components.grid
    parts = [member for member in members if voxels[member] >= PART_SHARE * voxels[members[0]]]
    slip = max(SPECK_VOXELS, SLIP_SHARE * voxels[members[0]])
    fragments = [member for member in members[len(parts) :] if voxels[member] >= slip]
    gaps = [
        components.distance_mm(fragment, components.runs_of(parts + fragments[:rank]))
        for rank, fragment in enumerate(fragments)
    ]
    others = np.flatnonzero(components.classes != index).tolist()
    middle = grid.to_world(grid.corners.mean(axis=0))
    origins = np.array([middle, components.centre_mm(others) if others else middle])
    borders = components.borders_mm2(members, indices)
    area = max(borders.sum(), 1e-12)  # a class may fill its scan
    return Shape(
        parts_mm3=components.mm3[parts].tolist(),
        part_extents_mm=[components.extent_mm([part]) for part in parts],
        places_mm=np.array([components.centre_mm([part]) - origins for part in parts]),
        fragment_mm=max(gaps, default=0),
        extent_mm=components.extent_mm(parts),
        thickness_mm=2 * components.mm3[members].sum() / area,
        contact=borders[1:IGNORED].sum() / area,
        inside=borders[1:IGNORED].max() / area,
    )


def _rule(shapes: list[Shape]) -> IslandRule | None:
    if len(shapes) < 2 or _is_scattered(shapes):
        return None
    extent_mm = float(np.median([shape.extent_mm for shape in shapes]))
    thin = np.median([shape.thickness_mm for shape in shapes]) < THIN_SHARE * extent_mm
    smallest = np.array([min(shape.parts_mm3) for shape in shapes])
    logs, count = np.log(smallest), len(shapes)
    bound = np.exp(logs.mean() - stdtrit(count - 1, CONFIDENCE) * logs.std(ddof=1) * np.sqrt(1 + 1 / count))
    gap_mm = _high([shape.fragment_mm for shape in shapes])
    contact = _low([shape.contact for shape in shapes])
    return IslandRule(
        parts=int(np.quantile([len(shape.parts_mm3) for shape in shapes], 0.5, method="higher")),
        part_mm3=min(_low(smallest) / SIZE_MARGIN, bound),
        fragment_mm3=0 if thin or gap_mm else min(SOLID_FRAGMENT * _low(smallest), bound),
        fragment_mm=max(GAP_MARGIN * gap_mm, THIN_GAP * extent_mm if thin else 0),
        anatomy_mm=ANATOMY_GAP * extent_mm if contact else None,
        lining=contact > LINING_CONTACT,
        embedded=_high([shape.inside for shape in shapes]) > EMBEDDED_CONTACT,
    )


def _is_scattered(shapes: list[Shape]) -> bool:
    places = np.concatenate([shape.places_mm for shape in shapes])
    spread_mm = np.sqrt(places.var(axis=0, ddof=1).sum(axis=1)).min()
    return bool(spread_mm > SCATTERED_SPREAD * np.median([mm for shape in shapes for mm in shape.part_extents_mm]))


def _low(values: np.ndarray | list[float]) -> float:
    return float(np.quantile(values, ODD_SCANS, method="lower"))


def _high(values: list[float]) -> float:
    return float(np.quantile(values, 1 - ODD_SCANS, method="higher"))


def dice_gains(postprocessing: Postprocessing, prediction: np.ndarray, reference: np.ndarray, grid: Grid) -> np.ndarray:
    """What removing the islands of a whole scan adds to each foreground class's Dice."""
    cleaned, classes = prediction.copy(), len(postprocessing.rules) + 1
    if not postprocessing.remove_islands(cleaned, grid).any():
        return np.zeros(classes - 1)
    scored = ((prediction != 0) | (reference != 0)) & (reference != IGNORED)
    rows = reference[scored].astype(int) * classes
    before, after = (
        dice_of(np.bincount(rows + labels[scored], minlength=classes**2).reshape(classes, classes))
        for labels in (prediction, cleaned)
    )
    return np.asarray(np.nan_to_num(after - before))


def without_losses(postprocessing: Postprocessing, gains: list[np.ndarray]) -> Postprocessing | None:
    """Keep the rules of the classes whose mean Dice on the validation scans did not fall."""
    harmless = np.mean(gains, axis=0) > -ROUNDING_DICE
    rules = [rule if kept else None for rule, kept in zip(postprocessing.rules, harmless, strict=True)]
    return Postprocessing(rules=rules) if any(rules) else None
