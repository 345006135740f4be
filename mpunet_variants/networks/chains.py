"""The retina paper's architectures: chains of U's, each of which reads the features of the one before."""

from dataclasses import dataclass
from typing import Any

from mpunet_variants.networks.backend import keras, layers
from mpunet_variants.networks.lstm import two_step_lstm
from mpunet_variants.networks.parts import joined, normalised, pooled, width_at
from mpunet_variants.settings.schema import Network

SKIP_DROPOUT_FROM = 2  # level


def chain(x: Any, settings: Network, family: type["_U"]) -> list[Any]:
    """A family of U's supplies `stem`, `encode`, `down`, `bottom`, `up`, `merge` and `decode`."""
    earlier: dict[int, Any] = {}
    depths = settings.depths or (settings.levels - 1,)
    for index, depth in enumerate(depths):
        u: Any = family(settings, first=index == 0, last=index == len(depths) - 1)
        x, skips = u.stem(x), []
        for level in range(depth):
            if settings.lateral and level in earlier:
                link, width = earlier[level], x.shape[-1]
                x = layers.Add()([x, link if link.shape[-1] == width else layers.Conv2D(width, 1)(link)])
            skips.append(u.encode(x, level))
            x = u.down(skips[-1], level + 1)
        x, earlier = u.bottom(x, depth), {}
        for level in reversed(range(depth)):
            x = earlier[level] = u.decode(u.merge(skips[level], u.up(x, level), level), level)
    return [x]


@dataclass(frozen=True)
class _U:
    settings: Network
    first: bool
    last: bool

    def width(self, level: int) -> int:
        return width_at(self.settings, level)

    def ended(self, x: Any) -> Any:
        return normalised(x, self.settings) if self.settings.lean else x

    def dropped(self, x: Any, dropout: Any) -> Any:
        """A narrow network in a short run has no capacity to spare."""
        return x if self.settings.lean else dropout(x)


class _Bcdu(_U):
    def _convolved(self, x: Any, level: int, times: int) -> Any:
        for _ in range(times):
            x = layers.Conv2D(self.width(level), 3, 1, "same", activation="relu", kernel_initializer="he_normal")(x)
        return self.ended(x)

    def stem(self, x: Any) -> Any:
        return x

    def encode(self, x: Any, level: int) -> Any:
        return self._convolved(x, level, 2 if level or (self.first and self.settings.stem == 1) else 1)

    def down(self, x: Any, level: int) -> Any:
        return pooled(x)

    def bottom(self, x: Any, level: int) -> Any:
        blocks: list[Any] = []
        for _ in range(self.settings.dense_blocks):
            x = joined(blocks) if len(blocks) > 1 else x
            x = self.dropped(self._convolved(x, level, 2), layers.Dropout(0.5))
            blocks.insert(0, x)
        return x

    def up(self, x: Any, level: int) -> Any:
        size = self.settings.up_kernel
        x = layers.Conv2DTranspose(self.width(level), size, 2, "same", kernel_initializer="he_normal")(x)
        return layers.ReLU()(normalised(x, self.settings))

    def merge(self, skip: Any, x: Any, level: int) -> Any:
        skip = self.dropped(skip, layers.Dropout(0.5)) if level >= SKIP_DROPOUT_FROM else skip
        filters = max(1, self.width(level) // 2)
        merged = two_step_lstm(x, skip, filters)
        return joined([merged, two_step_lstm(skip, x, filters)]) if self.settings.bidirectional else merged

    def decode(self, x: Any, level: int) -> Any:
        return self._convolved(x, level, 2 if level or self.last else 1)


class _Ladder(_U):
    def _layer(self, kind: Any, level: int, *arguments: Any, **options: Any) -> Any:
        pytorch = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
        start = "he_normal" if self.settings.lean else pytorch
        return kind(self.width(level), 3, *arguments, kernel_initializer=start, **options)

    def _residual(self, x: Any, level: int) -> Any:
        shared = self._layer(layers.Conv2D, level, padding="same")
        inner = shared(self.dropped(layers.ReLU()(shared(x)), layers.SpatialDropout2D(0.25)))
        return self.ended(layers.ReLU()(layers.Add()([x, inner])))

    encode = bottom = decode = _residual

    def stem(self, x: Any) -> Any:
        if not self.first:
            return self._residual(x, 0)
        return x if self.settings.stem > 1 else self._layer(layers.Conv2D, 0, padding="same", activation="relu")(x)

    # Padded and cropped so that pixels align as in the original, which is PyTorch.
    def down(self, x: Any, level: int) -> Any:
        return self._layer(layers.Conv2D, level, 2, activation="relu")(layers.ZeroPadding2D(1)(x))

    def up(self, x: Any, level: int) -> Any:
        return layers.Cropping2D(((1, 0), (1, 0)))(self._layer(layers.Conv2DTranspose, level, 2)(x))

    def merge(self, skip: Any, x: Any, level: int) -> Any:
        return layers.Add()([skip, x])


def bcdu(x: Any, settings: Network) -> list[Any]:
    return chain(x, settings, _Bcdu)


def laddernet(x: Any, settings: Network) -> list[Any]:
    return chain(x, settings, _Ladder)
