"""Losses on class shares. A pixel's shares sum to its weight: 0 where it is ignored."""

from collections.abc import Callable
from typing import Any

from mpunet_variants.networks.backend import ops


def segmentation_loss(dice_weight: float) -> Callable[[Any, Any], Any]:
    """Cross-entropy, plus `dice_weight` times the soft Dice loss of the batch's foreground classes."""

    def loss(shares: Any, probabilities: Any) -> Any:
        classes = probabilities.shape[-1]
        shares, probabilities = (ops.reshape(x, (-1, classes)) for x in (shares, probabilities))
        # Adding, where Keras clips, keeps a gradient for pixels that are confidently wrong.
        entropy = -classes * ops.mean(shares * ops.log(probabilities + 1e-12))
        if not dice_weight:
            return entropy
        weights = ops.sum(shares, axis=1, keepdims=True)
        overlap = ops.sum(shares * probabilities, axis=0)
        total = ops.sum(shares + weights * probabilities, axis=0)
        return entropy + dice_weight * (1 - ops.mean(((2 * overlap + 1) / (total + 1))[1:]))

    return loss
