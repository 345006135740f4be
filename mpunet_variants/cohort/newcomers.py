"""Whose further scans are, given the cases that a project knows. None may pass for a new person and be an old one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from mpunet_variants.cohort.case_rows import rows_named
from mpunet_variants.cohort.cases import Case, unknown_role
from mpunet_variants.cohort.checking import SubjectOptions
from mpunet_variants.cohort.name_structure import group_names
from mpunet_variants.cohort.subject_folders import group_by_folder
from mpunet_variants.cohort.subjects import (
    INDEPENDENT,
    PATTERN,
    TABLE,
    from_pattern,
    inferred_subjects,
    patients_of,
    two_readings,
)
from mpunet_variants.errors import MpvError
from mpunet_variants.support.columns import identifier_key, normal_text, read_users_table, role_in
from mpunet_variants.support.console import listed, say
from mpunet_variants.support.grouping import by_key, connected, grouped


def with_subjects_among(
    new: list[Case], known: Sequence[Case], who: SubjectOptions, tables: Iterable[Path]
) -> list[Case]:
    """`tables` lie with the new scans. Unless `who` says otherwise, the known cases' pattern or option still holds."""
    if not new:
        return []
    who, is_shared = who or _earlier_options(known), False
    for table in [Path(who.table)] if who.table else dict.fromkeys(tables):
        new, names_known = _from_table(table, new, known)
        is_shared |= names_known
    if who.pattern and not who.table:
        new, is_shared = from_pattern(who.pattern, new), all(c.subject_from == PATTERN + who.pattern for c in known)
    unstated = [case.name for case in new if not case.subject]
    if who.independent:
        new = [case if case.subject else replace(case, subject=case.name, subject_from=INDEPENDENT) for case in new]
    elif unstated:
        _check_names_tell(known, unstated)
        new = inferred_subjects(new)
    new = _joined(new, known, trusts_names=not who.independent and (bool(unstated) or not is_shared), unstated=unstated)
    subjects, origins = {case.subject for case in new}, dict.fromkeys(case.subject_from for case in new)
    say(
        f"Subjects of {len(new)} further scans, from {', and '.join(filter(None, origins)) or 'the table'}: "
        f"{len(subjects)}, of whom {len(subjects & {case.subject for case in known})} have other scans in the project."
    )
    return new


def _earlier_options(known: Sequence[Case]) -> SubjectOptions:
    origin = known[0].subject_from if known else ""
    return SubjectOptions(
        None, origin.removeprefix(PATTERN) if origin.startswith(PATTERN) else None, origin == INDEPENDENT
    )


def _from_table(path: Path, new: list[Case], known: Sequence[Case]) -> tuple[list[Case], bool]:
    """Give the cases that it lists their subjects and roles, and say whether it calls known subjects as they are."""
    names = dict.fromkeys(case.name for case in (*new, *known))
    rows, result = rows_named(list(names), read_users_table(path, ["case", "subject"], ["role"])), []
    for case in new:
        subjects = {normal_text(row["subject"]) for row in rows[case.name]} - {""}
        if len(set(map(identifier_key, subjects))) > 1:
            raise MpvError(f"{path} gives {case.name} more than one subject: {listed(sorted(subjects))}. Keep one.")
        if (word := next((row["role"] for row in rows[case.name] if row.get("role")), "")) and not role_in(word):
            raise MpvError(unknown_role(path, case.name, word))
        if subjects and not case.subject:
            case = replace(case, subject=min(subjects), subject_from=TABLE + path.name)
        result.append(replace(case, role=role_in(word) or case.role))
    agree = [
        identifier_key(row["subject"]) == identifier_key(case.subject) for case in known for row in rows[case.name]
    ]
    return result, bool(agree) and all(agree)


def _check_names_tell(known: Sequence[Case], unstated: list[str]) -> None:
    """Where only a table could show that two cases are one person's, only a table can show that of others."""
    stated = [case for case in known if case.subject_from.startswith(TABLE)]
    every = sorted({*unstated, *(case.name for case in stated)})
    subject_of = dict(zip(every, group_names(every).subjects, strict=True))
    names = [subject_of[case.name] for case in stated]
    leaders, _ = connected({"DICOM": patients_of(stated), "folders": group_by_folder(stated).subjects, "names": names})
    for members in grouped(range(len(stated)), lambda at: stated[at].subject):
        if len({leaders[at] for at in members}) > 1:
            cases = [stated[at] for at in members]
            raise MpvError(
                f"Only {cases[0].subject_from} shows that {listed((case.name for case in cases), 3)} are one "
                f"subject's, so names cannot tell whose these are: {listed(unstated, 4)}. List them in a subjects.csv "
                "beside them, or in a table for --subjects; or add --independent-cases if each is a new person."
            )


def _joined(new: list[Case], known: Sequence[Case], *, trusts_names: bool, unstated: list[str]) -> list[Case]:
    """A new subject takes the name of the known one to whom any evidence joins it."""
    every, own = [*known, *new], {identifier_key(case.subject): case.subject for case in known}
    evidence = {
        "subjects": [repr(identifier_key(case.subject)) for case in every],
        "cases": [case.name for case in every],
        "DICOM": patients_of(every),
    }
    if trusts_names and known:
        names = sorted(set(evidence["cases"]))
        by_name = group_names(names)
        subject_of = dict(zip(names, by_name.subjects, strict=True))
        evidence["names"] = [subject_of[case.name] for case in every]
        evidence["folders"] = [*group_by_folder(list(known)).subjects, *group_by_folder(new).subjects]
        by_other = {c.name for c, *keys in zip(every, evidence["DICOM"], evidence["folders"], strict=True) if any(keys)}
        open_names, known_names = set(unstated) - by_other, {case.name for case in known}
        for doubt in by_name.doubts:
            if any(
                open_names & set(group) and known_names & set(group) for groups in doubt.readings for group in groups
            ):
                raise MpvError(two_readings(doubt, names, connected({"names": by_name.subjects})[0]))
    leaders = connected(evidence)[0]
    members, result = by_key(range(len(known)), leaders.__getitem__), []
    first, blank = dict(reversed(list(zip(leaders[len(known) :], new, strict=True)))), set(unstated)
    for case, leader in zip(new, leaders[len(known) :], strict=True):
        linked = sorted({known[at].subject for at in members[leader]})
        if len(linked) > 1 and identifier_key(case.subject) not in own:
            raise MpvError(f"{case.name} may be of {listed(linked)}. Say whose it is in a table for --subjects.")
        alone = first[leader].subject if case.name in blank else case.subject
        result.append(replace(case, subject=own.get(identifier_key(case.subject)) or next(iter(linked), alone)))
    return result
