"""Overlap, surface and volume scores of one prediction."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from mpunet_variants.evaluation.surfaces import surface_distances
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap

MEASURES = (
    *("dice", "precision", "recall", "hd95_mm", "assd_mm", "surface_dice"),
    *("volume_error_mm3", "volume_error_percent", "reference_mm3", "predicted_mm3"),
)
TOLERANCE_MM = 1.0
Box = tuple[slice, ...]


def score_case(
    reference: LabelMap,
    prediction: LabelMap,
    stored: Grid,
    *,
    ignore: int | None = None,
    inside: np.ndarray | None = None,
    tolerance_mm: float = TOLERANCE_MM,
) -> list[dict[str, Any]]:
    """Return a row of `MEASURES` for each value that is in either map.

    Voxels that the reference marks `ignore`, or that are not `inside`, an (x, y, z) mask on the canonical grid, count
    for nothing. Surfaces are built in the axis order of `stored`, the reference's grid: their areas depend on it.
    """
    if ignore in reference.values:
        inside = without_label(inside, reference, ignore)
    boxes: dict[int, list[Box]] = defaultdict(list)
    for labels in (reference, prediction):
        for index, box in enumerate(ndimage.find_objects(labels.indices), 1):
            if box:
                boxes[int(labels.values[index])].append(box)
    axes = [axis for axis, side in enumerate(stored.shape) if side > 1]
    steps_mm = stored.voxel_to_world[:3, axes]

    def mask_of(labels: LabelMap, value: int, box: Box) -> np.ndarray:
        index = labels.values.tolist().index(value) if value in labels.values else -1
        mask: np.ndarray = np.equal(stored.from_canonical(labels.indices[box]), index, order="C")
        if inside is not None:
            mask &= stored.from_canonical(inside[box])
        return mask.reshape([mask.shape[axis] for axis in axes])

    def row_of(value: int) -> dict[str, Any] | None:
        spans_by_axis = zip(*boxes[value], strict=True)
        box = tuple(slice(min(s.start for s in spans), max(s.stop for s in spans)) for spans in spans_by_axis)
        actual, predicted = mask_of(reference, value, box), mask_of(prediction, value, box)
        if not (actual.any() or predicted.any()):
            return None
        return {"label": value} | _measures(actual, predicted, steps_mm, stored.voxel_mm3, tolerance_mm)

    return [row for value in sorted(boxes.keys() - {ignore}) if (row := row_of(value))]


def without_label(inside: np.ndarray | None, labels: LabelMap, value: int | None) -> np.ndarray:
    """The voxels of `inside`, or of the whole grid, that do not have this value."""
    kept: np.ndarray = labels.indices != labels.values.tolist().index(value)
    if inside is not None:
        kept &= inside
    return kept


def _measures(
    reference: np.ndarray, prediction: np.ndarray, steps_mm: np.ndarray, voxel_mm3: float, tolerance_mm: float
) -> dict[str, float]:
    actual, predicted = int(np.count_nonzero(reference)), int(np.count_nonzero(prediction))
    both = sum(int(np.count_nonzero(a & b)) for a, b in zip(reference, prediction, strict=True))  # spares a volume
    surface = np.inf, np.inf, 0.0  # a miss
    if actual and predicted:
        distances = surface_distances(reference, prediction, steps_mm)
        surface = distances.hd95(), distances.assd(), distances.surface_dice(tolerance_mm)
    overlap = 2 * both / (actual + predicted), both / max(predicted, 1), both / max(actual, 1)
    error = (predicted - actual) * voxel_mm3, 100 * (predicted - actual) / actual if actual else np.inf
    return dict(zip(MEASURES, (*overlap, *surface, *error, actual * voxel_mm3, predicted * voxel_mm3), strict=True))


def with_undefined(rows: list[dict[str, Any]], classes: Iterable[int]) -> list[dict[str, Any]]:
    """One case's rows for all of `classes`; a class in neither map has no scores."""
    by_label = {row["label"]: row for row in rows}
    return [by_label.get(value, {"label": value} | dict.fromkeys(MEASURES, np.nan)) for value in classes]
