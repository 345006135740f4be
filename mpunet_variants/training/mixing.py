"""Batches that mix labelled slices with strongly changed slices of pseudo-labelled scans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpunet_variants.settings.config_file import changed
from mpunet_variants.settings.schema import Settings
from mpunet_variants.training.batches import Batch, Batches

PSEUDO_STREAM, PASTING_STREAM = 2, 3
PASTED_SIDE = 0.25, 0.75  # of the crop's
STRONG = {"posed": 0.9, "scanner": 0.7, "intensity": 0.25}  # at least


def strongly_augmented(settings: Settings) -> Settings:
    stronger = {name: max(value, getattr(settings.augmentation, name)) for name, value in STRONG.items()}
    return changed(settings, **stronger)


@dataclass(frozen=True)
class MixedBatches:
    labelled: Batches | None
    pseudo: Batches
    share: float  # of pseudo-labelled slices, beside labelled ones
    settings: Settings

    def draw(self, seed: Sequence[int], size: int, foreground: float) -> Batch:
        rng = np.random.default_rng([self.settings.seed, PASTING_STREAM, *seed])
        count = int(self.share * size + rng.random()) if self.labelled else size
        parts = [self.pseudo.draw((PSEUDO_STREAM, *seed), count, foreground)] if count else []
        parts += [self.labelled.draw(seed, size - count, foreground)] if self.labelled and count < size else []
        pixels, soft_labels = map(np.concatenate, zip(*parts, strict=True))
        paste_boxes((pixels, soft_labels), self.settings.unlabelled.pasting * self.pseudo.strength, rng)
        return pixels, soft_labels


def paste_boxes(batch: Batch, share: float, rng: np.random.Generator) -> None:
    """Give that share of the slices a box of another's, labels and all (CutMix, arXiv:1905.04899), in place."""
    size, crop = batch[0].shape[:2]
    for target in np.flatnonzero(rng.random(size) < share) if size > 1 else ():
        source, sides = (target + rng.integers(1, size)) % size, (crop * rng.uniform(*PASTED_SIDE, 2)).astype(int)
        starts = rng.integers(crop - sides + 1)
        box = tuple(map(slice, starts, starts + sides))
        for array in batch:
            array[target][box] = array[source][box]
