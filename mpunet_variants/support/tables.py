"""CSV tables, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mpunet_variants.errors import MpvError
from mpunet_variants.support.files import read_text, write_bytes

SEPARATORS = ",;\t|"
# A spreadsheet would run such a cell as a formula; an apostrophe in front keeps it text.
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def normal_text(text: str) -> str:
    """One spelling for accents, which macOS stores decomposed in file names."""
    return unicodedata.normalize("NFC", text)


def read_table(path: Path, required: Sequence[str]) -> list[dict[str, str]]:
    """Return the rows under the first line that names the `required` columns; keys are lower case."""
    text = read_text(path)
    for separator in SEPARATORS:
        try:
            lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise MpvError(f"{path} is not a valid table: {error}. Save it again as CSV.") from error
        for start, line in enumerate(lines):
            header = [_column_name(cell) for cell in line]
            if set(required) <= set(header):
                return _rows(path, header, lines[start + 1 :], required)
    raise MpvError(f"{path} has no header row with the columns {', '.join(required)}. Add one; save it as CSV.")


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+(id|name|path|file)$", "", cell.strip().lower())


def _rows(path: Path, header: list[str], lines: list[list[str]], required: Sequence[str]) -> list[dict[str, str]]:
    if repeated := [name for name in required if header.count(name) > 1]:
        raise MpvError(f"{path} has two columns named '{repeated[0]}'. Remove one.")
    rows = []
    for line in lines:
        cells = [cell.strip() for cell in line]
        if any(cells[len(header) :]):
            raise MpvError(f"{path}: the row '{cells[0]}' has more cells than the header. Put quotes around names.")
        if any(cells) and [_column_name(cell) for cell in cells] != header:
            cells = [cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell for cell in cells]
            rows.append(dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)))
    return rows


def write_table(path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str] | None = None) -> None:
    write_bytes(path, table_bytes(rows, columns))


def table_bytes(rows: Iterable[Mapping[str, object]], columns: Sequence[str] | None = None) -> bytes:
    rows = list(rows)
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_cell(value) for value in line] for line in [columns, *(map(row.get, columns) for row in rows)])
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if value != value else f"{value:.10g}"
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value
