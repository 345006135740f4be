"""Which of a folder's DICOM files make a case, and what that case is called."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.names import IMAGE_WORDS, PLAIN_WORDS, printable
from mpunet_variants.formats.dicom_files import Kind
from mpunet_variants.formats.dicom_tags import (
    first_image,
    has_position,
    is_chosen,
    is_localiser,
    read_tags,
    referenced_series,
    series_title,
    series_uid,
)
from mpunet_variants.formats.reading import split_name
from mpunet_variants.support.files import digest_text
from mpunet_variants.support.grouping import by_key

# What exports call their folders: 01, Data, SE000003, IM_0001.
_SAYS_NOTHING = re.compile(rf"\d{{1,3}}|(?:{PLAIN_WORDS}|{IMAGE_WORDS}|pa|st|se|ser|series|study|im|s)[_\- ]?\d*", re.I)
_WITHIN_A_CASE = re.compile(r"st|se", re.IGNORECASE)  # how the folders of studies and series start
_NO_NAME = re.compile(
    r"anon(ym(ous|e|i[sz]ed)?)?|unknown|patient|sub(ject)?|volunteer|case|test|phantom|name|no|none|removed",
    re.IGNORECASE,
)
_LETTER = r"[^\W\d_]"
_PLAIN_LETTERS = str.maketrans({"ß": "ss"} | dict(zip("øØłŁđĐæÆ", "oOlLdDaA", strict=True)))
LONG_WORD = 4  # a part of a name that is also found within other letters, as in jsmith
NEIGHBOURS = 10


def dicom_scans(folder: Path, kinds: Mapping[Path, Kind]) -> list[Path]:
    """The folder itself where it holds slices, or a series in parts; otherwise each multi-frame file or screenshot."""
    slices, volumes = ([file for file in kinds if kinds[file] is kind] for kind in (Kind.SLICE, Kind.VOLUME))
    if slices and (not volumes or any(map(has_position, slices))):
        return [folder]
    by_series = by_key(volumes, series_uid) if len(volumes) > 1 else {}
    return [folder] if any(len(files) > 1 and _are_parts(files) for files in by_series.values()) else volumes + slices


def _are_parts(files: list[Path]) -> bool:
    """Whether the multi-frame files of one series make one scan, and are not each a scan."""
    from mpunet_variants.formats.dicom_frames import read_frames  # Deferred: most cohorts have no DICOM.
    from mpunet_variants.formats.dicom_geometry import lie_apart

    concatenations = {read_tags(file, "ConcatenationUID")[0] for file in files}
    try:
        return (len(concatenations) == 1 and all(concatenations)) or lie_apart(list(map(read_frames, files)))
    except Exception:  # damaged, which reading the scan reports
        return False


def reason_to_skip(scan: Path, files: list[Path], series: str | None) -> str:
    """`files` are the DICOM images of the scan's folder."""
    place = scan.parent if files == [scan] else scan  # a lone file's neighbours are its folder's
    files = files if scan.is_dir() else [scan]
    if series:
        return "" if any(is_chosen(series_title(file), series) for file in files) else f"series other than '{series}'"
    if not any(map(has_position, files)) and any(map(has_position, islice(_neighbours(place), NEIGHBOURS))):
        return "screenshots or other DICOM objects without a position"
    if all(map(is_localiser, files)) and (_looks_like_a_localiser(files) or _has_a_better_series(place, files[0])):
        return "localisers (--series takes one)"
    return ""


def _neighbours(scan: Path) -> Iterator[Path]:
    """An image of each DICOM scan beside this one."""
    scan = Path(os.path.abspath(scan))
    for other in map(scan.parent.joinpath, sorted(os.listdir(scan.parent))):
        if other != scan and os.access(other, os.R_OK) and (file := first_image(other)):
            yield file


def _looks_like_a_localiser(files: list[Path]) -> bool:
    """By more than its description: a skeletal survey is a real volume."""
    types, directions = zip(*(read_tags(file, "ImageType", "ImageOrientationPatient") for file in files), strict=True)
    rounded = {tuple(round(float(n), 2) for n in re.findall(r"[^][,\s']+", direction)) for direction in directions}
    return "LOCALIZER" in types[0] or len(rounded) > 1


def _has_a_better_series(scan: Path, file: Path) -> bool:
    """Whether the scan lies among the series of one study, of which another is no localiser."""
    study, number = read_tags(file, "StudyInstanceUID", "PatientID"), read_tags(file, "SeriesNumber")
    others = takewhile(lambda other: read_tags(other, "StudyInstanceUID", "PatientID") == study, _neighbours(scan))
    return any(read_tags(f, "SeriesNumber") != number and has_position(f) and not is_localiser(f) for f in others)


def useful_name(name: str, scan: Path) -> str:
    """A name such as 01 or Data is led by the folders above it, unless it is one of the user's own case numbers."""
    path = Path(os.path.abspath(scan))
    parts = [name] if _SAYS_NOTHING.fullmatch(name) else name.split("_")
    if not first_image(path) or not all(map(_SAYS_NOTHING.fullmatch, parts)):
        return name
    if any(split_name(each.name)[0] in parts and _is_numbered_case(each) for each in (path, *path.parents)):
        return name
    for folder in (printable(above.name) for above in path.parents):
        if re.fullmatch(rf"(?:{IMAGE_WORDS})(?:tr|ts)?", folder, re.IGNORECASE) and name.isdecimal():
            break
        if not _SAYS_NOTHING.fullmatch(folder):
            return folder if not re.search(r"\d", name) else f"{folder}_{name}"
    return name


def _is_numbered_case(path: Path) -> bool:
    """Whether only a number tells a file or folder from another beside it."""
    alike = re.compile(re.sub(r"\d+", r"\\d+", re.escape(path.name)))
    with os.scandir(path.parent) as entries:
        others = (entry.name for entry in entries if entry.name != path.name)
        return not _WITHIN_A_CASE.match(path.name) and any(map(alike.fullmatch, others))


def without_patient_name(name: str, scan: Path) -> str:
    """Exports name folders after the patient. A digest of the series' UID stands in for that name.

    A DICOM SEG takes the digest of the series that it was drawn on.
    """
    drawn_on = referenced_series(scan)
    if not (file := scan if drawn_on else first_image(scan)):
        return name
    patient, series = read_tags(file, "PatientName", "SeriesInstanceUID")
    # A part with a digit, such as TCGA-AB-1234, is a pseudonym as a whole.
    parts = [part for part in re.split(r"[\^=,\s]+", _without_accents(patient)) if not re.search(r"\d", part)]
    words = [word for part in parts for word in re.findall(f"{_LETTER}{{2,}}", part)]
    plain = _without_accents(name)
    runs = {run for run in re.findall(f"{_LETTER}+", plain) if _spells(run, words)}
    if all(map(_NO_NAME.fullmatch, runs)):
        return name
    cleaned = re.sub(f"{_LETTER}+", lambda run: "" if run[0] in runs else run[0], plain)
    rest = re.sub(r"([\W_])[\W_]+", r"\1", cleaned).strip("_-^ ,.")
    return "_".join(filter(None, [rest, series_name(drawn_on or series)]))


def _spells(letters: str, words: list[str]) -> bool:
    """Whether letters are made of a name's words, or hold a long one. Muller and Mueller are the same."""
    letters, *spellings = (re.sub(r"(?<=[aou])e", "", text.casefold()) for text in (letters, *words))
    long = [word for word in spellings if len(word) >= LONG_WORD and not _NO_NAME.fullmatch(word)]
    return any(word in letters for word in long) or bool(re.fullmatch(f"({'|'.join(spellings)})+", letters))


def series_name(uid: str) -> str:
    return f"scan-{digest_text(uid)[:8]}"


def _without_accents(text: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)).translate(_PLAIN_LETTERS)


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
