"""Take a scan or a label map in any form that a program may hold it, and check it as a file is checked."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibabel.spatialimages import SpatialImage

from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats import labels as label_files
from mpunet_variants.formats import reading
from mpunet_variants.formats.headers import header_problems, warn_of_notes
from mpunet_variants.formats.nifti import nibabel_source
from mpunet_variants.formats.source import Source
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading
from mpunet_variants.volumes.volume import Image, LabelMap


def source_of(scan: Any, options: Reading) -> Source:
    """Of a path, a path for each channel, a nibabel or SimpleITK image, an `Image`, a `LabelMap` or a `Prediction`."""
    paths = scan if isinstance(scan, tuple | list) else [scan]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return reading.open_scan([*map(Path, paths)], options.orientation, series=options.series, echo=options.echo)
    source = reading.with_orientation(_in_memory(scan), options.orientation)
    source = replace(source, notes=tuple(f"{source.path} {note}" for note in source.notes))
    return reading.one_echo(source, options.echo) if options.echo else source


def _in_memory(scan: Any) -> Source:
    if isinstance(scan, SpatialImage):
        return nibabel_source(scan)
    if type(scan).__module__.startswith("SimpleITK"):
        from mpunet_variants.formats.itk import itk_source  # Deferred: SimpleITK is slow to load.

        return itk_source(scan)
    if isinstance(scan, Image):
        grid = scan.stored_grid or scan.grid
        return Source((), grid, scan.channels, True, lambda: grid.from_canonical(scan.voxels))
    if isinstance(scan, LabelMap):
        return Source((), scan.stored_grid or scan.grid, 1, True, lambda: scan.to_array()[..., None])
    if isinstance(getattr(scan, "labels", None), LabelMap):  # a prediction
        return replace(_in_memory(scan.labels), oriented=scan.source.oriented)
    raise MpvError(
        f"A {type(scan).__name__} does not say where its voxels lie. Give a path, a nibabel or SimpleITK image, "
        "or an array with its grid, as in Image.from_array(array, Grid(array.shape, affine))."
    )


def checked_source(scan: Any, **options: Any) -> Source:
    """Like `source_of`, with the checks on a single header. The `options` are those of `Reading`."""
    source = source_of(scan, validated(Reading, options, "The options"))
    raise_all(header_problems([source]))
    warn_of_notes([source])
    return source


def read_image(
    scan: Any, *, orientation: str | None = None, series: str | None = None, echo: int | None = None
) -> Image:
    """Read a file, a DICOM folder, or a nibabel or SimpleITK image, as (x, y, z, channels) voxels on a grid in mm.

    `orientation` gives the axis codes, such as RAS, where the header has none. `series` chooses among a folder's DICOM
    series, and `echo`, counted from 1, keeps one channel.

    >>> import nibabel as nib, numpy as np
    >>> read_image(nib.Nifti1Image(np.arange(24.0).reshape(2, 3, 4), np.diag([1, 1, 2.5, 1]))).grid.spacing.tolist()
    [1.0, 1.0, 2.5]
    """
    return reading.load_image(checked_source(scan, orientation=orientation, series=series, echo=echo))


def read_labels(labels: Any, *, orientation: str | None = None) -> LabelMap:
    """Read a label map from a file, or from a nibabel or SimpleITK image. `to_array()` gives its (x, y, z) values.

    >>> import nibabel as nib, numpy as np
    >>> read_labels(nib.Nifti1Image(np.full((2, 3, 4), 7, np.uint8), np.eye(4))).counts()
    {7: 24}
    """
    return label_files.load_labels(checked_source(labels, orientation=orientation))
