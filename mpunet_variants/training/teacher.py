"""Pseudo-labels: a network's fused 3D answer on a plain scan, kept where its views are sure and agree."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mpunet_variants.inference.agreement import ViewAgreement, mean_agreement
from mpunet_variants.inference.cascade import label_scan
from mpunet_variants.inference.fused import FusedViews
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import coarse_image, localiser_priors, start_region
from mpunet_variants.inference.posing import judged_side, side_evidence
from mpunet_variants.inference.predictors import Predictor, predictor_for
from mpunet_variants.planes.region import Region
from mpunet_variants.planes.views import has_thick_slices
from mpunet_variants.planning.plan import localiser_settings
from mpunet_variants.settings.schema import Settings
from mpunet_variants.training.checkpoint import Checkpoint
from mpunet_variants.volumes.pose import Pose
from mpunet_variants.volumes.volume import Image, LabelMap

MOST_VIEWS = 3
ATYPICAL = 2.5  # robust standard deviations


class PseudoLabels(NamedTuple):
    labels: LabelMap
    doubtful: np.ndarray
    agreement: float
    priors: Image | None
    mirrored: bool


def teacher_views(settings: Settings) -> int:
    """Views across thick slices would only mislead."""
    return 1 if settings.planes.stored_slices else min(MOST_VIEWS, len(settings.planes.views))


class Teacher:
    def __init__(self, checkpoint: Checkpoint, expected: list[int]) -> None:
        """`expected` has the indices of the classes that every scan has."""
        self._state, self._expected, settings = checkpoint.state, expected, checkpoint.state.settings
        self._predictor = predictor_for(checkpoint.teacher, settings)
        self._views = teacher_views(settings)
        graph = checkpoint.localiser and checkpoint.localiser.graph
        self._localiser = Predictor(graph, localiser_settings(settings)) if graph else None

    def label(self, image: Image) -> PseudoLabels:
        """`image` is pre-processed."""
        state, settings, priors = self._state, self._state.settings, None
        if self._localiser and settings.search.block_mm:
            coarse = coarse_image(image, settings.search.block_mm)
            if state.sides:
                mirrored, _ = judged_side(side_evidence(self._localiser, coarse, self._expected), state.sides)
                image = replace(image, pose=Pose(mirrored))
            priors = localiser_priors(self._localiser, replace(coarse, pose=image.pose))
        return self._label(image, priors)

    def _label(self, image: Image, priors: Image | None) -> PseudoLabels:
        state, settings, predictor = self._state, self._state.settings, self._predictor
        fusion, doubts = Fusion.average(self._views, predictor.classes), []
        if settings.planes.views_by_scan and has_thick_slices(image.grid, settings.planes):
            fusion = fusion.led_by_first()

        def fuse(piece: Region, agreement: ViewAgreement) -> np.ndarray:
            seen = (predictor.view_probabilities(image, priors, piece, view) for view in range(self._views))
            mean = fusion.scores(map(agreement.add, seen))
            doubts.append((piece, mean.max(axis=1) < settings.unlabelled.confidence))
            return mean

        def new(layout: Region) -> FusedViews:
            doubts.clear()
            return FusedViews(layout, fuse, predictor.classes, predictor.most_rows, keep_maps=False)

        start = start_region(image.grid, settings, state.margins, priors) or predictor.start_region(image)
        fused, _ = label_scan(image.grid, start, self._expected, new, partial(predictor.search, image, priors))
        doubtful, indices = fused.layout.canvas(bool), fused.layout.cropped(fused.canvas).copy()
        for piece, rows in doubts:
            piece.put(doubtful, rows)
        doubtful = fused.layout.cropped(doubtful)
        if state.postprocessing:
            before = indices.copy()
            state.postprocessing.remove_islands(indices, image.grid)
            doubtful = np.where(indices == before, doubtful, indices > 0)  # an island in the open is sure background
        if state.adapted:
            doubtful = doubtful | atypical(image, indices, doubtful)
        labels = LabelMap(indices, np.array([0, *settings.data.classes]), image.grid)
        counts = labels.counts()
        found, classes = np.array(list(counts.values())) > 0, np.arange(1, predictor.classes)
        agreement = mean_agreement(fused.dice_terms, found, np.isin(classes, self._expected))
        labels = labels.renumbered({value: value for value, count in counts.items() if count})
        return PseudoLabels(labels, doubtful, agreement, priors, image.pose.mirrored)


def atypical(image: Image, indices: np.ndarray, doubtful: np.ndarray) -> np.ndarray:
    """Voxels far brighter or darker than their class in this scan, as fluid that is taken for cartilage is.

    A model of other contrasts cannot know that, and would go on teaching itself such mistakes.
    """
    where = np.nonzero(indices)
    classes, voxels, sure = indices[where], image.voxels[where].astype(np.float32), ~doubtful[where]
    is_far, found = np.zeros(len(classes), bool), np.zeros(indices.shape, bool)
    for index in np.unique(classes[sure]):
        own = classes == index
        distances = np.abs(voxels[own] - np.median(voxels[own & sure], axis=0))
        is_far[own] = (distances > ATYPICAL * 1.48 * np.median(distances[sure[own]], axis=0)).any(axis=1)
    found[where] = is_far
    return found
