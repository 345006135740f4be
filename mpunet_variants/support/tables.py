"""CSV tables, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import listed, notice, say
from mpunet_variants.support.files import read_text

SEPARATORS = ",;\t|"
# A spreadsheet would run such a cell as a formula; an apostrophe in front keeps it text.
FORMULA = re.compile(r"'*[=+\-@\t\r]")
# A byte of a file name that is not UTF-8 is written as Python escapes it, so that the table itself stays UTF-8.
RAW_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")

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


def read_table(path: Path, required: Sequence[str]) -> list[dict[str, str]]:
    """Read a table that mpv wrote: the rows under the line that names the `required` columns; keys are lower case."""
    header, lines = _header_and_lines(path, required, lambda line: set(required) <= set(map(_column_name, line)))
    header = [_column_name(cell) for cell in header]
    if repeated := [name for name in required if header.count(name) > 1]:
        raise MpvError(f"{path} has two columns named '{repeated[0]}'. Remove one.")
    return [dict(zip(header, line, strict=True)) for line in lines]


def read_users_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[dict[str, str]]:
    """Read a table whose columns may go by their `SYNONYMS`, and name the columns that are not used.

    Rows have the `required` keys, and those of the `optional` keys that the table has.
    """

    def is_header(line: list[str]) -> bool:
        return len(_columns_of([_Column(cell, ()) for cell in line], required, ())) == len(required)

    header, lines = _header_and_lines(path, required, is_header)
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


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+(id|name|path|file)$", "", cell.strip().lower())


def _header_and_lines(
    path: Path, required: Sequence[str], is_header: Callable[[list[str]], bool]
) -> tuple[list[str], list[list[str]]]:
    for lines in _sheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _readings(path):
        for start, line in enumerate(lines):
            if len(line) >= len(required) and is_header(line):
                header = [cell.strip() for cell in line]
                return header, _body(path, header, lines[start + 1 :])
    raise MpvError(
        f"{path} has no header row with the columns {', '.join(required)}. Add one; save it as CSV or .xlsx."
    )


def _readings(path: Path) -> Iterator[list[list[str]]]:
    """A text file's lines, by each separator in turn."""
    text = read_text(path)
    for separator in SEPARATORS:
        try:
            yield list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise MpvError(f"{path} is not a valid table: {error}. Save it again as CSV or .xlsx.") from error


def _sheets(path: Path) -> Iterator[list[list[str]]]:
    """The lines of each sheet of a workbook, with the values that its formulas last had."""
    import openpyxl  # Deferred: it is slow to load.

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
            sheets = openpyxl.load_workbook(path, data_only=True).worksheets
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        raise MpvError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV.") from error
    for sheet in sheets:
        if len(sheets) > 1:
            say(f"{path}: of the sheets {listed(each.title for each in sheets)}, looking in {sheet.title}.")
        yield [["" if value is None else str(value).removesuffix(" 00:00:00") for value in row] for row in sheet.values]


def _body(path: Path, header: list[str], lines: list[list[str]]) -> list[list[str]]:
    """The lines that hold data, each as long as the header."""
    body, names = [], [_column_name(cell) for cell in header]
    for line in lines:
        cells = [cell.strip() for cell in line]
        if any(cells[len(header) :]):
            raise MpvError(f"{path}: the row '{cells[0]}' has more cells than the header. Put quotes around names.")
        if any(cells) and [_column_name(cell) for cell in cells] != names:
            body.append([_unescaped(cell) for cell in cells[: len(header)]] + [""] * (len(header) - len(cells)))
    return body


def _unescaped(cell: str) -> str:
    cell = cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell
    return RAW_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)


def table_bytes(rows: Iterable[Mapping[str, object]], columns: Sequence[str] | None = None) -> bytes:
    rows = list(rows)
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_cell(value) for value in line] for line in [columns, *(map(row.get, columns) for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if value != value else f"{value:.10g}"
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
