"""Layers that the architectures share."""

from typing import Any

from mpunet_variants.networks.backend import keras, layers, ops
from mpunet_variants.settings.schema import Network


def width_at(settings: Network, level: int) -> int:
    return min(int(settings.width * 2**level), max(settings.max_width, int(settings.width)))


def conv(x: Any, filters: int, settings: Network, size: int = 3, *, relu: bool = True, stride: int = 1) -> Any:
    # With few normalisations, only He's variance carries a signal through the depth.
    start = "he_normal" if settings.lean else "glorot_uniform"
    return layers.Conv2D(filters, size, stride, "same", activation="relu" if relu else None, kernel_initializer=start)(
        x
    )


def normalised(x: Any, settings: Network) -> Any:
    # A short run needs statistics that keep up with its weights.
    return layers.BatchNormalization(momentum=0.95 if settings.lean else 0.99)(x)


def pooled(x: Any, factor: int = 2) -> Any:
    return layers.MaxPooling2D(factor)(x)


def joined(parts: list[Any]) -> Any:
    return layers.Concatenate()(parts)


class Subpixels(keras.layers.Layer):
    """Spread each pixel's channels over a square of `factor` pixels a side."""

    def __init__(self, factor: int, **options: Any) -> None:
        super().__init__(**options)
        self.factor = factor

    def call(self, x: Any) -> Any:
        _, rows, columns, depth = ops.shape(x)
        x = ops.transpose(ops.reshape(x, (-1, columns, self.factor, depth // self.factor)), (0, 2, 1, 3))
        return ops.reshape(x, (-1, rows * self.factor, columns * self.factor, depth // self.factor**2))

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (shape[0], *(side and side * self.factor for side in shape[1:3]), shape[3] // self.factor**2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "factor": self.factor}
