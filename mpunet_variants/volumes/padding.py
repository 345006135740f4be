"""Find what was added around a scan: constant borders, and fill in the corners of what they enclose."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy import ndimage

from mpunet_variants.volumes.borders import Box, inner_box, with_own_borders
from mpunet_variants.volumes.volume import Image, scaling_of

FILLED_CORNERS = 4  # of the eight
LEAST_FILL = 0.01  # of the voxels
FILL_STEP = 0.1  # of the spread: fill ends in an edge, while a flat part of the scan fades into the rest
BLUR_VOXELS = 2
BLUR_MARGIN = 0.1  # of the spread
COLUMN_SHARE = 0.9  # of a circle's fill, which runs through every slice
FLOOR_GAP = 0.5  # of the spread: a darkest value this near to the other voxels is the scan's own


def unpadded(image: Image) -> Image:
    """The image without borders and fill, scaled by what remains. A picture keeps the ground around its subject."""
    if image.grid.is_picture:
        return without_borders(image, keep_own=True, dark_planes=False)
    return without_fill(without_borders(image, keep_own=False), keep_own=False)


def without_borders(image: Image, *, keep_own: bool, dark_planes: bool = True) -> Image:
    """`keep_own` spares those that the scan may have come with; see `with_own_borders`."""
    box: Box = inner_box(image.voxels)
    if keep_own and image.voxels[box].shape != image.voxels.shape:
        box = with_own_borders(image.voxels, box, dark_planes=dark_planes)
    if image.voxels[box].shape == image.voxels.shape:
        return image
    voxels = np.ascontiguousarray(image.voxels[box])
    return Image(voxels, image.grid.cropped(box), scaling_of(voxels), image.non_finite)


def without_fill(image: Image, *, keep_own: bool) -> Image:
    fill = _fill(image.voxels, keep_own=keep_own)
    if fill is None:
        return image
    voxels = image.voxels.copy()
    if max(fill.all(axis).mean() for axis in range(3)) > COLUMN_SHARE * fill.mean():
        # A circle hides part of the field that other scans are scaled by. Its rim is the best guess at that part.
        voxels[fill] = np.resize(voxels[_rim(fill)], (np.count_nonzero(fill), image.channels))
        scaling = scaling_of(voxels)
    else:
        scaling = scaling_of(voxels[~fill])
    voxels[fill] = scaling[:, 0]
    return replace(image, voxels=voxels, scaling=scaling, fill=fill)


def _fill(voxels: np.ndarray, *, keep_own: bool) -> np.ndarray | None:
    corners = np.array([voxels[corner] for corner in product((0, -1), repeat=3)])
    values, counts = np.unique(corners, axis=0, return_counts=True)
    if counts.max() < FILLED_CORNERS:
        return None
    value, sample = values[counts.argmax()], voxels[::3, ::3, ::3].reshape(-1, voxels.shape[3])
    rest = sample[(sample != value).any(axis=-1)]
    if not 0 < len(rest) < (1 - LEAST_FILL) * len(sample):
        return None
    darkest, _, spread = scaling_of(rest).T
    if np.mean((rest == darkest).all(axis=-1)) > 0.25:  # a drawing, whose darkest part would merge with the fill
        return None
    is_floor = np.all((value <= darkest) & ((value == 0) | (darkest - value < FLOOR_GAP * spread)))
    if is_floor and keep_own:
        return None
    same = (voxels == value).all(axis=-1)
    if is_floor:  # clipped air, or a masked background, may hold structures. Columns of nothing else cannot.
        columns = max((same.all(axis, keepdims=True) for axis in range(3)), key=np.mean)
        fill = np.broadcast_to(_from_corners(columns), same.shape)
    else:
        fill = _from_corners(same)
    if fill.mean() < LEAST_FILL:
        return None
    if is_floor:
        return fill
    step = np.median(np.abs(voxels[_rim(fill)] - value.astype(np.float32)), axis=0)
    return _with_blurred_edge(voxels, fill, value, spread) if (step > FILL_STEP * spread).any() else None


def _with_blurred_edge(voxels: np.ndarray, fill: np.ndarray, value: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Resampling mixes the fill into its rim, and leaves values there that the scan has nowhere else."""
    near = np.pad(fill, 1, constant_values=True)  # a circle's rim also runs along the sides that it touches
    for _ in range(BLUR_VOXELS):
        near |= _rim(near)
    deep = voxels[~near[1:-1, 1:-1, 1:-1]]
    if not deep.size:
        return fill
    low, high = deep.min(axis=0) - BLUR_MARGIN * spread, deep.max(axis=0) + BLUR_MARGIN * spread
    mixed = ((voxels < low) & (value < low)) | ((voxels > high) & (value > high))
    return _from_corners(fill | mixed.any(axis=-1))


def _from_corners(mask: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(mask)
    reached = np.zeros(count + 1, bool)
    reached[[pieces[corner] for corner in product((0, -1), repeat=3)]] = True
    reached[0] = False
    return np.asarray(reached[pieces])


def _rim(fill: np.ndarray) -> np.ndarray:
    """The voxels next to the fill."""
    near = np.zeros(fill.shape, bool)
    for axis in range(3):
        source, target = np.moveaxis(fill, axis, 0), np.moveaxis(near, axis, 0)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return near & ~fill
