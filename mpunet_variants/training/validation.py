"""Predict whole validation scans, to fit the fusion and to check the rules for islands."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.inference.cascade import label_scan
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import Margins, start_region
from mpunet_variants.inference.model_file import Validation
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.inference.predictors import Predictor
from mpunet_variants.support.console import progress
from mpunet_variants.training.budget import AGREEMENT_SCANS, LATE_VALIDATION, validation_seconds
from mpunet_variants.training.checkpoint import State
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.fusion_fit import LEAST_SCANS, choose_fusions, views_needed
from mpunet_variants.training.fusion_samples import SampleCollector
from mpunet_variants.training.island_rules import dice_gains, without_losses

LEAST_GAIN = 0.005  # of a fitted fusion; a smaller one does not outlast the last phase
SAMPLES_BYTES = 96 * 2**20


class Validated(NamedTuple):
    fusions: list[Fusion]
    scores: Validation
    postprocessing: Postprocessing | None


def validate(data: TrainingData, predictor: Predictor, checkpointer: Checkpointer) -> Validated:
    checkpoint, settings = checkpointer.checkpoint, data.settings
    state = checkpoint.state
    expected = data.expected_indices()
    with progress("Validating") as update:
        for done in range(len(checkpoint.samples), len(data.validation)):
            if done and state.validation_seconds * (done + 1) / done > validation_seconds(state):
                break
            began, case = time.monotonic(), data.validation[done]
            collector = _predicted(data, case, predictor, state.margins, expected)
            checkpoint.samples.append(collector.samples())
            state.agreements.append(collector.agreements(expected))
            if state.postprocessing:
                gains = dice_gains(state.postprocessing, collector.prediction(), data.reference(case), case.grid)
                checkpoint.island_gains.append(gains)
            state.validation_seconds += time.monotonic() - began
            update((done + 1) / len(data.validation), "")
            checkpointer.tick()
    least_gain = LEAST_GAIN if settings.training.last_share else 0
    # A picture has nothing to fuse. Weights fitted to one scan's views would fall on other planes in the next.
    may_fit = not (settings.planes.pictures or settings.planes.views_by_scan)
    # A fit to one or two scans learns their oddities: it thins or thickens every other scan's classes.
    may_fit &= not settings.training.last_share or len(checkpoint.samples) >= LEAST_SCANS
    # Nor does a fit suit the network after most of its training, or hold for scans that it has not learnt.
    may_fit &= settings.training.last_share <= LATE_VALIDATION and not (state.origin and state.origin.is_own)
    fusions, scores = choose_fusions(
        checkpoint.samples, least_gain=least_gain, thick_slices=settings.planes.stored_slices, may_fit=may_fit
    )
    if state.agreements:
        scores = _with_agreement(scores, state.agreements)
    if settings.training.drop_views:
        scores = scores.model_copy(update={"views_needed": views_needed(checkpoint.samples, fusions)})
    rules = without_losses(state.postprocessing, checkpoint.island_gains) if state.postprocessing else None
    return Validated(fusions, scores, rules)


def with_agreement_on(
    scores: Validation, pseudo: TrainingData, predictor: Predictor, expected: list[int], state: State
) -> Validation:
    """After an early validation, the final network's usual agreement is taken from unlabelled scans."""
    agreements, end = [], time.monotonic() + validation_seconds(state) / 2
    for case in pseudo.training[:AGREEMENT_SCANS]:
        agreements.append(_predicted(pseudo, case, predictor, state.margins, expected).agreements(expected))
        if time.monotonic() > end:
            break
    return _with_agreement(scores, agreements) if agreements else scores


def _with_agreement(scores: Validation, agreements: list[list[float]]) -> Validation:
    return scores.model_copy(update={"agreement": tuple(np.median(agreements, axis=0).round(4).tolist())})


def _predicted(
    data: TrainingData, case: CaseProperties, predictor: Predictor, margins: Margins | None, expected: list[int]
) -> SampleCollector:
    image, priors = data.image(case), data.priors_of(case)
    view_probabilities = partial(predictor.view_probabilities, image, priors)
    most_bytes = SAMPLES_BYTES // len(data.validation or data.training)
    new = partial(SampleCollector, predictor, view_probabilities, data.reference(case), most_bytes)
    start = start_region(image.grid, data.settings, margins, priors) or predictor.start_region(image)
    return label_scan(image.grid, start, expected, new, partial(predictor.search, image, priors))[0]
