"""Cases, and the table that lists them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.cohort.names import KIND_OF_CONTENT
from mpunet_variants.errors import raise_all
from mpunet_variants.formats.labels import open_labels
from mpunet_variants.formats.reading import open_scan, split_name
from mpunet_variants.formats.source import Source
from mpunet_variants.settings.config_file import parse_relabelling
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.columns import normal_text, read_users_table, role_in
from mpunet_variants.support.files import relative
from mpunet_variants.support.tables import read_table, table_bytes

TRAIN, VALIDATION, TEST = ROLES = ("train", "validation", "test")
CHANNEL_SEPARATOR = "|"
COLUMNS = ("case", "subject", "role", "image", "labels")

GIVEN, CORRECTED, ACCEPTED = "added labels", "corrected prediction", "accepted prediction"


@dataclass(frozen=True)
class Case:
    name: str
    image: tuple[Path, ...]  # a file or DICOM folder, or one for each channel
    labels: tuple[Path, ...]  # a label map, or one mask for each structure
    subject: str = ""  # empty until known
    role: str = ""
    mask: Path | None = None  # of the field of view
    subject_from: str = ""  # the evidence for the subject, in words that a report can quote
    relabel: tuple[tuple[str, int], ...] = ()  # for this case's labels alone, as where two sources are mixed
    labels_from: str = ""  # for a case that `mpv add` took in: one of the three above

    @property
    def began_as_prediction(self) -> bool:
        return "prediction" in self.labels_from.casefold()

    def open_image(self, reading: Reading) -> Source:
        return open_scan(self.image, reading.orientation, series=reading.series, echo=reading.echo)

    def open_labels(self, reading: Reading, classes: Mapping[int, str]) -> Source:
        relabel = reading.relabel | dict(self.relabel)
        return open_labels(self.labels, reading.orientation, case=self.name, classes=classes, relabel=relabel)


def located(cell: str, folder: Path) -> tuple[Path, ...]:
    """The paths in a cell of a table that lies in `folder`."""
    parts = cell.replace("\\", "/").split(CHANNEL_SEPARATOR)
    if parts != [cell] and os.path.exists(folder / cell):  # those characters are part of its name
        parts = [cell]
    return tuple(Path(os.path.normpath(folder.resolve() / part.strip())) for part in parts if part.strip())


def path_cell(files: Iterable[Path], folder: Path) -> str:
    return CHANNEL_SEPARATOR.join(relative(file, folder) for file in files)


def read_cases(path: Path, required: Iterable[str] = COLUMNS) -> list[Case]:
    """Read a project's table of cases or, if fewer columns are `required`, a user's. Paths start at its folder."""
    required = tuple(required)
    optional = [
        column for column in (*COLUMNS, "mask", "subject_from", "relabel", "labels_from") if column not in required
    ]
    rows = read_table(path, required) if required == COLUMNS else read_users_table(path, required, optional)
    cases, problems = [], []
    for row in rows:
        image, labels, masks = (located(row.get(column, ""), path.parent) for column in ("image", "labels", "mask"))
        filled = row | {"image": image, "labels": labels}
        if empty := [column for column in required if not filled[column]]:
            first = next(filter(None, row.values()), "")
            problems.append(f"{path}: the row '{first}' has no {empty[0]}. Fill it in.")
            continue
        name = normal_text(row.get("case") or _name_from_files(image[0], labels, path.parent))
        word, subject = row.get("role", ""), normal_text(row.get("subject", ""))
        if word and not role_in(word):
            problems.append(unknown_role(path, name, word))
        if "/" in name or "\\" in name:
            problems.append(f"{path}: the case name '{name}' cannot name a file. Remove its slashes.")
        if len(masks) > 1:
            problems.append(f"{path}: {name} has {len(masks)} masks, but a field of view is one file. Keep one.")
        origin = row.get("subject_from") or (f"the table {path.name}" if subject and required != COLUMNS else "")
        relabel = parse_relabel_cell(row.get("relabel", ""), f"{path}: the relabel of {name}")
        mask, labels_from = masks[0] if masks else None, row.get("labels_from", "")
        cases.append(Case(name, image, labels, subject, role_in(word), mask, origin, relabel, labels_from))
    counts = Counter(case.name for case in cases)
    problems += [f"{path} has {n} cases named {name}. Give each its own `case`." for name, n in counts.items() if n > 1]
    raise_all(problems or ([] if cases or required == COLUMNS else [no_cases(path)]))
    return cases


def no_cases(table: Path) -> str:
    return f"{table} lists no cases. Add a row for each scan."


def parse_relabel_cell(cell: str, source: str) -> tuple[tuple[str, int], ...]:
    """Pairs such as `4=2 5=3`, with spaces, commas, semicolons or bars between them."""
    pairs = re.findall(r"[^=\s,;|][^=]*=\d+(?=$|[\s,;|])|[^\s,;|].*", re.sub(r"\s*=\s*", "=", cell))
    return tuple(parse_relabelling(pairs, source).items())


def relabel_cell(relabel: Iterable[tuple[str, int]]) -> str:
    return "|".join(f"{old}={new}" for old, new in relabel)


def unknown_role(table: Path, name: str, word: str) -> str:
    return f"{table}: {name} has the role '{word}'. Use one of {', '.join(ROLES)}."


def _name_from_files(image: Path, labels: tuple[Path, ...], table_folder: Path) -> str:
    """The label file's name, unless that only says what the file holds: then the scan's, or its folders'."""
    image_name, labels_name = split_name(image.name)[0], split_name(labels[0].name)[0]
    in_own_folder = image.parent == labels[0].parent != table_folder.resolve() and re.search(r"\d", image.parent.name)

    def identifies(name: str, other_names: Iterable[str]) -> bool:
        if KIND_OF_CONTENT.fullmatch(name):
            return False
        echoed = any(
            name.casefold() in other.casefold() or other.casefold() in name.casefold() for other in other_names
        )
        return bool(re.search(r"\d", name)) or (echoed and not in_own_folder)

    if len(labels) == 1 and labels[0].parent.name != image_name and identifies(labels_name, [image_name]):
        return labels_name
    if identifies(image_name, [labels_name, labels[0].parent.name]):
        return image_name
    parts = [*Path(relative(image, table_folder)).parent.parts, image_name]
    return "_".join(part for part in parts if part != ".." and not KIND_OF_CONTENT.fullmatch(part)) or labels_name


def cases_bytes(cases: Iterable[Case], folder: Path) -> bytes:
    """The table of a project in `folder`."""

    def row(case: Case) -> dict[str, str]:
        files = path_cell(case.image, folder), path_cell(case.labels, folder)
        cells = dict(zip(COLUMNS, (case.name, case.subject, case.role, *files), strict=True))
        optional = {"mask": relative(case.mask, folder) if case.mask else "", "subject_from": case.subject_from}
        optional |= {"relabel": relabel_cell(case.relabel), "labels_from": case.labels_from}
        return cells | {column: cell for column, cell in optional.items() if cell}

    rows = list(map(row, cases))
    return table_bytes(rows, None if rows else COLUMNS)
