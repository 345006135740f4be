"""A project's unlabelled scans: finding them, whose they are, and the table that lists them."""

import filecmp
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from mpunet_variants.cohort.cases import TRAIN, Case, located, path_cell
from mpunet_variants.cohort.checking import SubjectOptions
from mpunet_variants.cohort.discovery import by_name, child, images_at, with_channels_grouped, with_contrasts_grouped
from mpunet_variants.cohort.layouts import SUBJECT_TABLES, shared_contrasts
from mpunet_variants.cohort.newcomers import with_subjects_among
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.headers import header_problems, warn_of_notes
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.columns import identifier_key, normal_text
from mpunet_variants.support.console import listed, notice, progress, say
from mpunet_variants.support.grouping import by_key
from mpunet_variants.support.tables import read_table, table_bytes

COLUMNS = ("case", "subject", "image")


def find_unlabelled(paths: list[Path], series: str | None, labelled: list[Case]) -> list[Case]:
    """As cases without labels or subjects. Files of channels are gathered as those of the `labelled` cases are."""
    problems: list[str] = []
    named = by_name(images_at(paths, problems, series), problems)
    raise_all(problems)
    scans = with_channels_grouped(named)
    if labelled and len(labelled[0].image) == 1:  # then knee_0000 and knee_0001 are two scans
        several = {path for files in scans.values() if len(files) > 1 for path in files}
        scans = with_channels_grouped(named, [name for name, path in named.items() if path in several])
    scans = with_contrasts_grouped(scans, shared_contrasts(labelled) if labelled else [])
    return [Case(name, image, ()) for name, image in sorted(scans.items())]


def subject_tables(paths: Iterable[Path]) -> list[Path]:
    return [table for path in paths if path.is_dir() and (table := child(path, *SUBJECT_TABLES))]


def _check_headers(pool: list[Case], reading: Reading, known: list[Case]) -> None:
    """Also against a known scan's. No voxel is read."""
    sources, problems = [], []
    with progress("Reading headers") as update:
        for done, case in enumerate(pool, 1):
            try:
                sources.append(case.open_image(reading))
            except MpvError as error:
                problems.append(str(error))
            update(done / len(pool), case.name)
    warn_of_notes(sources)
    every = [case.open_image(reading) for case in known[:1]] + sources
    for source in every[1:]:
        if source.channels != every[0].channels:
            problems.append(
                f"{source.path} has {source.channels} channels, echoes or time points, but {every[0].path} has "
                f"{every[0].channels}. Remove it, or pick one with --echo."
            )
        elif source.grid.is_picture != every[0].grid.is_picture:
            problems.append(f"Of {source.path} and {every[0].path}, one is a single plane. Keep one kind.")
    raise_all(problems + header_problems(every))


def copies_of(cases: Sequence[Case], others: Sequence[Case]) -> dict[str, Case]:
    """By their names, the cases whose scan is one of the `others`' files, or a copy of it."""

    def files(case: Case) -> list[Path]:
        return [file for path in case.image for file in (sorted(path.iterdir()) if path.is_dir() else [path])]

    def sizes(case: Case) -> tuple[int, ...]:
        return tuple(file.stat().st_size if file.is_file() else -1 for file in files(case))

    def is_copy(case: Case, other: Case) -> bool:
        pairs = zip(files(case), files(other), strict=True)
        return all(a.resolve() == b.resolve() or (a.is_file() and filecmp.cmp(a, b, False)) for a, b in pairs)

    alike = by_key(others, sizes)
    return {case.name: other for case in cases for other in alike[sizes(case)] if is_copy(case, other)}


def checked_pool(
    found: list[Case], reading: Reading, labelled: list[Case], pool: list[Case], who: SubjectOptions, tables: list[Path]
) -> list[Case]:
    """Those of the `found` scans that may join the `pool`, with their subjects."""
    known = labelled + pool
    if copies := copies_of(found, known):
        say(f"Of the unlabelled scans, these are in the project already: {listed(copies)}.")
    # A copy under another name shows whose the scans with names like that one are.
    aliases = [replace(c, subject=copies[c.name].subject) for c in found if c.name in copies]
    new = [case for case in found if case.name not in copies]
    if clashes := sorted({case.name for case in new} & {case.name for case in pool}):
        raise MpvError(f"The project has other unlabelled scans called {listed(clashes)}. Rename the new ones.")
    _check_headers(new, reading, known)
    new = with_subjects_among(new, known + aliases, who, tables)
    held_out = {case.subject for case in new if case.role not in ("", TRAIN)}
    if left := [case.name for case in new if case.subject in held_out]:
        notice(f"Left out, since a table gives their subjects to validation or testing: {listed(left)}.")
    return [case for case in new if case.subject not in held_out]


def for_training(pool: Iterable[Case], cases: Iterable[Case]) -> list[Case]:
    """Without the subjects of validation and test cases."""
    held_out = {identifier_key(case.subject) for case in cases if case.role != TRAIN}
    return sorted((case for case in pool if identifier_key(case.subject) not in held_out), key=lambda case: case.name)


def read_pool(path: Path) -> list[Case]:
    rows = read_table(path, COLUMNS) if path.exists() else []
    raise_all(
        [
            f"{path}: the row '{row['case'] or row['image']}' has no {column}. Fill it in."
            for row in rows
            for column in COLUMNS
            if not row[column]
        ]
    )
    return [
        Case(
            normal_text(row["case"]),
            located(row["image"], path.parent),
            (),
            normal_text(row["subject"]),
            subject_from=row.get("subject_from", ""),
        )
        for row in rows
    ]


def pool_bytes(pool: Iterable[Case], folder: Path) -> bytes:
    rows = ((case.name, case.subject, path_cell(case.image, folder), case.subject_from) for case in pool)
    columns = *COLUMNS, "subject_from"
    return table_bytes((dict(zip(columns, row, strict=True)) for row in rows), columns)
