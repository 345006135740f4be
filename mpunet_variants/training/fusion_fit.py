"""Fit the fusion on validation scans, and keep it only where it helps."""

import warnings

import numpy as np
from scipy.optimize import minimize

from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.model_file import Validation, mean_dice
from mpunet_variants.training.fusion_samples import FusionSamples

FIT_VALUES = 400_000  # rows x views x classes: ample for a few weights a class
START_SHARPNESS = 8  # the sum of a class's weights at the start: averaging's labels, with a sure softmax
PULL = 1e-4  # towards the start, which holds classes that validation hardly shows
# Towards equal weights for a class's views. They are so alike that a free fit cancels one against another.
EVEN_PULL = 1e-2
LEAST_VIEWS = 3  # fewer say too little of a prediction's quality
LEAST_SCANS = 3  # to drop views on, or to fit a fusion that must outlast a last phase
MOST_MEAN_LOSS, MOST_CLASS_LOSS = 0.001, 0.003  # of Dice, for a quicker prediction


def fit_fusion(samples: FusionSamples, views: int) -> Fusion:
    """Minimise the weighted cross-entropy of softmax(z) over the first `views`."""
    p = np.ascontiguousarray(samples.probabilities[:, :views].transpose(2, 1, 0), np.float32)  # (classes, views, rows)
    classes, _, rows = p.shape
    # Per foreground voxel, so that the pull means the same however much background there is.
    weights = (samples.weights / max(samples.weights[samples.reference > 0].sum(), 1)).astype(np.float32)
    start = np.append(np.full(classes * views, START_SHARPNESS / views), np.zeros(classes))
    true = samples.reference, np.arange(rows)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        z = np.einsum("cvn,cv->cn", p, x[:-classes].reshape(classes, views).astype(np.float32)) + x[-classes:, None]
        z -= z.max(axis=0)
        fused = np.exp(z)
        total = fused.sum(axis=0)
        entropy = np.sum(weights * (np.log(total) - z[true]))
        fused /= total
        fused[true] -= 1
        error = (fused * weights).astype(np.float32)
        gradient = np.append(np.einsum("cvn,cn->cv", p, error), error.sum(axis=1))
        by_class = x[:-classes].reshape(classes, views)
        uneven = np.append(by_class - by_class.mean(axis=1, keepdims=True), np.zeros(classes))
        pull = PULL * (x - start) + EVEN_PULL * uneven
        return entropy + pull @ (x - start), gradient + 2 * pull

    bounds = [(0, None)] * (classes * views) + [(None, None)] * classes
    x = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 40, "ftol": 1e-5}).x
    return Fusion(weights=x[:-classes].reshape(classes, views).T.tolist(), bias=x[-classes:].tolist(), fitted=True)


def choose_fusions(
    scans: list[FusionSamples], *, least_gain: float = 0, thick_slices: bool = False, may_fit: bool = True
) -> tuple[list[Fusion], Validation]:
    """Return a fusion for each number of views, and the scores of the full one beside its rivals.

    A fit must beat averaging by more than `least_gain`. With `thick_slices`, so must each further view. A `least_gain`
    is for a network that trains on: what a fit gains on one view, by moving its thresholds, then does not count.
    """
    _, views, classes = scans[0].probabilities.shape
    sample = FusionSamples.joined(scans).thinned(max(100 * classes, FIT_VALUES // (views * classes)))

    def per_class(fusion: Fusion) -> list[float | None]:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a class may be in no scan
            means = np.nanmean([scan.dice(fusion) for scan in scans], axis=0)
        return [None if np.isnan(mean) else float(mean) for mean in means]

    def score(fusion: Fusion) -> float:
        return mean_dice(per_class(fusion))

    # A fit would learn never to predict a class that validation lacks.
    shows_every_class = len(np.unique(sample.reference)) == classes
    fusions, of_thresholds = list[Fusion](), 0.0
    for count in range(1, views + 1):
        average = Fusion.average(count, classes)
        fitted = fit_fusion(sample, count) if may_fit and shows_every_class else average
        gain = score(fitted) - score(average) if fitted.used_views else 0
        of_thresholds = max(0, gain) if least_gain and count == 1 else of_thresholds
        best = fitted if gain > least_gain + of_thresholds else average
        if thick_slices and fusions and score(best) <= score(fusions[-1]) + least_gain:
            best = fusions[-1].with_unused_view()
        fusions.append(best)
    alone = [
        Fusion(weights=np.outer(row, np.ones(classes)).tolist(), bias=[0] * classes, fitted=False)
        for row in np.eye(views)
    ]
    return fusions, Validation(
        scans=len(scans),
        views=[per_class(fusion) for fusion in alone],
        average=per_class(Fusion.average(views, classes)),
        fusion=per_class(fusions[-1]),
    )


def views_needed(scans: list[FusionSamples], fusions: list[Fusion]) -> int:
    """The fewest views whose fusion is as good as that of all, by a standard error over the scans."""
    full = np.array([scan.dice(fusions[-1]) for scan in scans])
    if len(scans) >= LEAST_SCANS and not np.isnan(full).all(axis=0).any():  # every class must be there to show it
        for count in range(LEAST_VIEWS, len(fusions)):
            losses = np.nan_to_num(full - [scan.dice(fusions[count - 1]) for scan in scans])
            if loses_nothing(losses.mean(axis=0) + losses.mean(axis=1).std(ddof=1) / len(scans) ** 0.5):
                return count
    return len(fusions)


def loses_nothing(losses: np.ndarray) -> bool:
    """`losses` has each class's loss of Dice."""
    return bool(losses.mean() <= MOST_MEAN_LOSS and losses.max() <= MOST_CLASS_LOSS)
