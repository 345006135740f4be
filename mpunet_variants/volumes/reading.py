"""Open scans of any format, with errors that name the file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import listed
from mpunet_variants.volumes.headers import COPY_HEADER, has_identity_affine
from mpunet_variants.volumes.headers import header_problems as header_problems
from mpunet_variants.volumes.label_names import plain, renumbering, structure_names
from mpunet_variants.volumes.nibabel_formats import open_nibabel
from mpunet_variants.volumes.pictures import open_picture
from mpunet_variants.volumes.source import NIBABEL_SUFFIXES, Source, grid_from_spacing
from mpunet_variants.volumes.source import PICTURE_SUFFIXES as PICTURE_SUFFIXES
from mpunet_variants.volumes.source import SUFFIXES as SUFFIXES
from mpunet_variants.volumes.volume import Image, LabelMap


def split_name(name: str) -> tuple[str, str]:
    """Return a file's case name and its lower-case format suffix, which is empty for other files.

    >>> split_name("a.1.NII.GZ"), split_name("notes.txt")
    (('a.1', '.nii.gz'), ('notes.txt', ''))
    """
    suffix = next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)], suffix


def is_picture_file(path: Path) -> bool:
    return split_name(path.name)[1] in PICTURE_SUFFIXES and not path.is_dir()


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one error that starts with its path."""
    try:
        yield
    except MpvError as error:
        raise MpvError(f"{path} {error}") from error
    except EOFError as error:
        raise MpvError(f"{path} is truncated. Copy or export it again.") from error
    except MemoryError as error:
        raise MpvError(f"{path} does not fit in the free memory. Crop it, or use a larger machine.") from error
    except Exception as error:  # each library has its own exceptions for a damaged file
        reason = re.sub(r"^.*(ERROR|\)): ", "", (str(error).strip() or type(error).__name__).splitlines()[-1])
        raise MpvError(f"{path} is truncated or damaged ({reason}). Copy or export it again.") from error


def open_scan(paths: Path | Sequence[Path], orientation: str | None = None) -> Source:
    """Read the header of a file, a DICOM folder, or one file per channel.

    `orientation` gives the axis codes of files whose header has none.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    first, *others = sources = [_open_one(path, orientation) for path in paths]
    for path, other in zip(paths[1:], others, strict=True):
        if not other.grid.same_voxels(first.grid):
            raise MpvError(
                f"{path} is on another grid than {paths[0]}: {other.grid}, against {first.grid}. "
                "Resample the channels onto one grid."
            )
    if not others:
        return first

    def load() -> np.ndarray:
        return np.concatenate([first.grid.from_canonical(s.grid.to_canonical(s.load())) for s in sources], axis=3)

    files = tuple(file for source in sources for file in source.files)
    with blaming(paths[0]):
        return replace(first, files=files, channels=sum(source.channels for source in sources), load=load)


def open_labels(
    paths: Path | Sequence[Path],
    orientation: str | None = None,
    *,
    case: str = "",
    classes: Mapping[int, str] | None = None,
) -> Source:
    """Read the header of a label map, or of one mask for each structure. Use this for whatever goes to `read_labels`.

    Masks are named after their files, without the `case`. A lone file is a mask if it is named after one of `classes`.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    sources = [_open_one(path, orientation) for path in paths]
    stems = [split_name(path.name)[0] for path in paths]
    names = structure_names(stems, [path.parent.name for path in paths], case)
    if len(sources) > 1:
        return _merged(sources, names)
    source, known = sources[0], {plain(name) for name in (classes or {}).values()}
    if known & set(source.label_colours.values()):
        return replace(source, label_names=source.label_colours)
    is_mask = len(known) > 1 and plain(names[0]) in known and not source.label_names
    return _merged(sources, names) if is_mask else source


def _merged(masks: list[Source], names: list[str]) -> Source:
    """One label map of several masks, numbered in the order of their names."""
    if len({plain(name) for name in names}) < len(names):
        raise MpvError(f"{listed(mask.path for mask in masks)} do not each name another structure. Rename them.")
    by_name = dict(sorted(zip(names, masks, strict=True), key=lambda pair: plain(pair[0])))
    label_names, first = dict(enumerate(by_name, 1)), next(iter(by_name.values()))
    for mask in masks:
        check_same_grid(mask, first)

    def load() -> np.ndarray:
        merged, overlaps = np.zeros(first.grid.canonical.shape, np.uint16), []
        for value, (name, mask) in enumerate(by_name.items(), 1):
            labels = read_labels(mask)
            if len(labels.values) > 2:
                raise MpvError(
                    f"is read as one of the masks, one for each structure, but {mask.path.name} holds the labels "
                    f"{listed(labels.values[1:].tolist())}. Give either one label map, or masks of one value each."
                )
            inside = labels.indices > 0
            overlaps += [f"{label_names[other]} and {name}" for other in np.unique(merged[inside]).tolist() if other]
            merged[inside] = value
        if overlaps:
            raise MpvError(f"is one of masks that overlap: {listed(overlaps)}. Give each voxel to one structure.")
        return first.grid.from_canonical(merged)[..., None]

    return replace(
        first,
        files=tuple(file for mask in by_name.values() for file in mask.files),
        notes=tuple(note for mask in masks for note in mask.notes),
        channels=1,
        load=load,
        load_picture_labels=load if first.is_picture_file else None,
        label_names=label_names,
        label_colours={},
    )


def _open_one(path: Path, orientation: str | None) -> Source:
    suffix = split_name(path.name)[1]
    with blaming(path):
        if not path.exists():
            raise MpvError("does not exist. Check the path.")
        if path.is_file() and not suffix:
            raise MpvError(f"is not in a known format. Use one of {', '.join(SUFFIXES)}, or a DICOM folder.")
        if path.is_file() and not path.stat().st_size:
            raise MpvError("is empty (0 bytes). Copy or export it again.")
        if suffix in NIBABEL_SUFFIXES and path.is_file():
            source = open_nibabel(path, suffix)
        elif is_picture_file(path):
            source = open_picture(path)
        else:
            from mpunet_variants.volumes import itk_formats  # Deferred: SimpleITK is slow to load.

            source = itk_formats.open_dicom_series(path) if path.is_dir() else itk_formats.open_itk(path, suffix)
    if orientation and not source.oriented:
        grid = grid_from_spacing(source.grid.shape, source.grid.spacing, orientation)
        source = replace(source, grid=grid, oriented=True)
    return replace(source, notes=tuple(f"{path} {note}" for note in source.notes))


def source_path(source: Source) -> Path:
    """The path by which users know a scan."""
    return source.path


def read_image(source: Source) -> Image:
    with blaming(source_path(source)):
        return Image.from_array(source.load(), source.grid)


def read_labels(source: Source, classes: Mapping[int, str] | None = None) -> LabelMap:
    """Where the file names its labels, they get the values that those names have in `classes`."""
    with blaming(source.path):
        if source.channels > 1 and not source.load_picture_labels:
            raise MpvError(f"has {source.channels} channels, but labels have one. Merge them into one label map.")
        labels = LabelMap.from_array((source.load_picture_labels or source.load)(), source.grid)
        if not (classes and source.label_names):
            return labels
        if nameless := set(labels.values[1:].tolist()) - set(source.label_names):
            raise MpvError(f"names its labels, but not {listed(sorted(nameless))}. Name them, or erase them.")
        return labels.renumbered(renumbering(source.label_names, classes))


def paired(source: Source, reference: Source) -> Source:
    """Labels or a mask on the reference's voxels, or a refusal.

    Labels that were saved with the reference's placeholder sform, and without its pixdim, take its grid.
    """
    headers = [each.nifti_header for each in (source, reference)]
    if all(header is not None and header["sform_code"] for header in headers):
        same_sform = np.allclose(headers[0].get_sform(), headers[1].get_sform(), atol=1e-4)
        fits = np.allclose(source.grid.spacing, 1) or np.allclose(source.grid.spacing, reference.grid.spacing)
        if same_sform and fits and source.grid.shape == reference.grid.shape:
            return replace(source, grid=reference.grid)
    check_same_grid(source, reference)
    return source


def check_same_grid(source: Source, reference: Source) -> None:
    """Refuse labels or a mask that do not lie on the reference's voxels."""
    if not source.grid.same_voxels(reference.grid):
        found, wanted = (
            "{} x {} pixels".format(*each.grid.shape) if each.is_picture_file else each.grid
            for each in (source, reference)
        )
        remedy = "Resample the second onto the first's grid, by nearest neighbour."
        if source.grid.shape == reference.grid.shape and any(has_identity_affine(s.grid) for s in (source, reference)):
            remedy = f"One was saved with an identity affine: copy the other's header. {COPY_HEADER}"
        raise MpvError(
            f"{source_path(reference)} and {source_path(source)} are on different grids. The first has {wanted}; "
            f"the second has {found}. {remedy}"
        )
