"""Slices of scans with their labels on top."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mpunet_variants.reports.figures import as_text, class_colours, save_figure
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image, LabelMap

PLANE_NAMES = ("sagittal", "coronal", "axial")
OPACITY = 0.5
LEGEND_CLASSES = 18  # then the colours repeat


def busiest_slice(labels: LabelMap, axis: int) -> int:
    amounts = np.count_nonzero(labels.indices, axis=tuple(other for other in range(3) if other != axis))
    return int(amounts.argmax()) if amounts.any() else len(amounts) // 2


def overlay(image: Image | None, labels: LabelMap, classes: list[int], axis: int, index: int) -> np.ndarray:
    """A stored slice across `axis`, in RGB; without an image, the labels lie on black."""
    where = (slice(None),) * axis + (index,)
    indices = labels.lookup(classes)[labels.indices[where]]
    grey = image.voxels[where][..., 0].astype(np.float32) if image else np.zeros(indices.shape)
    low, high = np.percentile(grey, [0.5, 99.5])
    rgb = np.repeat(np.clip((grey - low) / ((high - low) or 1), 0, 1)[..., None], 3, axis=-1)
    colours = class_colours(len(classes))[indices[indices > 0] - 1]
    rgb[indices > 0] += (OPACITY if image else 1) * (colours - rgb[indices > 0])
    return rgb


def show_plane(axes: Axes, rgb: np.ndarray, grid: Grid, axis: int, title: str) -> None:
    """Draw a plane across `axis` true to scale, with superior or anterior up."""
    across, up = np.delete(grid.spacing, axis)
    axes.imshow(np.rot90(rgb), aspect=up / across, interpolation="nearest")
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()


def add_class_legend(figure: Figure, classes: dict[int, str], place: Any) -> None:
    names = [as_text(name) for name in classes.values()][:LEGEND_CLASSES]
    patches = [Patch(color=colour) for colour in class_colours(len(names))]
    figure.legend(patches, names, loc=place, ncols=6, frameon=False, fontsize=9)


def save_overlays(
    path: Path, titles: list[str], scans: Iterable[tuple[Image, LabelMap]], classes: dict[int, str]
) -> None:
    """A row of three planes for each scan."""
    height = 2.9 * len(titles) + 0.7
    figure = Figure((9, height))
    figure.subplots_adjust(0.01, 0.7 / height, 0.99, 1 - 0.3 / height, 0.04, 0.14)
    for row, title, (image, labels) in zip(figure.subplots(len(titles), 3, squeeze=False), titles, scans, strict=True):
        for axis, axes in enumerate(row):
            rgb = overlay(image, labels, list(classes), axis, busiest_slice(labels, axis))
            show_plane(axes, rgb, image.grid, axis, as_text(f"{title}: {PLANE_NAMES[axis]}"))
    add_class_legend(figure, classes, "lower center")
    save_figure(path, figure)
