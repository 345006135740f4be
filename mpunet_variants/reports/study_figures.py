"""The figures of a study."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from math import ceil
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mpunet_variants.errors import MpvError
from mpunet_variants.evaluation.results import Results, case_of_row
from mpunet_variants.evaluation.statistics import RUN, subject_dice
from mpunet_variants.formats.colours import class_colours
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels, widened
from mpunet_variants.formats.reading import load_image
from mpunet_variants.reports.figures import as_text
from mpunet_variants.reports.overlays import overlay, shown_planes
from mpunet_variants.reports.slices import LEGEND_CLASSES, add_class_legend, show_plane
from mpunet_variants.support.console import warn
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED, Image, LabelMap

FIGURE_NAMES = ("boxes", "median_case", "errors", "roc", "curves")
FALSE_POSITIVE, FALSE_NEGATIVE = np.array([0.84, 0.15, 0.16]), np.array([0.12, 0.47, 0.71])


@dataclass(frozen=True)
class Illustration:
    name: str
    title: str
    note: str
    figure: Figure


def run_title(model: str, views: str) -> str:
    noun = "view" if views == "1" else "views"
    return as_text(f"{model}, {views} {noun}" if views else model)


def study_figures(results: Results) -> Iterator[Illustration]:
    yield _box_plot(results)
    try:
        yield from _median_case(results)
    except MpvError as error:
        warn(f"The report has no pictures of a case: {error}")
    if len(results.roc):
        yield _threshold_curves(results)
    if len(results.curves):
        yield _learning_curves(results)


def _limits(results: Results) -> str:
    return f", limited by {results.limited_by}" if results.limited_by else ""


def _box_plot(results: Results) -> Illustration:
    dice = subject_dice(results.scores)
    figure = Figure((8, 1.1 + 0.4 * len(dice)), layout="constrained")
    axes = figure.subplots()
    names = [run_title(*run) for run in dice]
    axes.boxplot(list(dice.values()), tick_labels=names, orientation="horizontal", widths=0.6, showmeans=True)
    axes.set_xlabel("a subject's mean Dice" + _limits(results))
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    note = "Median, quartiles and mean (triangle); whiskers reach the last subject within 1.5 interquartile ranges."
    return Illustration("boxes", "Dice across subjects", note, figure)


def _learning_curves(results: Results) -> Illustration:
    figure = Figure((9, 3.6), layout="constrained")
    runs = results.curves.groupby(RUN, sort=False)
    colours = class_colours(len(runs))
    titles = {"loss": "Training loss", "validation_dice": "Dice on validation slices"}
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for colour, (_, rows) in zip(colours, runs, strict=True):
            for _, fold in rows.groupby("fold"):
                axes.plot(fold["step"], fold[column], ".-", color=colour, linewidth=0.8, markersize=3, alpha=0.8)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    names = [run_title(*run) for run, _ in runs]
    figure.legend([Patch(color=colour) for colour in colours], names, loc="outside right center", frameon=False)
    return Illustration("curves", "Learning curves", "One line for each fold.", figure)


def _threshold_curves(results: Results) -> Illustration:
    figure = Figure((9, 4.4), layout="constrained")
    roc, precision = figure.subplots(1, 2)
    lines = results.roc.groupby([*RUN, "name"], sort=False)
    for colour, ((model, views, name), rows) in zip(class_colours(len(lines)), lines, strict=True):
        label = f"{run_title(model, views)}: {as_text(name)}"
        roc.plot(rows["false_positive_rate"], rows["sensitivity"], color=colour, label=" " + label)
        precision.plot(rows["sensitivity"], rows["precision"], color=colour)
    roc.set(title="ROC" + _limits(results), xlabel="1 - specificity", ylabel="sensitivity")
    precision.set(title="Precision and recall", xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05))
    roc.legend(handles=roc.get_lines()[:LEGEND_CLASSES], loc="lower right", frameon=False, fontsize=9)
    for axes in (roc, precision):
        axes.grid(alpha=0.3)
    return Illustration(
        "roc", "ROC and precision-recall curves", f"Of all cases' pixels together{_limits(results)}.", figure
    )


def _median_case(results: Results) -> Iterator[Illustration]:
    dice = results.scores.groupby("case")["dice"].mean().dropna().sort_values(kind="stable")
    if dice.empty or (rows := results.files[results.files["case"] == dice.index[len(dice) // 2]]).empty:
        return
    # Of each model, the run with the most views.
    shown = {row["model"]: row for row in sorted(rows.to_dict("records"), key=lambda row: int(row["views"] or 0))}
    first: Any = next((row for row in shown.values() if row["image"]), rows.iloc[0])

    classes = dict(results.scores[["label", "name"]].drop_duplicates("label").to_numpy().tolist())
    case, reading = case_of_row(first)
    ignore = reading.ignore_label
    scan = case.open_image(reading) if case.image else None
    sources = {
        run_title(r["model"], r["views"]): open_labels(r["prediction"], reading.orientation) for r in shown.values()
    }
    source = case.open_labels(reading, classes)
    source = on_grid_of(source, scan) if scan else reduce(widened, sources.values(), source)
    reference, image = load_labels(source, classes, ignore), load_image(scan) if scan else None
    predictions = {title: load_labels(on_grid_of(each, source), classes, ignore) for title, each in sources.items()}
    depths = {title: _depths(reference, each, list(classes), ignore) for title, each in predictions.items()}
    yield Illustration(
        "median_case",
        f"The median case, {first['case']}",
        "The case of median Dice, on the slice with the most reference foreground.",
        _side_by_side(image, {"reference": reference} | predictions, classes, next(iter(depths.values()))),
    )
    note = (
        "False positives and negatives, summed along each axis over the reference's outline; deeper colour means "
        "more voxels, on one scale for each row. A voxel of the wrong class counts as both."
    )
    if "mask" in results.limited_by:
        note += " Errors outside the mask are drawn too, although they are not scored."
    yield Illustration("errors", f"Where the errors of {first['case']} lie", note, _projections(reference.grid, depths))


def _depths(reference: LabelMap, prediction: LabelMap, classes: list[int], ignore: int | None) -> list[np.ndarray]:
    """For each axis, (3, rows, columns) voxels along it: false positives, false negatives and the reference's."""
    x, y, z = reference.grid.shape
    depths = [np.zeros((3, *sides), np.int32) for sides in ((y, z), (x, z), (x, y))]
    reference_table, prediction_table = reference.lookup(classes, ignore), prediction.lookup(classes)
    for plane in range(x):  # whole masks would take gigabytes of a large scan
        actual, predicted = reference_table[reference.indices[plane]], prediction_table[prediction.indices[plane]]
        known = actual != IGNORED
        wrong, present = known & (predicted != actual), known & (actual > 0)
        masks = np.stack([wrong & (predicted > 0), wrong & present, present])
        depths[0] += masks
        depths[1][:, plane], depths[2][:, plane] = masks.sum(axis=1, dtype=np.int32), masks.sum(axis=2, dtype=np.int32)
    return depths


def _side_by_side(
    image: Image | None, panels: dict[str, LabelMap], classes: dict[int, str], depths: list[np.ndarray]
) -> Figure:
    grid = panels["reference"].grid
    rows, columns = ceil(len(panels) / 3), min(3, len(panels))
    figure = Figure((3.2 * columns, 2.9 * rows + 0.4), layout="constrained")
    axis = int(grid.flat_axis if grid.is_picture else np.argmax(grid.spacing.round(2)))
    foreground = depths[1][2].sum(axis=1), depths[0][2].sum(axis=1), depths[0][2].sum(axis=0)  # of each slice
    index = int(foreground[axis].argmax()) if foreground[axis].any() else grid.shape[axis] // 2
    for number, (title, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        show_plane(axes, overlay(image, labels, list(classes), axis, index), grid, axis, title)
    add_class_legend(figure, classes, "outside lower center")
    return figure


def _projections(grid: Grid, depths: dict[str, list[np.ndarray]]) -> Figure:
    planes, count = shown_planes(grid), len(depths)
    size = (max(6, 3 * count), 6.2 if count == 1 else 3.7) if len(planes) == 1 else (max(4, 2 * count), 6.6)
    figure = Figure(size, layout="constrained")
    for axis, row in zip(planes, figure.subplots(len(planes), count, squeeze=False), strict=True):
        errors = [np.moveaxis(each[axis][:2], 0, -1) for each in depths.values()]
        deepest = max((np.percentile(each[each > 0], 98) for each in errors if each.any()), default=1)
        for axes, title, error in zip(row, depths, errors, strict=True):
            outline = 1 - 0.12 * (depths[title][axis][2] > 0)[..., None]
            ink = np.clip(error / deepest, 0, 1) @ (1 - np.array([FALSE_POSITIVE, FALSE_NEGATIVE]))
            heading = f"{title}\n{planes[axis]}" if axis == min(planes) else planes[axis]
            show_plane(axes, np.clip(outline - ink, 0, 1), grid, axis, heading.strip())
    patches = [Patch(color=tuple(colour)) for colour in (FALSE_POSITIVE, FALSE_NEGATIVE)]
    figure.legend(patches, ["false positive", "false negative"], loc="outside lower center", ncols=2, frameon=False)
    return figure
