"""The knee paper's architectures: UNet, UNet2+ and UNet3+, the last two also with deep supervision."""

from typing import Any

from mpunet_variants.networks.backend import layers
from mpunet_variants.networks.parts import conv, joined, normalised, pooled, width_at
from mpunet_variants.settings.schema import Network


def _twice(x: Any, level: int, settings: Network, *, after_stem: bool = False) -> Any:
    for _ in range(1 if after_stem else 2):
        x = conv(x, width_at(settings, level), settings)
    return normalised(x, settings)


def _encoder(x: Any, settings: Network) -> list[Any]:
    levels = [_twice(x, 0, settings, after_stem=settings.stem > 1)]
    for level in range(1, settings.levels):
        levels.append(_twice(pooled(levels[-1]), level, settings))
    return levels


def unet(x: Any, settings: Network) -> list[Any]:
    *skips, x = _encoder(x, settings)
    for level, skip in reversed(list(enumerate(skips))):
        width = width_at(settings, level)
        if settings.lean:
            x = layers.UpSampling2D()(conv(x, width, settings, 1))
        else:
            x = normalised(conv(layers.UpSampling2D()(x), width, settings, 2), settings)
        x = _twice(joined([skip, x]), level, settings)
    return [x]


def _node(x: Any, level: int, settings: Network) -> Any:
    if settings.lean:
        return _twice(x, level, settings)
    for _ in range(2):
        x = layers.ReLU()(normalised(conv(x, width_at(settings, level), settings, relu=False), settings))
    return x


def unet2plus_ds(x: Any, settings: Network) -> list[Any]:
    rows = [[_node(x, 0, settings)]]
    for level in range(1, settings.levels):
        rows.append([_node(pooled(rows[-1][0]), level, settings)])
    for column in range(1, settings.levels):
        for level in range(settings.levels - column):
            below = layers.UpSampling2D()(rows[level + 1][column - 1])
            rows[level].append(_node(joined([*rows[level], below]), level, settings))
    return rows[0][:0:-1]


def unet2plus(x: Any, settings: Network) -> list[Any]:
    return unet2plus_ds(x, settings)[:1]


def _unet3plus_decoder(x: Any, settings: Network) -> list[Any]:
    def unit(x: Any, filters: int) -> Any:
        x = conv(x, filters, settings)
        return x if settings.lean else layers.ReLU()(normalised(x, settings))

    def branch(x: Any, down: int) -> Any:
        if down < 0 and settings.lean:  # convolving before enlarging costs a quarter or less
            return _enlarged(unit(x, width), -down)
        return unit(pooled(x, 2**down) if down > 0 else _enlarged(x, -down), width)

    width = width_at(settings, 0)
    maps = _encoder(x, settings)  # each is replaced by its level's decoder, from the bottom up
    for level in reversed(range(settings.levels - 1)):
        branches = joined([branch(x, level - source) for source, x in enumerate(maps)])
        if settings.lean:
            maps[level] = normalised(unit(branches, 2 * width), settings)
        else:
            maps[level] = unit(branches, settings.levels * width)
    return maps


def _enlarged(x: Any, levels: int) -> Any:
    return layers.UpSampling2D(2**levels, interpolation="bilinear")(x) if levels else x


def unet3plus(x: Any, settings: Network) -> list[Any]:
    return _unet3plus_decoder(x, settings)[:1]


def unet3plus_ds(x: Any, settings: Network) -> list[Any]:
    return [_enlarged(x, level) for level, x in enumerate(_unet3plus_decoder(x, settings))]
