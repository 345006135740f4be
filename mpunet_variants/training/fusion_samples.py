"""What each view says of a validation scan, in a table small enough to fit the fusion on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpunet_variants.inference.agreement import ViewAgreement, mean_agreement
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.predictors import Predictor
from mpunet_variants.planes.region import Region
from mpunet_variants.volumes.volume import IGNORED

SETTLED = 0.98  # where every view is this sure of one class, no sensible fusion says otherwise


class FusionSamples(NamedTuple):
    """Each row stands for `weights` voxels, so sums over rows are sums over whole scans."""

    probabilities: np.ndarray  # (rows, views, classes), float16
    reference: np.ndarray
    weights: np.ndarray

    @classmethod
    def joined(cls, parts: "list[FusionSamples]") -> "FusionSamples":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def thinned(self, most_rows: int) -> "FusionSamples":
        """A sample that favours rare classes and heavy rows, weighted back to the true frequencies."""
        if len(self.reference) <= most_rows:
            return self
        rows, rng = np.bincount(self.reference), np.random.default_rng(0)
        total = np.bincount(self.reference, self.weights * (self.weights < most_rows))
        share = most_rows / np.count_nonzero(rows)
        chance = np.minimum(1, self.weights * (share / np.maximum(total, 1))[self.reference])
        kept = rng.random(len(chance)) < chance
        return FusionSamples(self.probabilities[kept], self.reference[kept], self.weights[kept] / chance[kept])

    def dice(self, fusion: Fusion) -> np.ndarray:
        scores = fusion.scores(self.probabilities[:, view].astype(np.float32) for view in fusion.used_views)
        classes = scores.shape[1]
        pairs = self.reference.astype(int) * classes + scores.argmax(axis=1)
        return dice_of(np.bincount(pairs, self.weights, classes**2).reshape(classes, classes))


def dice_of(confusion: np.ndarray) -> np.ndarray:
    """Each foreground class's Dice from a (true, predicted) table; NaN for a class in neither."""
    with np.errstate(invalid="ignore"):
        return np.asarray(2 * np.diag(confusion) / (confusion.sum(axis=0) + confusion.sum(axis=1)))[1:]


class SampleCollector:
    """Labels a scan by the mean of its views, and keeps what each view said. Elsewhere, all say background."""

    def __init__(
        self,
        predictor: Predictor,
        view_probabilities: Callable[[Region, int], np.ndarray],
        reference: np.ndarray,
        most_bytes: int,
        layout: Region,
    ) -> None:
        """`reference` holds class indices."""
        self._views, self._classes = len(predictor.settings.planes.views), predictor.classes
        self._piece_rows = 2 * predictor.most_rows // self._views
        self._most_rows = max(1000, most_bytes // (2 * self._views * self._classes + 9))
        self._view_probabilities, self._layout = view_probabilities, layout
        self._unseen = layout.canvas(np.uint8) + np.uint8(IGNORED)  # the reference, where no view has looked yet
        layout.cropped(self._unseen)[:] = reference
        self._parts: list[FusionSamples] = []
        self._dice_terms = np.zeros((self._views, 2, self._classes))  # of the first 1, 2, ... views
        self.canvas = layout.canvas(np.uint8)

    def label(self, region: Region) -> None:
        views, classes = self._views, self._classes
        for piece in region.pieces(self._piece_rows):
            reference = piece.take(self._unseen)
            piece.put(self._unseen, np.full_like(reference, IGNORED))
            seen = np.empty((views, piece.rows, classes), np.float16)
            said, settled = np.zeros(piece.rows, int), reference != IGNORED
            agreement = ViewAgreement(piece.rows, classes)
            for view in range(views):
                seen[view] = probabilities = agreement.add(self._view_probabilities(piece, view))
                self._dice_terms[view] += agreement.dice_terms()
                said = said if view else probabilities.argmax(axis=1)
                settled &= np.take_along_axis(probabilities, said[:, None], axis=1)[:, 0] > SETTLED
            said[~settled] = seen[:, ~settled].sum(axis=0, dtype=np.float32).argmax(axis=1)
            piece.put(self.canvas, said)
            contested = ~settled & (reference != IGNORED)
            rows = FusionSamples(seen[:, contested].swapaxes(0, 1), reference[contested], np.ones(contested.sum()))
            parts = [*self._parts, rows, _unanimous(reference[settled], said[settled], views, classes)]
            self._parts = [FusionSamples.joined(parts).thinned(self._most_rows)]

    def prediction(self) -> np.ndarray:
        return np.ascontiguousarray(self._layout.cropped(self.canvas))

    def agreements(self, expected: list[int]) -> list[float]:
        """Of the first 1, 2, ... views. `expected` has the indices of the classes that every scan has."""
        indices = np.arange(1, self._classes)
        found = np.isin(indices, self.canvas[self.canvas > 0])
        return [mean_agreement(terms, found, np.isin(indices, expected)) for terms in self._dice_terms]

    def samples(self) -> FusionSamples:
        missed = self._unseen[(self._unseen != IGNORED) & (self._unseen != 0)]
        background = _unanimous(np.zeros(1, np.uint8), np.zeros(1, int), self._views, self._classes)
        background.weights[:] = self._unseen.size - np.count_nonzero(self._unseen)
        overlooked = _unanimous(missed, np.zeros(len(missed), int), self._views, self._classes)
        return FusionSamples.joined([*self._parts, background, overlooked])


def _unanimous(reference: np.ndarray, said: np.ndarray, views: int, classes: int) -> FusionSamples:
    counts = np.bincount(reference.astype(int) * classes + said)
    references, answers = np.divmod(np.flatnonzero(counts), classes)
    probabilities = np.repeat(np.eye(classes, dtype=np.float16)[answers, None], views, axis=1)
    return FusionSamples(probabilities, references.astype(np.uint8), counts[counts > 0].astype(float))
