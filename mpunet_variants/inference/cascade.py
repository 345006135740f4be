"""Run the main network only where the localiser points, without losing a structure. Validation does the same."""

from collections.abc import Callable, Collection
from itertools import product
from typing import Protocol, TypeVar

import numpy as np

from mpunet_variants.inference.localiser import PAYING_SHARE, dilated
from mpunet_variants.planes.region import Region, in_blocks
from mpunet_variants.volumes.grid import Grid


class Labeller(Protocol):
    canvas: np.ndarray  # class indices, on a region's canvas

    def label(self, region: Region) -> None:
        """Predict these blocks, and put their classes on the canvas."""


L = TypeVar("L", bound=Labeller)


def label_scan(grid: Grid, start: Region | None, expected: Collection[int], new_labeller: Callable[[Region], L]) -> L:
    """Label `start` and the blocks that its foreground leads to.

    The whole scan is labelled instead where there is no start, where it saves too little, or where the result lacks
    one of the `expected` class indices.
    """
    if start and 0 < len(start.blocks) < PAYING_SHARE * np.prod(start.coarse_shape):
        labeller = new_labeller(start)
        _grow(labeller, start)
        found = set(np.unique(labeller.canvas[labeller.canvas > 0]).tolist())
        if found and found >= set(expected):
            return labeller
    whole = Region.whole(grid)
    labeller = new_labeller(whole)
    labeller.label(whole)
    return labeller


def _grow(labeller: Labeller, region: Region) -> None:
    done, stride = np.zeros(region.coarse_shape, bool), 1
    while len(region.blocks):
        labeller.label(region)
        done[tuple(region.blocks.T)] = True
        # Longer strides each round, so that following a long structure takes few.
        fresh = dilated(_touched_neighbours(labeller.canvas, region) & ~done, stride) & ~done
        region, stride = Region.from_mask(region.grid, region.block, fresh), 2 * stride


def _touched_neighbours(canvas: np.ndarray, region: Region) -> np.ndarray:
    """The blocks against which the region's foreground lies."""
    foreground = in_blocks(canvas, region.block)[tuple(region.blocks.T)] > 0
    touched = np.zeros(region.coarse_shape, bool)
    for axis, side in product(range(3), (-1, 1)):
        face = foreground.take(min(0, -side), axis + 1)
        neighbours = region.blocks[face.any(axis=(1, 2))]
        neighbours[:, axis] = np.clip(neighbours[:, axis] + side, 0, touched.shape[axis] - 1)
        touched[tuple(neighbours.T)] = True
    return touched
