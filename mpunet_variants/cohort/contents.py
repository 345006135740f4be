"""What a file holds by its voxels, for the few files whose names leave that open."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mpunet_variants.cohort.names import Found
from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.formats.reading import errors_about, open_scan
from mpunet_variants.formats.source import Source
from mpunet_variants.support.grouping import by_key
from mpunet_variants.volumes.volume import LabelMap

COPY_CORRELATION = 0.9999  # leaves room for a converter's rounding, even to 8 bits


def hold_labels(scans: Iterable[Found]) -> dict[Found, bool | None]:
    """None for a file that cannot be read. Of names that differ only in numbers, two that agree speak for all."""
    found: dict[Found, bool | None] = {}
    for alike in by_key(scans, lambda scan: (scan.is_in_images, len(scan.folders), scan.pattern)).values():
        ends = {scan: _holds_labels(scan.path) for scan in {alike[0], alike[-1]}}
        agree = ends[alike[0]] == ends[alike[-1]] is not None
        found |= {s: ends[alike[0]] if agree else ends[s] if s in ends else _holds_labels(s.path) for s in alike}
    return found


def _holds_labels(path: Path) -> bool | None:
    try:
        source = open_scan(path)
        with errors_about(path):
            voxels = source.load()
    except MpvError:  # reported by whoever uses the file
        return None
    if (voxels != voxels[..., :1]).any():  # a mask may be saved as a grey RGB picture
        return False
    try:
        LabelMap.from_array(voxels[..., :1], source.grid)
    except ScanError:
        return False
    return True


def is_copy(path: Path, dicom: Path, series: str | None) -> bool:
    """Whether a file holds the voxels of a DICOM series, or of one of its echoes, up to linear scaling."""

    def sample(source: Source) -> np.ndarray:
        return source.grid.to_canonical(source.load())[::2, ::2, ::2].reshape(-1, source.channels).T

    try:
        file, original = open_scan(path), open_scan(dicom, series=series)
        if not file.grid.same_voxels(original.grid):
            return False
        with errors_about(path), np.errstate(invalid="ignore", divide="ignore"):
            return bool((np.corrcoef(sample(file)[0], sample(original))[0, 1:] > COPY_CORRELATION).any())
    except MpvError:  # reported when the scan is read
        return False
