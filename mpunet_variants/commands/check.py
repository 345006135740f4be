"""Find a cohort, check it, and describe it."""

from collections import Counter
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.checking import Cohort, SubjectOptions, checked_cohort
from mpunet_variants.cohort.layouts import find_dataset
from mpunet_variants.cohort.survey import label_names, read_case
from mpunet_variants.errors import MpvError
from mpunet_variants.reports.figures import figure_bytes
from mpunet_variants.reports.slices import overlays
from mpunet_variants.settings.config_file import full_key
from mpunet_variants.support.console import listed, say, say_table
from mpunet_variants.support.files import PathLike
from mpunet_variants.support.provenance import OutputFolder

PICTURED_CASES = 4
PICTURE, PICTURE_FORMATS = "mpv-check.png", (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".pdf", ".svg")


def check(
    data: PathLike,
    *,
    subjects: PathLike | None = None,
    subject_pattern: str | None = None,
    independent_cases: bool = False,
    series: str | None = None,
    echo: int | None = None,
    relabel: Mapping[int | str, int] | None = None,
    settings: Mapping[str, Any] | None = None,
    picture: PathLike | None = None,
) -> Cohort:
    """Check a data folder and print a summary. Raises `MpvError`, listing every problem, if there are any.

    `data` is a folder of scans and labels, or a table of cases. `subjects` (a table), `subject_pattern` (a regular
    expression on case names) or `independent_cases` says which cases are one person's. `series` and `echo` (from 1)
    choose within a scan, and `relabel` maps stored label values or names to new values. `picture` is a file, or a
    folder, for some slices with their labels. For example:

        cohort = check("knees", subject_pattern="^([0-9]+)_")
        cohort.case_properties[cohort.cases[0].name].grid.spacing  # (3,), in mm
    """
    target = _picture_path(Path(picture)) if picture else None
    who = SubjectOptions(subjects, subject_pattern, independent_cases)
    overrides = with_options(settings, series=series, echo=echo, relabel=relabel)
    cohort = checked_cohort(find_dataset(Path(data), overrides.get("data.series")), who, overrides, None)
    describe(cohort, cohort.classes(cohort.cases), target, None)
    say(f"No problems found. Next: mpv init-project PROJECT --data {data}")
    return cohort


def with_options(settings: Mapping[str, Any] | None, **options: Any) -> dict[str, Any]:
    """Overrides by their full keys, with the options that stand for settings."""
    given = {**(settings or {}), **{name: value for name, value in options.items() if value not in (None, {})}}
    return {full_key(key): value for key, value in given.items()}


def _picture_path(path: Path) -> Path:
    if path.is_dir() or not path.suffix:
        return path / PICTURE
    if path.suffix.lower() not in PICTURE_FORMATS:
        raise MpvError(f"Cannot draw into {path}. Name a folder, or a file ending in {', '.join(PICTURE_FORMATS)}.")
    return path


def _range_row(title: str, triples: list[Any]) -> list[str]:
    lowest_median_highest = np.percentile(triples, [0, 50, 100], axis=0)
    return [title, *(" x ".join(f"{value:.4g}" for value in row) for row in lowest_median_highest)]


def describe(cohort: Cohort, classes: dict[int, str], picture: Path | None, cache: Cache | None) -> None:
    scans = list(cohort.case_properties.values())
    subjects = {case.subject for case in cohort.cases}
    say(f"{len(scans)} cases of {len(subjects)} subjects; channels: {cohort.reading.channels}.")
    if len(times := cohort.cases[0].open_image(cohort.reading).echo_times_ms) > 1:
        say(f"The channels are echoes, at {listed((f'{time:g}' for time in times), 64)} ms in {cohort.cases[0].name}.")
    rows = [_range_row("shape", [s.shape for s in scans]), _range_row("spacing, mm", [s.grid.spacing for s in scans])]
    say_table(
        "Grids, along the axes nearest to right, anterior and superior:", ["", "lowest", "median", "highest"], rows
    )
    holders = Counter(value for scan in scans for value in scan.values)
    say_table(
        "Classes:", ["name", "label", "cases"], [[name, value, holders[value]] for value, name in classes.items()]
    )
    if masked := [f"{name} ({scan.non_finite})" for name, scan in cohort.case_properties.items() if scan.non_finite]:
        say(f"NaN or infinite voxels, treated as background: {listed(masked)}.")
    if empty := [name for name, scan in cohort.case_properties.items() if not set(scan.values) & set(classes)]:
        say(f"No foreground in the labels: {listed(empty)}.")
    if picture:
        shown = cohort.cases[:: ceil(len(cohort.cases) / PICTURED_CASES)]
        loaded = (
            cache.scan(cohort.case_properties[case.name])
            if cache
            else read_case(case, cohort.reading, label_names(cohort.case_properties))
            for case in shown
        )
        figure = overlays([case.name for case in shown], ((scan.image, scan.labels) for scan in loaded), classes)
        OutputFolder(picture.parent).write(picture.name, figure_bytes(figure, picture.suffix[1:].lower()))
        say(f"Wrote {picture}: look whether the labels lie on the anatomy.")
