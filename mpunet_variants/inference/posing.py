"""Find the pose in which a network is surest of a scan: the one in which it learnt."""

from dataclasses import replace

import numpy as np

from mpunet_variants.inference.agreement import ViewAgreement
from mpunet_variants.inference.localiser import Sides
from mpunet_variants.inference.predictors import Predictor
from mpunet_variants.planes.region import Region
from mpunet_variants.volumes.pose import Pose
from mpunet_variants.volumes.volume import Image

CLEARLY_SURER = 0.01  # of one turn than of another
LEAST_SIDE_EVIDENCE, SURE_OF_SIDE = 0.03, 1 / 4  # the second is a share of the usual


def sureness(predictor: Predictor, image: Image, pose: Pose, expected: list[int]) -> float:
    """The first view's agreement with itself: the mean over the `expected` class indices, or else over all pooled."""
    terms, posed = np.zeros((2, predictor.classes)), replace(image, pose=pose)
    for piece in Region.whole(image.grid).pieces(predictor.most_rows):
        agreement = ViewAgreement(piece.rows, predictor.classes)
        agreement.add(predictor.spun(posed, None, piece, 0, 0))
        terms += agreement.dice_terms()
    overlap, size = terms[:, expected] if expected else terms[:, 1:].sum(axis=1, keepdims=True)
    return float(np.mean(overlap / np.maximum(size, 1e-9)))


def surest_turn(predictor: Predictor, image: Image, pose: Pose, expected: list[int]) -> Pose:
    poses = [pose._replace(turns=turns) for turns in range(4)]
    return max(poses, key=lambda each: sureness(predictor, image, each, expected) + CLEARLY_SURER * (each == pose))


def side_evidence(localiser: Predictor, coarse: Image, expected: list[int]) -> float:
    """By how much the localiser is surer of the scan as it lies than of its mirror image."""
    plain, mirrored = (sureness(localiser, coarse, Pose(mirrored), expected) for mirrored in (False, True))
    return plain - mirrored


def judged_side(evidence: float, sides: Sides) -> tuple[bool, bool]:
    """Whether to mirror the scan, and whether that is sure. In doubt, it is of the training scans' one side."""
    is_sure = abs(evidence) >= max(LEAST_SIDE_EVIDENCE, SURE_OF_SIDE * sides.usual)
    return evidence < 0 and (is_sure or sides.both), is_sure
