"""Segment an image in memory."""

from collections.abc import Callable

import numpy as np

from mpunet_variants.errors import MpvError
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.model_file import NETWORK, SCOUT, ModelFile, damage_reported
from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.inference.search import PAYING_SHARE, coarse_image, dilated, scout_hints, touched_neighbours
from mpunet_variants.planes.region import Region, block_shape
from mpunet_variants.support.files import PathLike
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import Image, LabelMap

FAR_FACTOR = 1.5  # this many times beyond the training scans' spacing or extent earns a warning
MAX_PIXELS_PER_VIEW = 2**32


class Segmenter:
    """A model file, ready to predict."""

    def __init__(self, model: PathLike) -> None:
        self.file = ModelFile.open(model)
        self.file.verify()
        self.manifest = manifest = self.file.manifest
        self.settings = manifest.settings
        with damage_reported(self.file.path):
            self.runtime = Runtime(self.file.read(NETWORK), self.settings)
            self._scout = Runtime(self.file.read(SCOUT), manifest.scout.settings) if manifest.scout else None
        self._values = np.array([0, *self.settings.data.classes])

    def fusion(self, views: int | None) -> Fusion:
        count = len(self.manifest.fusions)
        if views is not None and not 1 <= views <= count:
            raise MpvError(f"{self.file.path} has {count} views, so --views must be from 1 to {count}, not {views}.")
        return self.manifest.fusions[(views or count) - 1]

    def check(self, grid: Grid, channels: int) -> list[str]:
        """Refuse a scan that the model cannot take, and return the ways in which it is unlike the training scans."""
        planes, seen, grid = self.settings.planes, self.manifest.seen, grid.canonical
        if channels != self.settings.data.channels:
            raise MpvError(
                f"has {channels} channels or time points, but the model expects {self.settings.data.channels}. "
                "Give one volume with the channels that it was trained on."
            )
        if np.prod(grid.extent_mm / planes.pixel_mm + 1) * planes.pixel_mm / planes.step_mm > MAX_PIXELS_PER_VIEW:
            raise MpvError(
                f"spans {_triple(grid.extent_mm)} mm, too much for a model with {planes.pixel_mm:g} mm pixels. "
                "Check the spacing and its unit in the header, or crop the scan."
            )
        return [
            f"has a {name} of {_triple(found)} mm, far from the training scans' ({_triple(low)} to {_triple(high)})."
            for name, found, (low, high) in [
                ("spacing", grid.spacing, np.array(seen.spacing_mm)),
                ("field of view", grid.extent_mm, np.array(seen.extent_mm)),
            ]
            if (found > FAR_FACTOR * high).any() or (found < low / FAR_FACTOR).any()
        ]

    def segment(self, image: Image, *, views: int | None = None, dense: bool = False) -> LabelMap:
        """Label every voxel, using the first `views`. `dense` skips the search and runs the network everywhere."""
        fusion = self.fusion(views)
        self.check(image.grid, image.channels)
        hints, block_mm = None, self.settings.search.block_mm
        if self._scout and block_mm:
            hints = scout_hints(self._scout, coarse_image(image, block_mm))

        def label(region: Region, canvas: np.ndarray) -> None:
            for piece in region.pieces(self.runtime.most_rows):
                seen = (self.runtime.view_probabilities(image, hints, piece, view) for view in fusion.used_views)
                piece.put(canvas, fusion.scores(seen).argmax(axis=1))

        indices, margins = None, self.manifest.scout.margins if self.manifest.scout else None
        if hints and block_mm and margins and not dense:
            indices = self._near_foreground(image.grid, block_shape(image.grid, block_mm), margins.mask(hints), label)
        if indices is None:
            region = Region.whole(image.grid)
            canvas = region.canvas(np.uint8)
            label(region, canvas)
            indices = region.cropped(canvas)
        return LabelMap(np.ascontiguousarray(indices), self._values, image.grid)

    def _near_foreground(
        self, grid: Grid, block: tuple[int, ...], fresh: np.ndarray, label: Callable[[Region, np.ndarray], None]
    ) -> np.ndarray | None:
        """Class indices from the `fresh` blocks and those they lead to; None where that would not pay or is unsafe."""
        if not 0 < fresh.mean() < PAYING_SHARE:
            return None
        searched, stride = np.zeros_like(fresh), 1
        canvas = Region.from_mask(grid, block, searched).canvas(np.uint8)
        while fresh.any():
            region = Region.from_mask(grid, block, fresh)
            label(region, canvas)
            searched |= fresh
            # Longer strides each round, so that following a long structure takes few.
            fresh = dilated(touched_neighbours(canvas, region, searched), stride) & ~searched
            stride *= 2
        indices = region.cropped(canvas)
        found = self._values[np.unique(indices[indices > 0])]
        return indices if found.size and set(self.manifest.seen.always_present) <= set(found) else None


def _triple(values: np.ndarray) -> str:
    return "x".join(f"{value:.3g}" for value in values)
