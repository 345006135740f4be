"""How far a prediction can be trusted, judged without a reference."""

import numpy as np
from pydantic import BaseModel

from mpunet_variants.inference.agreement import mean_agreement
from mpunet_variants.inference.fused import FusedViews
from mpunet_variants.inference.model_file import Manifest
from mpunet_variants.volumes.volume import Image

EMPTY, UNLIKE, UNLIKE_VOLUME = "empty: {}", "unlike training: {}", "unlike training: {} volume"
DISAGREEMENT, UNSURE, UNSURE_OF_SIDE = "the views disagree", "the network is unsure", "the side is unsure"

OTHER_KIND = {UNLIKE.format("intensities"), UNLIKE.format("no Hounsfield units")}


class Quality(BaseModel):
    agreement: float | None  # the mean soft Dice between the views, or a single view's with itself; None once corrected
    entropy: float  # of all voxels, for each voxel of foreground
    flags: list[str]  # reasons to look at the prediction
    unit: str  # of `volumes`
    volumes: dict[str, float]  # by class name
    islands_mm3: float = 0  # removed from the prediction
    corrected: bool = False  # by hand, since it was predicted
    origin: str = ""  # what a ready model's card says of its results; every table of them repeats it
    appearance: list[float] = []  # the scan's own fingerprint

    def renamed(self, names: list[str]) -> "Quality":
        """With the classes' present names."""
        if len(names) != len(self.volumes) or names == list(self.volumes):
            return self
        pairs = zip(self.volumes, names, strict=True)
        new_flag = {flag.format(old): flag.format(new) for old, new in pairs for flag in (EMPTY, UNLIKE_VOLUME)}
        volumes = dict(zip(names, self.volumes.values(), strict=True))
        return self.model_copy(update={"volumes": volumes, "flags": [new_flag.get(flag, flag) for flag in self.flags]})

    def of_correction(self, volumes: dict[str, float], *further_flags: str) -> "Quality":
        """What was said of the scan still holds; what was said of the prediction does not."""
        of_labels = {flag.format(name) for name in self.volumes for flag in (EMPTY, UNLIKE_VOLUME)}
        of_labels |= {DISAGREEMENT, UNSURE, UNSURE_OF_SIDE}
        flags = [*further_flags, *(flag for flag in self.flags if flag not in of_labels)]
        origin = self.origin and f"corrected, from {self.origin}"
        return Quality(
            agreement=None, entropy=0, flags=flags, unit=self.unit, volumes=volumes, corrected=True, origin=origin
        )


def assess(image: Image, fused: FusedViews, counts: np.ndarray, model: Manifest) -> Quality:
    """`image` is without its padding, and `counts` has the voxels of each foreground class."""
    classes, training = model.settings.data.classes, model.fingerprint
    volumes = dict(zip(classes, (counts * image.grid.voxel_mm3).tolist(), strict=True))
    expected = training.always_present or ([] if counts.any() else list(classes))
    appearance = image.fingerprint()
    flags = [EMPTY.format(classes[value]) for value in expected if not volumes[value]]
    flags += [UNLIKE.format(what) for what in training.unlike(image.grid, appearance)]
    if model.settings.planes.window and image.scaling[0, 0] >= 0:  # neither air nor fat
        flags.append(UNLIKE.format("no Hounsfield units"))
    flags += [UNLIKE_VOLUME.format(classes[value]) for value in training.unlike_volumes(volumes)]
    agreement = mean_agreement(fused.dice_terms, counts > 0, np.isin(list(classes), training.always_present))
    if agreement < model.flagged_agreement(fused.views):
        flags.append(DISAGREEMENT if fused.views > 1 else UNSURE)
    return Quality(
        agreement=agreement,
        entropy=fused.entropy / max(1, int(counts.sum())),
        flags=flags,
        unit="pixels" if image.grid.is_picture else "volume_mm3",
        volumes={classes[value]: round(volume, 3) for value, volume in volumes.items()},
        origin=model.card.origin if model.card else "",
        appearance=appearance,
    )
