"""The 2D cores and their registry. Keras is imported only when a network is built."""

from typing import TYPE_CHECKING

from mpunet_variants.networks.registry import architecture_names, network_settings, register

if TYPE_CHECKING:
    import keras

__all__ = ["architecture_names", "build", "register"]


def build(name: str, *, channels: int, classes: int, preset: str = "fast") -> "keras.Model":
    """Return a core as a Keras model from (rows, columns, channels) to (rows, columns, classes) probabilities.

    `classes` includes the background.
    """
    from mpunet_variants.networks.assembly import assemble

    return assemble(network_settings(name, preset), channels, classes)
