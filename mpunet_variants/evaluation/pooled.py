"""Scores of all cases' pixels together, as the retina papers report them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpunet_variants.formats.writing import WHOLE

POOLED = ("accuracy", "sensitivity", "specificity", "f1", "auc", "pixels")
CURVE = ("threshold", "false_positive_rate", "sensitivity", "precision")
CURVE_STEP = 0.002  # a written curve has a point wherever it has moved this far


@dataclass(frozen=True)
class Counts:
    """One class against the rest. Rows are the pixels outside it and inside it."""

    said: np.ndarray  # (2, 2): by whether it was predicted
    levels: np.ndarray | None  # (2, WHOLE + 1): by its 16-bit probability, which makes the curves exact

    @classmethod
    def of(cls, reference: np.ndarray, prediction: np.ndarray, probability: np.ndarray | None) -> "Counts":
        def split(values: np.ndarray, length: int) -> np.ndarray:
            inside = np.bincount(values[reference], minlength=length)
            return np.array([np.bincount(values, minlength=length) - inside, inside])

        return cls(split(prediction, 2), None if probability is None else split(probability, WHOLE + 1))

    def __add__(self, other: "Counts") -> "Counts":
        levels = None if self.levels is None or other.levels is None else self.levels + other.levels
        return Counts(self.said + other.said, levels)

    def scores(self) -> dict[str, Any]:
        (tn, fp), (fn, tp) = self.said
        with np.errstate(invalid="ignore"):
            values = (tp + tn) / self.said.sum(), tp / (tp + fn), tn / (tn + fp), 2 * tp / (2 * tp + fp + fn)
        return dict(zip(POOLED, [*map(float, values), self._auc(), int(self.said.sum())], strict=True))

    def curve(self) -> list[dict[str, float]]:
        points = self._curve()
        travelled = np.abs(np.diff(points[1:], prepend=0)).sum(axis=0).cumsum() // CURVE_STEP
        kept = np.diff(travelled, append=np.inf) > 0
        return [dict(zip(CURVE, point, strict=True)) for point in points.T[kept].tolist()]

    def _auc(self) -> float:
        _, false_rate, sensitivity, _ = self._curve()
        if not len(false_rate):
            return np.nan
        from sklearn.metrics import auc  # Deferred: it is slow to load, and only probabilities need it.

        return float(auc(np.append(0, false_rate), np.append(0, sensitivity)))

    def _curve(self) -> np.ndarray:
        """A column for each threshold that occurs, from the highest; none without both kinds of pixel."""
        if self.levels is None or not self.levels.any(axis=1).all():
            return np.zeros((len(CURVE), 0))
        used = np.flatnonzero(self.levels.any(axis=0))[::-1]
        false, true = self.levels[:, used].cumsum(axis=1)
        return np.array([used / WHOLE, false / false[-1], true / true[-1], true / (true + false)])
