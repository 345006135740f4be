"""Slices of scans with their labels on top."""

from collections.abc import Iterable
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mpunet_variants.formats.colours import class_colours
from mpunet_variants.reports.figures import as_text
from mpunet_variants.reports.overlays import busiest_slices, overlay, shown_planes
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image, LabelMap

LEGEND_CLASSES = 18


def show_plane(axes: Axes, rgb: np.ndarray, grid: Grid, axis: int, title: str) -> None:
    """Draw a plane across `axis` true to scale, with superior or anterior up."""
    across, up = np.delete(grid.spacing, axis)
    axes.imshow(np.rot90(rgb), aspect=up / across)
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()


def add_class_legend(figure: Figure, classes: dict[int, str], place: Any) -> None:
    names = [as_text(name) for name in classes.values()][:LEGEND_CLASSES]
    patches = [Patch(color=colour) for colour in class_colours(len(names))]
    figure.legend(patches, names, loc=place, ncols=6, frameon=False, fontsize=9)


def overlays(titles: list[str], scans: Iterable[tuple[Image, LabelMap]], classes: dict[int, str]) -> Figure:
    """A row of three planes for each scan; pictures go two to a row."""
    panels = [
        (overlay(image, labels, list(classes), axis, index), image.grid, axis, as_text(f"{title} {planes[axis]}"))
        for title, (image, labels) in zip(titles, scans, strict=True)
        for axis, index in enumerate(busiest_slices(labels))
        if axis in (planes := shown_planes(image.grid))
    ]
    columns = 2 if len(panels) == len(titles) else 3
    rows = ceil(len(panels) / columns)
    height = 8.7 / columns * rows + 0.7
    figure = Figure((9, height))
    figure.subplots_adjust(0.01, 0.7 / height, 0.99, 1 - 0.3 / height, 0.04, 0.14)
    for number, panel in enumerate(panels, 1):
        show_plane(figure.add_subplot(rows, columns, number), *panel)
    add_class_legend(figure, classes, "lower center")
    return figure
