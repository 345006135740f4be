"""Losses on soft labels. A pixel's labels sum to its weight: 0 where it is ignored."""

from collections.abc import Callable
from typing import Any

from mpunet_variants.networks.backend import ops

FEW_PIXELS = 10


def segmentation_loss(dice_weight: float) -> Callable[[Any, Any], Any]:
    """Cross-entropy, plus `dice_weight` times the soft Dice loss of the batch's foreground classes."""

    def loss(soft_labels: Any, probabilities: Any) -> Any:
        classes = probabilities.shape[-1]
        soft_labels, probabilities = (ops.reshape(x, (-1, classes)) for x in (soft_labels, probabilities))
        # Adding, where Keras clips, keeps a gradient for pixels that are confidently wrong.
        entropy = -classes * ops.mean(soft_labels * ops.log(probabilities + 1e-12))
        if not dice_weight:
            return entropy
        weights, reference = ops.sum(soft_labels, axis=1, keepdims=True), ops.sum(soft_labels, axis=0)
        overlap = ops.sum(soft_labels * probabilities, axis=0)
        dice = (2 * overlap + 1) / (reference + ops.sum(weights * probabilities, axis=0) + 1)
        # For a class that the batch lacks, Dice is all cliff: leave it to the cross-entropy.
        shown = (reference / (reference + FEW_PIXELS))[1:]
        return entropy + dice_weight * ops.sum(shown * (1 - dice[1:])) / ops.maximum(ops.sum(shown), 1)

    return loss
