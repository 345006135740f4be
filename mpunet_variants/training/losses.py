"""Losses on soft labels. A pixel's labels sum to its weight: 0 where it is ignored."""

from collections.abc import Callable
from typing import Any

from mpunet_variants.networks.backend import ops

FEW_PIXELS = 10


def pixel_sums(soft_labels: Any, probabilities: Any) -> Any:
    """All that the loss needs of some pixels, (4, classes). Those of a batch's parts add up to the batch's."""
    classes = probabilities.shape[-1]
    # With the pixels last, the sums run along whole vectors.
    soft_labels, probabilities = (ops.transpose(ops.reshape(x, (-1, classes))) for x in (soft_labels, probabilities))
    # Adding, where Keras clips, keeps a gradient for pixels that are confidently wrong.
    likelihood = soft_labels * ops.log(probabilities + 1e-12)
    terms = likelihood, soft_labels * probabilities, soft_labels, ops.sum(soft_labels, axis=0) * probabilities
    return ops.stack([ops.sum(term, axis=1) for term in terms])


def loss_of_sums(sums: Any, pixels: Any, dice_weight: float) -> Any:
    """Cross-entropy, plus `dice_weight` times the soft Dice loss of the batch's foreground classes."""
    likelihood, overlap, reference, predicted = ops.unstack(sums)
    entropy = -ops.sum(likelihood) / ops.cast(pixels, "float32")
    dice = (2 * overlap + 1) / (reference + predicted + 1)
    # For a class that the batch lacks, Dice is all cliff: leave it to the cross-entropy.
    shown = (reference / (reference + FEW_PIXELS))[1:]
    return entropy + dice_weight * ops.sum(shown * (1 - dice[1:])) / ops.maximum(ops.sum(shown), 1)


def segmentation_loss(dice_weight: float) -> Callable[[Any, Any], Any]:
    def loss(soft_labels: Any, probabilities: Any) -> Any:
        return loss_of_sums(pixel_sums(soft_labels, probabilities), ops.size(soft_labels[..., 0]), dice_weight)

    return loss
