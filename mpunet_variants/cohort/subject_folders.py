"""Find the level of folders, if there is one, at which each subject has its own."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.name_fields import BIDS_SUBJECT, SCAN_WORD, Kind, fields_of, names_a_group
from mpunet_variants.cohort.name_structure import FEW_SCANS, Doubt, Grouping, group_names
from mpunet_variants.cohort.names import KIND_OF_CONTENT
from mpunet_variants.formats.reading import split_name
from mpunet_variants.support.grouping import grouped

_COUNT_OR_YEAR = re.compile(r"\d|20[0-3]\d")


def group_by_folder(cases: list[Case]) -> Grouping:
    """Each case's subject by its scan's folders or, failing that, by its labels'."""
    for files in ([case.image for case in cases], [case.labels for case in cases]):
        if len(cases) > 1 and all(files):
            grouping = _group_paths([case.name for case in cases], [paths[0] for paths in files])
            if any(grouping.subjects) or grouping.doubts:
                return grouping
    return Grouping([""] * len(cases))


def _group_paths(names: list[str], paths: list[Path]) -> Grouping:
    parents = [path.parts[:-1] for path in paths]
    depth = len(os.path.commonprefix(parents))  # noqa: RUF071
    routes = [tuple(part for part in parts[depth:] if not KIND_OF_CONTENT.fullmatch(part)) for parts in parents]
    if not any(routes):
        return Grouping([""] * len(names))
    stems = [split_name(path.name)[0] for path in paths]
    parts = _Parts(sorted({*stems, *(part for route in routes for part in route)}))
    counts = Counter(part for route in routes for part in route)
    crowded = {part for part, count in counts.items() if count > max(FEW_SCANS, len(names) ** 0.5)}
    own = [parts.route_to_subject(route, stem, crowded) for route, stem in zip(routes, stems, strict=True)]
    # As visits do, and as subjects do if the folders above them are visits.
    recurring = {stem for stem, count in Counter(stems).items() if count > 1 and len(stem) > 1} & parts.numbered
    folders = grouped((at for at, route in enumerate(own) if route), lambda at: own[at][-1])
    unsure = []
    for members in folders:
        folder = own[members[0]][-1]
        if folder in parts.persons:
            continue
        few = len(members) <= max(FEW_SCANS, len(folders))
        below = [part for at in members for part in (*routes[at][routes[at].index(folder) + 1 :], stems[at])]
        holds_visits = all(part in parts.visits or part.startswith(folder + "_") for part in below)
        is_identifier = (
            folder in parts.numbered and not _COUNT_OR_YEAR.fullmatch(folder) and recurring.isdisjoint(below)
        )
        if few and (holds_visits or is_identifier):
            continue
        if len(members) > 1 and (folder in parts.numbered or len(folders) > 1):
            unsure.append([names[at] for at in members])
        for at in members:
            own[at] = ()
    by_title = _group_titles(names, ["_".join(route) for route in own])
    return Grouping(by_title.subjects, by_title.doubts + ([Doubt([unsure])] if unsure else []))


def _group_titles(names: list[str], titles: list[str]) -> Grouping:
    """The folders' own names may still repeat a subject, as P1_left/ and P1_right/ do."""
    by_title = group_names(sorted(set(titles) - {""}))
    subject_of = dict(zip(sorted(set(titles) - {""}), by_title.subjects, strict=True))
    cases_of = defaultdict(list)
    for name, title in zip(names, titles, strict=True):
        cases_of[title].append(name)
    doubts = [
        Doubt(
            [[[name for title in group for name in cases_of[title]] for group in groups] for groups in doubt.readings]
        )
        for doubt in by_title.doubts
    ]
    return Grouping([subject_of.get(title, "") for title in titles], doubts)


class _Parts:
    """What the names of folders and files stand for."""

    def __init__(self, parts: list[str]) -> None:
        self.persons, self.named_persons, self.groups, self.visits, self.numbered = (set[str]() for _ in range(5))
        for part, fields in zip(parts, fields_of(parts), strict=True):
            numbers = [item for item in fields if item.kind is Kind.NUMBER]
            labels = {item.label for item in fields if item.kind is Kind.SCAN}
            words = [item.value for item in fields if item.kind is Kind.WORD and item.value not in labels]
            if BIDS_SUBJECT.match(part) or any(item.names_a_person for item in numbers):
                self.named_persons.add(part)
                self.persons.add(part)
            elif any(map(names_a_group, words)) and all(item.width < 3 for item in numbers):
                self.groups.add(part)
            elif any(item.is_long_id for item in numbers):
                self.persons.add(part)
            elif numbers:
                self.numbered.add(part)
            elif part.lower().startswith("ses-") or all(map(_describes_a_scan, words)):
                self.visits.add(part)

    def route_to_subject(self, route: tuple[str, ...], stem: str, crowded: set[str]) -> tuple[str, ...]:
        """The folders down to the one that is likeliest to be the subject's; none if none can be."""
        route = tuple(part for part in route if part not in self.visits)
        for candidates in (self.named_persons, self.persons):
            for level, part in enumerate(route):
                if part in candidates:
                    return route[: level + 1]
            if stem in self.named_persons:
                return ()
        levels = [level for level, part in enumerate(route) if part not in self.groups]
        levels.sort(key=lambda level: (route[level] in crowded, route[level] not in self.numbered))
        return route[: levels[0] + 1] if levels else ()


def _describes_a_scan(word: str) -> bool:
    return bool(SCAN_WORD.fullmatch(word) or KIND_OF_CONTENT.fullmatch(word))
