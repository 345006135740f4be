"""The stages of one training: the localiser, the main network, validation, and a last phase on all cases."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.inference.predictors import predictor_for
from mpunet_variants.planning.sides import of_the_rarer_side
from mpunet_variants.settings.config_file import changed
from mpunet_variants.training.budget import LATE_VALIDATION, Budget, main_deadline
from mpunet_variants.training.checkpoint import Exported, Progress
from mpunet_variants.training.checkpointer import Checkpointer
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.island_rules import learn_island_rules
from mpunet_variants.training.localiser import learn_sides, train_localiser, with_priors
from mpunet_variants.training.loop import Loop
from mpunet_variants.training.margins import find_margins
from mpunet_variants.training.quantisation import quantised_if_lossless
from mpunet_variants.training.rounds import Pool, Rounds
from mpunet_variants.training.starting import check_export, start_trainer
from mpunet_variants.training.validation import validate, with_agreement_on

GENTLE_SHARE = 0.15  # of the schedule, where the last phase is a long one
LAST_STRENGTH = 0.4  # of the augmentation: the network ends on slices like those that it will be given


class Trained(NamedTuple):
    network: Exported
    quantised: bytes | None  # its graph in 8 bits
    parameters: int
    pseudo_labelled: list[CaseProperties]  # the last round's scans


def run_pipeline(
    data: TrainingData, pool: Pool, checkpointer: Checkpointer, after_epoch: Callable[[Progress], object]
) -> Trained:
    """Continue from the checkpoint, which receives each stage's result."""
    checkpoint, settings = checkpointer.checkpoint, data.settings
    state, data = checkpoint.state, data.preprocessed()
    if settings.tells_sides and data.training:
        rarer = of_the_rarer_side(data.training + data.validation, settings.data.classes)
        data = replace(data, mirrored=rarer)
    if state.stage == "localiser":
        check_export(settings)
        checkpoint.localiser = train_localiser(data, checkpointer) if settings.search.block_mm else None
        state.stage = "margins"
    if checkpoint.localiser:
        data = with_priors(data, checkpoint.localiser.graph, checkpointer)
    if state.stage == "margins":
        state.margins = find_margins(data, checkpointer) if checkpoint.localiser else None
        state.sides = (
            learn_sides(data, checkpoint.localiser.graph) if checkpoint.localiser and settings.tells_sides else None
        )
        state.postprocessing = learn_island_rules(data) if settings.training.remove_islands else None
        state.stage = "main"

    trainer, progress = start_trainer(data, checkpoint, localiser=False)
    expected = state.adapted.fingerprint.expected_indices if state.adapted else data.expected_indices()
    rounds = Rounds(pool, data, expected, checkpointer) if pool.cases else None
    budget = Budget(state.steps, main_deadline(data, checkpointer))
    loop = Loop(trainer, progress, checkpointer, budget, after_epoch, rounds)
    if state.stage == "main":
        slices = data.batches(data.validation, strength=0) if data.validation else None
        if share := settings.synthesis.small_crops:
            small = replace(data, settings=changed(settings, crop=max(8, 2 * settings.crop // 3)))
            loop.run(
                "Training on small crops",
                small.batches(data.training),
                slices,
                share * (1 - settings.training.last_share),
            )
        loop.run("Training", data.batches(data.training), slices, until=1 - settings.training.last_share)
        loop.take_kept_weights()
        state.stage = "validation"
    if state.stage == "validation" and state.adapted:
        state.validation, state.stage = state.adapted.validation.without_scores(), "last"
    if state.stage == "validation":
        result = validate(data, predictor_for(trainer.exported().graph, settings), checkpointer)
        state.fusions, state.validation, state.postprocessing = result
        checkpoint.samples, checkpoint.island_gains = [], []
        state.stage = "last"
    if settings.training.last_share > LATE_VALIDATION:
        loop.run("Training on all cases", data.batches(data.training + data.validation), until=1 - GENTLE_SHARE)
    if settings.training.last_share:
        loop.run("Last phase", data.batches(data.training + data.validation, LAST_STRENGTH))
    network = trainer.exported()
    pseudo = rounds.unpacked() if rounds and state.round else None
    if pseudo and state.validation and settings.training.last_share > LATE_VALIDATION:
        predictor = predictor_for(network.graph, settings)
        state.validation = with_agreement_on(state.validation, pseudo, predictor, expected, state)
    checked = data if data.training or not pseudo else pseudo
    quantised = quantised_if_lossless(network.graph, checked) if settings.training.quantise else None
    return Trained(network, quantised, trainer.network.count_params(), pseudo.training if pseudo else [])
