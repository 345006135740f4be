"""Which cases are one person's."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mpunet_variants.cohort.cases import Case
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.support.console import listed, say
from mpunet_variants.support.tables import identifier_key, normal_text, read_users_table
from mpunet_variants.volumes.reading import split_name

_SIDE = r"l|r|lt|rt|left|right|od|os"
_UNIT = r"m|mo|months?|y|yrs?|years?|w|wks?|weeks?|d|days?"
_WORD = r"bl|baseline|fu|follow[_-]?up|pre|post|pre[_-]?op|post[_-]?op|rescan|retest"
_COUNTED = r"v|t|tp|visit|time(?:point)?|fu|follow[_-]?up|mr|session"
_DATE = r"(?:19|20)\d\d-?[01]\d-?[0-3]\d"
_VISIT = rf"\d+[_-]?(?:{_UNIT})|(?:{_UNIT}|{_COUNTED})[_-]?\d+|ses-[a-z0-9]+|{_WORD}|{_DATE}"
# After a separator; a side may also follow a number directly, as in Image_01L. A bare number is never one.
_MARKER = re.compile(rf"(?:[_\-. ]+(?:{_VISIT}|{_SIDE})|(?<=\d)(?:{_SIDE}))(?=$|[_\-. ])", re.IGNORECASE)
_BIDS_SUBJECT = re.compile(r"sub-[a-z0-9]+(?=_)", re.IGNORECASE)


def guess_subjects(names: list[str]) -> list[str]:
    """Drop visits and sides from case names.

    >>> guess_subjects(["9014797_72m", "Image_01L", "p3_left_v2", "hippocampus_003", "knee_L_07", "mouse_M01"])
    ['9014797', 'Image_01', 'p3', 'hippocampus_003', 'knee_07', 'mouse_M01']
    """
    rests = [bids[0] if (bids := _BIDS_SUBJECT.match(name)) else _MARKER.sub("", name) for name in names]
    markers = ["".join(_MARKER.findall(name)).lower() for name in names]
    holders = defaultdict(set)
    for rest, marker in zip(rests, markers, strict=True):
        holders[marker].add(rest)
    visited = {rest for marker, group in holders.items() if marker and len(group) > 1 for rest in group}
    # In mouse_M01 the number is all that tells animals apart: it is a visit only if other names share it.
    return [
        name
        if re.fullmatch(r"\W*_*[a-z]*\d+[a-z]*", marker) and not re.search(r"\d|^sub-", rest) and rest not in visited
        else rest or name
        for name, rest, marker in zip(names, rests, markers, strict=True)
    ]


def side_in(name: str) -> str:
    """The side that a name ends on or holds.

    >>> [side_in(name) for name in ("p3_Left_v2", "Image_01R", "_OD", "knee_12m")]
    ['left', 'right', 'right', '']
    """
    words = [marker.strip("_-. ").lower() for marker in _MARKER.findall(name)]
    sides = [word for word in words if re.fullmatch(_SIDE, word)]
    return "" if not sides else "left" if sides[0][0] == "l" or sides[0] == "os" else "right"


def with_subjects(
    cases: list[Case], table: Path | None = None, pattern: str | None = None, *, independent: bool = False
) -> list[Case]:
    """Give each case its subject: from the table, else the pattern, else the case's own, else its name."""
    if table:
        subjects = _from_table(table, cases)
    elif pattern:
        subjects = _from_pattern(pattern, cases)
    else:
        guesses = [case.name for case in cases] if independent else guess_subjects([case.name for case in cases])
        subjects = [case.subject or guess for case, guess in zip(cases, guesses, strict=True)]
    subjects = subject_spellings(subjects)
    if not (table or pattern):
        guessed: dict[str, list[str]] = defaultdict(list)
        for case, subject in zip(cases, subjects, strict=True):
            guessed[subject] += [] if case.subject else [case.name]
        if groups := [" + ".join(names) for names in guessed.values() if len(names) > 1]:
            say(
                f"Grouped cases whose names look like visits or sides of one subject: {listed(groups, 3)}. "
                "Use --subjects or --subject-pattern if that is wrong."
            )
    return [replace(case, subject=subject) for case, subject in zip(cases, subjects, strict=True)]


def subject_spellings(subjects: list[str]) -> list[str]:
    """Give one person one spelling, the first, and say which spellings were joined."""
    keys = [identifier_key(subject) for subject in subjects]
    spellings: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for key, subject in zip(keys, subjects, strict=True):
        spellings[key][normal_text(subject)] = None
    if joined := [" and ".join(map(repr, same)) for same in spellings.values() if len(same) > 1]:
        say(f"Read as one subject each: {listed(joined)}. If they are different people, give them other IDs.")
    return [next(iter(spellings[key])) for key in keys]


def rows_by_case(
    path: Path, names: list[str], columns: Sequence[str], optional: Sequence[str] = ()
) -> list[dict[str, str]]:
    """Each case's row of a user's table, which may spell cases in another way, or as files.

    Rows have the `columns`, filled in, and those of the `optional` columns that the table has, which may be empty.
    """
    table = read_users_table(path, ["case", *columns], optional)
    found = _rows_of(names, table)
    problems = [
        f"{path} gives {name} more than one {column}: {listed(sorted({row[column] for row in rows}))}. Keep one."
        for name, rows in found.items()
        for column in (*columns, *optional)
        if len(rows) > 1 and len({identifier_key(row.get(column, "")) for row in rows}) > 1
    ]
    for column in columns:
        if missing := [name for name, rows in found.items() if not (rows and rows[0][column])]:
            problems.append(f"{path} gives no {column} for {listed(missing, 50)}. Add them, spelt as the files are.")
    used = {row["case"] for rows in found.values() for row in rows}
    if spare := [row["case"] or "one without a case" for row in table if row["case"] not in used]:
        say(f"{path}: these rows match no case, and are not used: {listed(spare)}.")
    raise_all(problems)
    return [found[name][0] for name in names]


def _rows_of(names: list[str], table: list[dict[str, str]]) -> dict[str, list[dict[str, str]]]:
    """Match rows to cases, by the strictest spelling that finds any. A row serves one case at most."""
    found: dict[str, list[dict[str, str]]] = {name: [] for name in names}
    free = [(normal_text(split_name(re.split(r"[/\\]", row["case"])[-1])[0]), row) for row in table]
    spellings: list[Callable[[str], object]] = [str, str.casefold, identifier_key]
    for spelling in spellings:
        seekers = defaultdict(list)
        for name in (name for name, rows in found.items() if not rows):
            seekers[spelling(name)].append(name)
        unmatched = []
        for written, row in free:
            matches = seekers.get(spelling(written)) or seekers.get(spelling(written.removesuffix("_0000")), [])
            if len(matches) == 1:
                found[matches[0]].append(row)
            else:
                unmatched.append((written, row))
        free = unmatched
    return found


def _from_table(path: Path, cases: list[Case]) -> list[str]:
    return [normal_text(row["subject"]) for row in rows_by_case(path, [case.name for case in cases], ["subject"])]


def _from_pattern(pattern: str, cases: list[Case]) -> list[str]:
    try:
        matches = [re.search(pattern, case.name) for case in cases]
    except re.error as error:
        raise MpvError(f"The subject pattern '{pattern}' is not a regular expression: {error}.") from None
    subjects = [match[min(1, match.re.groups)] if match else "" for match in matches]
    if missing := [case.name for case, subject in zip(cases, subjects, strict=True) if not subject]:
        raise MpvError(f"The subject pattern '{pattern}' does not match {listed(missing)}. Change the pattern.")
    return subjects
