"""A whole knee phantom: bones closed around the templates' points, under cartilage of known thickness."""

from functools import cache

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes

from mpunet_variants.morphometry.knee.frames import template

NAMES = {1: "femur", 2: "femoral cartilage", 3: "tibia", 4: "tibial cartilage", 5: "patella", 6: "patellar cartilage"}
NAMES |= {7: "menisci"}
# The phantom is a right knee in RAS, so x runs laterally. The plateau's middle is at the origin.
CORNER, SHAPE = np.array([-52, -42, -20]), (104, 106, 88)
SPACING = (1.1, 0.8, 0.8)
FEMUR_ORIGIN, PATELLA_MIDDLE = np.array([0, -4, 36]), np.array([4, 53, 38])
MEDIAL, LATERAL = np.array([-22, 0]), np.array([21, -3])  # the middles of the tibial plates
FEMORAL_MM, MEDIAL_MM, LATERAL_MM, PATELLAR_MM = 2.0, 1.8, 2.8, 3.0


def _distances(points, origin):
    marked = np.ones(SHAPE, bool)
    marked[tuple((points + origin - CORNER).astype(int).T)] = False
    return ndimage.distance_transform_edt(marked)


def _bone(name, origin, kept):
    """Signed distances in mm from the solid that the points enclose, with the heights `kept`."""
    shell = _distances(template(name), origin) < 7.5
    closed = np.stack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(shell, 2, 0)], 2)
    nearest_kept = np.arange(SHAPE[2]).clip(*(np.array(kept) + origin[2] - CORNER[2]))
    solid = ndimage.distance_transform_edt(closed[..., nearest_kept]) > 7
    signed = ndimage.distance_transform_edt(~solid) - ndimage.distance_transform_edt(solid)
    signed = ndimage.gaussian_filter(signed, 1.5)
    near = abs(signed) < 7  # smoothing has stretched the distances
    signed[near] = np.sign(signed[near]) * KDTree(marching_cubes(signed, 0)[0]).query(np.argwhere(near))[0]
    return signed


@cache
def _fields():
    femur, tibia = _bone("femur", FEMUR_ORIGIN, (-99, 22)), _bone("tibia", np.zeros(3, int), (-14, 99))
    return femur, tibia, _distances(template("femoral cartilage"), FEMUR_ORIGIN)


@cache
def knee():
    """The labels, their oblique affine, each voxel's place, and its height over the tibia. Do not change them."""
    shape = np.rint(np.array(SHAPE) / SPACING).astype(int)
    axes = Rotation.from_rotvec([4, -6, 8], degrees=True).as_matrix() * SPACING * [1, -1, 1]
    affine = from_matvec(axes, CORNER + np.array(SHAPE) / 2 - axes @ (shape - 1) / 2)
    world = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    places = np.moveaxis(world - CORNER, -1, 0)
    femur, tibia, from_plate = (ndimage.map_coordinates(f, places, order=1, mode="nearest") for f in _fields())
    x, y, z = np.moveaxis(world, -1, 0)
    ball = np.linalg.norm(world - PATELLA_MIDDLE - [0, 33, 0], axis=-1) - 40
    is_patellar = (np.hypot((x - PATELLA_MIDDLE[0]) / 23, (z - PATELLA_MIDDLE[2]) / 20) < 1) & (y < 59)
    from_middle = np.minimum(*(np.linalg.norm(world[..., :2] - middle, axis=-1) for middle in (MEDIAL, LATERAL)))
    is_ring = (from_middle > 11) & (abs(x) > 22) & (from_middle < 17)
    parts = {
        1: femur < 0,
        3: tibia < 0,
        5: is_patellar & (ball < 0),
        2: (femur < FEMORAL_MM) & (from_plate < 5) & (z < FEMUR_ORIGIN[2] + 19),
        4: (tibia < np.where(x < 0, MEDIAL_MM, LATERAL_MM)) & (z > -6) & (abs(x + 1.5) > 3) & (from_middle < 26),
        6: is_patellar & (ball < PATELLAR_MM),
        7: is_ring & (tibia < 6) & (z > 0),
    }
    return np.select(list(parts.values()), list(parts)).astype(np.uint8), affine, world, tibia


def image(labels=None, motion=None):
    """Of the usual phantom, or of other labels on its grid; `motion` moves it in the world."""
    own, affine, *_ = knee()
    return nib.Nifti1Image(own if labels is None else labels, affine if motion is None else motion @ affine)
