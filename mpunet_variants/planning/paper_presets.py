"""The two papers' recipes."""

from typing import Any

import numpy as np

from mpunet_variants.planes.views import paper_views

PAPER_AUGMENTATION = {
    "posed": 1,
    "tilt_degrees": 5.73,  # noise of 0.1 on a unit normal
    "spin_degrees": 0,
    "zoom": 0,
    "intensity": 0,
    "elastic_alpha": (0, 450),
    "elastic_sigma": (20, 30),
    "elastic_weight": 0.33,
}
PAPER_TRAINING = {
    "minutes": None,
    "batch_size": 16,
    "gpu_scale": 1,
    "optimizer": "adam",
    "learning_rate": 5e-5,
    "weight_decay": 0,
    "dice_weight": 0,
    "placement": "slices",
    "foreground": 0.5,
    "schedule": "plateau",
    "epoch_slices": 2500,
    "validation_slices": 3500,
    "last_phase": 0,
}
RETINA_PLANES = {"crop": 64, "clahe": True, "patch_stride": 5, "linear": False, "compress_above": None}
RETINA_TRAINING = PAPER_TRAINING | {
    "batch_size": 8,
    "learning_rate": 1e-4,
    "placement": "patches",
    "epoch_slices": 171_000,
    "validation_slices": 19_000,
    "monitor": "loss",
    "plateau_epochs": 7,
    "plateau_factor": 0.1,
    "patience": 50,
    "max_epochs": 50,
}
LADDER_TRAINING = {"batch_size": 1024, "learning_rate": 1e-3, "plateau_epochs": 150, "patience": 200, "max_epochs": 200}


def paper_sample_size(spacings: np.ndarray, extents: np.ndarray) -> tuple[int, float]:
    """Return a slice's side in pixels and its span in millimetres."""
    span, resolution = float(np.percentile(extents, 75)), float(np.percentile(spacings, 25))
    side = min(range(128, 513, 16), key=lambda side: abs(side - span / resolution))
    if side < 0.9 * span / resolution:
        span = max(np.floor(0.7 * span), side * resolution)
    return side, span


def knee_recipe(spacings: np.ndarray, extents: np.ndarray, views: int, seed: int) -> dict[str, Any]:
    side, span = paper_sample_size(spacings, extents)
    pixel_mm = (2 * (span // 2) or span) / (side - 1)
    planes = {"views": paper_views(views, seed), "pixel_mm": pixel_mm, "step_mm": pixel_mm, "crop": side}
    planes |= {"context": 0, "align_degrees": 0, "linear": False, "compress_above": None}
    return {"planes": planes, "augmentation": dict(PAPER_AUGMENTATION), "training": dict(PAPER_TRAINING)}


def retina_recipe(planes: dict[str, Any], core: str) -> dict[str, Any]:
    ladder = core.lower() == "laddernet"
    return {
        "planes": planes | RETINA_PLANES | ({"crop": 48} if ladder else {}),
        "augmentation": {"posed": 0, "intensity": 0, "elastic_probability": 0},
        "training": RETINA_TRAINING | (LADDER_TRAINING if ladder else {}),
    }
