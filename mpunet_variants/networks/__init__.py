"""The 2D architectures and their registry. Keras is imported only when a network is built."""

from typing import TYPE_CHECKING

from mpunet_variants.networks.registry import architecture_names, network_settings, register

if TYPE_CHECKING:
    import keras

__all__ = ["architecture_names", "build", "register"]


def build(name: str, *, channels: int, classes: int, preset: str = "fast") -> "keras.Model":
    """Return a Keras model from (n, rows, columns, channels) to (n, rows, columns, classes) probabilities.

    `classes` includes the background. `paper` gives the published size. `fast` gives a small default, 16 to 64 filters
    in four levels for `unet`; a project plans its own size from its scans, which `mpv info` shows. ::

        network = build("unet3plus", channels=1, classes=3, preset="paper")
    """
    from mpunet_variants.networks.assembly import assemble

    return assemble(network_settings(name, preset), channels, classes)
