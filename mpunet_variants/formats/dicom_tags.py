"""What a DICOM file's header says of its series and its patient."""

import hashlib
import re
import warnings
from pathlib import Path

from mpunet_variants.formats.dicom_files import Kind, dicom_kind
from mpunet_variants.formats.reading import split_name

LOCALISER = re.compile(r"locali[sz]er|scout|survey|(3|tri)[- _]?pl(ane)?[- _]?loc", re.IGNORECASE)
_CAPTURE = re.compile(r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.7\.")
_PLACEHOLDER = re.compile(r"0*|x+|anon(ym(ous|i[sz]ed)?)?(patient|id)?|unknown|none|null|na|noid|removed|deidentified")


def first_image(scan: Path) -> Path | None:
    """A DICOM image of a file or folder; None for a scan in another format."""
    for file in sorted(scan.iterdir()) if scan.is_dir() else [scan]:
        may_be_dicom = split_name(file.name)[1] in ("", ".dcm") and file.is_file() and file.name[0] != "."
        if may_be_dicom and dicom_kind(file) in (Kind.SLICE, Kind.VOLUME):
            return file
    return None


def read_tags(file: Path, *keywords: str) -> tuple[str, ...]:
    """As text; empty where the file lacks one."""
    from mpunet_variants.formats.dicom_frames import read_dataset  # Deferred: most cohorts have no DICOM.

    try:
        with warnings.catch_warnings(action="ignore"):  # they can quote the patient's name
            header = read_dataset(file, tags=list(keywords))
            values = {keyword: header.get(keyword) for keyword in keywords}
            if series := values.get("ReferencedSeriesSequence"):
                values["ReferencedSeriesSequence"] = series[0].SeriesInstanceUID
            return tuple("" if value in (None, []) else str(value).strip() for value in values.values())
    except Exception:  # damaged, which reading the scan reports
        return ("",) * len(keywords)


def series_title(file: Path) -> str:
    number, description = read_tags(file, "SeriesNumber", "SeriesDescription")
    return f"{number or '?'} {description}".strip()


def is_localiser(file: Path) -> bool:
    return bool(LOCALISER.search(" ".join(read_tags(file, "ImageType", "SeriesDescription"))))


def has_position(file: Path) -> bool:
    """A screenshot has none. A damaged file may have had one."""
    if dicom_kind(file) is Kind.VOLUME and not _CAPTURE.match(read_tags(file, "SOPClassUID")[0]):
        return True  # its many frames take long to read
    from mpunet_variants.formats.dicom_frames import read_frames

    try:
        return any(frame.position for frame in read_frames(file))
    except Exception:
        return True


def is_chosen(title: str, series: str) -> bool:
    """Whether `series` is the number in a series' title, or a part of its description.

    >>> is_chosen("12 SAG_3D_DESS", "3d dess"), is_chosen("12 SAG_3D_DESS", "12"), is_chosen("12 SAG_3D_DESS", "3")
    (True, True, False)
    """
    number, _, description = title.partition(" ")
    wanted, found = (re.sub(r"[\W_]+", " ", text).strip().casefold() for text in (series, description))
    return wanted == number if wanted.isdecimal() else wanted in found


def patient_digest(scan: Path) -> str:
    """A digest of the patient ID of a DICOM file or series; empty for other scans, and for a placeholder.

    For comparing only. It must never be written out, since a short ID can be found from it by trial.
    """
    patient = read_tags(file, "PatientID")[0].casefold() if (file := first_image(scan)) else ""
    return "" if _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient)) else hashlib.sha256(patient.encode()).hexdigest()


def series_uid(scan: Path) -> str | None:
    """That of a DICOM image file or folder; None for other scans."""
    return (read_tags(file, "SeriesInstanceUID")[0] or None) if (file := first_image(scan)) else None


def referenced_series(path: Path) -> str | None:
    """The UID of the series that a DICOM SEG was drawn on; None for other files."""
    if not (path.is_file() and dicom_kind(path) is Kind.SEGMENTATION):
        return None
    return read_tags(path, "ReferencedSeriesSequence")[0] or None
