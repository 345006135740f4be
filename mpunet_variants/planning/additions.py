"""What becomes of labelled cases that join a project. Its own cases keep their names, subjects and roles."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mpunet_variants.cohort.cases import TEST, TRAIN, Case
from mpunet_variants.cohort.pool import copies_of
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.cohort.splitting import leaks, with_validation, without_tests
from mpunet_variants.cohort.survey import label_names
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.label_names import plain
from mpunet_variants.planning.plan import make_plan, plain_network
from mpunet_variants.planning.project import CASES, CONFIG, Plan, Project
from mpunet_variants.settings.schema import Data, Settings, unnamed
from mpunet_variants.support.console import listed, notice, say
from mpunet_variants.support.files import digest_files
from mpunet_variants.support.grouping import grouped

Properties = Mapping[str, CaseProperties]


def sorted_out(cases: list[Case], given: list[Case], pool: list[Case]) -> tuple[list[Case], list[Case], list[Case]]:
    """The project's cases, then the new ones, then those of the first whose labels are now the `given` ones.

    Only labels that began as a prediction give way. A scan of the `pool` keeps its subject.
    """
    if twice := [same[0].name for same in grouped(given, lambda case: case.name) if len(same) > 1]:
        raise MpvError(f"These cases are given twice: {listed(twice)}. Add one folder at a time, or rename them.")
    known, unlabelled, by_name = copies_of(given, cases), copies_of(given, pool), {case.name: case for case in cases}
    if clashes := [case.name for case in given if case.name in by_name and case.name not in known]:
        raise MpvError(f"The project has other scans called {listed(clashes)}. Rename the new ones.")
    new, renewed, ignored = [], [], []
    for case in given:
        if not (old := known.get(case.name)):
            pooled = unlabelled.get(case.name, case)
            new.append(replace(case, subject=pooled.subject, subject_from=pooled.subject_from))
        elif digest_files(filter(Path.is_file, old.labels)) == digest_files(filter(Path.is_file, case.labels)):
            continue
        elif old.began_as_prediction:
            renewed.append(replace(old, labels=case.labels, relabel=case.relabel, labels_from=case.labels_from))
        else:
            ignored.append(old.name)
    if ignored:
        notice(f"These are cases of the project, and keep the labels that they have: {listed(ignored)}.")
    if same := len(known) - len(ignored) - len(renewed):
        say(f"{same} cases are in the project already, with the same labels.")
    return list((by_name | {case.name: case for case in renewed}).values()), new, renewed


def other_names(names: Mapping[int, str], data: Data, path: Path) -> list[str]:
    """Where a data folder calls a value by the name that the project has for another."""
    ours = {plain(name): value for value, name in data.classes.items()}
    return [
        f"In {path}, {name} is label {value}, but in the project {own}. Add --relabel {value}={own}."
        for value, name in names.items()
        if (own := ours.get(plain(name), value)) != value
    ]


def with_classes(data: Data, cases: list[Case], new: list[Case], properties: Properties) -> Data:
    """Refuse labels that seem to be numbered in another way. A project without classes takes theirs."""
    ours, theirs = ([set(properties[case.name].values) - {data.ignore_label} for case in some] for some in (cases, new))
    found = {value for values in theirs for value in values if value}
    if not data.classes:
        names = label_names(properties)
        if not found:
            raise MpvError("The new cases have no labels other than the background. Check the label files.")
        return data.model_copy(update={"classes": {value: names.get(value, unnamed(value)) for value in sorted(found)}})
    classes = listed((f"{value} {name}" for value, name in data.classes.items()), 20)
    remedy = f"The project's classes are {classes}. Give the new labels those values with --relabel, or edit {CONFIG}."
    if strange := sorted(found - set(data.classes).union(*ours)):
        raise MpvError(f"The new cases have the labels {listed(strange)}, which the project lacks. {remedy}")
    # Predictions were matched by name.
    is_numbered = found and not all(case.began_as_prediction for case in new)
    if is_numbered and (missing := sorted(set(data.classes).intersection(*ours) - found)):
        raise MpvError(f"No new case has the labels {listed(missing)}, which would be learnt as background. {remedy}")
    return data


def with_new_roles(cases: list[Case], new: list[Case], properties: Properties, settings: Settings) -> list[Case]:
    """All cases. A known subject's have its role; of new subjects, enough go to validation to keep its share."""
    known = {case.subject: case.role for case in cases}
    if lost := [case.name for case in new if case.role == TEST != known.get(case.subject, TEST)]:
        raise MpvError(
            f"{listed(lost)}: given as test cases, but their subjects are already trained on. Leave them out, or give "
            "them no role."
        )
    if tested := [case.name for case in new if known.get(case.subject) == TEST != case.role]:
        notice(f"These are of test subjects, so they are test cases too: {listed(tested)}.")
    stated = {case.subject: case.role for case in new if case.role}
    every = cases + [replace(c, role=known.get(c.subject) or c.role or stated.get(c.subject, TRAIN)) for c in new]
    free = {case.subject for case in new} - known.keys() - stated.keys()
    values = {name: set(scan.values) & set(settings.data.classes or scan.values) for name, scan in properties.items()}
    every = with_validation(every, values, settings.seed, free)
    raise_all(leaks(every, {name: scan.digest for name, scan in properties.items()}))
    if len({case.subject for case in without_tests(every)}) < 2:
        notice(f"Training needs two labelled subjects, one of them for validation, and {CASES} has fewer. Add more.")
    return every


def first_plan(project: Project, data: Data, cases: list[Case], properties: Properties, *, has_pool: bool) -> Plan:
    """A project's first labels are the first that it can be planned by."""
    settings, edits = project.settings(), project.overrides([])
    scans = [properties[case.name] for case in without_tests(cases) or cases]
    core, preset, seed = settings.network.core, settings.preset, settings.seed
    written = make_plan(
        scans, data, core=core, preset=preset, views=None, seed=seed, overrides=edits, has_pool=has_pool
    )
    return Plan(
        written=written, overrides=edits, plain_network=plain_network(scans, data, settings.preset), data="", cases={}
    )
