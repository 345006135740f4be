"""Which cases are one person's: from the user's word, else DICOM's patient IDs, the folders and the names."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpunet_variants.cohort.case_rows import rows_by_case
from mpunet_variants.cohort.cases import Case, unknown_role
from mpunet_variants.cohort.name_fields import side_in as side_in
from mpunet_variants.cohort.name_structure import Doubt, Groups, group_names
from mpunet_variants.cohort.subject_folders import group_by_folder
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.dicom_tags import patient_digest
from mpunet_variants.support.columns import identifier_key, normal_text, role_in
from mpunet_variants.support.console import listed, notice, say
from mpunet_variants.support.grouping import connected, grouped

DICOM, FOLDERS, NAMES = "DICOM's patient IDs", "the folders", "the case names"
PATTERN, TABLE = "the pattern ", "the table "
INDEPENDENT = "--independent-cases (each case is its own subject)"
# Offered to the user where one gives a reading's groups.
READY_PATTERNS = (
    *(r"^(\D*\d+)", r"(\d+)\D*$", r"^([^\W\d_]+)", r"^(.+)[_.-]", r"^[^_]+_(.+)", r"^([^_]+)", r"([^_]+)$"),
    *(r"^(\D*\d+\D+\d+)", r"(\d+)", r"\d+\D+(\d+)", r"^(\D+)"),
)


def with_subjects(
    cases: list[Case],
    table: Path | None = None,
    pattern: str | None = None,
    *,
    independent: bool = False,
    others: Sequence[str] = (),
) -> list[Case]:
    """Give each case its subject, and say on what evidence. Raises `MpvError` where that allows two readings.

    Beside a pattern, a table gives only the roles. It may also have rows for the cases named in `others`.
    """
    if table:
        cases = _from_table(table, cases, [] if pattern else ["subject"], others)
    if pattern:
        cases = from_pattern(pattern, cases)
    spellings = iter(subject_spellings([case.subject for case in cases if case.subject]))
    cases = [replace(case, subject=next(spellings)) if case.subject else case for case in cases]
    if independent:
        cases = _independent(cases)
    elif not all(case.subject for case in cases):
        cases = inferred_subjects(cases)
    if cases:
        groups = [[case.name for case in group] for group in grouped(cases, lambda case: case.subject)]
        origins = ", and ".join(dict.fromkeys(case.subject_from or "the table" for case in cases))
        say(f"Subjects, from {origins}: {_described(groups)}.")
    return cases


def _described(groups: Groups) -> str:
    joined = [" + ".join(group[:3]) + (" + ..." if len(group) > 3 else "") for group in groups if len(group) > 1]
    count = f"{len(groups)} subject{'' if len(groups) == 1 else 's'}"
    return f"{count}, joining {listed(joined, 3)}" if joined else f"{count}, with one case each"


def _independent(cases: list[Case]) -> list[Case]:
    for first, *others in grouped((case for case in cases if case.subject), lambda case: case.subject):
        if others:
            raise MpvError(
                f"--independent-cases contradicts {first.subject_from or 'the table'}, by which {first.name} and "
                f"{others[0].name} are one subject. Leave out one of the two."
            )
    return [replace(case, subject=case.name, subject_from=INDEPENDENT) for case in cases]


def inferred_subjects(cases: list[Case]) -> list[Case]:
    """Join whatever any evidence joins: an anonymiser may give each visit a new ID, while the names show one person."""
    names = [case.name for case in cases]
    patients, by_folder, by_name = patients_of(cases), group_by_folder(cases), group_names(names)
    evidence = {DICOM: patients, FOLDERS: by_folder.subjects, NAMES: by_name.subjects}
    leaders, joining = connected(evidence)
    # A doubt falls away where better evidence speaks for all the cases in question.
    known = {case.name for case, patient in zip(cases, patients, strict=True) if case.subject or patient}
    in_folders = {name for name, subject in zip(names, by_folder.subjects, strict=True) if subject}
    for doubts, settled in ((by_folder.doubts, known), (by_name.doubts, known | in_folders)):
        for doubt in doubts:
            if not all(map(settled.issuperset, doubt.readings[0])):
                raise MpvError(two_readings(doubt, names, leaders))
    result = list(cases)
    for members in grouped(range(len(cases)), leaders.__getitem__):
        first = min(members, key=names.__getitem__)
        given = {cases[at].subject: cases[at].subject_from for at in members if cases[at].subject}
        blank = [at for at in members if not cases[at].subject]
        if len(given) > 1 and blank:
            raise MpvError(f"{names[blank[0]]} has no subject, and looks like one of {listed(given)}. Fill it in.")
        # Never the patient ID, nor its digest.
        subject = next(iter(given), by_folder.subjects[first] or by_name.subjects[first])
        best = next(
            origin for origin, keys in evidence.items() if keys[first] and (origin != FOLDERS or origin in joining)
        )
        origins = " and ".join(origin for origin in evidence if origin == best or origin in joining)
        for at in blank:
            result[at] = replace(cases[at], subject=subject, subject_from=origins)
    return result


def patients_of(cases: list[Case]) -> list[str]:
    digests = [patient_digest(case.image[0]) if case.image else "" for case in cases]
    counts = Counter(filter(None, digests))
    is_placeholder = len(counts) == 1 and counts.total() > 1  # an anonymised export with one ID for everyone
    return [""] * len(cases) if is_placeholder else digests


def two_readings(doubt: Doubt, names: list[str], leaders: list[int]) -> str:
    lines = []
    for groups in [*doubt.readings, []]:
        joined = {name: group[0] for group in groups for name in group}
        keys = {"sure": [str(leader) for leader in leaders], "read": [joined.get(name, "") for name in names]}
        subject_of = dict(zip(names, connected(keys)[0], strict=True))
        reading = grouped(names, subject_of.__getitem__)
        lines.append(f"- {_described(reading)}: {_option_for(reading, names)}")
    return (
        "The names of the files and folders allow more than one reading of which cases are one subject's:\n"
        + "\n".join(dict.fromkeys(lines))
        + "\nAdd the option that is right, or list each case's subject in a table for --subjects."
    )


def _option_for(reading: Groups, names: list[str]) -> str:
    if len(reading) == len(names):
        return "--independent-cases"
    for pattern in READY_PATTERNS:
        found = dict(zip(names, _matches(pattern, names), strict=True))
        if all(found.values()) and grouped(names, {n: identifier_key(s) for n, s in found.items()}.get) == reading:
            return f"--subject-pattern {shlex.quote(pattern)}"
    return "--subjects TABLE"


def subject_spellings(subjects: list[str]) -> list[str]:
    """Give one person one spelling, the first, and say which spellings were joined."""
    keys = [identifier_key(subject) for subject in subjects]
    spellings: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for key, subject in zip(keys, subjects, strict=True):
        spellings[key][normal_text(subject)] = None
    if joined := [" and ".join(map(repr, same)) for same in spellings.values() if len(same) > 1]:
        notice(f"Read as one subject each: {listed(joined)}. If they are different people, give them other IDs.")
    return [next(iter(spellings[key])) for key in keys]


def _from_table(path: Path, cases: list[Case], columns: list[str], others: Sequence[str]) -> list[Case]:
    rows = rows_by_case(path, [case.name for case in cases], columns, ["role"], others)
    result, problems = [], []
    for case, row in zip(cases, rows, strict=True):
        word = row.get("role", "")
        role = role_in(word) or case.role
        if word and not role_in(word):
            problems.append(unknown_role(path, case.name, word))
        elif case.role and role != case.role:
            problems.append(f"{path} gives {case.name} the role {role}, but the data give it {case.role}. Change one.")
        result.append(replace(case, subject=row.get("subject", ""), role=role, subject_from=TABLE + path.name))
    raise_all(problems)
    return result


def from_pattern(pattern: str, cases: list[Case]) -> list[Case]:
    try:
        subjects = _matches(pattern, [case.name for case in cases])
    except re.error as error:
        raise MpvError(f"The subject pattern '{pattern}' is not a regular expression: {error}.") from None
    if missing := [case.name for case, subject in zip(cases, subjects, strict=True) if not subject]:
        raise MpvError(f"The subject pattern '{pattern}' does not match {listed(missing)}. Change the pattern.")
    origin = PATTERN + pattern
    return [replace(case, subject=subject, subject_from=origin) for case, subject in zip(cases, subjects, strict=True)]


def _matches(pattern: str, names: list[str]) -> list[str]:
    matches = [re.search(pattern, name) for name in names]
    return [match[min(1, match.re.groups)] if match else "" for match in matches]
