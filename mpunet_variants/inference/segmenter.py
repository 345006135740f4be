"""Segment an image in memory."""

from collections.abc import Callable
from functools import partial, reduce
from operator import iadd
from pathlib import Path

import numpy as np

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.inference.agreement import ViewAgreement
from mpunet_variants.inference.fusion import Fusion
from mpunet_variants.inference.localiser import (
    PAYING_SHARE,
    coarse_image,
    dilated,
    localiser_priors,
    touched_neighbours,
)
from mpunet_variants.inference.model_file import LOCALISER, NETWORK, ModelFile, damage_reported, model_paths
from mpunet_variants.inference.postprocessing import Postprocessing
from mpunet_variants.inference.prediction import Prediction
from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.planes.region import Region, block_shape
from mpunet_variants.planes.views import check_extent
from mpunet_variants.support.files import PathLike
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.preprocessing import prepared
from mpunet_variants.volumes.volume import Image, LabelMap


class Member:
    """One model file's networks."""

    def __init__(self, path: Path) -> None:
        self.file = ModelFile.open(path)
        self.file.verify()
        self.manifest = manifest = self.file.manifest
        with damage_reported(self.file.path):
            self.runtime = Runtime(self.file.read(NETWORK), manifest.settings)
            self._scout = Runtime(self.file.read(LOCALISER), manifest.scout.settings) if manifest.scout else None

    def fusion(self, views: int | None) -> Fusion:
        count = len(self.manifest.fusions)
        if views is not None and not 1 <= views <= count:
            raise MpvError(f"{self.file.path} has {count} views, so --views must be from 1 to {count}, not {views}.")
        return self.manifest.fusions[(views or count) - 1]

    def inputs(self, image: Image) -> tuple[Image, Image | None]:
        """The image as this model was trained on it, and any priors. Each fold has its own plan."""
        block_mm, image = self.manifest.settings.search.block_mm, prepared(image, self.manifest.settings.planes)
        return image, localiser_priors(self._scout, coarse_image(image, block_mm)) if self._scout and block_mm else None

    def region(self, grid: Grid, priors: Image | None) -> tuple[tuple[int, ...], np.ndarray] | None:
        """The shape of a block and the blocks to search; None if this model must look everywhere."""
        scout, block_mm = self.manifest.scout, self.manifest.settings.search.block_mm
        if not (priors and block_mm and scout and scout.margins):
            return None
        return block_shape(grid, block_mm), scout.margins.mask(priors)

    def probabilities(
        self, image: Image, priors: Image | None, region: Region, views: int | None, agreement: ViewAgreement
    ) -> np.ndarray:
        fusion = self.fusion(views)
        seen = (agreement.add(self.runtime.view_probabilities(image, priors, region, v)) for v in fusion.used_views)
        return fusion.probabilities(fusion.scores(seen))


class Segmenter:
    """A model, ready to predict. The folds of a cross-validation are one model: their probabilities are averaged."""

    def __init__(self, model: PathLike) -> None:
        self.members = [Member(path) for path in model_paths(model)]
        self.manifest, self.runtime = self.members[0].manifest, self.members[0].runtime
        self.settings = self.manifest.settings
        self._values = np.array([0, *self.settings.data.classes])
        if len({(*m.manifest.settings.data.classes, -m.manifest.settings.data.channels) for m in self.members}) > 1:
            raise MpvError(f"The models in {model} differ in their classes or channels. Run `mpv cv` again.")
        self._postprocessing = Postprocessing.of_ensemble([member.manifest.postprocessing for member in self.members])

    def check(self, grid: Grid, channels: int) -> list[str]:
        """Refuse a scan that the model cannot take, and return the ways in which it is unlike the training scans."""
        planes, seen, grid = self.settings.planes, self.manifest.seen, grid.canonical
        if channels != self.settings.data.channels:
            raise ScanError(
                f"has {channels} channels, echoes or time points, but the model expects "
                f"{self.settings.data.channels}. Give the channels that it was trained on, or pick one with --echo."
            )
        if grid.is_picture != planes.pictures:
            kinds = ("a 2D picture", "volumes") if grid.is_picture else ("a volume", "2D pictures")
            raise ScanError("is {}, but the model was trained on {}. Use a model of its kind.".format(*kinds))
        check_extent(grid, planes)
        if not planes.pictures:
            seen.check_spacing(grid)
        return [
            f"has a {name} of {_triple(found)} mm, far from the training scans' ({_triple(low)} to {_triple(high)})."
            for name, found, low, high in seen.unlike_grid(grid)
        ]

    def segment(self, image: Image, *, views: int | None = None, dense: bool = False) -> LabelMap:
        """Label every voxel, using the first `views`. `dense` skips the search and runs the network everywhere."""
        return self.predict(image, views=views, dense=dense).labels

    def predict(
        self,
        image: Image,
        *,
        views: int | None = None,
        dense: bool = False,
        probabilities: bool = False,
        uncertainty: bool = False,
    ) -> Prediction:
        """Like `segment`, with the views' agreement and any maps that are asked for."""
        again = partial(self.predict, image, views=views, dense=dense, probabilities=True, uncertainty=True)
        grid, inner = image.grid, self.manifest.seen.as_trained(image)
        image = inner
        notes = self.check(image.grid, image.channels)
        hinted = [(member, member.inputs(image)) for member in self.members]
        several = any(len(member.fusion(views).used_views) > 1 for member in self.members)

        def label(region: Region, prediction: Prediction | None) -> Prediction:
            prediction = prediction or Prediction(
                region, self._values, several, grid, inner.fill, again, probabilities, uncertainty
            )
            for piece in region.pieces(self.runtime.most_rows):
                agreement = ViewAgreement(piece.rows, len(self._values))
                total = reduce(iadd, (m.probabilities(*inputs, piece, views, agreement) for m, inputs in hinted))
                total /= len(hinted)
                prediction.add(piece, total, agreement)
            return prediction

        regions = [] if dense else [found for m, (_, priors) in hinted if (found := m.region(image.grid, priors))]
        prediction = None
        if len(regions) == len(hinted):
            block = regions[0][0]
            fresh = np.any([mask for shape, mask in regions if shape == block], axis=0)
            prediction = self._near_foreground(image.grid, block, np.asarray(fresh), label)
        prediction = prediction or label(Region.whole(image.grid), None).finish()
        if self._postprocessing:
            prediction.remove_islands(self._postprocessing)
        names = self.settings.data.classes
        volumes = dict(zip(names, (prediction.counts[1:] * grid.voxel_mm3).tolist(), strict=True))
        prediction.flags, prediction.notes = self.manifest.seen.flags(image, volumes, names), notes
        return prediction

    def _near_foreground(
        self,
        grid: Grid,
        block: tuple[int, ...],
        fresh: np.ndarray,
        label: Callable[[Region, Prediction | None], Prediction],
    ) -> Prediction | None:
        """Predict the `fresh` blocks and those they lead to; None where that would not pay or is unsafe."""
        if not 0 < fresh.mean() < PAYING_SHARE:
            return None
        searched, stride, prediction = np.zeros_like(fresh), 1, None
        while prediction is None or fresh.any():
            region = Region.from_mask(grid, block, fresh)
            prediction = label(region, prediction)
            searched |= fresh
            # Longer strides each round, so that following a long structure takes few.
            fresh = dilated(touched_neighbours(prediction.canvas, region, searched), stride) & ~searched
            stride *= 2
        found = self._values[prediction.finish().counts > 0]
        return prediction if found.size and set(self.manifest.seen.always_present) <= set(found) else None


def _triple(values: np.ndarray) -> str:
    return "x".join(f"{value:.3g}" for value in values)
