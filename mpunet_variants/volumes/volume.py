"""Voxels together with their grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import ceil

import numpy as np

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.settings.schema import MAX_CLASSES
from mpunet_variants.support.console import listed
from mpunet_variants.volumes.borders import inner_box, with_own_borders
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.pose import UPRIGHT, Pose

IGNORED = 255  # the class index of voxels that nobody labelled
# Quartiles of this many voxels are good to a few thousandths of the interquartile range.
SCALING_SAMPLE = 1_000_000
FINGERPRINT_SAMPLE = 20_000
# Labels saved through an integer type with a slope miss whole numbers by up to about 0.02.
WHOLE_NUMBER_TOLERANCE = 0.05
TEXTURE_SAMPLE = 5000
SLAB_VOXELS = 2**20  # labels are indexed this many at a time, to bound the memory
BLANK_SHARE = 0.25  # of the brightness inside a field of view


@dataclass(frozen=True, eq=False)
class Image:
    """A scan's intensities. Make one with `read_image` or `from_array`.

    `voxels` are (x, y, z, channels) on `grid`, whose axes lie nearest to RAS; finite, C-ordered, int16 or float32.

    >>> grid = Grid((4, 3, 2), np.diag([-2.0, 1, 1, 1]))  # the first axis runs to the left, in steps of 2 mm
    >>> Image.from_array(np.arange(24).reshape(4, 3, 2), grid).voxels[:, 0, 0, 0].tolist()
    [18, 12, 6, 0]
    """

    voxels: np.ndarray
    grid: Grid
    scaling: np.ndarray  # (channels, 3): the background, then the centre and spread of `(x - centre) / spread`
    non_finite: int = 0  # voxels that were NaN or infinite
    stored_grid: Grid | None = None  # `grid` in the axis order that the voxels came in
    fill: np.ndarray | None = None  # (x, y, z): where the background stands in for a scanner's fill
    pose: Pose = UPRIGHT  # in which planes are cut from it

    @classmethod
    def from_array(cls, voxels: np.ndarray, grid: Grid) -> "Image":
        """Take (x, y, z[, channels]) voxels in the axis order of `grid`. NaN and infinity become background."""
        _check_shape(voxels, grid)
        voxels = grid.to_canonical(voxels.reshape(*grid.shape, -1))
        fits_int16 = np.can_cast(voxels.dtype, np.int16) or (voxels.dtype.kind in "iu" and _within_int16(voxels))
        voxels = c_ordered(voxels, np.int16 if fits_int16 else np.float32)
        non_finite = 0 if fits_int16 else voxels.size - int(np.count_nonzero(np.isfinite(voxels)))
        if non_finite:
            finite = np.isfinite(voxels)
            # Zero is what the same mask leaves in an integer file, so both give one result.
            box = with_own_borders(np.nan_to_num(voxels), inner_box(voxels))  # padding has no say in it
            np.copyto(voxels, voxels[box].min(axis=(0, 1, 2), where=finite[box], initial=0), where=~finite)
        channels = voxels.reshape(-1, voxels.shape[-1]).T
        # A glance settles it for nearly every scan.
        if not np.any(channels[:, ::1009] != channels[:, :1]) and np.all(channels == channels[:, :1]):
            raise ScanError(f"is constant (every voxel is {voxels.flat[0]:g}), but an image was expected. Replace it.")
        return cls(voxels, grid.canonical, scaling_of(voxels), non_finite, grid)

    @property
    def channels(self) -> int:
        return int(self.voxels.shape[3])

    def fingerprint(self) -> list[float]:
        """For each channel, the histogram's shape and the roughness. A scanner's gain changes neither."""
        flat = self.voxels.reshape(-1, self.channels)
        where = np.sort(np.random.default_rng(0).integers(len(flat) - 1, size=FINGERPRINT_SAMPLE))
        here, beside = ((flat[index] - self.scaling[:, 1]) / self.scaling[:, 2] for index in (where, where + 1))
        # Means of the tails, since a percentile jumps as a bright structure's share passes it.
        parts = np.split(np.sort(np.arcsinh(here), axis=0), np.array([1, 5, 15, 19]) * FINGERPRINT_SAMPLE // 20)
        shape = np.delete([part.mean(axis=0) for part in parts], 2, axis=0)
        roughness = np.log(np.abs(here - beside).mean(axis=0) + 1e-3)
        return list(np.vstack([shape, roughness]).T.astype(float).round(4).flat)


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A scan's labels, in one byte a voxel: `values[indices]` are the label values on `grid`, nearest to RAS.

    >>> grid = Grid((3, 1, 1), np.diag([-1.0, 1, 1, 1]))
    >>> labels = LabelMap.from_array(np.array([0, 300, 7]).reshape(3, 1, 1), grid)
    >>> labels.values.tolist(), labels.to_array().ravel().tolist()
    ([0, 7, 300], [0, 300, 7])
    """

    indices: np.ndarray  # (x, y, z), C-ordered
    values: np.ndarray  # starts with 0, the background
    grid: Grid
    stored_grid: Grid | None = None  # `grid` in the axis order that the labels came in

    @classmethod
    def from_array(cls, voxels: np.ndarray, grid: Grid) -> "LabelMap":
        """Take (x, y, z) label values in the axis order of `grid`. NaN is background."""
        _check_shape(voxels, grid)
        voxels = grid.to_canonical(voxels.reshape(grid.shape))
        voxels = c_ordered(voxels, voxels.dtype.newbyteorder("=")).reshape(-1)
        slabs = [slice(start, start + SLAB_VOXELS) for start in range(0, len(voxels), SLAB_VOXELS)]
        values, is_rough = _label_values(voxels[slab] for slab in slabs)
        if len(values) > MAX_CLASSES or (is_rough and _is_like_an_image(voxels.reshape(grid.canonical.shape))):
            raise ScanError(
                f"has {len(values)} different values ({listed(values.tolist())}), like an image. Are images and "
                f"labels swapped? Labels are regions of whole numbers, with at most {MAX_CLASSES} classes."
            )
        indices = voxels if voxels.dtype == np.uint8 else np.zeros(len(voxels), np.uint8)  # `voxels` is a copy
        if indices is not voxels or values.max(initial=0) != len(values):  # bytes from 1 to n are their own indices
            for slab in slabs:
                labelled, found = _labelled(voxels[slab])
                indices[slab][labelled] = np.where(found != 0, np.searchsorted(values, found) + 1, 0)
        return cls(indices.reshape(grid.canonical.shape), np.append(0, values.astype(np.int64)), grid.canonical, grid)

    def on(self, grid: Grid) -> "LabelMap":
        """Cropped, or padded with background, to another grid on the same lattice."""
        return LabelMap(self.grid.moved(self.indices, grid), self.values, grid.canonical)

    def renumbered(self, table: Mapping[int, int]) -> "LabelMap":
        """With other values, some of which may merge. Those not in `table` become background."""
        wanted = [table.get(value, 0) for value in self.values.tolist()]
        values = np.unique([0, *wanted])
        values = np.append(0, values[values != 0])
        lookup = np.full(256, IGNORED, np.uint8)
        lookup[: len(wanted)] = [values.tolist().index(value) for value in wanted]
        return replace(self, indices=lookup[self.indices], values=values)

    def counts(self) -> dict[int, int]:
        """The voxels of each label."""
        counts = np.bincount(self.indices[self.indices > 0], minlength=len(self.values))
        return dict(zip(self.values[1:].tolist(), counts[1:].tolist(), strict=False))

    def lookup(self, classes: Iterable[int], ignore: int | None = None) -> np.ndarray:
        """The table from this map's indices to `classes` numbered from 1; other values are background."""
        index_of = {ignore: IGNORED} | {value: index for index, value in enumerate(classes, 1)}
        table = np.full(256, IGNORED, np.uint8)
        table[: len(self.values)] = [index_of.get(value, 0) for value in self.values.tolist()]
        return table

    def masked(self, inside: np.ndarray, image: Image) -> "LabelMap":
        """Give the index `IGNORED` to what lies outside a field of view.

        Blank background stays, or the network would never learn what to say there.
        """
        brightness = image.voxels.sum(axis=-1, dtype=np.float32)
        darkest = image.scaling[:, 0].sum()
        blank = brightness - darkest < BLANK_SHARE * (np.median(brightness[inside]) - darkest)
        known = inside | (blank & (self.indices == 0))
        return LabelMap(np.where(known, self.indices, np.uint8(IGNORED)), self.values, self.grid)

    def to_array(self, grid: Grid | None = None) -> np.ndarray:
        """The (x, y, z) label values in the narrowest type, in the axis order of `grid`, or that they came in."""
        grid = grid or self.stored_grid or self.grid
        if not grid.same_voxels(self.grid):
            raise MpvError(f"The labels lie on {self.grid}, not on {grid}. Give the grid of their own scan.")
        stored = c_ordered(grid.from_canonical(self.indices).T, np.uint8).T
        if np.array_equal(self.values, np.arange(len(self.values))):
            return stored
        dtype = np.result_type(*map(np.min_scalar_type, (self.values.min(), self.values.max())))
        return np.asarray(self.values.astype(dtype)[stored])


def _check_shape(voxels: np.ndarray, grid: Grid) -> None:
    if voxels.shape[:3] != grid.shape[: voxels.ndim] or voxels.size % grid.size:
        raise ScanError(
            f"has the shape {voxels.shape}, but its grid has {grid.shape}. Give the array in the grid's axis order; "
            "SimpleITK's arrays are reversed, so give its image itself."
        )


def _labelled(slab: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which voxels are not zero, and their values as whole numbers."""
    labelled = slab != 0
    return labelled, _rounded(slab[labelled]) if slab.dtype.kind == "f" else slab[labelled]


def _label_values(slabs: Iterable[np.ndarray]) -> tuple[np.ndarray, bool]:
    """The sorted values but 0, and whether they are many and mostly change from one labelled voxel to the next."""
    distinct, count, changes = [], 0, 0
    for slab in slabs:
        found = _labelled(slab)[1]
        changed = found[1:][found[1:] != found[:-1]]  # far fewer to sort
        distinct += [found[:1].copy(), np.unique(changed)]
        count += len(found)
        changes += len(changed)
    values = np.unique(np.concatenate(distinct))
    values = values[values != 0]
    return values, len(values) > 16 and count > 128 and changes > (count - 1) / 2


def _is_like_an_image(voxels: np.ndarray) -> bool:
    """Intensities fill a solid and change from voxel to voxel. A label, however thin, goes on in some direction."""
    drawn = np.random.default_rng(0).choice(np.flatnonzero(voxels), TEXTURE_SAMPLE)
    at = np.array(np.unravel_index(drawn, voxels.shape))
    steps = np.array([step for step in product(*((-1, 0, 1) if n > 1 else (0,) for n in voxels.shape)) if any(step)])
    padded = np.pad(voxels, 1)
    around = np.array([padded[tuple(at + 1 + step[:, None])] for step in steps])
    alike = around == voxels[tuple(at)]
    goes_on = (alike & alike[::-1]).any(axis=0)  # reversed, the steps are their opposites
    return bool(np.mean(around != 0) > 0.6 and goes_on.mean() < 0.6)


def _within_int16(voxels: np.ndarray) -> bool:
    return bool(voxels.min() >= -(2**15) and voxels.max() < 2**15)


def _rounded(labels: np.ndarray) -> np.ndarray:
    labels = np.nan_to_num(labels, nan=0, posinf=0.5, neginf=0.5)
    whole = np.rint(labels)
    if (wrong := labels[np.abs(labels - whole) > WHOLE_NUMBER_TOLERANCE]).size:
        seen = listed((f"{value:.4g}" for value in np.unique(wrong[:1000])), 5)
        raise ScanError(
            f"has values such as {seen}, but labels are whole numbers. Are images and labels swapped? "
            "If the labels were resampled, do that by nearest neighbour."
        )
    return np.asarray(whole)


def c_ordered(array: np.ndarray, dtype: type | np.dtype) -> np.ndarray:
    """Copy an (x, y, z, ...) array into C order, in slabs that stay in the cache when axes are reversed."""
    if array[:, 0].size < 4096:
        return np.array(array, dtype, order="C")
    result = np.empty(array.shape, dtype)
    for index in range(array.shape[1]):
        result[:, index] = array[:, index].copy(order="K")
    return result


def scaling_of(voxels: np.ndarray) -> np.ndarray:
    """The (channels, 3) `Image.scaling` of voxels whose last axis is their channels."""
    return np.array([robust_scaling(channel) for channel in voxels.reshape(-1, voxels.shape[-1]).T], np.float32)


def thinned(channel: np.ndarray) -> np.ndarray:
    """Enough of a flat channel's voxels to scale it by."""
    step = ceil(len(channel) / SCALING_SAMPLE)
    while np.gcd(step, len(channel)) > 1:  # a step that divides a side would see only some planes
        step += 1
    return channel[::step].astype(np.float32)


def robust_scaling(channel: np.ndarray) -> tuple[float, float, float]:
    """The 1st percentile, then the median and interquartile range of what lies above it."""
    values = np.sort(thinned(channel))
    background = float(values[(len(values) - 1) // 100])
    above = values[np.searchsorted(values, np.float32(background), side="right") :]
    low, median, high = np.percentile(above if above.size else values, [25, 50, 75]).tolist()
    # A saturated or nearly constant channel has no interquartile range.
    return background, median, (high - low) or (median - background) or float(channel.max()) - background or 1.0
