"""Read the probability maps that lie beside a prediction, one class at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from mpunet_variants.errors import ScanError
from mpunet_variants.formats.reading import errors_about, open_scan
from mpunet_variants.formats.source import Source
from mpunet_variants.formats.writing import fractions


def read_probabilities(files: list[Path], count: int, prediction: Source) -> Iterator[np.ndarray]:
    """Yield the 16-bit (x, y, z) map of each of `count` foreground classes, on the canonical grid."""
    channels = 1 if prediction.is_picture_file else count + 1
    for file in files:
        source = open_scan(file)
        with errors_about(file):
            if source.grid.shape != prediction.grid.shape or source.channels != channels:
                raise ScanError("does not match its prediction. Make both again with `mpv predict --probabilities`.")
            if source.is_picture_file:
                pixels = source.load()[..., 0]
                yield prediction.grid.to_canonical(fractions(pixels / np.iinfo(pixels.dtype).max))
                continue
            volumes: Any = nib.load(file, keep_file_open=True)  # or each class would unpack all those before it
            for channel in range(1, channels):
                yield prediction.grid.to_canonical(fractions(volumes.dataobj[..., channel]))
