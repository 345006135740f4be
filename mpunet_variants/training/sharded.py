"""A training step for TensorFlow on a CPU: each core takes a shard of the batch through the network.

These networks' layers are too small to split between cores. The shards meet only to add up the statistics of batch
normalisation and of the loss, so the result is the whole batch's, however many shards there are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from mpunet_variants.networks.backend import keras, layers
from mpunet_variants.training.losses import loss_of_sums, pixel_sums


@dataclass(frozen=True)
class Shards:
    """Passes through a Keras graph in the place of one tensor."""

    tensors: list[Any]


class ShardedNetwork:
    """Has the two methods of a compiled Keras model that training uses."""

    def __init__(self, network: Any, dice_weight: float, cores: int) -> None:
        self._network, self._dice_weight, self._cores = network, dice_weight, cores
        self.train_on_batch = tf.function(self._step, autograph=False)
        self.predict_on_batch = tf.function(
            lambda pixels: tf.concat(self._probabilities(pixels, training=False), 0), autograph=False
        )

    def _split(self, batch: Any) -> list[Any]:
        parts = np.array_split(range(batch.shape[0]), min(self._cores, batch.shape[0]))
        return list(tf.split(batch, [len(part) for part in parts]))

    def _probabilities(self, pixels: Any, *, training: bool) -> list[Any]:
        result: Shards = self._network._run_through_graph(
            Shards(self._split(pixels)), lambda layer: layer, partial(_on_shards, training)
        )
        return result.tensors

    def _step(self, pixels: Any, soft_labels: Any) -> Any:
        variables = self._network.trainable_variables
        with tf.GradientTape() as tape:
            sums = map(pixel_sums, self._split(soft_labels), self._probabilities(pixels, training=True))
            loss = loss_of_sums(tf.add_n(list(sums)), np.prod(soft_labels.shape[:3]), self._dice_weight)
            loss = sum(self._network.losses, loss)  # a user's layers may have regularisers
        self._network.optimizer.apply(tape.gradient(loss, variables), variables)
        return loss


def _on_shards(training: bool, layer: Any, /, *arguments: Any, **options: Any) -> Any:
    given = [leaf.tensors for leaf in keras.tree.flatten((arguments, options)) if isinstance(leaf, Shards)]
    if training and _is_plain_batch_norm(layer):
        return Shards(_normalised(layer, given[0]))
    if type(layer) is layers.Softmax and layer.axis == -1:
        return Shards([_softmax(logits) for logits in given[0]])
    if getattr(layer, "_call_has_training_arg", False):
        options["training"] = training

    def call(index: int) -> Any:
        own_arguments, own_options = keras.tree.map_structure(
            lambda leaf: leaf.tensors[index] if isinstance(leaf, Shards) else leaf, (arguments, options)
        )
        return layer(*own_arguments, **own_options)

    return keras.tree.map_structure(lambda *parts: Shards(list(parts)), *map(call, range(len(given[0]))))


def _is_plain_batch_norm(layer: Any) -> bool:
    is_batch_norm = type(layer) is layers.BatchNormalization
    return is_batch_norm and layer.trainable and layer.scale and layer.center and layer.axis in (-1, 3)


def _rows(x: Any) -> Any:
    return tf.cast(tf.reshape(x, (-1, x.shape[-1])), tf.float32)


def _softmax(logits: Any) -> Any:
    """Along whole vectors of pixels; the library's would loop over a few classes for each pixel."""
    by_class = tf.transpose(_rows(logits))
    powers = tf.exp(by_class - tf.stop_gradient(tf.reduce_max(by_class, 0)))
    return tf.reshape(tf.transpose(powers / tf.reduce_sum(powers, 0)), logits.shape)


def _normalised(layer: Any, shards: list[Any]) -> list[Any]:
    """Batch normalisation over all shards. Its gradient is written out, which halves the passes over memory."""
    count = float(sum(np.prod(shard.shape[:-1]) for shard in shards))

    def total(parts: list[Any]) -> Any:
        return tf.add_n([tf.reduce_sum(part, 0) for part in parts])

    def shaped(parts: list[Any]) -> list[Any]:
        return [tf.reshape(tf.cast(part, like.dtype), like.shape) for part, like in zip(parts, shards, strict=True)]

    @tf.custom_gradient
    def normalise(gamma: Any, beta: Any, *inputs: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        xs = [_rows(x) for x in inputs]
        mean = total(xs) / count
        variance = tf.maximum(total([x * x for x in xs]) / count - mean * mean, 0)
        inverse = tf.math.rsqrt(variance + layer.epsilon)
        gain = gamma * inverse

        def gradients(*upstream: Any) -> list[Any]:
            pairs = list(zip(xs, map(_rows, upstream[2:]), strict=True))
            d_beta = total([dy for _, dy in pairs])
            d_gamma = (total([x * dy for x, dy in pairs]) - mean * d_beta) * inverse
            slope = -gain * inverse * d_gamma / count
            offset = -gain * d_beta / count - slope * mean
            return [d_gamma, d_beta, *shaped([tf.nn.bias_add(dy * gain + x * slope, offset) for x, dy in pairs])]

        shift = beta - gain * mean
        return [mean, variance, *shaped([tf.nn.bias_add(x * gain, shift) for x in xs])], gradients

    mean, variance, *outputs = normalise(layer.gamma.value.value(), layer.beta.value.value(), *shards)
    for moving, new in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + new * (1 - layer.momentum))
    return outputs
