"""Read CSV tables and workbooks as people and spreadsheets save them, and write CSV."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import listed, say
from mpunet_variants.support.files import read_text

SEPARATORS = ",;\t|"
# A spreadsheet would run such a cell as a formula; an apostrophe in front keeps it text.
FORMULA = re.compile(r"'*[=+\-@\t\r]")
# A byte of a file name that is not UTF-8 is written as Python escapes it, so that the table itself stays UTF-8.
RAW_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def read_table(path: Path, required: Sequence[str]) -> list[dict[str, str]]:
    """Read a table that mpv wrote: the rows under the line that names the `required` columns; keys are lower case."""
    header, lines = header_and_lines(path, required, lambda line: set(required) <= set(map(_column_name, line)))
    header = [_column_name(cell) for cell in header]
    if repeated := [name for name in required if header.count(name) > 1]:
        raise MpvError(f"{path} has two columns named '{repeated[0]}'. Remove one.")
    return [dict(zip(header, line, strict=True)) for line in lines]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+(id|name|path|file)$", "", cell.strip().lower())


def header_and_lines(
    path: Path, required: Sequence[str], is_header: Callable[[list[str]], bool]
) -> tuple[list[str], list[list[str]]]:
    for lines in _sheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _csv_readings(path):
        for start, line in enumerate(lines):
            if len(line) >= len(required) and is_header(line):
                header = [cell.strip() for cell in line]
                return header, _body(path, header, lines[start + 1 :])
    raise MpvError(
        f"{path} has no header row with the columns {', '.join(required)}. Add one; save it as CSV or .xlsx."
    )


def _csv_readings(path: Path) -> Iterator[list[list[str]]]:
    """A text file's lines, by each separator in turn."""
    text = re.sub(r"(?m)^```\w*\s*$", "", read_text(path))  # a table may be pasted with its Markdown fence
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
