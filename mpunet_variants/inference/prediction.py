"""What a model says of one scan, gathered piece by piece."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mpunet_variants.formats.writing import WHOLE, fractions
from mpunet_variants.inference.agreement import ViewAgreement
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.planes.region import Region
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap


@dataclass
class Prediction:
    """Maps are kept only for the pieces that the network saw, as 16-bit fractions; the rest is sure background."""

    layout: Region  # any region with the unpadded scan's grid and the pieces' blocks
    values: np.ndarray  # of the labels, starting with 0
    several_views: bool
    grid: Grid  # of the scan with its padding, on which the labels and maps lie
    fill: np.ndarray | None  # on the layout's grid
    again: Callable[[], "Prediction"]  # predicts with both maps, should one be wanted that was not kept
    with_probabilities: bool = False
    with_uncertainty: bool = False
    _entropy: float = 0
    _probabilities: list[tuple[Region, np.ndarray]] = field(default_factory=list)
    _uncertainty: list[tuple[Region, np.ndarray]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.canvas = self.layout.canvas(np.uint8)
        self._dice_terms = np.zeros((2, len(self.values)))
        self.counts = np.zeros(len(self.values), int)  # voxels of each class; the background's is not kept
        self.labels: LabelMap
        self.islands_mm3 = 0.0  # removed from the labels
        self.flags: list[str] = []  # reasons to look at it
        self.notes: list[str] = []  # on the scan; each continues a sentence that starts with its name
        self._relabelled = np.zeros(0, int)

    def add(self, piece: Region, probabilities: np.ndarray, agreement: ViewAgreement) -> None:
        piece.put(self.canvas, probabilities.argmax(axis=1))
        entropy = agreement.entropy()
        self._entropy += float(entropy.sum())
        self._dice_terms += agreement.dice_terms()
        if self.with_probabilities:
            self._probabilities.append((piece, fractions(probabilities)))
        if self.with_uncertainty:
            self._uncertainty.append((piece, fractions(agreement.variance() if self.several_views else entropy)))

    def finish(self) -> "Prediction":
        indices = self._on_grid(self.canvas, outside=0)
        self.labels = LabelMap(np.ascontiguousarray(indices), self.values, self.grid)
        self.counts = np.bincount(indices[indices > 0], minlength=len(self.values))
        return self

    def remove_islands(self, postprocessing: Postprocessing) -> None:
        indices = self.labels.indices.reshape(-1)
        foreground = np.flatnonzero(indices > 0)
        before = indices[foreground]
        self.islands_mm3 = float(postprocessing.remove_islands(self.labels.indices, self.grid).sum())
        self._relabelled = foreground[indices[foreground] != before]
        self.counts = np.bincount(indices[foreground], minlength=len(self.values)) * (self.values != 0)

    def agreement(self, expected: list[int]) -> float | None:
        """Mean soft Dice between the views, over the classes found. An `expected` label that is missing counts as 0."""
        if not self.several_views:
            return None
        overlap, size = self._dice_terms
        dice = np.where(self.counts > 0, overlap / np.maximum(size, 1e-9), 0)
        counted = (self.counts > 0) | np.isin(self.values, expected)
        return float(dice[counted].mean()) if counted.any() else 1.0

    @property
    def entropy(self) -> float:
        """The entropy of all voxels, for each voxel of foreground."""
        return self._entropy / max(1, int(self.counts.sum()))

    def probability(self, index: int) -> np.ndarray:
        """Of the class with this index, 0 being the background, on the canonical grid."""
        if not self.with_probabilities:
            return self._with_maps.probability(index)
        pieces = [(piece, rows[:, index]) for piece, rows in self._probabilities]
        chances = self._map(pieces, outside=0 if index else WHOLE)
        # So that the likeliest class is still the label where an island was.
        chances.flat[self._relabelled] = np.where(self.labels.indices.flat[self._relabelled] == index, WHOLE, 0)
        return chances

    def uncertainty(self) -> np.ndarray:
        """The variance between views; with one view, its entropy."""
        if not self.with_uncertainty:
            return self._with_maps.uncertainty()
        return self._map(self._uncertainty, outside=0)

    @cached_property
    def _with_maps(self) -> "Prediction":
        return self.again()

    def _map(self, pieces: list[tuple[Region, np.ndarray]], outside: int) -> np.ndarray:
        canvas = np.full(self.canvas.shape, outside, np.uint16)
        for piece, rows in pieces:
            piece.put(canvas, rows)
        return self._on_grid(canvas, outside)

    def _on_grid(self, canvas: np.ndarray, outside: int) -> np.ndarray:
        inner = self.layout.cropped(canvas)
        if self.fill is not None:
            inner = np.where(self.fill, inner.dtype.type(outside), inner)
        return self.layout.grid.moved(inner, self.grid, outside)
