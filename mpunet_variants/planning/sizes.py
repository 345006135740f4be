"""The crop, the network and the augmentation that suit a cohort of volumes, under the `fast` preset."""

from typing import Any, NamedTuple

import numpy as np

from mpunet_variants.settings.schema import Network

SMALL_SIDE = 96  # pixels; up to here a crop sees much of the scan, and a view costs next to nothing
NARROW_PIXELS = 8  # a structure narrower than this is mostly outline
WIDE_PIXELS = 10  # and one wider has an inside that only its surroundings explain
FEW_SCANS = 30


class Size(NamedTuple):
    crop: int
    network: Network
    training: dict[str, Any]
    augmentation: dict[str, Any]
    spins: tuple[float, ...] = ()  # for thick slices, which have no other view to be checked by


def size_for(side: float, widths: list[float], scans: int, *, localised: bool) -> Size:
    """From a scan's side and each class's width, in pixels, and the number of labelled scans."""
    if side <= SMALL_SIDE:
        # Small scans are soon known by heart.
        augmentation = {"scanner": 0.5, "posed": 0.7, "elastic_probability": 0.5}
        crop = int(np.clip(8 * round(side / 8), 16, 40))
        if max(widths, default=0) < NARROW_PIXELS:
            return Size(min(crop, 32), Network(width=24, levels=3), {"batch_size": 12}, augmentation)
        network = Network(stem=2, width=32, max_width=96, levels=3)
        return Size(crop, network, {"batch_size": 16, "learning_rate": 0.007}, augmentation)
    # Where a localiser sees the wide structures whole, the main network can spend its time on the thin ones.
    if (min if localised else max)(widths, default=0) < WIDE_PIXELS:
        return Size(48, Network(stem=2, width=24, levels=3), {"minutes": 30}, {"scanner": 0.3})
    # An organ's size and turn vary more between people than a few dozen of them show.
    augmentation = {"scanner": 0.4, "posed": 0.9, "spin_degrees": 30, "zoom": 0.35, "intensity": 0.25}
    training = {"minutes": 30, "batch_size": 6, "wider_from_minutes": 25 if scans >= FEW_SCANS else None}
    network = Network(stem=2, width=24, max_width=96, levels=4)
    return Size(96, network, training, augmentation | {"elastic_probability": 0.6}, (-25, 25))
