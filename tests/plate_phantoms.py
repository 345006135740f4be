"""Curved plates whose thickness, area and volume are known exactly."""

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from helpers import world_of

OAI_SPACING = (0.7, 0.365, 0.365)
CARTILAGE, BONE = 2, 1


def curved_plate(seed, kind, thickness, radius=20, half_width=13, shear=0.0, gap=0.0):
    """A cap on a ball of bone, a patch on a rod of it, or a cap lining a hollow, in a random orientation.

    Return the labels, their affine, and the true volume, mid-surface area and covered bone area.
    """
    rng = np.random.default_rng(seed)
    axes = Rotation.random(None, rng).as_matrix() @ (np.eye(3) + shear * np.eye(3, k=1)) * OAI_SPACING
    axes *= rng.choice([-1, 1], 3)
    side = 2 * half_width * (1.55 if kind == "rod" else 1.15) * (1 + thickness / radius) + 8
    shape = tuple(int(side / mm) for mm in OAI_SPACING)
    affine = from_matvec(axes, -axes @ (np.array(shape) / 2 + rng.random(3)))
    x, y, z = np.moveaxis(world_of(shape, affine) + np.array([0, 0, radius - 1]), -1, 0)
    angle, outer = half_width / radius, radius + thickness
    if kind == "rod":
        r = np.hypot(x, z)
        within = (z > r * np.cos(angle)) & (abs(y) < half_width)
        areas = [4 * angle * half_width * at for at in (radius + thickness / 2, radius)]
        volume = areas[0] * thickness
    else:
        r, solid = np.sqrt(x**2 + y**2 + z**2), 2 * np.pi * (1 - np.cos(angle))
        within = z > r * np.cos(angle)
        areas = [solid * at**2 for at in (radius + thickness / 2, outer if kind == "hollow" else radius)]
        volume = solid * (outer**3 - radius**3) / 3
    bone = r >= outer + gap if kind == "hollow" else r < radius - gap
    labels = np.select([within & (r >= radius) & (r < outer), bone], [CARTILAGE, BONE])
    return labels.astype(np.uint8), affine, volume, *areas
