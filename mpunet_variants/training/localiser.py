"""Train the localiser, the first stage of the cascade, and apply it to every case."""

from dataclasses import replace
from functools import partial

import numpy as np

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.properties import CaseProperties, describe_case
from mpunet_variants.inference.localiser import Sides, coarse_image, localiser_priors
from mpunet_variants.inference.posing import LEAST_SIDE_EVIDENCE, side_evidence
from mpunet_variants.inference.predictors import Predictor
from mpunet_variants.planes.region import block_shape
from mpunet_variants.planning.plan import localiser_settings
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import progress, say, warn
from mpunet_variants.support.files import digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.training.budget import localiser_budget
from mpunet_variants.training.checkpoint import Exported
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.loop import Loop
from mpunet_variants.training.starting import start_trainer
from mpunet_variants.volumes.pose import Pose
from mpunet_variants.volumes.volume import IGNORED, Image, LabelMap

DECOYS = 0.25  # of the crops
SIDE_SCANS = 8


def train_localiser(data: TrainingData, checkpointer: Checkpointer) -> Exported:
    coarse = list(threaded(lambda case: coarse_case(data.cache, case, data.settings), data.training, cores()))
    decoys = DECOYS if data.settings.tells_sides else 0
    data = TrainingData(
        localiser_settings(data.settings), data.cache, coarse, [], mirrored=data.mirrored, decoys=decoys
    )
    trainer, done = start_trainer(data, checkpointer.checkpoint, localiser=True)
    budget = localiser_budget(checkpointer.checkpoint.state, done)
    Loop(trainer, done, checkpointer, budget).run("Localiser", data.batches(coarse))
    return trainer.exported()


def with_priors(data: TrainingData, graph: bytes, checkpointer: Checkpointer) -> TrainingData:
    localiser = Predictor(graph, localiser_settings(data.settings))
    name, cases, priors = digest_text(graph)[:16], data.training + data.validation, {}
    with progress("Applying the localiser") as update:
        for done, case in enumerate(cases, 1):
            coarse = coarse_case(data.cache, case, data.settings)
            priors[case.key] = data.cache.derived(coarse, name, partial(_priors, localiser, data.pose(case)))
            update(done / len(cases), "")
            checkpointer.tick()
    return replace(data, priors=priors)


def _priors(localiser: Predictor, pose: Pose, coarse: Image) -> Image:
    return localiser_priors(localiser, replace(coarse, pose=pose))


def learn_sides(data: TrainingData, graph: bytes) -> Sides | None:
    """Try the localiser on validation scans and their mirror images."""
    localiser, evidence = Predictor(graph, localiser_settings(data.settings)), []
    for case in data.validation[:SIDE_SCANS]:
        coarse = data.cache.scan(coarse_case(data.cache, case, data.settings)).image
        evidence.append(
            side_evidence(localiser, coarse, data.expected_indices()) * (-1 if data.pose(case).mirrored else 1)
        )
    sides = Sides(usual=round(float(np.median(evidence)), 4), both=bool(data.mirrored))
    if min(evidence) > LEAST_SIDE_EVIDENCE:
        say("The anatomy shows each scan's side, so classes will follow it in a scan of either side.")
        return sides
    if sides.both:
        warn(
            "Classes lie on the left in some scans and on the right in others, and the localiser could not always tell "
            "which from the image. Train for longer, and look at predictions flagged as unsure of their side."
        )
        return sides
    say("The images do not show their side, so classes will keep to their side of the header's left and right.")
    return None


def coarse_case(cache: Cache, properties: CaseProperties, settings: Settings) -> CaseProperties:
    """Cache a scan's block means, labelled with the commonest foreground class in each block, however little."""
    data, block_mm = settings.data, settings.search.block_mm
    assert block_mm
    key = f"{properties.key}-{digest_text(block_mm, list(data.classes), data.ignore_label)[:8]}"
    if stored := cache.properties(key):
        return stored
    image = coarse_image(cache.scan(properties).image, block_mm)
    blocks, classes = labelled_blocks(cache, properties, settings)
    marks = np.zeros(image.grid.shape, np.uint8)
    pairs, counts = np.unique(blocks * 256 + classes, return_counts=True)
    blocks, classes = np.divmod(pairs[np.argsort(-counts * (pairs % 256 != IGNORED), kind="stable")], 256)
    blocks, commonest = np.unique(blocks, return_index=True)
    marks.flat[blocks] = classes[commonest]
    coarse, scan = describe_case(key, image, LabelMap.from_array(marks, image.grid), oriented=properties.oriented)
    cache.put(coarse, scan)
    return coarse


def labelled_blocks(cache: Cache, properties: CaseProperties, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The flat block index and the class of every voxel that is not background."""
    labels, data = cache.scan(properties).labels, settings.data
    assert settings.search.block_mm
    block = block_shape(labels.grid, settings.search.block_mm)
    where = np.flatnonzero(labels.indices != 0)
    classes = labels.lookup(data.classes, data.ignore_label)[labels.indices.reshape(-1)[where]]
    voxels = np.unravel_index(where[classes > 0], labels.grid.shape)
    blocks = [index // size for index, size in zip(voxels, block, strict=True)]
    return np.ravel_multi_index(blocks, labels.grid.coarsened(block).shape), classes[classes > 0]
