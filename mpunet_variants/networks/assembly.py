"""Put a stem in front of an architecture and heads behind it."""

from typing import Any

import numpy as np

from mpunet_variants.networks.backend import keras, layers
from mpunet_variants.networks.parts import Subpixels, conv, joined, width_at
from mpunet_variants.networks.registry import architecture_body
from mpunet_variants.settings.schema import Network

HEAD = "head"  # the start of every head's name


def assemble(settings: Network, channels: int, classes: int) -> Any:
    """Return the Keras model. Deep supervision is the mean of several softmax heads."""
    x = pixels = keras.Input((None, None, channels))
    if settings.stem > 1:
        x = conv(x, width_at(settings, 0), settings, 2 * settings.stem - settings.stem % 2, stride=settings.stem)
    heads = []
    for index, features in enumerate(architecture_body(settings.core)(x, settings)):
        if settings.has_sigmoid_head(classes):
            pair = layers.Conv2D(
                2, 3, 1, "same", activation="relu", kernel_initializer="he_normal", name=f"{HEAD}_pair_{index}"
            )(features)
            logit = layers.Conv2D(1, 1, name=f"{HEAD}_{index}")(pair)
            logits = joined([layers.Rescaling(0.0)(logit), logit])  # a softmax against zero is the sigmoid
        else:
            logits = layers.Conv2D(classes * settings.stem**2, 1, name=f"{HEAD}_{index}")(features)
        logits = Subpixels(settings.stem)(logits) if settings.stem > 1 else logits
        heads.append(layers.Softmax(dtype="float32")(logits))
    return keras.Model(pixels, layers.Average(dtype="float32")(heads) if len(heads) > 1 else heads[0])


def set_head_bias(network: Any, frequencies: np.ndarray) -> None:
    """Start the main head leaning towards the common classes, as the knee paper does."""
    logits = np.log(np.maximum(frequencies, 1e-9) * np.exp(frequencies).sum())
    bias = network.get_layer(f"{HEAD}_0").bias
    if bias.shape[0] > 1:  # the sigmoid head starts at zero
        bias.assign(np.tile(logits / np.linalg.norm(logits), bias.shape[0] // len(logits)).astype(np.float32))
