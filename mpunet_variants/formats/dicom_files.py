"""Tell DICOM files apart by their first bytes, without the cost of importing pydicom."""

import re
from enum import Enum
from pathlib import Path

_CLASS = re.compile(rb"\x02\x00\x02\x00UI..([\d.]+)", re.DOTALL)  # the file header's SOP class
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
    Kind.OTHER: _STORAGE + r"(4\.2|9|11|66|88|104|481)(\..*)?",
    Kind.SLICE: _STORAGE + r".*",
}


def dicom_kind(path: Path) -> Kind | None:
    """None for a file that is no DICOM. One that is named .dcm counts as a slice until it is read."""
    with path.open("rb") as file:
        start = file.read(1024)
    found = _CLASS.search(start) if start[128:132] == b"DICM" else None
    if not found:
        return Kind.SLICE if start[128:132] == b"DICM" or path.suffix.lower() in (".dcm", ".ima") else None
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, found[1].decode())), Kind.OTHER)
