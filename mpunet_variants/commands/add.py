"""Take further scans into a project: labelled cases, reviewed predictions, or unlabelled scans."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mpunet_variants.cohort.cases import GIVEN, Case
from mpunet_variants.cohort.checking import SubjectOptions
from mpunet_variants.cohort.dicom_cases import without_patient_names
from mpunet_variants.cohort.layouts import find_dataset
from mpunet_variants.cohort.newcomers import with_subjects_among
from mpunet_variants.cohort.pool import checked_pool, copies_of, find_unlabelled, subject_tables
from mpunet_variants.cohort.survey import survey
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.inference.prediction_folder import read_classes
from mpunet_variants.inference.reviewed import Reviewed
from mpunet_variants.planning.additions import first_plan, other_names, sorted_out, with_classes, with_new_roles
from mpunet_variants.planning.descriptions import describe_split
from mpunet_variants.planning.project import CHECKPOINT, MODEL_NAME, Project, check_schedule
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Data, Reading
from mpunet_variants.support.console import listed, say
from mpunet_variants.support.files import PathLike, as_paths, locked
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.training.earlier_models import keep_model

COPIES = "labels"


def add(
    project: PathLike,
    data: PathLike | Iterable[PathLike] = (),
    *,
    unlabelled: PathLike | Iterable[PathLike] = (),
    scans: PathLike | Iterable[PathLike] = (),
    subjects: PathLike | None = None,
    subject_pattern: str | None = None,
    independent_cases: bool = False,
    relabel: Mapping[int | str, int] | None = None,
) -> list[str]:
    """Add cases to a project, and return their names. The next `train` goes on from its present model.

    `data` are folders or tables of labelled scans, or folders of predictions, of which the corrected and the accepted
    are taken. `scans` says where the predicted scans are, if they have moved. `unlabelled` scans join the project's.
    The other options are those of `check`. ::

        add("study", "predictions")
    """
    own, who = Project(Path(project)), SubjectOptions(subjects, subject_pattern, independent_cases)
    paths, pool_paths, scan_paths = as_paths(data), as_paths(unlabelled), as_paths(scans)
    if not (paths or pool_paths):
        raise MpvError("Name labelled scans or a folder of predictions, or give --unlabelled.")
    own.settings()  # refuses what is no project, before a lock is put there
    stated = validated(Reading, {"relabel": relabel or {}}, "--relabel").relabel
    with locked(own.folder), TemporaryDirectory() as staging:
        if (own.folder / CHECKPOINT).exists():
            raise MpvError(f"The training in {own.folder} is unfinished. Finish it with `mpv train {own.folder}`.")
        (settings, before), old_pool = own.read(), own.pool()
        found, moved = (find_unlabelled(some, settings.data.series, before) for some in (pool_paths, scan_paths))
        described, tables = _with_first_classes(settings.data, paths), subject_tables(pool_paths + scan_paths)
        given = []
        for number, path in enumerate(paths):
            if predicted := read_classes(path):
                reviewed = Reviewed(path, predicted, described, before)
                given += reviewed.cases([*before, *old_pool, *found, *moved], stated, Path(staging, str(number)))
                tables += subject_tables({folder for case in given for folder in case.image[0].parents[:2]})
            else:
                given += _labelled(path, described, stated, found + old_pool, tables)
        cases, new, renewed = sorted_out(before, given, old_pool)
        new, plan = with_subjects_among(new, cases + old_pool, who, tables), None
        if new or renewed:
            properties = survey([*cases, *(replace(case, role="") for case in new)], described, own.cache)
            described = with_classes(described, cases, new, properties)
            cases = with_new_roles(cases, new, properties, settings)
            plan = None if before else first_plan(own, described, cases, properties, has_pool=bool(old_pool))
        labelled = copies_of(old_pool, new)
        pool = [case for case in old_pool if case.name not in labelled]
        more = checked_pool(found, described, cases, pool, who, tables)
        check_schedule(settings, more)
        if not (new or renewed or more):
            say(f"Nothing is new, so {own.folder} was left as it is. Next: mpv train {own.folder}")
            return []
        kept = keep_model(own.folder, before, old_pool) if (own.folder / MODEL_NAME).exists() else None
        cases = [_with_copy_in(own.folder, case) if case.labels[0].is_relative_to(staging) else case for case in cases]
        if plan:
            own.write_plan(plan)
        own.write_cases(cases, pool + more)
    say(f"Added {len(new)} labelled and {len(more)} unlabelled scans. {describe_split(cases, pool + more)}")
    if renewed:
        say(f"These cases have newer labels: {listed(case.name for case in renewed)}.")
    say((f"The present model stays as {kept}. " if kept else "") + f"Next: mpv train {own.folder}")
    return [case.name for case in new + renewed + more]


def _with_first_classes(data: Data, paths: list[Path]) -> Data:
    """A project that has no classes yet takes those of the first folder of predictions."""
    predicted = next(filter(None, map(read_classes, paths)), data)
    return data if data.classes else data.model_copy(update={"classes": predicted.classes})


def _labelled(path: Path, data: Data, relabel: Mapping[str, int], pool: list[Case], tables: list[Path]) -> list[Case]:
    """A data folder's cases. Its table of subjects joins `tables`."""
    dataset = find_dataset(path, data.series)
    dataset.join_pool(pool)
    dataset.report(dataset.subjects_table)
    tables += filter(None, [dataset.subjects_table])
    raise_all(dataset.problems + ([] if relabel else other_names(dataset.class_names, data, path)))
    cases = [replace(case, labels_from=case.labels_from or GIVEN) for case in without_patient_names(dataset.cases)]
    return [replace(case, relabel=tuple({**relabel, **dict(case.relabel)}.items())) for case in cases]


def _with_copy_in(project: Path, case: Case) -> Case:
    """The folder of predictions is then free to change."""
    [staged] = case.labels
    return replace(case, labels=(OutputFolder(project).write(f"{COPIES}/{staged.name}", staged.read_bytes()),))
