"""Which of a folder's DICOM files make a case, and what that case is called."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.names import IMAGE_WORDS, PLAIN_WORDS, printable
from mpunet_variants.formats.dicom_files import Kind
from mpunet_variants.formats.dicom_tags import first_image, is_chosen, is_localiser, read_tags, series_title
from mpunet_variants.support.files import digest_text

# What exports call their folders: 01, Data, SE000003, IM_0001.
_SAYS_NOTHING = re.compile(rf"\d{{1,3}}|(?:{PLAIN_WORDS}|{IMAGE_WORDS}|pa|st|se|ser|series|study|im|s)[_\- ]?\d*", re.I)
_PSEUDONYM = re.compile(r".*\d.*|anon.*|unknown|patient|subject|case|test|phantom|name|removed", re.IGNORECASE)


def dicom_scans(folder: Path, kinds: Mapping[Path, Kind]) -> list[Path]:
    """The folder itself where it holds slices, or one series in parts; otherwise each multi-frame file."""
    volumes = [file for file, kind in kinds.items() if kind is Kind.VOLUME]
    if Kind.SLICE in kinds.values():
        return [folder]
    if len(volumes) < 2:
        return volumes
    headers = [read_tags(file, "SeriesInstanceUID", "ConcatenationUID", "EffectiveEchoTime") for file in volumes]
    series, concatenations, echoes = map(set, zip(*headers, strict=True))
    in_parts = (len(concatenations) == 1 and all(concatenations)) or len(echoes) == len(volumes)
    return [folder] if len(series) == 1 and in_parts else volumes


def reason_to_skip(scan: Path, files: list[Path], series: str | None) -> str:
    """`files` are the DICOM images of the scan's folder."""
    files = files if scan.is_dir() else [scan]
    if series:
        return "" if any(is_chosen(series_title(file), series) for file in files) else f"series other than '{series}'"
    return "localisers" if all(map(is_localiser, files)) else ""


def useful_name(name: str, scan: Path) -> str:
    """A name such as 01 or Data is led by the folders above it, unless those only say that they hold the images."""
    path = Path(os.path.abspath(scan))
    if not first_image(path) or not all(
        map(_SAYS_NOTHING.fullmatch, name.split("_") if "_" in name and not _SAYS_NOTHING.fullmatch(name) else [name])
    ):
        return name
    for folder in (printable(above.name) for above in path.parents):
        if re.fullmatch(rf"(?:{IMAGE_WORDS})(?:tr|ts)?", folder, re.IGNORECASE) and name.isdecimal():
            break  # the user's own numbering, which labels will share
        if not _SAYS_NOTHING.fullmatch(folder):
            return folder if not re.search(r"\d", name) else f"{folder}_{name}"
    return name


def without_patient_name(name: str, scan: Path) -> str:
    """Exports name folders after the patient. A digest of the series' UID stands in for that name."""
    if not (file := first_image(scan)):
        return name
    patient, series = read_tags(file, "PatientName", "SeriesInstanceUID")
    words = [word for word in re.split(r"[\W_]+", patient) if len(word) > 1]
    if not words or any(map(_PSEUDONYM.fullmatch, words)):
        return name
    word = "|".join(map(re.escape, words))
    cleaned, count = re.subn(
        rf"(?<![^\W\d_])(?:{word})(?:[\W_]*(?:{word}))*(?![^\W\d_])", "", name, flags=re.IGNORECASE
    )
    parts = [re.sub(r"([\W_])[\W_]+", r"\1", cleaned).strip("_-^ ,."), f"scan-{digest_text(series)[:8]}"]
    return "_".join(filter(None, parts)) if count else name


def without_patient_names(cases: list[Case]) -> list[Case]:
    """Subjects that are called after such a case, or its folder, take the new name of their first case."""
    names = [without_patient_name(case.name, case.image[0]) for case in cases]
    subjects: dict[str, str] = {}
    for case, name in zip(cases, names, strict=True):
        if without_patient_name(case.subject, case.image[0]) != case.subject:
            subjects.setdefault(case.subject, name)
    return [
        replace(c, name=name, subject=subjects.get(c.subject, c.subject)) for c, name in zip(cases, names, strict=True)
    ]
