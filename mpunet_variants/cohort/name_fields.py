"""Split case names into words and numbers, and know the few words that say what a number counts."""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from mpunet_variants.support.columns import ROLE_OF_WORD

_SIDE = r"l|r|lt|rt|left|right|od|os"
_UNIT = r"m|mo|months?|y|yrs?|years?|w|wks?|weeks?|d|days?"
_WORD = r"bl|baseline|fu|follow[_-]?up|pre|post|pre[_-]?op|post[_-]?op|rescan|retest"
_COUNTED = r"v|t|tp|visit|time(?:point)?|fu|follow[_-]?up|mr|session"
_YEAR, _DAY, _MONTH = r"(?:19|20)\d\d", r"[0-3]?\d", r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"{_YEAR}-?[01]\d-?[0-3]\d|{_DAY}(?:-{_DAY}-|\.{_DAY}\.|[-_ ]?{_MONTH}[-_ ]?){_YEAR}"
_VISIT = rf"\d+[_-]?(?:{_UNIT})|(?:{_UNIT}|{_COUNTED})[_-]?\d+|ses-[a-z0-9]+|{_WORD}|{_DATE}"
# After a separator; a side may also follow a number directly, as in Image_01L. A bare number is never one.
_MARKER = re.compile(rf"(?:[_\-. ]+(?:{_VISIT}|{_SIDE})|(?<=\d)(?:{_SIDE}))(?=$|[_\-. ])", re.IGNORECASE)
BIDS_SUBJECT = re.compile(r"sub-[a-z0-9]+(?=_)|sub-[a-z][a-z0-9]*$", re.IGNORECASE)

# These words only settle what the structure leaves open. A word that is missing here leads to a question, not a leak.
PERSON_WORD = re.compile(r"patient|pat|pt|subject|subj|sub|participant|person|volunteer|animal|mouse|rat|donor")
LIKELY_PERSON_WORD = re.compile(r"p|case|id|pid")
GROUP_WORD = re.compile(r"(site|cent(er|re)|hospital|clinic|scanner|vendor|batch|cohort|group|fold|dataset|task)[a-z]?")
SCAN_WORD = re.compile(
    rf"{_SIDE}|{_WORD}|ed|es|diastole|systole|before|after|flair|dess|pd|adc|dwi|ct|mri?|pet|sag|cor|ax|repeat"
)
_SCAN_COUNTER = re.compile(rf"{_COUNTED}|ses|scan|run|frame|phase|echo|rep|repeat|slice|acq|series|month|week|day|year")
# Cohorts that are numbered each from 1.
OWN_NUMBERING = {*ROLE_OF_WORD, "control", "controls", "ctrl", "healthy", "hc", "normal"}
# Counters of scans and sites stay below this; registry numbers do not.
LONG_ID_DIGITS = 5

_CODE = r"\d+(?:\.\d+){5,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}"
_CHUNK = re.compile(rf"(?P<code>{_CODE})(?![^\W_])|(?P<date>{_DATE})(?!\d)|[^\W_]+", re.IGNORECASE)
_RUN = re.compile(r"\d+|\D+")
_CAMEL_WORD = re.compile(r".+?(?:(?<=[a-z])(?=[A-Z])|$)")
_ELAPSED = re.compile(rf"\d+(?:{_UNIT})", re.IGNORECASE)


class Kind(Enum):
    WORD = auto()
    NUMBER = auto()  # of something unknown
    SCAN = auto()  # a number that counts one subject's scans: frame01
    ELAPSED = auto()  # 24m
    DATE = auto()
    GROUP = auto()  # a number that counts groups of subjects: site2


@dataclass(frozen=True, slots=True)
class Field:
    kind: Kind
    value: str  # in lower case, and without leading zeros
    end: int  # in the name
    width: int = 0  # a number's digits, as written
    label: str = ""  # the word before a number

    @property
    def is_long_id(self) -> bool:
        return self.kind is Kind.NUMBER and self.width >= LONG_ID_DIGITS

    @property
    def names_a_person(self) -> bool:
        return bool(PERSON_WORD.fullmatch(self.label) or LIKELY_PERSON_WORD.fullmatch(self.label))


def names_a_group(word: str) -> bool:
    return bool(GROUP_WORD.fullmatch(word)) or word in OWN_NUMBERING or word in ("patients", "cases")


def side_in(name: str) -> str:
    """The side that a name ends on or holds.

    >>> [side_in(name) for name in ("p3_Left_v2", "Image_01R", "_OD", "knee_12m")]
    ['left', 'right', 'right', '']
    """
    words = [marker.strip("_-. ").lower() for marker in _MARKER.findall(name)]
    sides = [word for word in words if re.fullmatch(_SIDE, word)]
    return "" if not sides else "left" if sides[0][0] == "l" or sides[0] == "os" else "right"


def without_markers(names: list[str]) -> list[str]:
    """Drop what is plainly a visit or a side.

    >>> without_markers(["9014797_72m", "Image_01L", "p3_left_v2", "hippocampus_003", "knee_L_07", "mouse_M01_L"])
    ['9014797', 'Image_01', 'p3', 'hippocampus_003', 'knee_07', 'mouse_M01']
    """
    rests = [bids[0] if (bids := BIDS_SUBJECT.match(name)) else _MARKER.sub("", name) for name in names]
    counters = [tuple(marker.lower() for marker in _MARKER.findall(name) if _has_digit(marker)) for name in names]
    holders = defaultdict(set)
    for rest, counter in zip(rests, counters, strict=True):
        holders[counter].add(rest.casefold())
    visited = {rest for counter, group in holders.items() if counter and len(group) > 1 for rest in group}
    # In mouse_M01 the number is all that tells animals apart: it is a visit only if other names share it.
    for at, (name, rest) in enumerate(zip(names, rests, strict=True)):
        is_identified = _has_digit(rest) or BIDS_SUBJECT.match(rest) or rest.casefold() in visited
        first = _MARKER.search(name)
        if first and _has_digit(first[0]) and not is_identified:
            rests[at] = name[: first.end()] + _MARKER.sub("", name[first.end() :])
    return [rest or name for name, rest in zip(names, rests, strict=True)]


def fields_of(names: list[str]) -> list[list[Field]]:
    """Each name's words and numbers. A hash or a random code is one long number.

    >>> [(field.kind.name, field.value) for field in fields_of(["P01V2_ED"])[0]]
    [('WORD', 'p'), ('NUMBER', '1'), ('WORD', 'v'), ('SCAN', '2'), ('WORD', 'ed')]
    """
    code_lengths = _lengths_of_random_codes(names)
    return [_fields(name, code_lengths) for name in names]


def _fields(name: str, code_lengths: set[int]) -> list[Field]:
    fields: list[Field] = []
    for chunk in _CHUNK.finditer(name):
        text = chunk[0].casefold()
        if chunk["code"] or (len(text) in code_lengths and _has_digit(text) and not text.isdecimal()):
            fields.append(Field(Kind.NUMBER, text, chunk.end(), max(len(text), LONG_ID_DIGITS)))
        elif chunk["date"] or _ELAPSED.fullmatch(text):
            fields.append(Field(Kind.DATE if chunk["date"] else Kind.ELAPSED, text, chunk.end()))
        else:
            runs = _RUN if _has_digit(name) or SCAN_WORD.fullmatch(text) else _CAMEL_WORD
            for run in runs.finditer(name, *chunk.span()):
                if not run[0].isdecimal():
                    fields.append(Field(Kind.WORD, run[0].casefold(), run.end()))
                    continue
                label = fields[-1].value if fields and fields[-1].kind is Kind.WORD else ""
                kind = Kind.SCAN if _SCAN_COUNTER.fullmatch(label) else Kind.NUMBER
                if label in ("scan", "mr", "t") and len(run[0]) > 2 and all(item.width < 2 for item in fields):
                    kind = Kind.NUMBER  # scan042 is more often a person than a person's 42nd scan
                if GROUP_WORD.fullmatch(label) and fields[-1].end == run.start():  # site1, but not siteA_001
                    kind = Kind.GROUP
                fields.append(Field(kind, run[0].lstrip("0") or "0", run.end(), len(run[0]), label))
    return fields


def _lengths_of_random_codes(names: list[str]) -> set[int]:
    """Codes such as A0S9V9 differ in their letters, where P01V2 and its like share them."""
    mixed = defaultdict(set)
    for chunk in {chunk[0].casefold() for name in names for chunk in _CHUNK.finditer(name)}:
        if len(chunk) >= 6 and len(_RUN.findall(chunk)) > 2:
            mixed[len(chunk)].add(chunk)
    return {
        length
        for length, codes in mixed.items()
        if len(codes) > 2
        and len({re.sub(r"\d", "0", code) for code in codes}) > len(codes) / 2
        and len({code[:-2] for code in codes}) > 0.8 * len(codes)
        and len({re.sub(r"\d", "0", code[:3]) for code in codes}) > 2
    }


def _has_digit(text: str) -> bool:
    return bool(re.search(r"\d", text))
