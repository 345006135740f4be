"""Muon for convolutions. Keras's own Muon sends every convolution kernel to Adam."""

from typing import Any

from mpunet_variants.networks.assembly import HEAD
from mpunet_variants.networks.backend import keras, ops

# The odd quintic of Jordan et al. (2024): five rounds push every singular value close to 1.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ROUNDS = 5
MOMENTUM = 0.9
# An orthogonal update is scaled to this root mean square, about Adam's, so that one rate serves both.
UPDATE_RMS = 0.2


def orthogonalised(matrix: Any) -> Any:
    """Return roughly U V' of a tall matrix U S V'. Iterating on its small Gram matrix halves the cost."""
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (ops.sqrt(ops.sum(ops.square(matrix))) + 1e-12)
    gram = ops.matmul(ops.transpose(matrix), matrix)
    diagonal = a * ops.eye(matrix.shape[1])
    product = None
    for _ in range(ROUNDS):
        factor = diagonal + b * gram + c * ops.matmul(gram, gram)
        product = factor if product is None else ops.matmul(product, factor)
        gram = ops.matmul(factor, ops.matmul(gram, factor))
    return ops.matmul(matrix, product)


class ConvMuon(keras.optimizers.Adam):
    """Orthogonalised Nesterov momentum for hidden kernels; Adam for biases and the heads."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        if len(variable.shape) != 4 or HEAD in self._trainable_variables[index].path:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self._momentums[index]
        velocity = MOMENTUM * momentum + gradient
        self.assign(momentum, velocity)
        matrix = ops.reshape(gradient + MOMENTUM * velocity, (-1, variable.shape[-1]))
        tall = matrix.shape[0] >= matrix.shape[1]
        update = orthogonalised(matrix) if tall else ops.transpose(orthogonalised(ops.transpose(matrix)))
        rate = learning_rate * UPDATE_RMS * max(matrix.shape) ** 0.5
        self.assign_sub(variable, rate * ops.reshape(update, variable.shape))
