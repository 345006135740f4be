"""What each view says of a validation scan, in a table small enough to fit the fusion on."""

from typing import NamedTuple

import numpy as np

from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.planes.region import Region
from mpunet_variants.volumes.volume import IGNORED, Image

SETTLED = 0.98  # where every view is this sure of one class, no sensible fusion says otherwise


class FusionSamples(NamedTuple):
    """Each row stands for `weights` voxels, so sums over rows are sums over whole scans."""

    probabilities: np.ndarray  # (rows, views, classes), float16
    truth: np.ndarray
    weights: np.ndarray

    @classmethod
    def joined(cls, parts: "list[FusionSamples]") -> "FusionSamples":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def thinned(self, most_rows: int) -> "FusionSamples":
        """A sample that favours rare classes and heavy rows, weighted back to the true frequencies."""
        if len(self.truth) <= most_rows:
            return self
        rows, rng = np.bincount(self.truth), np.random.default_rng(0)
        total = np.bincount(self.truth, self.weights * (self.weights < most_rows))
        share = most_rows / np.count_nonzero(rows)
        chance = np.minimum(1, self.weights * (share / np.maximum(total, 1))[self.truth])
        kept = rng.random(len(chance)) < chance
        return FusionSamples(self.probabilities[kept], self.truth[kept], self.weights[kept] / chance[kept])

    def dice(self, fusion: Fusion) -> np.ndarray:
        scores = fusion.scores(self.probabilities[:, view].astype(np.float32) for view in fusion.used_views)
        classes = scores.shape[1]
        pairs = self.truth.astype(int) * classes + scores.argmax(axis=1)
        return dice_of(np.bincount(pairs, self.weights, classes**2).reshape(classes, classes))


def dice_of(confusion: np.ndarray) -> np.ndarray:
    """Each foreground class's Dice from a (true, predicted) table; NaN for a class in neither."""
    with np.errstate(invalid="ignore"):
        return np.asarray(2 * np.diag(confusion) / (confusion.sum(axis=0) + confusion.sum(axis=1)))[1:]


def collect_samples(
    runtime: Runtime, image: Image, priors: Image | None, truth: np.ndarray, region: Region, most_bytes: int
) -> tuple[FusionSamples, np.ndarray]:
    """Predict every view of a region; return the votes, and the class indices that the views' mean gives the scan.

    `truth` holds class indices. Outside the region, all views say background.
    """
    views, classes = len(runtime.settings.planes.views), runtime.classes
    most_rows = max(1000, most_bytes // (2 * views * classes + 9))
    canvas = region.canvas(np.uint8) + np.uint8(IGNORED)
    region.cropped(canvas)[:] = truth
    votes, prediction = [], region.canvas(np.uint8)
    for piece in region.pieces(2 * runtime.most_rows // views):
        wanted = piece.take(canvas)
        piece.put(canvas, np.full_like(wanted, IGNORED))
        seen = np.empty((views, piece.rows, classes), np.float16)
        first, settled = np.zeros(piece.rows, int), wanted != IGNORED
        for view in range(views):
            seen[view] = probabilities = runtime.view_probabilities(image, priors, piece, view)
            first = first if view else probabilities.argmax(axis=1)
            settled &= np.take_along_axis(probabilities, first[:, None], axis=1)[:, 0] > SETTLED
        mean = first.copy()
        mean[~settled] = seen[:, ~settled].sum(axis=0, dtype=np.float32).argmax(axis=1)
        piece.put(prediction, mean)
        contested = ~settled & (wanted != IGNORED)
        votes.append(FusionSamples(seen[:, contested].swapaxes(0, 1), wanted[contested], np.ones(contested.sum())))
        votes.append(_unanimous(wanted[settled], first[settled], views, classes))
        votes = [FusionSamples.joined(votes).thinned(most_rows)]
    missed = canvas[(canvas != IGNORED) & (canvas != 0)]
    background = _unanimous(np.zeros(1, np.uint8), np.zeros(1, int), views, classes)
    background.weights[:] = canvas.size - np.count_nonzero(canvas)
    votes += [background, _unanimous(missed, np.zeros(len(missed), int), views, classes)]
    return FusionSamples.joined(votes), np.ascontiguousarray(region.cropped(prediction))


def _unanimous(truth: np.ndarray, said: np.ndarray, views: int, classes: int) -> FusionSamples:
    counts = np.bincount(truth.astype(int) * classes + said)
    truths, answers = np.divmod(np.flatnonzero(counts), classes)
    probabilities = np.repeat(np.eye(classes, dtype=np.float16)[answers, None], views, axis=1)
    return FusionSamples(probabilities, truths.astype(np.uint8), counts[counts > 0].astype(float))
