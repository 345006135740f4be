"""Geometry that is plainly wrong, as seen in the headers of scans that are used together."""

from collections.abc import Iterable, Sequence

import numpy as np

from mpunet_variants.formats.source import Source, spacing_text
from mpunet_variants.support.console import listed, warn
from mpunet_variants.volumes.grid import Grid

SPACING_FACTOR = 99.9  # a hundred, but for rounding
# Clinical voxels of up to 2 mm, written in metres, fall below this; the voxels of micro-CT lie above it.
FINEST_MM = 0.002
MOST_NOTES = 5  # a cohort's headers often share one flaw
NARROWEST_MM, WIDEST_MM = 1, 5000  # even micro-CT has a wider field; a knee or a head, in metres, has not
COPY_HEADER = "With nibabel, save labels as nib.Nifti1Image(labels, image.affine, image.header)."


def header_problems(sources: Sequence[Source]) -> list[str]:
    """What is plainly wrong with the geometry of scans that are used together."""
    volumes = [source for source in sources if not source.is_picture_file]
    spacing = _unlike_spacings(volumes) or _wrong_units(volumes)
    return _mixed_orientation(sources) + _identity_affines(volumes) + spacing


def warn_of_notes(sources: Iterable[Source]) -> None:
    notes = list(dict.fromkeys(note for source in sources for note in (*source.notes, *_unit_notes(source))))
    for note in notes[:MOST_NOTES]:
        warn(note)
    if len(notes) > MOST_NOTES:
        warn(f"There are {len(notes) - MOST_NOTES} more such notes on the files' headers.")


def _unit_notes(source: Source) -> list[str]:
    width_mm = source.grid.extent_mm.max()
    if width_mm >= NARROWEST_MM or source.states_other_unit or source.is_picture_file:
        return []
    return [
        f"{source.path} is only {width_mm:.3g} mm wide. If its header has metres written as millimetres, every volume "
        "is a billion times too small: state the unit there (NIfTI's xyzt_units, NRRD's space units)."
    ]


def has_identity_affine(grid: Grid) -> bool:
    """What an array gets when it is saved without its header. ITK's identity has two axes flipped."""
    return bool(np.allclose(np.abs(grid.voxel_to_world), np.eye(4), atol=1e-6))


def _paths(sources: Sequence[Source]) -> str:
    return listed((source.path for source in sources), 50)


def _mixed_orientation(sources: Sequence[Source]) -> list[str]:
    unoriented = [source for source in sources if not source.oriented]
    if not 0 < len(unoriented) < len(sources):
        return []
    return [
        f"{_paths(unoriented)}: no orientation in the header (neither qform nor sform), while other files have one. "
        "Correct the headers, or state where the axes point, as in --orientation RAS "
        "(for a project or a data folder, --set orientation=RAS)."
    ]


def _identity_affines(sources: Sequence[Source]) -> list[str]:
    oriented = [source for source in sources if source.oriented]
    bare = [source for source in oriented if has_identity_affine(source.grid)]
    placed = [s for s in oriented if not np.allclose(np.abs(s.grid.voxel_to_world[:3, :3]), np.eye(3), atol=1e-3)]
    if not (bare and placed):
        return []
    return [
        f"{_paths(bare)}: an identity affine, as if saved without a header, while {placed[0].path} has "
        f"{placed[0].grid}. Copy each scan's own header. {COPY_HEADER} "
        "If the voxels really are 1 mm along these axes, give the file an origin other than 0."
    ]


def _unlike_spacings(sources: Sequence[Source]) -> list[str]:
    sources = [source for source in sources if not source.grid.is_picture]
    if not sources:
        return []
    spacings = np.log([np.sort(source.grid.spacing) for source in sources])
    usual = int(np.abs(spacings - np.median(spacings, axis=0)).sum(axis=1).argmin())
    apart = np.abs(spacings - spacings[usual]).max(axis=1) > np.log(SPACING_FACTOR)
    return [
        f"{source.path} has voxels of {spacing_text(source.grid.spacing)} mm, but {sources[usual].path} has "
        f"{spacing_text(sources[usual].grid.spacing)} mm: a hundred times apart or more. "
        "Correct the spacing or its unit in the header that is wrong."
        for source, is_apart in zip(sources, apart, strict=True)
        if is_apart
    ]


def _wrong_units(sources: Sequence[Source]) -> list[str]:
    problems = []
    if tiny := [s for s in sources if s.grid.spacing.min() < FINEST_MM and not s.states_other_unit]:
        spacing = tiny[0].grid.spacing
        problems.append(
            f"{_paths(tiny)}: voxels of {spacing_text(spacing)} mm, or of {spacing_text(1000 * spacing)} mm if metres "
            "were written as millimetres. State the unit in the header (NIfTI's xyzt_units, NRRD's space units): "
            "metres, or microns, with the spacing in microns, if the voxels really are so small."
        )
    if huge := [s for s in sources if s.grid.extent_mm.max() > WIDEST_MM and s.grid.spacing.max() > 1]:
        grid = huge[0].grid
        problems.append(
            f"{_paths(huge)}: voxels of {spacing_text(grid.spacing)} mm, so the scan is "
            f"{grid.extent_mm.max() / 1000:.3g} metres wide. Are they {spacing_text(grid.spacing / 1000)} mm? "
            "Correct the spacing or its unit in the header (NIfTI's xyzt_units, NRRD's space units)."
        )
    return problems
