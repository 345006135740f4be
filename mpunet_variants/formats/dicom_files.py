"""Tell DICOM files apart by their first bytes, and so mostly without the cost of importing pydicom."""

import re
from enum import Enum
from pathlib import Path

_CLASS = re.compile(rb"(?:\x02\0\x02\0|\x08\0\x16\0)(?:UI..|..\0\0)([\d.]+)", re.DOTALL)  # the SOP class
_WITHOUT_PREAMBLE = re.compile(rb"(\x02\0|\x08\0)[\0-\x16]\0(UL|CS|UI|DA|TM|OB|.\0\0\0)", re.DOTALL)  # a first element
_STORAGE = r"1\.2\.840\.10008\.5\.1\.4\.1\.1\."
RTSTRUCT_CONVERTERS = "as with dcmrtstruct2nii or `plastimatch convert`"


class Kind(Enum):
    SLICE = "image"
    VOLUME = "multi-frame image"
    SEGMENTATION = "DICOM SEG"
    RTSTRUCT = "RTSTRUCT contours"
    OTHER = "object without an image"  # a directory, report, presentation state, raw data or a maker's own


_KINDS = {
    Kind.SEGMENTATION: _STORAGE + r"66\.[47]",
    Kind.RTSTRUCT: _STORAGE + r"481\.3",
    Kind.VOLUME: _STORAGE + r"(2\.[12]|4\.[134]|6\.2|7\.[1-4]|13\.1\.\d|20|128\.1|130|481\.2)",
    Kind.OTHER: _STORAGE + r"(4\.2|9|11|66|88|104|481\.([4-9]|\d\d))(\..*)?|1\.2\.840\.10008\.1\.3\.10",
    Kind.SLICE: _STORAGE + r"(2|4|7|128)",
}


def dicom_kind(path: Path) -> Kind | None:
    """None for a file that is no DICOM. A rare or private class is told by its pixels; a damaged file is a slice."""
    with path.open("rb") as file:
        start = file.read(1024)
    if not (start[128:132] == b"DICM" or _WITHOUT_PREAMBLE.match(start) or path.suffix.lower() in (".dcm", ".ima")):
        return None
    sop_class = found[1].decode() if (found := _CLASS.search(start)) else ""
    if kind := next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, sop_class)), None):
        return kind
    from mpunet_variants.formats.dicom_frames import count_frames

    return {0: Kind.OTHER, 1: Kind.SLICE}.get(count_frames(path), Kind.VOLUME)
