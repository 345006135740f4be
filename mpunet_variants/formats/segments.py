"""Labels that come as named segments, which may overlap: Slicer's, DICOM SEG's, and one mask for each structure."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from mpunet_variants.errors import ScanError
from mpunet_variants.formats.source import Source
from mpunet_variants.support.console import listed
from mpunet_variants.volumes.grid import Grid

Masks = Callable[[], Iterator[tuple[int, np.ndarray]]]  # each segment's value, and its mask in the stored axis order


def segments_source(
    files: tuple[Path, ...], grid: Grid, names: dict[int, str], masks: Masks, notes: tuple[str, ...] = ()
) -> Source:
    """Its `load` refuses overlaps; its `load_layers` keeps them apart."""

    def layers() -> tuple[list[np.ndarray], list[str]]:
        dtype = np.min_scalar_type(max(names, default=0))
        found, overlaps = [np.zeros(grid.shape, dtype, order="F")], []
        for value, mask in masks():
            for layer in found:
                others = set(np.unique(layer[mask]).tolist()) - {0, value}
                overlaps += [f"{names[other]} and {names[value]}" for other in sorted(others)]
                if not others:
                    break
            else:
                found.append(layer := np.zeros_like(found[0]))
            layer[mask] = value
        return found, overlaps

    def load() -> np.ndarray:
        [merged, *_], overlaps = layers()
        if overlaps:
            raise ScanError(f"has segments that overlap: {listed(overlaps)}. Give each voxel to one structure.")
        return merged[..., None]

    return Source(files, grid, 1, True, load, notes=notes, label_names=names, load_layers=lambda: layers()[0])
