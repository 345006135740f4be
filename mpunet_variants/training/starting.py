"""A network ready for its next step: new, taken over from another model, or restored from the checkpoint."""

import numpy as np

from mpunet_variants.errors import MpvError
from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.networks.assembly import set_head_bias
from mpunet_variants.networks.backend import ON_GPU
from mpunet_variants.networks.registry import find_architecture
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.console import listed, say
from mpunet_variants.training.batches import VALIDATION_STREAM
from mpunet_variants.training.checkpoint import Checkpoint, Progress, Weights
from mpunet_variants.training.data import TrainingData
from mpunet_variants.training.fine_tuning import (
    classes_by_name,
    match_polarity,
    matching_classes,
    recognised_classes,
    transfer,
)
from mpunet_variants.training.trainer import Trainer

POLARITY_BATCHES = 12  # of two slices, which always fit in memory


def check_export(settings: Settings) -> None:
    """A user's architecture must run in ONNX Runtime. Validation would show that only late in the budget."""
    if find_architecture(settings.network.core).is_built_in:
        return
    trainer = Trainer(settings)
    pixels = np.zeros((1, settings.input_channels, settings.crop, 2 * settings.crop), np.float32)
    try:
        Runtime(trainer.exported().graph, settings.data.class_count).run(pixels)
    except MpvError:
        raise
    except Exception as error:  # Keras's exporter and ONNX Runtime each have their own
        raise MpvError(
            f"The architecture '{settings.network.core}' cannot be exported to ONNX and run on slices of any size "
            f"({str(error).strip()[:300]}). Replace the layer at fault; docs/networks.md lists those that always work."
        ) from error


def start_trainer(data: TrainingData, checkpoint: Checkpoint, *, localiser: bool) -> tuple[Trainer, Progress]:
    """For the localiser or the main network. The checkpoint then holds it."""
    state, training = checkpoint.state, data.settings.training
    trainer = Trainer(data.settings, mixed_precision=state.mixed_precision)
    progress = state.localiser if localiser else state.main
    if progress:
        trainer.restore(checkpoint.variables)
    else:
        weights = checkpoint.start_localiser_weights if localiser else checkpoint.start_weights
        if state.adapted:
            trainer.network.set_weights(weights)
        else:
            set_head_bias(trainer.network, data.class_frequencies())
            if weights:
                _take_over(trainer, data, checkpoint, weights, localiser=localiser)
        weights.clear()
        progress = Progress(batch_size=training.batch_size, foreground=training.foreground)
        checkpoint.variables = trainer.state()
        setattr(state, "localiser" if localiser else "main", progress)
    if not ON_GPU and (size := trainer.batch_that_fits(progress.batch_size)) < progress.batch_size:
        say(f"Lowered the batch from {progress.batch_size} to {size}, to fit the free memory.")
        progress.batch_size = size
    return trainer, progress


def _take_over(
    trainer: Trainer, data: TrainingData, checkpoint: Checkpoint, weights: Weights, *, localiser: bool
) -> None:
    origin = checkpoint.state.origin
    assert origin
    old = origin.localiser if localiser and origin.localiser else origin.settings
    slices, new = data.batches(data.training, strength=0), checkpoint.state.settings
    batches = [slices.draw((VALIDATION_STREAM, index), 2, 1) for index in range(POLARITY_BATCHES)]
    network, untaught = trainer.network, trainer.network.get_weights()
    facts = transfer(network, data.settings, weights, old, matching_classes(origin.settings.data, new.data))
    loss, knows_any_contrast = lambda: sum(trainer.scores(batch)[1] for batch in batches), old.synthesis.share
    if not knows_any_contrast and (inverted := match_polarity(network, data.settings, loss)):
        facts += f"; inverted to suit the contrast of channel {listed(inverted)}"
    # A localiser's priors have a channel for each class, so the old network could not read these batches.
    elif len(classes_by_name(origin.settings.data, new.data)) < len(new.data.classes) and not new.search.block_mm:
        classes = matching_classes(old.data, new.data, recognised_classes(new, weights, old, batches))
        network.set_weights(untaught)
        facts = transfer(network, new, weights, old, classes)
    say(f"Reused in the {'localiser' if localiser else 'network'}: {facts}.")
