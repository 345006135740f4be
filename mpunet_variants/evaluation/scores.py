"""Overlap, surface and volume scores of one prediction."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy import ndimage

from mpunet_variants.evaluation.surfaces import surface_distances
from mpunet_variants.formats.labels import load_labels
from mpunet_variants.formats.source import Source
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap, is_white

MEASURES = (
    *("dice", "precision", "recall", "hd95_mm", "assd_mm", "surface_dice"),
    *("volume_error_mm3", "volume_error_percent", "reference_mm3", "predicted_mm3"),
)
TOLERANCE_MM = 1.0


def read_as_scored(source: Source, classes: Mapping[int, str], ignore: int | None) -> LabelMap:
    """A label map with the values of `classes`. White in a picture is the one class, unless it marks what to ignore."""
    labels = load_labels(source, classes)
    return labels if is_white({ignore or 0}) else labels.respelt(classes)


def score_case(
    truth: LabelMap,
    guess: LabelMap,
    stored: Grid,
    *,
    classes: Iterable[int] | None = None,
    ignore: int | None = None,
    inside: np.ndarray | None = None,
    tolerance_mm: float = TOLERANCE_MM,
) -> list[dict[str, Any]]:
    """Return a row for each of `classes` (by default, every value) that is in either map.

    Voxels that `truth` marks `ignore`, or that are not `inside`, count for nothing. Surfaces are built in the
    axis order of `stored`, the reference's grid, because surface-distance's areas depend slightly on it.
    """
    if ignore in truth.values:
        known = truth.indices != truth.values.tolist().index(ignore)
        inside = known if inside is None else inside & known
    volumes = [labels.indices if inside is None else labels.indices * inside for labels in (truth, guess)]
    # For each map, every value's index and bounding box.
    found = [
        {int(labels.values[n]): (n, box) for n, box in enumerate(ndimage.find_objects(volume), 1) if box}
        for labels, volume in zip((truth, guess), volumes, strict=True)
    ]
    values = (set(found[0]) | set(found[1])) - {ignore}
    axes = [axis for axis, side in enumerate(stored.shape) if side > 1]
    rows = []
    for value in sorted(values if classes is None else values & set(classes)):
        boxes = zip(*(side[value][1] for side in found if value in side), strict=True)
        box = tuple(slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in boxes)
        masks = [volume[box] == side.get(value, [-1])[0] for volume, side in zip(volumes, found, strict=True)]
        a, b = (stored.from_canonical(mask) for mask in masks)
        a, b = (np.ascontiguousarray(mask).reshape([mask.shape[axis] for axis in axes]) for mask in (a, b))
        rows.append({"label": value} | _measures(a, b, stored.voxel_to_world[:3, axes], stored.voxel_mm3, tolerance_mm))
    return rows


def _measures(
    truth: np.ndarray, guess: np.ndarray, steps_mm: np.ndarray, voxel_mm3: float, tolerance_mm: float
) -> dict[str, float]:
    true, guessed, both = (int(np.count_nonzero(mask)) for mask in (truth, guess, truth & guess))
    surface = np.inf, np.inf, 0.0  # a miss
    if true and guessed:
        distances = surface_distances(truth, guess, steps_mm)
        surface = distances.hd95(), distances.assd(), distances.surface_dice(tolerance_mm)
    overlap = 2 * both / (true + guessed), both / max(guessed, 1), both / max(true, 1)
    error = (guessed - true) * voxel_mm3, 100 * (guessed - true) / true if true else np.inf
    return dict(zip(MEASURES, (*overlap, *surface, *error, true * voxel_mm3, guessed * voxel_mm3), strict=True))


def with_undefined(rows: list[dict[str, Any]], classes: Iterable[int]) -> list[dict[str, Any]]:
    """One case's rows for all of `classes`; a class in neither map has no scores."""
    by_label = {row["label"]: row for row in rows}
    return [by_label.get(value, {"label": value} | dict.fromkeys(MEASURES, np.nan)) for value in classes]
