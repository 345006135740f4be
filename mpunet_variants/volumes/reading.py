"""Open scans of any format, with errors that name the file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import listed
from mpunet_variants.volumes.nibabel_formats import open_nibabel
from mpunet_variants.volumes.pictures import open_picture
from mpunet_variants.volumes.source import Source, grid_from_spacing
from mpunet_variants.volumes.volume import Image, LabelMap

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".hdr", ".img", ".hdr.gz", ".img.gz", ".mgz", ".mgh")
ITK_SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd", ".dcm")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".gif", ".bmp", ".ppm")
SUFFIXES = NIBABEL_SUFFIXES + ITK_SUFFIXES + PICTURE_SUFFIXES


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


def open_labels(paths: Path | Sequence[Path], orientation: str | None = None) -> Source:
    """Read the header of a label map. Use this, not `open_scan`, for whatever goes to `read_labels`."""
    return open_scan(paths, orientation)


def header_problems(sources: Sequence[Source]) -> list[str]:
    """What is plainly wrong with the geometry of scans that are used together."""
    if len({source.oriented for source in sources}) < 2:
        return []
    return [
        f"{listed((source_path(source) for source in sources if not source.oriented), 50)}: no orientation in the "
        "header (neither qform nor sform), while other files have one. Correct the headers, or state the orientation."
    ]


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
    first = source.files[0]
    is_series = len(source.files) > 1 and split_name(first.name)[1] in ("", ".dcm")
    return first.parent if is_series else first


def read_image(source: Source) -> Image:
    with blaming(source_path(source)):
        return Image.from_array(source.load(), source.grid)


def read_labels(source: Source) -> LabelMap:
    with blaming(source_path(source)):
        if source.load_picture_labels:
            return LabelMap.from_array(source.load_picture_labels(), source.grid)
        if source.channels > 1:
            raise MpvError(f"has {source.channels} channels, but labels have one. Merge them into one label map.")
        return LabelMap.from_array(source.load(), source.grid)


def check_same_grid(source: Source, reference: Source) -> None:
    """Refuse labels or a mask that do not lie on the reference's voxels."""
    if not source.grid.same_voxels(reference.grid):
        found, wanted = (
            "{} x {} pixels".format(*each.grid.shape) if each.is_picture_file else each.grid
            for each in (source, reference)
        )
        raise MpvError(
            f"{source_path(reference)} and {source_path(source)} are on different grids. The first has {wanted}; "
            f"the second has {found}. Resample the second onto the first's grid, by nearest neighbour."
        )
