"""Muon for convolutions. Keras's own Muon sends every convolution kernel to Adam."""

from collections import defaultdict
from typing import Any

from mpunet_variants.networks.assembly import HEAD
from mpunet_variants.networks.backend import keras, ops

# The odd quintic of Jordan et al. (2024): five rounds push every singular value close to 1.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ROUNDS = 5
MOMENTUM = 0.9
# An orthogonal update is scaled to this root mean square, about Adam's, so that one rate serves both.
UPDATE_RMS = 0.2


def inverse_roots(grams: Any) -> Any:
    """For the Gram matrices M'M, (count, n, n), of tall matrices M = U S V', return P such that M P is roughly U V'.

    Iterating on these small matrices, and on all of one size together, takes a fraction of the time.
    """
    a, b, c = NEWTON_SCHULZ
    identity = ops.eye(grams.shape[-1])
    norms = ops.sqrt(ops.sum(grams * identity, axis=(1, 2), keepdims=True)) + 1e-12
    grams, product = grams / ops.square(norms), None
    for _ in range(ROUNDS):
        factor = a * identity + b * grams + c * ops.matmul(grams, grams)
        product = factor if product is None else ops.matmul(product, factor)
        grams = ops.matmul(factor, ops.matmul(grams, factor))
    return product / norms


class ConvMuon(keras.optimizers.Adam):
    """Orthogonalised Nesterov momentum for hidden kernels; Adam for biases and the heads."""

    def _backend_update_step(self, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        by_side: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            if len(variable.shape) != 4 or HEAD in variable.path:
                self.update_step(gradient, variable, learning_rate)
                continue
            momentum = self._momentums[self._get_variable_index(variable)]
            velocity = MOMENTUM * momentum + gradient
            self.assign(momentum, velocity)
            matrix = ops.reshape(gradient + MOMENTUM * velocity, (-1, variable.shape[-1]))
            by_side[min(matrix.shape)].append((variable, matrix))
        for group in by_side.values():
            roots = inverse_roots(ops.stack([_gram(matrix) for _, matrix in group]))
            for (variable, matrix), root in zip(group, ops.unstack(roots), strict=True):
                root = root * (learning_rate * UPDATE_RMS * max(matrix.shape) ** 0.5)
                update = ops.matmul(matrix, root) if _is_tall(matrix) else ops.matmul(ops.transpose(root), matrix)
                self.assign_sub(variable, ops.reshape(update, variable.shape))


def _is_tall(matrix: Any) -> bool:
    return bool(matrix.shape[0] >= matrix.shape[1])


def _gram(matrix: Any) -> Any:
    tall = matrix if _is_tall(matrix) else ops.transpose(matrix)
    return ops.matmul(ops.transpose(tall), tall)
