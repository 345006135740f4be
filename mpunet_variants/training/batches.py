"""Draw batches of augmented slices. A batch depends only on its seed, so a run can resume exactly."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from nibabel.affines import from_matvec
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.properties import CachedCase, CaseProperties
from mpunet_variants.planes.elastic import draw_displacement
from mpunet_variants.planes.sampling import NO_DISPLACEMENT, sample_classes, sample_input
from mpunet_variants.planes.views import SYMMETRIES, plane_to_voxel, view_steps
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.kernels import exact_kernel
from mpunet_variants.synthesis.synthesiser import Synthesiser
from mpunet_variants.training.scanner_faults import degraded
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.pose import Pose
from mpunet_variants.volumes.volume import Image

SCALED_BY_STRENGTH = ("posed", "tilt_degrees", "spin_degrees", "zoom", "intensity", "elastic_probability")
KEPT_TO_THE_END = ("scanner", "wrong_priors")  # what they teach is soon forgotten
TRAINING_STREAM, VALIDATION_STREAM = 0, 1
LEADING_VIEW = 0.35  # of the crops; the rest are shared by all views
PRIORS_OFF_BY = 1.5  # blocks, as a standard deviation
REDRAWS_PER_SLOT = 10  # times the batch size; then any slice is accepted
_SQUARE = np.array(
    [block_diag(1, np.linalg.matrix_power([[0, -1], [1, 0]], turns) * [1, flip]) for turns, flip in SYMMETRIES]
)
# A batch: (n, rows, columns, channels) pixels, and (n, rows, columns, classes) soft labels.
Batch = tuple[np.ndarray, np.ndarray]


@lru_cache(4)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


@dataclass(frozen=True)
class _Affine:
    """One draw of the affine augmentation."""

    view: int
    turn_and_zoom: np.ndarray  # (3, 3), on (plane, row, column)
    mirrored: bool
    plain: bool  # on the lattice that prediction uses, where an aligned view blends no voxels
    decoy: bool  # mirrored, and labelled so that the network learns to be unsure of that side


class Batches:
    def __init__(
        self,
        cache: Cache,
        scans: Sequence[CaseProperties],
        priors: Mapping[str, CaseProperties],
        settings: Settings,
        strength: float = 1,
        synthesiser: Synthesiser | None = None,
        mirrored: Collection[str] = (),
        decoys: float = 0,
    ) -> None:
        """`strength` scales the augmentation. `TrainingData` explains the other arguments."""
        self._cache, self._scans, self._priors, self._settings = cache, scans, priors, settings
        self._synthesiser = synthesiser or Synthesiser()
        self._poses, self._decoys = [Pose(scan.source_key in mirrored) for scan in scans], decoys
        full, self.strength = settings.augmentation, strength
        weakened = {name: strength * getattr(full, name) for name in SCALED_BY_STRENGTH}
        weakened |= {} if strength else dict.fromkeys(KEPT_TO_THE_END, 0)
        self._augmentation = full.model_copy(update=weakened)
        self._steps: dict[tuple[int, int], np.ndarray] = {}
        # For each class that occurs, its scans and its place among their values: rare classes get an equal turn.
        self._holders = [
            holders
            for value in settings.data.classes
            if (holders := [(n, scan.values.index(value)) for n, scan in enumerate(scans) if value in scan.values])
        ]

    def draw(self, seed: Sequence[int], size: int, foreground: float) -> Batch:
        """Return `size` slices, of which the share `foreground` is forced to show some.

        `seed` starts with the stream, and ends with the batch's number in it.
        """
        rng = np.random.default_rng([self._settings.seed, *seed])
        match self._settings.training.placement:
            case "crops":
                slices = self._crops(rng, size, foreground)
            case "slices":
                slices = self._slices(rng, size, foreground)
            case "patches":
                slices = self._patches(rng, seed[0], seed[-1] * size, size)
        pixels, soft_labels = zip(*slices, strict=True)
        return np.stack(pixels), np.stack(soft_labels)

    def _crops(self, rng: np.random.Generator, size: int, foreground: float) -> list[Batch]:
        crop, slices = self._settings.crop, []
        # Classes take turns, so that even a small batch shows as many as it can.
        forced, first = int(foreground * size + rng.random()), int(rng.integers(2**30))
        for slot, affine in enumerate(self._affines(rng, size)):
            if self._holders and slot < forced:
                holders = self._holders[(first + slot) % len(self._holders)]
                number, value = holders[rng.integers(len(holders))]
                points = self._scan(number).points[value]
                # Also planes just beside a structure, where false positives are likeliest.
                voxel, jitter = points[rng.integers(len(points))], rng.uniform(-1, 1, 3) * (3, crop / 4, crop / 4)
            else:
                number = int(rng.integers(len(self._scans)))
                voxel, jitter = rng.integers(self._scans[number].shape), rng.uniform(-0.5, 0.5, 3)
            slices.append(self._cut(rng, number, affine, voxel, jitter))
        return slices

    def _slices(self, rng: np.random.Generator, size: int, foreground: float) -> list[Batch]:
        """The knee paper's rule: redraw until the batch can still have enough foreground, and every class."""
        planes, classes = self._settings.planes, self._settings.data.class_count - 1
        slices, seen, wanted = [], np.zeros(classes, bool), int(np.ceil(foreground * size))
        for left in range(size, 0, -1):
            number = int(rng.integers(len(self._scans)))
            centre = (np.array(self._scans[number].shape) - 1) / 2
            for affine in self._affines(rng, REDRAWS_PER_SLOT * size):
                offset = rng.uniform(-0.5, 0.5) * (planes.crop - 1) * planes.pixel_mm / planes.step_mm
                pixels, soft_labels = self._cut(rng, number, affine, centre, np.array([offset, 0, 0]))
                shown = soft_labels[..., 1:].sum(axis=(0, 1)) > 0
                lacks_classes = size > classes and np.sum(~(seen | shown)) >= left
                if np.ptp(pixels, axis=(0, 1)).any() and (shown.any() or wanted < left) and not lacks_classes:
                    break
            seen |= shown
            wanted -= int(shown.any())
            slices.append((pixels, soft_labels))
        return slices

    def _patches(self, rng: np.random.Generator, stream: int, first: int, size: int) -> list[Batch]:
        """The retina paper's rule: fixed patches, equally many from each picture, in a new order each epoch."""
        settings, training, slices = self._settings, self._settings.training, []
        count = training.validation_slices if stream == VALIDATION_STREAM else training.epoch_slices
        for drawn, affine in enumerate(self._affines(rng, size), first):
            patch = int(_shuffled(settings.seed, drawn // count, count)[drawn % count])
            number = patch % len(self._scans)
            grid = self._scans[number].grid
            steps = grid.world_to_voxel[:3, :3] @ view_steps(grid, settings.planes, 0)
            corner = np.where(steps.sum(axis=1) < 0, np.array(grid.shape) - 1, 0)  # the top left
            _, bottom, right = np.abs(np.linalg.solve(steps, np.array(grid.shape) - 1)).round().astype(int)
            top, lowest = training.patch_rows or (0, bottom)
            stops = np.maximum([min(lowest, bottom) + 2 - settings.crop, right + 2 - settings.crop], [top + 1, 1])
            start = np.random.default_rng([settings.seed, stream, patch, 0]).integers([top, 0], stops)
            slices.append(self._cut(rng, number, affine, corner, -np.append(0, start + (settings.crop - 1) / 2)))
        return slices

    def _scan(self, number: int) -> CachedCase:
        return self._cache.scan(self._scans[number])

    def _affines(self, rng: np.random.Generator, count: int) -> list[_Affine]:
        planes, augmentation = self._settings.planes, self._augmentation
        views = rng.integers(len(planes.views), size=count)
        degrees = rng.normal(0, 1, (count, 3)) * [augmentation.spin_degrees, *[augmentation.tilt_degrees] * 2]
        zoom = np.exp(rng.uniform(-augmentation.zoom, augmentation.zoom, (count, 3)))
        if planes.views_by_scan:  # the first view has the last word on thick slices
            views[rng.random(count) < LEADING_VIEW] = 0
        if planes.stored_slices or planes.pictures:
            # They carry the detail: show them at least half the time, and never blend them.
            views[rng.random(count) < 0.5] = 0
            degrees[views == 0, 1:], zoom[views == 0, 0] = 0, 1
        plain: np.ndarray = rng.random(count) >= augmentation.posed
        degrees[plain], zoom[plain] = 0, 1
        matrices = Rotation.from_rotvec(degrees, degrees=True).as_matrix() * zoom[:, None, :]
        if augmentation.quarter_turns:
            matrices = matrices @ _SQUARE[rng.integers(len(_SQUARE), size=count)]
        mirrored: np.ndarray = (rng.random(count) < 0.5 * augmentation.mirror) & ~plain
        decoy = rng.random(count) < self._decoys if self._decoys else np.zeros(count, bool)
        flags = zip(mirrored.tolist(), plain.tolist(), decoy.tolist(), strict=True)
        return [_Affine(view, matrix, *own) for view, matrix, own in zip(views.tolist(), matrices, flags, strict=True)]

    def _augmented_steps(self, number: int, scan: CachedCase, affine: _Affine) -> np.ndarray:
        if (number, affine.view) not in self._steps:
            self._steps[number, affine.view] = view_steps(
                scan.image.grid, self._settings.planes, affine.view, self._poses[number]
            )
        steps = self._steps[number, affine.view]
        lengths = np.sqrt((steps * steps).sum(axis=0))
        steps = steps / lengths @ affine.turn_and_zoom * lengths
        if affine.mirrored or affine.decoy:
            across = scan.image.grid.directions[:, [scan.image.grid.across]]
            steps = steps - 2 * across @ (across.T @ steps)
        return np.asarray(steps)

    def _cut(
        self, rng: np.random.Generator, number: int, affine: _Affine, voxel: np.ndarray, jitter: np.ndarray
    ) -> Batch:
        """Sample the slice that has `voxel` at `jitter` (planes, rows, columns) from its middle."""
        settings, augmentation, scan = self._settings, self._augmentation, self._scan(number)
        planes, crop, data = settings.planes, settings.crop, settings.data
        if settings.synthesis.share and rng.random() < settings.synthesis.share:
            return self._synthesised(rng, number, affine, voxel, jitter)
        at = jitter + np.array([0, (crop - 1) / 2, (crop - 1) / 2])
        if planes.pictures:
            at[0] = 0
        elif planes.stored_slices and affine.view == 0:
            at[0] = np.trunc(at[0] / 2)
        at = np.rint(at) if affine.plain else at
        matrix = plane_to_voxel(scan.image.grid, self._augmented_steps(number, scan, affine), voxel, at)
        displacement, weight = NO_DISPLACEMENT, 1.0
        if rng.random() < augmentation.elastic_probability:
            alpha, sigma = (
                rng.uniform(min(r), max(r)) for r in (augmentation.elastic_alpha, augmentation.elastic_sigma)
            )
            displacement, weight = draw_displacement((crop, crop), alpha, sigma, rng), augmentation.elastic_weight
        lookup, shape = scan.labels.lookup(data.classes, data.ignore_label), (crop, crop, data.class_count)
        soft_labels = sample_classes(scan.labels.indices, lookup, matrix, shape, displacement, linear=planes.linear)
        priors = self._priors_of(rng, number) if self._priors else None
        pixels = sample_input(scan.image, priors, planes, matrix, (1, crop, crop), displacement)[0]
        if augmentation.scanner and rng.random() < augmentation.scanner:
            self._degrade(rng, pixels[: settings.image_channels], scan.image, self._steps[number, affine.view])
        gain, offset = rng.standard_normal((2, settings.plane_channels), np.float32) * augmentation.intensity
        if affine.decoy:
            soft_labels = _unsure(soft_labels)
        soft_labels *= np.float32(weight)
        return _channels_last(pixels, settings.image_channels, np.exp(gain), offset), soft_labels

    def _priors_of(self, rng: np.random.Generator, number: int) -> Image:
        """The localiser knows its training scans by heart. A network that is never misled would trust it blindly."""
        priors, share = self._cache.scan(self._priors[self._scans[number].key]).image, self._augmentation.wrong_priors
        if not share or rng.random() >= share:
            return priors
        blocks = priors.grid.shape if rng.random() < 0.5 else rng.normal(0, PRIORS_OFF_BY, 3)  # out of sight, or nearby
        return replace(
            priors, grid=Grid(priors.grid.shape, priors.grid.voxel_to_world @ from_matvec(np.eye(3), blocks))
        )

    def _degrade(self, rng: np.random.Generator, pixels: np.ndarray, image: Image, steps: np.ndarray) -> None:
        planes = self._settings.planes
        step_pixels = float(np.linalg.norm(steps[:, 0])) / planes.pixel_mm
        for channel, scaling in enumerate(image.scaling):
            own = pixels[channel :: image.channels]
            own[:] = degraded(own, scaling, step_pixels, rng, is_ct=bool(planes.window))

    def _synthesised(
        self, rng: np.random.Generator, number: int, affine: _Affine, voxel: np.ndarray, jitter: np.ndarray
    ) -> Batch:
        scan, planes = self._scan(number), self._settings.planes
        steps, own = self._augmented_steps(number, scan, affine), self._steps[number, affine.view]
        axes = steps * (planes.pixel_mm / np.linalg.norm(own, axis=0))
        centre_mm = scan.labels.grid.to_world(voxel) - steps @ jitter
        if scan.points.size:  # so large a crop would show much air around an outlying structure
            inwards = np.linalg.solve(
                axes, scan.labels.grid.to_world(scan.points[:, :64].mean(axis=(0, 1))) - centre_mm
            )
            centre_mm += rng.uniform(0.1, 0.8) * axes[:, 1:] @ inwards[1:]
        labels = self._synthesiser.tissues.get(self._scans[number].source_key, scan.labels)
        pixels, soft_labels = self._synthesiser.crop(labels, centre_mm, axes, self._settings, rng)
        return np.moveaxis(pixels, 0, -1), soft_labels


def _unsure(soft_labels: np.ndarray) -> np.ndarray:
    """Spread the foreground evenly over all classes, the background among them."""
    share = soft_labels[..., 1:].sum(axis=-1, keepdims=True) / np.float32(soft_labels.shape[-1])
    return np.asarray(share + soft_labels * np.eye(soft_labels.shape[-1], dtype=np.float32)[0])


@exact_kernel
def _channels_last(pixels: np.ndarray, intensities: int, gains: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Move the channels to the end. The first so many are intensities, which get their gain and offset."""
    channels, rows, columns = pixels.shape
    source, out = pixels.reshape(channels, -1), np.empty((rows * columns, channels), np.float32)
    for c in range(channels):
        gain, offset = np.float32(1), np.float32(0)
        if c < intensities:
            gain, offset = gains[c % len(gains)], offsets[c % len(gains)]
        for n in range(rows * columns):
            out[n, c] = source[c, n] * gain + offset
    return out.reshape(rows, columns, channels)


def confusion_of(soft_labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """A batch's pixel counts, (reference class, predicted class)."""
    labelled, classes = soft_labels.sum(axis=-1) > 0.5, soft_labels.shape[-1]
    pairs = soft_labels.argmax(axis=-1) * classes + probabilities.argmax(axis=-1)
    return np.bincount(pairs[labelled], minlength=classes**2).reshape(classes, classes)
