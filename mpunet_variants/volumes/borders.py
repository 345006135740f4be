"""Constant planes at the sides of (x, y, z, channels) voxels. Only those planes and the next one are looked at."""

from dataclasses import dataclass
from itertools import product

import numpy as np

Box = tuple[slice, ...]
SIDES = tuple(product(range(3), (-1, 1)))  # an axis, and the direction that leads out of the scan
BACKGROUND_SHARE = 0.6  # of the outermost plane that is not constant, as where it grazes a masked brain


def inner_box(voxels: np.ndarray) -> Box:
    """What is left once every constant plane is peeled off; everything, if that leaves no scan."""
    whole = box = tuple(slice(0, side) for side in voxels.shape[:3])
    before = None
    while box != before:  # a plane may only be constant once another side's border has gone
        before = box
        for axis, outward in SIDES:
            while voxels.shape[axis] > 1 and _is_constant(_face(voxels, box, axis, outward)):
                box = _moved(box, axis, outward, -1)
                if box[axis].stop - box[axis].start < 2:
                    return whole
    return box


@dataclass(frozen=True)
class _Border:
    axis: int
    outward: int
    value: tuple[float, ...]
    planes: int


def with_own_borders(voxels: np.ndarray, box: Box, *, dark_planes: bool = True) -> Box:
    """Widen the inner box by the borders that masking leaves, and by the `dark_planes` that scanners leave."""
    borders = [border for side in SIDES if (border := _innermost(voxels, box, *side))]
    darkest, widened = voxels[box].min(axis=(0, 1, 2)), box
    for border in borders:
        alike = [other for other in borders if other.value == border.value]
        faces = (_face(voxels, box, other.axis, other.outward) for other in alike)
        is_background = any((face == border.value).all(axis=-1).mean() > BACKGROUND_SHARE for face in faces)
        is_one_sided = len({other.axis for other in alike}) == len(alike)
        is_lone_plane = len(alike) == 1 and border.planes == 1
        is_dark = dark_planes and bool(np.all(border.value <= darkest))
        if is_background or (is_dark and (is_lone_plane or (is_one_sided and not any(border.value)))):
            widened = _moved(widened, border.axis, border.outward, border.planes)
    return widened


def _innermost(voxels: np.ndarray, box: Box, axis: int, outward: int) -> _Border | None:
    """The planes of one value that lie next to the box on this side."""
    room = box[axis].start if outward < 0 else voxels.shape[axis] - box[axis].stop
    if not room:
        return None
    values = [tuple(_face(voxels, _moved(box, axis, outward, n + 1), axis, outward)[0, 0]) for n in range(room)]
    planes = next((n for n, value in enumerate(values) if value != values[0]), room)
    return _Border(axis, outward, values[0], planes)


def _face(voxels: np.ndarray, box: Box, axis: int, outward: int) -> np.ndarray:
    return np.asarray(np.moveaxis(voxels[box], axis, 0)[0 if outward < 0 else -1])


def _moved(box: Box, axis: int, outward: int, planes: int) -> Box:
    start, stop = box[axis].start, box[axis].stop
    moved = slice(start - planes, stop) if outward < 0 else slice(start, stop + planes)
    return (*box[:axis], moved, *box[axis + 1 :])


def _is_constant(plane: np.ndarray) -> bool:
    return bool(((plane == plane[0, 0]) | (np.isnan(plane) & np.isnan(plane[0, 0]))).all())
