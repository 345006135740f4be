"""The plan of a project without labels. It is that of the model which the project adapts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpunet_variants.errors import MpvError
from mpunet_variants.formats.source import Source
from mpunet_variants.planes.views import fast_views
from mpunet_variants.settings.config_file import overridden
from mpunet_variants.settings.schema import Reading, Settings

MINUTES = 10
SPECIALISING = {"posed": 0.6, "intensity": 0.05}  # a model of every contrast gains by learning that there is only one


def provisional_plan(scan: Source, reading: Reading, seed: int, overrides: Mapping[str, Any]) -> Settings:
    """Until a model is named, only how to read the scans is known, and what the user sets."""
    pixel_mm, _, step_mm = np.sort(scan.grid.spacing).round(4).tolist()
    planes = {"views": fast_views(1).tolist(), "pixel_mm": pixel_mm, "step_mm": step_mm, "context": 0, "crop": 48}
    values = {
        "seed": seed,
        "data": reading.model_dump() | {"channels": scan.channels, "classes": {}},
        "planes": planes | {"pictures": scan.grid.is_picture},
    }
    return overridden(values, overrides)


def adaptation_plan(own: Settings, edits: Mapping[str, Any], model: Settings, name: str) -> Settings:
    """`own` are the project's settings so far, and `name` is the model's, for messages."""
    if (own.data.channels, own.planes.pictures) != (model.data.channels, model.planes.pictures):
        theirs, ours = (
            f"{'pictures' if s.planes.pictures else 'volumes'} of {s.data.channels} channels" for s in (model, own)
        )
        raise MpvError(
            f"{name} takes {theirs}, but the unlabelled scans are {ours}. Start from another model, or make the "
            "project again with --echo."
        )
    values = model.model_dump(include={"network", "planes", "augmentation", "search"})
    if model.synthesis.share:
        values["augmentation"] |= SPECIALISING
        values["unlabelled"] = {"pasting": 0}
    schedule = {"minutes": MINUTES, "last_phase": 0, "quantise": model.training.quantise}
    return overridden(
        values
        | {
            "seed": own.seed,
            "data": own.data.model_dump() | {"classes": model.data.classes},
            "training": model.training.model_dump(include={"batch_size", "remove_islands"}) | schedule,
        },
        edits,
    )
