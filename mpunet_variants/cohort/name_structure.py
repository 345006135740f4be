"""Find subjects in a cohort's names, from what repeats and what varies among them.

Each name is read as a prefix, an identifier and a tail. Names that differ only in the tail are one subject's, if the
identifier cannot be a site's. Where it can, or where one identifier comes under several prefixes, that is a `Doubt`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import dropwhile

from mpunet_variants.cohort.name_fields import (
    BIDS_SUBJECT,
    LONG_ID_DIGITS,
    OWN_NUMBERING,
    PERSON_WORD,
    SCAN_WORD,
    Field,
    Kind,
    fields_of,
    names_a_group,
    without_markers,
)
from mpunet_variants.support.grouping import grouped

FEW_SCANS = 4  # so many scans of one subject are ordinary in a cohort of any size
MANY_SUBJECTS = 8  # so many identifiers, each with far fewer scans, are no sites
_VISIT_KINDS = (Kind.SCAN, Kind.ELAPSED, Kind.DATE)
Groups = list[list[str]]


@dataclass(frozen=True)
class Doubt:
    """Names that may or may not share subjects. Each reading lists the groups that it would join."""

    readings: list[Groups]


@dataclass(frozen=True)
class Grouping:
    subjects: list[str]  # by name, joining only what is beyond doubt; empty where nothing is known
    doubts: list[Doubt] = field(default_factory=list)


@dataclass(eq=False)
class _Name:
    text: str
    fields: list[Field]
    at: int | None = None  # the identifier's place among the fields
    prefix: tuple[str, ...] = ()

    @property
    def identifier(self) -> Field:
        assert self.at is not None
        return self.fields[self.at]

    @property
    def tail(self) -> list[Field]:
        return [] if self.at is None else self.fields[self.at + 1 :]


def group_names(names: list[str]) -> Grouping:
    """Group the names that are one subject's beyond doubt.

    >>> group_names(["k01_frame01", "k01_frame12", "k02_frame01"]).subjects
    ['k01', 'k01', 'k02']
    >>> group_names(["1_1", "1_2", "2_1", "2_2"]).doubts[0].readings
    [[['1_1', '1_2'], ['2_1', '2_2']], [['1_1', '2_1'], ['1_2', '2_2']]]
    """
    rests = without_markers(names)
    spelling = {rest.casefold(): rest for rest in sorted(rests, reverse=True)}
    texts = sorted(text for text in spelling.values() if not BIDS_SUBJECT.fullmatch(text))
    parsed = [_Name(text, fields) for text, fields in zip(texts, fields_of(texts), strict=True)]
    _find_identifiers(parsed)
    reader = _Reader()
    reader.read_numbered([name for name in parsed if name.at is not None], parsed)
    reader.read_unnumbered([name for name in parsed if name.at is None])
    texts = [spelling[rest.casefold()] for rest in rests]
    members = defaultdict(list)
    for name, text in zip(names, texts, strict=True):
        members[text].append(name)
    doubts = [
        Doubt([[[name for text in group for name in members[text]] for group in groups] for groups in doubt.readings])
        for doubt in reader.doubts
    ]
    return Grouping([reader.subjects.get(text, text) for text in texts], doubts)


def _find_identifiers(names: list[_Name]) -> None:
    long_ids = [item.value for name in names for item in [item for item in name.fields if item.is_long_id][:1]]
    long_ids_repeat = len(set(long_ids)) < 0.95 * len(long_ids)
    # A number that never varies is part of the cohort's title, as in BraTS20_001.
    values_at, uses = defaultdict(set), Counter[tuple[str, int]]()
    for name in names:
        for slot, item in _slots(name).values():
            values_at[slot].add(item.value)
            uses[slot] += 1
    for name in names:
        slots = _slots(name)
        fixed = [at for at, (slot, _) in slots.items() if len(values_at[slot]) == 1 and uses[slot] > 1]
        universal = [at for at in fixed if uses[slots[at][0]] == len(names) > 2]
        plain = [at for at in fixed if not (name.fields[at].is_long_id or name.fields[at].names_a_person)]
        titles = universal + [at for at in plain if at != max(slots)]
        name.at = _likeliest(name.fields, list(slots), titles, long_ids_repeat)
    _number_by_scan([name for name in names if name.at is None], len(names))
    for name in names:
        if name.at is not None:
            name.prefix = _prefix(name)


def _slots(name: _Name) -> dict[int, tuple[tuple[str, int], Field]]:
    """By place, each free number, with what matches it to those of other names: its label, or else its rank."""
    places = [at for at, item in enumerate(name.fields) if item.kind is Kind.NUMBER]
    slots = {}
    for rank, at in enumerate(places):
        item = name.fields[at]
        is_attached = item.label and name.fields[at - 1].end + item.width == item.end
        slots[at] = ((item.label, -1) if is_attached else ("", rank)), item
    return slots


def _likeliest(fields: list[Field], places: list[int], titles: list[int], long_ids_repeat: bool) -> int | None:
    for at in places:
        if PERSON_WORD.fullmatch(fields[at].label):
            return at
    free = [at for at in places if at not in titles]
    if not free:
        return None
    first = fields[free[0]]
    for at in free:
        # A long number that never repeats may be the scan's, and an earlier one the subject's.
        is_long_id = fields[at].is_long_id and (at == free[0] or long_ids_repeat)
        if is_long_id or (fields[at].names_a_person and (at == free[0] or fields[at].width > 1)):
            return at
    # In scan01_1 it is the scans that are numbered as subjects are; in scan1_001 and scan1_k7 it is not.
    least = first.width + bool(first.label)
    return next((at for at in range(free[0]) if fields[at].kind is Kind.SCAN and fields[at].width >= least), free[0])


def _number_by_scan(names: list[_Name], total: int) -> None:
    """With no other number, anna_scan1 is a visit of anna, but scan1 to scan50 are fifty subjects."""
    owners = grouped(names, _owner)
    for group in owners:
        owner = _owner(group[0])
        elapsed = all(any(item.kind is Kind.ELAPSED for item in name.fields) for name in group)
        is_person = owner and (len(group) < total or elapsed) and not any(map(names_a_group, owner))
        is_numbered = any(item.width > 2 for name in group for item in name.fields if item.kind is Kind.SCAN)
        if not is_person or is_numbered or len(group) > max(FEW_SCANS, len(owners)):
            variety = Counter(at for at, _ in {pair for name in group for pair in enumerate(_values(name.fields))})
            for name in group:
                places = [at for at, item in enumerate(name.fields) if item.kind in _VISIT_KINDS]
                name.at = max(places, key=variety.__getitem__, default=None)


def _values(fields: Iterable[Field]) -> tuple[str, ...]:
    return tuple(item.value for item in fields)


def _about_the_subject(fields: list[Field]) -> list[Field]:
    """Without what describes a scan: its visit, side or contrast."""
    labels = {at - 1 for at, item in enumerate(fields) if item.kind is Kind.SCAN}
    return [
        item
        for at, item in enumerate(fields)
        if at not in labels and item.kind not in _VISIT_KINDS and not SCAN_WORD.fullmatch(item.value)
    ]


def _owner(name: _Name) -> tuple[str, ...]:
    return _values(_about_the_subject(name.fields))


def _prefix(name: _Name) -> tuple[str, ...]:
    before = name.fields[: name.at]
    # After a date, a bare number may count that day's subjects.
    dates = [] if name.identifier.label else [item for item in before if item.kind is Kind.DATE]
    # Sets of two modalities often number different people alike.
    modalities = [item for item in before if item.value in ("ct", "mr", "mri", "pet")]
    return _values([*dates, *modalities, *_about_the_subject(before)])


def _free_numbers(name: _Name) -> list[Field]:
    return [item for item in name.tail if item.kind is Kind.NUMBER]


def _repeated(groups: Iterable[list[_Name]]) -> Groups:
    return [[name.text for name in group] for group in groups if len(group) > 1]


def _small(groups: list[list[_Name]]) -> list[list[_Name]]:
    """The groups that could be one subject's several scans."""
    return [group for group in groups if 1 < len(group) <= max(2 * FEW_SCANS, len(groups))]


class _Reader:
    """Collects the subjects of names that share one, and the doubts."""

    def __init__(self) -> None:
        self.subjects: dict[str, str] = {}
        self.doubts: list[Doubt] = []

    def join(self, names: list[_Name], subject: str = "") -> None:
        subject = subject or names[0].text[: names[0].identifier.end]
        self.subjects |= dict.fromkeys((name.text for name in names), subject)

    def doubt(self, *readings: Iterable[list[_Name]]) -> None:
        if found := [groups for groups in map(_repeated, readings) if groups]:
            self.doubts.append(Doubt(found))

    def read_numbered(self, names: list[_Name], everyone: list[_Name]) -> None:
        heads = grouped(names, lambda name: (name.prefix, name.identifier.value))
        self._read_tails(heads)
        self._read_prefixes(names)
        for skipped in (None, Kind.NUMBER):
            self._look_behind_running_numbers([head[0] for head in heads if len(head) == 1], skipped)
        self._look_for_identifiers_in_tails(names)
        self._look_for_subjects_in_words(everyone)

    def _look_for_subjects_in_words(self, everyone: list[_Name]) -> None:
        # anna and anna_2; or anna_1, anna_2, bob_3, bob_4, where each word has too few scans to be surely a site.
        prefixes = grouped(everyone, lambda name: _owner(name) if name.at is None else name.prefix)
        few = [group for group in _small(prefixes) if not any(map(_is_persons, group))]
        few = [group for group in few if not any(map(names_a_group, _owner(group[0])))]
        few = [group for group in few if len({name.at is None or name.identifier.value for name in group}) > 1]
        self.doubt(group for group in few if len(few) > 1 or any(name.at is None and _owner(name) for name in group))

    def _read_tails(self, heads: list[list[_Name]]) -> None:
        largest = max(map(len, heads), default=0)
        unsure = []
        for head in heads:
            if len(head) > 1 and not _is_one_subject(head, len(heads), largest):
                unsure.append(head)
            elif largest > 1:
                self.join(head)
        names = [name for head in unsure for name in head]
        self.doubt(unsure, grouped(names, lambda name: _values(name.tail)))

    def _read_prefixes(self, names: list[_Name]) -> None:
        """One identifier under several prefixes: a subject's scans, or sites that each count from 1."""
        counts = Counter(prefix for prefix, _ in {(name.prefix, name.identifier.value) for name in names})
        unsure = []
        alike = grouped(names, lambda name: name.identifier.value)
        for group in (group for same in alike for group in _by_numbering(same)):
            prefixes = {name.prefix for name in group}
            if len(prefixes) == 1 or _are_unrelated(group):
                continue
            if len(group[0].identifier.value) > LONG_ID_DIGITS or _is_one_person_by_name(group):
                self.join(group)
            elif (  # but not anna_1 and bob_1, where the number identifies nobody
                any(counts[prefix] > 1 for prefix in prefixes)
                or all(map(_is_persons, group))
                or (len(group[0].identifier.value) > 1 and len(group) <= min(FEW_SCANS, len(names) - 1))
            ):
                unsure.append(group)
        if unsure:
            prefixes = {name.prefix for group in unsure for name in group}
            same_prefix = grouped((name for name in names if name.prefix in prefixes), lambda name: name.prefix)
            self.doubt(unsure, [] if any(_is_persons(group[0]) for group in unsure) else same_prefix)

    def _look_behind_running_numbers(self, names: list[_Name], skipped: Kind | None) -> None:
        """In 001_k7, 002_k7, 003_k8 the first number may only count the files; in 1_3_20_k7, the `skipped` ones too."""
        rests = {n: _values(dropwhile(lambda item: item.kind is skipped, _about_the_subject(n.tail))) for n in names}
        names = [name for name in names if not _is_persons(name) and rests[name]]
        tails = grouped(names, rests.get)
        repeated = [group for group in tails if len(group) > 1]
        numbers = [item for first, *_ in repeated for item in _free_numbers(first) if item.value in rests[first]]
        has_ids = any(map(_is_identifier_like, numbers))
        fewest = 3 if not has_ids else 1 if all(name.identifier.is_long_id for name in names) else 2
        enough = len(repeated) >= fewest and len(tails) > 1 and len(tails) + has_ids >= max(map(len, tails))
        if enough and 10 * sum(map(len, repeated)) > len(names):  # more than chance gives
            self.doubt(repeated)

    def _look_for_identifiers_in_tails(self, names: list[_Name]) -> None:
        """As in k042_a beside 4711_k042."""
        holders = {(name.identifier.label, name.identifier.value, name.identifier.width): name for name in names}
        pairs = [
            (holder, name)
            for name in names
            for item in _free_numbers(name)
            if item.label and item.width > 1 and (holder := holders.get((item.label, item.value, item.width)))
            if holder.identifier.value != name.identifier.value
        ]
        self.doubt([group[0][0], *(name for _, name in group)] for group in grouped(pairs, lambda pair: pair[0]))

    def read_unnumbered(self, names: list[_Name]) -> None:
        owners = grouped(names, lambda name: _owner(name) or name.text)
        for group in owners:
            if len(group) > 1:
                self.join(group, "_".join(_owner(group[0])))
        words = {group[0]: _owner(group[0]) for group in owners if _owner(group[0])}
        shared = 0  # words that every name starts with
        while len(words) > 1 and len({owner[shared : shared + 1] for owner in words.values()}) == 1:
            shared += 1
        # anna_x, anna_y, bob_x, bob_y: either word may be the subject.
        by_first = grouped(words, lambda name: words[name][shared : shared + 1])
        by_rest = grouped(words, lambda name: words[name][shared + 1 :])
        crossed = [group for group in by_rest if words[group[0]][shared + 1 :]]
        extended = any(len(group) > 1 and len(words[group[0]]) == shared + 1 for group in by_first)
        persons = [group for group in _small(by_first) if not any(map(names_a_group, words[group[0]][: shared + 1]))]
        if _repeated(by_first) and (_repeated(crossed) or extended or len(persons) > 1):
            self.doubt(by_first, crossed)


def _is_persons(name: _Name) -> bool:
    return name.at is not None and name.identifier.names_a_person


def _by_numbering(names: list[_Name]) -> list[list[_Name]]:
    """Part test_1, control_1 and patient_1, which count from 1 each; not test_1 and retest_1, or test_patient1."""
    is_counter = len(names[0].identifier.value) < LONG_ID_DIGITS
    if is_counter and all(any(map(names_a_group, name.prefix)) != _is_persons(name) for name in names):
        return grouped(names, lambda name: frozenset(OWN_NUMBERING.intersection(name.prefix)))
    return [names]


def _are_unrelated(names: list[_Name]) -> bool:
    """Whether the names have only a single digit in common, as a.1 and knee1 have, and are not built alike."""
    if any(name.identifier.width > 1 or _is_persons(name) for name in names):
        return False
    labels = {name.identifier.label for name in names}
    builds = {re.sub(r"[^\W\d_]+", "a", name.text[: name.identifier.end]) for name in names}
    return len(labels) == len(builds) == len(names)


def _is_identifier_like(number: Field) -> bool:
    return len(number.value) > 1 or (number.width > 1 and bool(number.label))


def _is_one_subject(head: list[_Name], n_heads: int, largest: int) -> bool:
    """Whether names with one prefix and identifier can only be one subject's."""
    identifier = head[0].identifier
    if identifier.names_a_person or identifier.is_long_id:
        return True
    if len({_values(_free_numbers(name)) for name in head}) == 1:
        return True  # they differ in words, or in what counts scans
    numbers = [item for name in head for item in _free_numbers(name)]
    if any(item.names_a_person or item.width > identifier.width for item in numbers):
        return False
    if all(item.label for item in numbers) and n_heads > largest:
        return True  # k01_xyz1, k01_xyz2
    return n_heads >= max(MANY_SUBJECTS, 2 * largest) and all(item.width < identifier.width for item in numbers)


def _is_one_person_by_name(names: list[_Name]) -> bool:
    """As rest_patient01 and stress_patient01 are, and siteA_patient01 and siteB_patient01 need not be."""
    labels = {name.identifier.label for name in names}
    others = {word for name in names for word in name.prefix} - labels
    are_plain_words = all(word.isalpha() and len(word) > 1 and not names_a_group(word) for word in others)
    return len(labels) == 1 and bool(PERSON_WORD.fullmatch(min(labels))) and are_plain_words
