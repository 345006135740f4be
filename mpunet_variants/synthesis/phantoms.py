"""Knee phantoms: bones with thin curved cartilage, on oblique, anisotropic, noisy grids.

They exercise the geometry and say nothing of accuracy on real knees.
"""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mpunet_variants.formats.writing import nifti_bytes
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.volumes.grid import Grid

CLASSES = {1: "femoral cartilage", 2: "tibial cartilage", 3: "femur", 4: "tibia"}
BRIGHTNESS = np.array([0.5, 1.0, 0.95, 0.15, 0.2], np.float32)  # soft tissue, then the classes
FIELD_MM = np.array([72, 64, 72])


def knee_phantom(
    seed: int, spacing_mm: tuple[float, float, float] = (1.4, 1, 1)
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Return an image, its labels and their grid."""
    rng = np.random.default_rng(seed)
    spacing = np.array(spacing_mm) * rng.uniform(0.95, 1.05, 3)
    shape = tuple(int(side) for side in FIELD_MM / spacing)
    axes = Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix() * spacing * [rng.choice([-1, 1]), 1, 1]
    grid = Grid(shape, from_matvec(axes, -axes @ (np.array(shape) - 1) / 2))
    world = grid.to_world(np.moveaxis(np.indices(shape), 0, -1))
    pose = Rotation.from_rotvec(rng.normal(0, 0.07, 3)).as_matrix() / rng.uniform(0.92, 1.08)
    x, y, z = np.moveaxis((world - rng.normal(0, 1.5, 3)) @ pose, -1, 0)

    def texture(size_mm: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.standard_normal(shape), size_mm / spacing)
        return np.asarray(field / field.std())

    # Distances to the bones' surfaces, roughly in millimetres: two condyles on a shaft, and a dished plateau.
    condyles = np.sqrt((1.3 * (np.abs(x) - 12)) ** 2 + y**2 + (z - 15) ** 2) - 15
    femur = np.minimum(condyles, np.maximum(np.hypot(0.8 * x, y) - 12, 14 - z))
    plateau = z + 6.5 - 0.008 * ((np.abs(x) - 12) ** 2 + y**2)
    tibia = np.maximum(plateau, np.hypot(0.72 * x, y) - 19 - 0.2 * (z + 6))
    thickness = rng.uniform(2.2, 2.8) + 0.2 * texture(8)
    labels = np.select(
        [
            femur < 0,
            tibia < 0,
            (condyles < thickness) & (z < 14),
            (plateau < thickness) & (plateau >= 0) & (np.hypot(np.abs(x) - 12, 0.8 * y) < 10),
        ],
        [3, 4, 1, 2],
    ).astype(np.uint8)
    tissue = BRIGHTNESS[labels] * (1 + 0.08 * texture(2)) * (np.hypot(0.9 * x, y) < 30)
    image = ndimage.gaussian_filter(tissue, 0.5) * np.exp(0.08 * texture(20))
    noise = rng.normal(0, 0.05, (2, *shape))
    return (np.hypot(image + noise[0], noise[1]) * rng.uniform(300, 600)).astype(np.int16), labels, grid


def write_phantoms(folder: Path, seeds: range, spacing_mm: tuple[float, float, float] = (1.4, 1, 1)) -> None:
    for seed in seeds:
        image, labels, grid = knee_phantom(seed, spacing_mm)
        for part, voxels in (("images", image), ("labels", labels)):
            OutputFolder(folder, aside="yours").write(f"{part}/phantom_{seed:03}.nii.gz", nifti_bytes(voxels, grid))
