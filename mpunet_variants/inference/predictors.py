"""One view's probabilities: cut its planes, run the network, and map the result back to the voxels."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain, product
from operator import iadd
from weakref import WeakKeyDictionary

import numpy as np

from mpunet_variants.inference.runtime import Runtime
from mpunet_variants.planes.mapping import map_back
from mpunet_variants.planes.region import Region, block_shape, dilated
from mpunet_variants.planes.sampling import sample_input
from mpunet_variants.planes.stacks import Box, Stack
from mpunet_variants.planes.views import SYMMETRIES, view_steps
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.kernels import kernel
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.volume import Image

PATCHES_AT_ONCE = 32
ROWS_BYTES = 64 * 2**20  # one view's probabilities for one piece of a region
Network = Callable[[np.ndarray], np.ndarray]
Answer = tuple[Box, np.ndarray]
FAINT = 0.05  # a first view's probability of any foreground, from which the other views are heard
BLOCK_PIXELS, MARGIN_BLOCKS = 4, 2


class Predictor:
    """A trained network with the settings that say how to cut planes for it. This one is for volumes."""

    def __init__(self, graph: bytes, settings: Settings, quantised: bytes | None = None) -> None:
        self.settings, self.classes = settings, settings.data.class_count
        self.runtime = Runtime(graph, self.classes, settings.network.multiple, quantised=quantised)
        self.most_rows = ROWS_BYTES // (4 * self.classes)
        self._radius = self.runtime.receptive_radius or 6 * settings.network.multiple

    def view_probabilities(self, image: Image, priors: Image | None, region: Region, view: int) -> np.ndarray:
        """Return the region's (rows, classes) probabilities as one view sees them."""
        planes = self.settings.planes
        spins = 0, *(planes.spins if planes.stored_slices and view == 0 else ())
        rows: np.ndarray = reduce(iadd, (self.spun(image, priors, region, view, spin) for spin in spins))
        return rows / np.float32(len(spins)) if len(spins) > 1 else rows

    def spun(self, image: Image, priors: Image | None, region: Region, view: int, degrees: float) -> np.ndarray:
        """The same from one pass, with the planes turned about their normal."""
        return self._mapped(image, priors, region, view, self._run, self.classes, degrees)

    def start_region(self, image: Image) -> Region | None:
        """Where all views should look, if the network can tell by itself."""
        return None

    def search(self, image: Image, priors: Image | None, region: Region) -> Iterator[tuple[Region, np.ndarray]]:
        """The first view's probability of any foreground, piece by piece."""
        for piece in region.pieces(ROWS_BYTES // 4):
            yield piece, self._mapped(image, priors, piece, 0, lambda pixels: 1 - self._run(pixels)[..., :1], 1)

    def _mapped(
        self, image: Image, priors: Image | None, region: Region, view: int, run: Network, outputs: int, spin: float = 0
    ) -> np.ndarray:
        steps = view_steps(image.grid, self.settings.planes, view, image.pose)
        cosine, sine = np.cos(np.radians(spin)), np.sin(np.radians(spin))
        stack = Stack(region, steps @ [[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]] if spin else steps)
        rows = np.zeros((region.rows, outputs), np.float32)
        for box, probabilities in self._answers(image, priors, stack, run):
            map_back(stack, box, probabilities, rows, linear=self.settings.planes.linear)
        return rows

    def _answers(self, image: Image, priors: Image | None, stack: Stack, run: Network) -> Iterator[Answer]:
        """In order, so that sums repeat."""

        def predict(box: Box) -> Answer:
            count, rows, columns = (box.stop - box.start).tolist()
            to_voxel = stack.box_to_voxel(box)
            return box, run(sample_input(image, priors, self.settings.planes, to_voxel, (count, rows, columns)))

        return threaded(predict, self._boxes(stack), cores())

    def _boxes(self, stack: Stack) -> Iterator[Box]:
        crop = self.settings.crop
        # A network that learnt from whole slices must see whole slices.
        least = crop if self.settings.training.placement == "slices" else crop // 2
        return stack.boxes(self.settings.network.multiple, max(4, crop // 8), least, self._radius)

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        return self.runtime.run(pixels)


class SlicePredictor(Predictor):
    """Runs each view once over whole slices, and keeps its answers in bytes for as long as the image lives.

    A network that was trained with mirroring also sees the mirror image, so left and right are treated alike.
    """

    def __init__(self, graph: bytes, settings: Settings, quantised: bytes | None = None) -> None:
        super().__init__(graph, settings, quantised)
        self.most_rows //= 8  # a piece costs no run of the network, so small ones only save memory
        self._mirrorings = (False, True) if settings.augmentation.mirror else (False,)
        self._kept: WeakKeyDictionary[Image, dict[tuple[int, bool], list[Answer]]] = WeakKeyDictionary()

    def view_probabilities(self, image: Image, priors: Image | None, region: Region, view: int) -> np.ndarray:
        rows = np.zeros((region.rows, self.classes), np.float32)
        for stack, box, levels in self._slices(image, region, view):
            map_back(stack, box, levels, rows, linear=self.settings.planes.linear)
        _as_probabilities(rows, np.float32(255 * len(self._mirrorings)))
        return rows

    def start_region(self, image: Image) -> Region:
        grid = image.grid
        block = block_shape(grid, BLOCK_PIXELS * self.settings.planes.pixel_mm)
        found = np.zeros(grid.coarsened(block).shape, bool)
        for stack, box, levels in self._slices(image, Region.whole(grid), 0):
            to_voxel = stack.box_to_voxel(box)
            pixels = np.argwhere(levels[:, ::2, ::2, 0] < 255 * (1 - FAINT)) * [1, 2, 2]
            blocks = (np.rint(pixels @ to_voxel[:, :3].T + to_voxel[:, 3]) // block).astype(int)
            found[tuple(blocks.clip(0, np.array(found.shape) - 1).T)] = True
        return Region.from_mask(grid, block, dilated(found, MARGIN_BLOCKS))

    def search(self, image: Image, priors: Image | None, region: Region) -> Iterator[tuple[Region, np.ndarray]]:
        """The first view has been everywhere already."""
        return iter(())

    def _slices(self, image: Image, region: Region, view: int) -> Iterator[tuple[Stack, Box, np.ndarray]]:
        kept = self._kept.setdefault(image, {})
        steps = view_steps(image.grid, self.settings.planes, view, image.pose)
        for mirrored in self._mirrorings:
            stack = Stack(region, steps, mirrored=mirrored)
            if (view, mirrored) not in kept:
                answers = self._answers(image, None, stack, lambda pixels: _in_bytes(self._run(pixels)))
                kept[view, mirrored] = [part for answer in answers if (part := _foreground_of(*answer))]
            yield from ((stack, *answer) for answer in kept[view, mirrored])

    def _boxes(self, stack: Stack) -> Iterator[Box]:
        return stack.slices(self.settings.network.multiple, self._radius)


def _foreground_of(box: Box, levels: np.ndarray) -> Answer | None:
    """The part of an answer that is not sure background."""
    shown = levels[..., 0] < 255
    if not shown.any():
        return None
    ends = np.array([np.flatnonzero(shown.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))]).T
    start, stop = np.maximum(box.start + ends[0], box.own_start), np.minimum(box.start + ends[1] + 1, box.own_stop)
    part = levels[tuple(map(slice, start - box.start, stop - box.start))]
    return (Box(start, stop, start, stop), part.copy()) if part.size else None


@kernel
def _as_probabilities(rows: np.ndarray, whole: np.float32) -> None:
    """The background, which was left out where it is sure, gets what the other classes leave."""
    for n in range(len(rows)):
        rest = np.float32(1)
        for c in range(1, rows.shape[1]):
            rows[n, c] /= whole
            rest -= rows[n, c]
        rows[n, 0] = max(rest, np.float32(0))


@kernel
def _in_bytes(probabilities: np.ndarray) -> np.ndarray:
    """Rounded so that each pixel's still sum to 255."""
    rows = probabilities.reshape(-1, probabilities.shape[-1])
    levels = np.empty(rows.shape, np.uint8)
    for n in range(len(rows)):
        total, given = np.float32(0.5), 0
        for c in range(rows.shape[1]):
            total += np.float32(255) * rows[n, c]
            levels[n, c], given = int(total) - given, int(total)
    return levels.reshape(probabilities.shape)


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
    planes = settings.planes
    kind = PicturePredictor if planes.pictures else SlicePredictor if planes.whole_slices else Predictor
    return kind(graph, settings, quantised)
