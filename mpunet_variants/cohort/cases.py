"""Cases, and the table that lists them."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.errors import raise_all
from mpunet_variants.support.files import relative
from mpunet_variants.support.tables import normal_text, read_table, write_table
from mpunet_variants.volumes.reading import split_name

TRAIN, VALIDATION, TEST = ROLES = ("train", "validation", "test")
ROLE_OF_WORD = {role: role for role in ROLES} | {"training": TRAIN, "val": VALIDATION, "valid": VALIDATION}
CHANNEL_SEPARATOR = "|"
COLUMNS = ("case", "subject", "role", "image", "labels")


@dataclass(frozen=True)
class Case:
    name: str
    image: tuple[Path, ...]  # a file or DICOM folder, or one for each channel
    labels: tuple[Path, ...]  # a label map, or one mask for each structure
    subject: str = ""  # empty until known
    role: str = ""
    mask: Path | None = None  # of the field of view
    subject_from: str = ""  # the evidence for the subject, in words that a report can quote


def located(cell: str, folder: Path) -> tuple[Path, ...]:
    """The paths in a cell of a table that lies in `folder`."""
    parts = cell.replace("\\", "/").split(CHANNEL_SEPARATOR)
    if parts != [cell] and os.path.exists(folder / cell):  # those characters are part of its name
        parts = [cell]
    return tuple(Path(os.path.normpath(folder.resolve() / part.strip())) for part in parts if part.strip())


def path_cell(files: Iterable[Path], folder: Path) -> str:
    return CHANNEL_SEPARATOR.join(relative(file, folder) for file in files)


def read_cases(path: Path, required: Iterable[str] = COLUMNS) -> list[Case]:
    """Read a table of cases. Relative paths start at the table's folder."""
    cases, problems = [], []
    for row in read_table(path, list(required)):
        if empty := [column for column in required if not row[column]]:
            problems.append(f"{path}: the row '{next(filter(None, row.values()))}' has no {empty[0]}. Fill it in.")
            continue
        labels, word = located(row["labels"], path.parent), row.get("role", "").lower()
        name = normal_text(row.get("case") or split_name(labels[0].name)[0])
        if word and word not in ROLE_OF_WORD:
            problems.append(f"{path}: {name} has the role '{word}'. Use one of {', '.join(ROLES)}.")
        if "/" in name or "\\" in name:
            problems.append(f"{path}: the case name '{name}' cannot name a file. Remove its slashes.")
        image = located(row["image"], path.parent)
        mask = next(iter(located(row.get("mask", ""), path.parent)), None)
        cases.append(Case(name, image, labels, normal_text(row.get("subject", "")), ROLE_OF_WORD.get(word, ""), mask))
    counts = Counter(case.name for case in cases)
    problems += [f"{path} has {n} cases named {name}. Give each its own `case`." for name, n in counts.items() if n > 1]
    raise_all(problems or ([] if cases else [f"{path} lists no cases. Add a row for each scan."]))
    return cases


def write_cases(path: Path, cases: Iterable[Case]) -> None:
    def row(case: Case) -> dict[str, str]:
        cells = (
            case.name,
            case.subject,
            case.role,
            path_cell(case.image, path.parent),
            path_cell(case.labels, path.parent),
        )
        return dict(zip(COLUMNS, cells, strict=True)) | (
            {"mask": relative(case.mask, path.parent)} if case.mask else {}
        )

    write_table(path, map(row, cases))
