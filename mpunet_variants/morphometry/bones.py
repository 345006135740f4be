"""Which side of a plate lies on bone, and where."""

from collections.abc import Callable, Collection

import numpy as np
from scipy.spatial import KDTree

from mpunet_variants.morphometry.plates import Patches, Plate
from mpunet_variants.volumes.volume import LabelMap

BONE_REACH_MM = 3  # label maps often leave the dark cortex between bone and cartilage blank
OPPOSITE = 0.5  # a bone is across the joint if this share of its contact faces the plate's own bone
CLEARLY_MORE = 1.1  # what an unnamed label must underlie, against a named bone, to be the plate's bone instead
TIE, SAME_AREA = 0.97, 0.03  # two bones underlie as much of a plate; its two sides are as large
MOST_SCREENED = 0.2  # of a bone's contact: with more of another plate on that side, the bone is seen through a hole

Test = Callable[[int], bool]


def faces_on_bone(
    plate: Plate, labels: LabelMap, index: int, bones: Collection[int], may_be_bone: Test, is_thin: Test
) -> np.ndarray:
    """The faces under which the plate's own bone lies. Labels go by their indices; `index` is the plate's.

    Its own bone is the one that underlies most of it. A bone across the joint may touch it too, where that bone's
    cartilage is worn away. Its own may also be a label that is not among `bones`, if that `may_be_bone`: it then
    underlies more of the plate, or as much and lies nearer.
    """
    patches = plate.patches
    reach_mm = BONE_REACH_MM * plate.scale + plate.grid.spacing.max() / 2
    found, gaps_mm = map(
        np.stack, zip(*(_first_label(patches, s, labels, index, reach_mm) for s in (1, -1)), strict=True)
    )
    sides = {other: _sides_facing(patches, found == other) for other in np.unique(found[found > 0]).tolist()}
    cover = {other: patches.areas[:, side != 0].sum() for other, side in sides.items()}
    named = sorted(sides.keys() & bones, key=lambda other: -cover[other])
    if len(named) > 1 and cover[named[1]] > TIE * cover[named[0]]:
        first, second = sides[named[0]], sides[named[1]]
        if _is_opposite(patches, second, first) and abs(_area(patches, first) / _area(patches, second) - 1) > SAME_AREA:
            return np.zeros(len(plate.points), bool)  # either could be its own, and the choice would change the area
    gap_mm = {other: np.median(gaps_mm[found == other]) for other in sides}
    screens = np.isin(found, [other for other in sides.keys() - bones if named and is_thin(other)])
    taken = np.zeros(len(patches.normals), int)
    for bone in named:
        nearer = {other for other in sides if gap_mm[other] < gap_mm[bone] - plate.grid.spacing.max()}
        least = {other: cover[bone] * CLEARLY_MORE ** (-1 if other in nearer else 1) for other in sides.keys() - bones}
        rivals = [other for other in least if cover[other] > least[other] and may_be_bone(other)]
        outdone = any(_is_opposite(patches, sides[bone], sides[other]) for other in rivals)
        bone_side = _continued(patches, sides[bone], screens.any(axis=0) & (sides[bone] == 0))
        screened = patches.areas[:, np.where(bone_side > 0, screens[0], screens[1]) & (bone_side != 0)].sum()
        if not (outdone or screened > MOST_SCREENED * cover[bone] or _is_opposite(patches, sides[bone], taken)):
            taken = np.where(taken, taken, sides[bone])
    return np.asarray(patches.side_of_face == taken[patches.of_face])


def _first_label(
    patches: Patches, side: int, labels: LabelMap, index: int, reach_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """What each patch meets first on one side (0 if nothing is within reach), and across how much background."""
    grid = labels.grid
    step_mm, voxel_mm = grid.spacing.min() / 2, grid.spacing.max()
    steps = side * step_mm * patches.normals @ grid.world_to_voxel[:3, :3].T
    at = patches.middles @ grid.world_to_voxel[:3, :3].T + grid.world_to_voxel[:3, 3]
    found, rays = np.zeros(len(at), int), np.arange(len(at))
    blank_mm = np.zeros(len(at))
    while len(rays):
        voxels = np.rint(at).astype(int)
        in_scan = ((voxels >= 0) & (voxels < grid.shape)).all(axis=1)
        met = labels.indices.ravel()[np.ravel_multi_index(tuple(voxels.T), grid.shape, "clip")] * in_scan
        other = (met != 0) & (met != index)
        found[rays[other]] = met[other]
        blank_mm[rays] += step_mm * (met == 0)
        # Within a voxel, the plate's own label is a step of its staircase; beyond, it is another plate in the way.
        going = ~other & (blank_mm[rays] <= np.where(met == index, voxel_mm, reach_mm))
        rays, at, steps = rays[going], (at + steps)[going], steps[going]
    return found, blank_mm


def _sides_facing(patches: Patches, meets: np.ndarray) -> np.ndarray:
    """For each patch, the side that meets a label: 1, -1 or 0. `meets` is (2, patches), for the sides 1 and -1."""
    return _continued(patches, meets[0].astype(int) - meets[1], meets[0] & meets[1])  # one label may hold two bones


def _continued(patches: Patches, sides: np.ndarray, unsure: np.ndarray) -> np.ndarray:
    """Give the `unsure` patches the side that the nearest of the others have."""
    sides, clear = sides.copy(), np.flatnonzero(sides)
    if unsure.any():
        if len(clear):
            _, nearest = KDTree(patches.middles[clear]).query(
                patches.middles[unsure], range(1, min(len(clear), 32) + 1)
            )
            towards = (patches.normals * sides[:, None])[clear[nearest]].sum(axis=1)
        else:
            towards = patches.normals[0]
        sides[unsure] = np.where((patches.normals[unsure] * towards).sum(axis=1) < 0, -1, 1)
    return np.asarray(sides)


def _area(patches: Patches, sides: np.ndarray) -> float:
    return max(float(patches.areas[0, sides == 1].sum() + patches.areas[1, sides == -1].sum()), 1e-30)


def _is_opposite(patches: Patches, sides: np.ndarray, others: np.ndarray) -> bool:
    return bool(patches.areas[:, sides * others < 0].sum() > OPPOSITE * patches.areas[:, sides != 0].sum())
