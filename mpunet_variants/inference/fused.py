"""The fused views of one scan, gathered piece by piece."""

from collections.abc import Callable
from tempfile import SpooledTemporaryFile

import numpy as np

from mpunet_variants.formats.writing import HELD_BYTES, WHOLE, fractions
from mpunet_variants.inference.agreement import ViewAgreement
from mpunet_variants.planes.region import Region

# From a piece to its (rows, classes) probabilities. Each view's also go to the agreement.
Fuse = Callable[[Region, ViewAgreement], np.ndarray]


class FusedViews:
    """Maps are kept only if asked for, and only where the network ran; the rest is sure background."""

    def __init__(self, layout: Region, fuse: Fuse, classes: int, most_rows: int, *, keep_maps: bool) -> None:
        self.layout, self.has_maps = layout, keep_maps
        self.canvas = layout.canvas(np.uint8)
        self.entropy = 0.0  # summed over the voxels
        self.dice_terms = np.zeros((2, classes))  # between the views
        self.views = 1
        self._fuse, self._classes, self._most_rows = fuse, classes, most_rows
        self._pieces: list[tuple[Region, int]] = []  # with the place of their maps in the file
        self._maps = SpooledTemporaryFile(HELD_BYTES)  # noqa: SIM115

    def __del__(self) -> None:
        self._maps.close()

    def label(self, region: Region) -> None:
        for piece in region.pieces(self._most_rows):
            agreement = ViewAgreement(piece.rows, self._classes)
            probabilities = self._fuse(piece, agreement)
            piece.put(self.canvas, probabilities.argmax(axis=1))
            entropy = agreement.entropy()
            self.entropy += float(entropy.sum())
            self.dice_terms += agreement.dice_terms()
            self.views = agreement.count
            if self.has_maps:
                self._pieces.append((piece, self._maps.tell()))
                for values in (*probabilities.T, agreement.variance() if agreement.count > 1 else entropy):
                    self._maps.write(fractions(values).data)

    def probability(self, index: int) -> np.ndarray:
        """Of the class with this index, as 16-bit fractions on the layout's grid."""
        return self._map(index, outside=0 if index else WHOLE)

    def uncertainty(self) -> np.ndarray:
        return self._map(self._classes, outside=0)

    def _map(self, number: int, outside: int) -> np.ndarray:
        canvas = np.full(self.canvas.shape, outside, np.uint16)
        for piece, start in self._pieces:
            size = piece.rows * canvas.itemsize
            self._maps.seek(start + number * size)
            piece.put(canvas, np.frombuffer(self._maps.read(size), np.uint16))
        return self.layout.cropped(canvas)
