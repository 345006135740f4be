"""Losses on class shares. A pixel's shares sum to its weight: 0 where it is ignored."""

from collections.abc import Callable
from typing import Any

from mpunet_variants.networks.backend import ops

FEW_PIXELS = 10


def segmentation_loss(dice_weight: float) -> Callable[[Any, Any], Any]:
    """Cross-entropy, plus `dice_weight` times the soft Dice loss of the batch's foreground classes."""

    def loss(shares: Any, probabilities: Any) -> Any:
        classes = probabilities.shape[-1]
        shares, probabilities = (ops.reshape(x, (-1, classes)) for x in (shares, probabilities))
        # Adding, where Keras clips, keeps a gradient for pixels that are confidently wrong.
        entropy = -classes * ops.mean(shares * ops.log(probabilities + 1e-12))
        if not dice_weight:
            return entropy
        weights, truth = ops.sum(shares, axis=1, keepdims=True), ops.sum(shares, axis=0)
        overlap = ops.sum(shares * probabilities, axis=0)
        dice = (2 * overlap + 1) / (truth + ops.sum(weights * probabilities, axis=0) + 1)
        # For a class that the batch lacks, Dice is all cliff: leave it to the cross-entropy.
        shown = (truth / (truth + FEW_PIXELS))[1:]
        return entropy + dice_weight * ops.sum(shown * (1 - dice[1:])) / ops.maximum(ops.sum(shown), 1)

    return loss
