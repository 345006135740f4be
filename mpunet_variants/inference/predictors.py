"""One view's probabilities: cut its planes, run the network, and map the result back to the voxels."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain, product
from operator import iadd

import numpy as np

from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.planes.mapping import map_back
from mpunet_variants.planes.region import Region
from mpunet_variants.planes.sampling import sample_input
from mpunet_variants.planes.stacks import Box, Stack
from mpunet_variants.planes.views import SYMMETRIES, view_steps
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.volume import Image

PATCHES_AT_ONCE = 32
ROWS_BYTES = 64 * 2**20  # one view's probabilities for one piece of a region
Network = Callable[[np.ndarray], np.ndarray]


class Predictor:
    """A trained network with the settings that say how to cut planes for it. This one is for volumes."""

    def __init__(self, graph: bytes, settings: Settings, quantised: bytes | None = None) -> None:
        self.settings, self.classes = settings, settings.data.class_count
        self.runtime = Runtime(graph, self.classes, settings.network.multiple, quantised=quantised)
        self.most_rows = ROWS_BYTES // (4 * self.classes)
        self._radius = self.runtime.receptive_radius or 6 * settings.network.multiple

    def view_probabilities(self, image: Image, priors: Image | None, region: Region, view: int) -> np.ndarray:
        """Return the region's (rows, classes) probabilities as one view sees them."""
        return self._mapped(image, priors, region, view, self._run, self.classes)

    def search(self, image: Image, priors: Image | None, region: Region) -> Iterator[tuple[Region, np.ndarray]]:
        """The first view's probability of any foreground, piece by piece."""
        for piece in region.pieces(ROWS_BYTES // 4):
            yield piece, self._mapped(image, priors, piece, 0, lambda pixels: 1 - self._run(pixels)[..., :1], 1)

    def _mapped(
        self, image: Image, priors: Image | None, region: Region, view: int, run: Network, outputs: int
    ) -> np.ndarray:
        planes = self.settings.planes
        stack = Stack(region, view_steps(image.grid, planes, view))

        def predict(box: Box) -> tuple[Box, np.ndarray]:
            count, rows, columns = (box.stop - box.start).tolist()
            return box, run(sample_input(image, priors, planes, stack.box_to_voxel(box), (count, rows, columns)))

        rows = np.zeros((region.rows, outputs), np.float32)
        for box, probabilities in threaded(predict, self._boxes(stack), cores()):  # in order, so that sums repeat
            map_back(stack, box, probabilities, rows, linear=planes.linear)
        return rows

    def _boxes(self, stack: Stack) -> Iterator[Box]:
        crop = self.settings.crop
        # A network that learnt from whole slices must see whole slices.
        least = crop if self.settings.training.placement == "slices" else crop // 2
        return stack.boxes(self.settings.network.multiple, max(4, crop // 8), least, self._radius)

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        return self.runtime.run(pixels)


class PicturePredictor(Predictor):
    """Tiles without seams, or the retina paper's patches; with test-time augmentation."""

    def _boxes(self, stack: Stack) -> Iterator[Box]:
        planes = self.settings.planes
        return stack.tiles(self.settings.network.multiple, None if planes.patch_stride else self._radius, planes.passes)

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        stride = self.settings.planes.patch_stride
        return self._run_in_patches(pixels, stride) if stride else self._run_augmented(pixels)

    def _run_augmented(self, pixels: np.ndarray) -> np.ndarray:
        """Average over the first `passes` of a square's symmetries."""

        def turned(symmetry: tuple[int, int]) -> np.ndarray:
            turns, flip = symmetry
            answer = self.runtime.run(np.ascontiguousarray(np.rot90(pixels[..., ::flip], turns, (2, 3))))
            return np.rot90(answer, -turns, (1, 2))[:, :, ::flip]

        passes = self.settings.planes.passes
        return np.asarray(reduce(iadd, threaded(turned, SYMMETRIES[:passes], min(2, cores()))) / np.float32(passes))

    def _run_in_patches(self, pixels: np.ndarray, stride: int) -> np.ndarray:
        """Pad the picture with zeros, and average overlapping patches."""
        crop, sides = self.settings.crop, pixels.shape[2:]
        padding = [(0, max(crop - side, (crop - side) % stride)) for side in sides]
        padded = np.pad(pixels[0], [(0, 0), *padding])
        starts = product(*(range(0, side - crop + 1, stride) for side in padded.shape[1:]))
        windows = [np.s_[row : row + crop, column : column + crop] for row, column in starts]
        groups = [windows[start : start + PATCHES_AT_ONCE] for start in range(0, len(windows), PATCHES_AT_ONCE)]
        batches = (np.stack([padded[:, *window] for window in group]) for group in groups)
        answers = chain.from_iterable(threaded(self._run_augmented, batches, cores()))
        total = np.zeros((*padded.shape[1:], self.classes), np.float32)
        for window, answer in zip(windows, answers, strict=True):
            total[window] += answer
        total = total[None, : sides[0], : sides[1]]
        return np.ascontiguousarray(total / total.sum(axis=-1, keepdims=True))


def predictor_for(graph: bytes, settings: Settings, quantised: bytes | None = None) -> Predictor:
    return (PicturePredictor if settings.planes.pictures else Predictor)(graph, settings, quantised)
