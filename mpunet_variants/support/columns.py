"""What the columns and cells of a user's table mean, however they are spelt."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import listed, notice
from mpunet_variants.support.tables import header_and_lines

# What a failed look-up leaves in a cell. NA and Nan can be somebody's initials or name.
_NO_VALUE = re.compile(r"#[A-Z/0]+[!?]|#?N/A|n/a|NaN|nan|NULL")
_NUMBER = r"-?\d+(?:[.,]\d+)?"
_UNIT = "month|year|week|day"
_ENDING = "(?:id|identifier|name|path|file|filename|filepath|no|nr|num|number|code)?"
# Patterns for a column's name, in lower case and without spaces or punctuation. An earlier pattern wins.
SYNONYMS = {
    "case": ["case"],
    "subject": ["subject|subj|sub|patient|pat|participant|person|individual|animal|donor|pid|ptid|eid|mrn", "id"],
    "role": ["role|(?:data|train(?:val)?test)?split|partition|set|subset|dataset|fold|phase|group|usage"],
    "image": ["(?:image|img)s?(?!id|name)", "(?:image|img|scan)s?"],
    "labels": ["(?:label|labelmap|seg|segmentation|annotation)s?(?!id|name)|gt|groundtruth|reference", "labels?"],
    "mask": ["masks?|fov|fovmask"],
    "visit": [
        "visit|timepoint|tp",
        "session|ses",
        *(
            f"(?:visit|time|timepoint|followup|fu)?(?:in)?{unit}s?(?:(?:from|since)baseline)?"
            for unit in _UNIT.split("|")
        ),
        "(?:visit|scan|study|exam|acquisition|acq)?date",
        "time|followup|wave",
    ],
    "side": ["side|laterality", "knee|eye"],
}
# Names that mean a column only where the table needs one and has no better.
STAND_INS = {
    "case": ["file|filename|scan|image|img|path", "name", "id", "labels?|seg|segmentation"],
    "subject": ["id"],
    "image": ["file|filename|path|volume|mri?|ct|input"],
    "labels": ["masks?"],
}
ROLE_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "validate", "dev", "tuning"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}


def normal_text(text: str) -> str:
    """One spelling for accents, which macOS stores decomposed in file names."""
    return unicodedata.normalize("NFC", text)


def identifier_key(text: str) -> tuple[str, ...]:
    """What stays of an identifier however it was typed, or a spreadsheet rewrote it.

    >>> {identifier_key(text) for text in ("007", "7", "7.0")}, identifier_key("B_02") == identifier_key("b 2")
    ({('7',)}, True)
    """
    text = "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text.casefold().strip())
    text = re.sub(r"(?<=\w)[_\-\u2010-\u2015]+(?=\w)", " ", text)
    return tuple(part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d]+|\S", text))


def role_in(cell: str) -> str:
    """The role that a cell names, if any.

    >>> role_in("Hold-out"), role_in("training set"), role_in("3")
    ('test', 'train', '')
    """
    return ROLE_OF_WORD.get(re.sub(r"[\s_-]|set$", "", cell.lower()), "")


def read_users_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[dict[str, str]]:
    """Read a table whose columns may go by their `SYNONYMS`, and name the columns that are not used.

    Rows have the `required` keys, and those of the `optional` keys that the table has.
    """

    def is_header(line: list[str]) -> bool:
        return len(_columns_of([_Column(cell, ()) for cell in line], required, ())) == len(required)

    header, lines = header_and_lines(path, required, is_header)
    columns = [_Column(title, tuple(line[index] for line in lines)) for index, title in enumerate(header)]
    found = _columns_of(columns, required, optional)
    if missing := [key for key in required if key not in found]:
        raise MpvError(f"{path} has no {missing[0]} column that names files, among {listed(header)}. Add one.")
    for key, (first, *rivals) in found.items():
        for rival in rivals:
            _check_agreement(path, key, first, rival)
    unused = [column for column in columns if column not in [used[0] for used in found.values()]]
    if titles := [column.title or "one without a name" for column in unused if column.title or any(column.cells)]:
        notice(f"{path}: these columns are not used: {', '.join(titles)}.")
    cells = {key: _with_unit(used[0]) if key == "visit" else used[0].cells for key, used in found.items()}
    if "subject" in cells:
        cells["subject"] = tuple("" if _NO_VALUE.fullmatch(cell) else cell for cell in cells["subject"])
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


@dataclass(frozen=True, eq=False)
class _Column:
    title: str
    cells: tuple[str, ...]

    @property
    def name(self) -> str:
        return re.sub(r"[\W_]", "", self.title.casefold())

    def can_hold(self, key: str) -> bool:
        """Whether the cells fit: folds' numbers are no roles, and a diagnosis under `label` is no file."""
        filled = [cell for cell in self.cells if cell]
        if key == "subject" and self.name == "id":
            return len(set(filled)) < len(filled)  # or it may as well count the rows
        if key == "role" and self.name != "role" and not re.search("split|partition", self.name):
            return any(map(role_in, filled))
        if key in ("role", "image", "labels") and self.name != key and filled:
            return not all(re.fullmatch(rf"(fold\W?_?)?{_NUMBER}", cell, re.IGNORECASE) for cell in filled)
        return True


def _columns_of(columns: list[_Column], required: Sequence[str], optional: Sequence[str]) -> dict[str, list[_Column]]:
    """For each key, the columns that have the best claim to it."""
    found: dict[str, list[_Column]] = {}
    free = list(columns)
    for names, keys in ((SYNONYMS, required), (STAND_INS, required), (SYNONYMS, optional)):
        for key in keys:
            for pattern in names.get(key, [key.replace("_", "")]):
                named = [column for column in free if re.fullmatch(f"(?:{pattern}){_ENDING}", column.name)]
                if names is SYNONYMS:
                    named = [column for column in named if column.can_hold(key)]
                if named and key not in found:
                    named.sort(key=lambda column: (not any(column.cells), column.name != key))
                    found[key] = named[:1] + [column for column in named[1:] if any(column.cells)]
                    free = [column for column in free if column not in named]
    return found


def _check_agreement(path: Path, key: str, first: _Column, second: _Column) -> None:
    """Two columns of identifiers agree if they group the rows alike; others must say the same."""
    forward: dict[object, object] = {}
    backward: dict[object, object] = {}
    for one, other in zip(first.cells, second.cells, strict=True):
        a, b = (role_in(cell) if key == "role" else identifier_key(cell) for cell in (one, other))
        alike = forward.setdefault(a, b) == b and backward.setdefault(b, a) == a
        if not (alike if key in ("subject", "visit", "side") else a == b):
            raise MpvError(
                f"{path}: the columns '{first.title}' and '{second.title}' could both give the {key}, and they "
                f"disagree, as in the row with '{one}' and '{other}'. Remove or rename one of them."
            )


def _with_unit(column: _Column) -> tuple[str, ...]:
    unit = re.search(_UNIT, column.name)
    return tuple(f"{cell} {unit[0]}s" if unit and re.fullmatch(_NUMBER, cell) else cell for cell in column.cells)
