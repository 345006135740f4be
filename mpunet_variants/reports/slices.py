"""Slices of scans with their labels on top."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mpunet_variants.reports.figures import as_text, class_colours, save_figure
from mpunet_variants.volumes.volume import Image, LabelMap

PLANE_NAMES = ("sagittal", "coronal", "axial")
OPACITY = 0.5
LEGEND_CLASSES = 18  # then the colours repeat


def overlay(image: Image, labels: LabelMap, classes: list[int], axis: int) -> np.ndarray:
    """The stored slice across `axis` with the most foreground, as RGB rows with superior or anterior up."""
    others = tuple(other for other in range(3) if other != axis)
    amounts = np.count_nonzero(labels.indices, axis=others)
    index = int(amounts.argmax()) if amounts.any() else len(amounts) // 2
    where = (slice(None),) * axis + (index,)
    grey = image.voxels[where][..., 0].astype(np.float32)
    low, high = np.percentile(grey, [0.5, 99.5])
    rgb = np.repeat(np.clip((grey - low) / ((high - low) or 1), 0, 1)[..., None], 3, axis=-1)
    indices = labels.lookup(classes)[labels.indices[where]]
    rgb[indices > 0] += OPACITY * (class_colours(len(classes))[indices[indices > 0] - 1] - rgb[indices > 0])
    return np.rot90(rgb)


def save_overlays(
    path: Path, titles: list[str], scans: Iterable[tuple[Image, LabelMap]], classes: dict[int, str]
) -> None:
    """A row of three planes for each scan."""
    height = 2.9 * len(titles) + 0.7
    figure = Figure((9, height))
    figure.subplots_adjust(0.01, 0.7 / height, 0.99, 1 - 0.3 / height, 0.04, 0.14)
    for row, title, (image, labels) in zip(figure.subplots(len(titles), 3, squeeze=False), titles, scans, strict=True):
        for axis, axes in enumerate(row):
            across, up = np.delete(image.grid.spacing, axis)
            axes.imshow(overlay(image, labels, list(classes), axis), aspect=up / across, interpolation="nearest")
            axes.set_title(as_text(f"{title}: {PLANE_NAMES[axis]}"), fontsize=9)
            axes.set_axis_off()
    names = [as_text(name) for name in classes.values()][:LEGEND_CLASSES]
    patches = [Patch(color=colour) for colour in class_colours(len(names))]
    figure.legend(patches, names, loc="lower center", ncols=6, frameon=False, fontsize=9)
    save_figure(path, figure)
