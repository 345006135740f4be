"""Open scans of any format, with errors that name the file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.formats.dicom_files import dicom_kind
from mpunet_variants.formats.nifti import open_nibabel
from mpunet_variants.formats.pictures import open_picture
from mpunet_variants.formats.source import NIBABEL_SUFFIXES, PICTURE_SUFFIXES, SUFFIXES, Source, grid_from_spacing
from mpunet_variants.volumes.volume import Image

# What a file may be in spite of its name, by its first bytes; the suffixes that would suit it; and the remedy.
IMPOSTORS = [
    (
        rb"version https://git-lfs|\.\./.*/annex/objects/|/annex/objects/",
        "a pointer of Git LFS or git-annex",
        (),
        "Fetch its content",
    ),
    (rb"\s*<(!DOCTYPE|html)", "a web page, as a failed download leaves", (), "Download it again"),
    (rb"PK\x03\x04", "a zip archive", (), "Unpack it"),
    (rb"NRRD000", "a NRRD file", (".nrrd", ".nhdr", ".seg.nrrd"), "End its name in .nrrd"),
    (rb"ObjectType *=", "a MetaImage file", (".mha", ".mhd"), "End its name in .mha"),
    (rb".{344}n\+1\0", "a NIfTI file", NIBABEL_SUFFIXES, "End its name in .nii"),
    (rb".{128}DICM", "a DICOM file", (".dcm", ""), "End its name in .dcm"),
    (rb"\x89PNG", "a PNG picture", PICTURE_SUFFIXES, "End its name in .png"),
]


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
def errors_about(path: Path | str) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one error that starts with its path."""
    try:
        yield
    except ScanError as error:
        raise MpvError(f"{path} {error.predicate}") from error
    except MpvError:
        raise
    except EOFError as error:
        raise MpvError(f"{path} is truncated. Copy or export it again.") from error
    except MemoryError as error:
        raise MpvError(f"{path} does not fit in the free memory. Crop it, or use a larger machine.") from error
    except Exception as error:  # each library has its own exceptions
        if isinstance(error, OSError) and error.strerror:
            raise MpvError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
        reason = re.sub(r"^.*(ERROR|\)): ", "", (str(error).strip() or type(error).__name__).splitlines()[-1])
        if re.search(
            r"truncat|CRC|checksum|corrupt|decompress|inflat|expected \d+ |not read complet", str(error), re.I
        ):
            raise MpvError(f"{path} is truncated or damaged ({reason}). Copy or export it again.") from error
        raise MpvError(f"{path} cannot be read as its format ({reason}). Export it again, as NIfTI say.") from error


def open_scan(
    paths: Path | Sequence[Path], orientation: str | None = None, *, series: str | None = None, echo: int | None = None
) -> Source:
    """Read the header of a file, a DICOM folder, or one file per channel.

    `orientation` gives the axis codes of files whose header has none. `series` chooses in a DICOM folder that holds
    several, and `echo`, counted from 1, keeps one channel.
    """
    paths = [paths] if isinstance(paths, Path) else paths
    sources = [open_file(path, orientation, series) for path in paths]
    source = _as_channels(sources) if len(sources) > 1 else sources[0]
    return one_echo(source, echo) if echo else source


def _as_channels(sources: list[Source]) -> Source:
    first = sources[0]
    for other in sources[1:]:
        if not other.grid.same_voxels(first.grid):
            raise MpvError(
                f"{other.path} is on another grid than {first.path}: {other.grid}, against {first.grid}. "
                "Resample the channels onto one grid."
            )

    def load() -> np.ndarray:
        return np.concatenate([first.grid.from_canonical(s.grid.to_canonical(s.load())) for s in sources], axis=3)

    files = tuple(file for source in sources for file in source.files)
    with errors_about(first.path):
        return replace(first, files=files, channels=sum(s.channels for s in sources), load=load, echo_times_ms=())


def one_echo(source: Source, echo: int) -> Source:
    if echo > source.channels:
        raise MpvError(f"{source.path} has no echo {echo}: its echoes or channels number {source.channels}.")
    if source.channels == 1:
        return source
    kept = slice(echo - 1, echo)
    return replace(
        source, channels=1, load=lambda: source.load()[..., kept], echo_times_ms=source.echo_times_ms[kept], echo=echo
    )


def open_file(path: Path, orientation: str | None, series: str | None = None) -> Source:
    with errors_about(path):
        if not path.exists():
            raise ScanError(
                "does not exist. Check the path."
                if not path.is_symlink()
                else "is a link to a file that is not there. Fetch its content."
            )
        try:
            source = _open_by_suffix(path, series)
        except Exception:
            _check_content(path)
            raise
    return with_orientation(replace(source, notes=tuple(f"{path} {note}" for note in source.notes)), orientation)


def with_orientation(source: Source, axis_codes: str | None) -> Source:
    """Stated axes count only where the header has none."""
    if source.oriented or not axis_codes:
        return source
    return replace(source, grid=grid_from_spacing(source.grid.shape, source.grid.spacing, axis_codes), oriented=True)


def _open_by_suffix(path: Path, series: str | None) -> Source:
    suffix = "" if path.is_dir() else split_name(path.name)[1]
    if path.is_file() and not path.stat().st_size:
        raise ScanError("is empty (0 bytes). Copy or export it again.")
    if suffix in NIBABEL_SUFFIXES:
        return open_nibabel(path, suffix)
    if suffix in PICTURE_SUFFIXES:
        return open_picture(path)
    if suffix not in ("", ".dcm"):
        from mpunet_variants.formats.itk import open_itk  # Deferred, like pydicom: each takes a while to load.

        return open_itk(path, suffix)
    if path.is_file() and not dicom_kind(path):
        raise ScanError(f"is not in a known format. Use one of {', '.join(SUFFIXES)}, or a DICOM folder.")
    from mpunet_variants.formats.dicom import open_dicom

    return open_dicom(path, series)


def _check_content(path: Path) -> None:
    """A file that would not open may be whole, and of another kind than its name says."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(512)
        for pattern, kind, suffixes, remedy in IMPOSTORS:
            if re.match(pattern, start, re.DOTALL) and split_name(path.name)[1] not in suffixes:
                raise ScanError(f"is {kind}. {remedy}.")


def load_image(source: Source) -> Image:
    with errors_about(source.path):
        if source.label_names:
            raise ScanError("is a segmentation, but an image was expected. Are images and labels swapped?")
        return Image.from_array(source.load(), source.grid)
