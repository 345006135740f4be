"""Find a cohort, check it, and describe it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpunet_variants.cohort.cache import Cache, CaseProperties
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.dicom_cases import without_patient_names
from mpunet_variants.cohort.layouts import Dataset, find_dataset
from mpunet_variants.cohort.subjects import with_subjects
from mpunet_variants.cohort.survey import Pair, label_names, survey
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.reports.figures import figure_bytes
from mpunet_variants.reports.slices import overlays
from mpunet_variants.settings.config_file import full_key, validated
from mpunet_variants.settings.schema import Reading, unnamed
from mpunet_variants.support.console import listed, say, say_table
from mpunet_variants.support.files import PathLike
from mpunet_variants.support.provenance import OutputFolder

PICTURED_CASES = 4
PICTURE, PICTURE_FORMATS = "mpv-check.png", (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".pdf", ".svg")


@dataclass(frozen=True)
class Cohort:
    """Cases that passed every check."""

    cases: list[Case]
    case_properties: dict[str, CaseProperties]
    reading: Reading
    class_names: dict[int, str]

    def classes(self, cases: list[Case]) -> dict[int, str]:
        values = {value for case in cases for value in self.case_properties[case.name].values} - {
            self.reading.ignore_label
        }
        return {value: self.class_names.get(value, unnamed(value)) for value in sorted(values)}


@dataclass(frozen=True)
class SubjectOptions:
    """What the user said of who is who."""

    table: PathLike | None = None
    pattern: str | None = None
    independent: bool = False

    def __bool__(self) -> bool:
        return bool(self.table or self.pattern or self.independent)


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

    `picture` is a file, or a folder, for some slices with their labels.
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


def checked_cohort(dataset: Dataset, who: SubjectOptions, overrides: Mapping[str, Any], cache: Cache | None) -> Cohort:
    given = {full_key(key).removeprefix("data."): value for key, value in overrides.items()}
    values = {"ignore_label": dataset.ignore_label, "channels": dataset.channels} | given
    reading = validated(Reading, {name: values[name] for name in Reading.model_fields if name in values}, "--set")
    if reading.echo and "channels" not in given:
        reading = reading.model_copy(update={"channels": 1})
    dataset.report()
    table = Path(who.table) if who.table else None if who else dataset.subjects_table
    cases = dataset.cases
    try:
        cases = with_subjects(cases, table, who.pattern, independent=who.independent)
    except MpvError as error:
        dataset.problems.append(str(error))
    cases = without_patient_names(cases)
    case_properties = survey(cases, reading, cache, dataset.problems)
    names = {int(key.removeprefix("classes.")): str(name) for key, name in given.items() if key.startswith("classes.")}
    named = label_names(case_properties)
    if dataset.declared_values and "classes" not in given:
        _check_declared(
            cases,
            case_properties,
            {*dataset.declared_values, *names, *named, *reading.relabel.values(), reading.ignore_label},
        )
    # With the files' names for their labels kept here, the classes' own names are free to change.
    relabel = {name: value for value, name in named.items()} | reading.relabel
    reading = reading.model_copy(update={"channels": len(case_properties[cases[0].name].scaling), "relabel": relabel})
    return Cohort(cases, case_properties, reading, dataset.class_names | named | names)


def _check_declared(cases: list[Case], case_properties: dict[str, CaseProperties], declared: set[int | None]) -> None:
    holders = defaultdict(list)
    for case in cases:
        for value in set(case_properties[case.name].values) - declared:
            holders[value].append(case.labels[0])
    raise_all(
        [
            f"The label {value} is not in dataset.json, but is in {listed(paths)}. Correct those files, add it to "
            f"dataset.json, or name it with --set classes.{value}=NAME."
            for value, paths in sorted(holders.items())
        ]
    )


def describe(cohort: Cohort, classes: dict[int, str], picture: Path | None, cache: Cache | None) -> None:
    scans = list(cohort.case_properties.values())
    subjects = {case.subject for case in cohort.cases}
    say(f"{len(scans)} cases of {len(subjects)} subjects; channels: {cohort.reading.channels}.")
    if len(times := cohort.cases[0].open_image(cohort.reading).echo_times_ms) > 1:
        say(f"The channels are echoes, at {listed((f'{time:g}' for time in times), 64)} ms in {cohort.cases[0].name}.")
    say_table(
        "Grids, along the axes nearest to right, anterior and superior:",
        ["", "lowest", "median", "highest"],
        [
            [
                name,
                *(" x ".join(f"{n:.4g}" for n in row) for row in np.percentile(np.array(values), [0, 50, 100], axis=0)),
            ]
            for name, values in [("shape", [s.shape for s in scans]), ("spacing, mm", [s.grid.spacing for s in scans])]
        ],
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
        shown = cohort.cases[:: -(-len(cohort.cases) // PICTURED_CASES)]
        loaded = (
            cache.scan(cohort.case_properties[case.name])
            if cache
            else Pair.open(case, cohort.reading, label_names(cohort.case_properties)).read()[1]
            for case in shown
        )
        figure = overlays([case.name for case in shown], ((scan.image, scan.labels) for scan in loaded), classes)
        OutputFolder(picture.parent).write(picture.name, figure_bytes(figure, picture.suffix[1:].lower()))
        say(f"Wrote {picture}: look whether the labels lie on the anatomy.")
