"""How far the views agree, added up one view at a time."""

import numpy as np

from mpunet_variants.support.kernels import kernel

CERTAIN = 0.999  # a voxel this sure has next to no entropy


class ViewAgreement:
    """Running sums over the views' (rows, classes) probabilities of one piece of a scan."""

    def __init__(self, rows: int, classes: int) -> None:
        self.count = 0
        self._total = np.zeros((rows, classes), np.float32)
        self._row_squares = np.zeros(rows, np.float32)
        self._sums = np.zeros((3, classes))

    def add(self, probabilities: np.ndarray) -> np.ndarray:
        self.count += 1
        _add(probabilities, self._total, self._row_squares, self._sums)
        return probabilities

    def dice_terms(self) -> np.ndarray:
        """For each class, the numerator and denominator of soft Dice, pooled over all pairs of views.

        A single view is compared with itself: this is then the Dice between two draws from its probabilities.
        """
        return self._sums[1:].copy() if self.count == 1 else self._sums[:2] * [[2], [self.count - 1]]

    def entropy(self) -> np.ndarray:
        """Of the views' mean in each row, from 0 to 1."""
        return np.asarray(_entropy(self._total, np.float32(1 / self.count)))

    def variance(self) -> np.ndarray:
        """Between the views in each row, summed over the classes: 0 if they agree, 1 if no two do."""
        means = np.einsum("rc,rc->r", self._total, self._total) / np.float32(self.count)
        return np.asarray((self._row_squares - means) / np.float32(self.count - 1))


def mean_agreement(dice_terms: np.ndarray, found: np.ndarray, expected: np.ndarray) -> float:
    """Over the foreground classes that were found. An expected one that is missing counts as 0."""
    overlap, size = dice_terms[:, 1:]
    dice = np.where(found, overlap / np.maximum(size, 1e-9), 0)
    return float(dice[found | expected].mean()) if (found | expected).any() else 1.0


@kernel
def _add(view: np.ndarray, total: np.ndarray, row_squares: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(view)):
        for c in range(view.shape[1]):
            p = view[row, c]
            sums[0, c] += p * total[row, c]
            sums[1, c] += p * p
            sums[2, c] += p
            row_squares[row] += p * p
            total[row, c] += p


@kernel
def _entropy(total: np.ndarray, share: np.float32) -> np.ndarray:
    result, scale = np.zeros(len(total), np.float32), np.float32(1 / np.log(total.shape[1]))
    for row in range(len(total)):
        if total[row, 0] * share < CERTAIN:
            for c in range(total.shape[1]):
                p = total[row, c] * share
                result[row] -= scale * p * np.log(p) if p > 1e-6 else 0
    return result
