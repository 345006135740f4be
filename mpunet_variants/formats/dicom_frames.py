"""The frames of DICOM files: where each lies, what it belongs to, and its pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom.pixels import get_decoder, pixel_array
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from mpunet_variants.errors import MpvError, ScanError

AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
UNDEFINED_LENGTH = 0xFFFFFFFF
_PLACE_TAGS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "ImagerPixelSpacing")
_STEP_TAGS = ("SpacingBetweenSlices", "SliceThickness")
_VALUE_TAGS = ("RescaleSlope", "RescaleIntercept", "EchoTime", "EchoNumbers", "EffectiveEchoTime", "ImageType")
_FRAME_TAGS = (*_PLACE_TAGS, *_STEP_TAGS, *_VALUE_TAGS, "FrameType", "ComplexImageComponent", "ReferencedSegmentNumber")
_FILE_TAGS = (
    *("SOPInstanceUID", "SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "Rows", "Columns", "BitsAllocated"),
    *("SamplesPerPixel", "NumberOfFrames", "GridFrameOffsetVector", "SharedFunctionalGroupsSequence"),
    "PerFrameFunctionalGroupsSequence",
)
_TAGS = [pydicom.tag.Tag(name) for name in (*_FILE_TAGS, *_FRAME_TAGS)]
# The functional groups of an enhanced file that hold what a classic one has at its top level.
_GROUPS = {
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PixelMeasuresSequence": ("PixelSpacing", *_STEP_TAGS),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
    "MREchoSequence": ("EffectiveEchoTime",),
    "MRImageFrameTypeSequence": ("FrameType", "ComplexImageComponent"),
    "SegmentIdentificationSequence": ("ReferencedSegmentNumber",),
}


class Frame(NamedTuple):
    """One plane of pixels. Positions and directions are DICOM's: LPS millimetres."""

    file: Path
    number: int  # within its file
    instance: str
    series: str
    title: str  # the series' number and description
    shape: tuple[int, int, int]  # columns, rows, samples of a pixel
    position: tuple[float, ...] | None
    orientation: tuple[float, ...]
    pixel_mm: tuple[float, ...] | None  # from column to column, and from row to row
    stated_steps_mm: tuple[float, ...]  # to the next slice, and the thickness; 0 where not given
    echo: tuple[float, float]  # its time in ms, and its number; 0 where not given
    rescale: tuple[float, float]
    image_type: tuple[str, ...]
    segment: int


@contextmanager
def _tolerant() -> Iterator[None]:
    """Scanners break the standard in many harmless ways, each of which pydicom warns of."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def read_dataset(path: Path, *, pixels: bool = False, tags: list[Any] | None = None) -> Any:
    with _tolerant():
        dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True, specific_tags=tags)
    if "TransferSyntaxUID" not in dataset.file_meta:  # a file without a header
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if is_implicit else ExplicitVRLittleEndian
    return dataset


def count_frames(path: Path) -> int:
    """0 for a whole object without an image. A damaged file counts as 1, so that reading it reports the damage."""
    try:
        dataset = read_dataset(path, pixels=True)
        last = dataset.get_item(max(dataset.keys()))
        if "Rows" in dataset and "PixelData" in dataset:
            return int(dataset.get("NumberOfFrames") or 1)
        is_cut = (
            last.is_raw and last.length != UNDEFINED_LENGTH and last.value_tell + last.length != path.stat().st_size
        )
        return int(is_cut or "SeriesInstanceUID" not in dataset)
    except Exception:  # pydicom has many
        return 1


def read_frames(path: Path) -> list[Frame]:
    dataset = read_dataset(path, tags=_TAGS)
    with _tolerant():
        values = {element.keyword: element.value for element in dataset if not element.is_empty}
        if not {"Rows", "Columns", "BitsAllocated"} <= values.keys():
            if count_frames(path):
                raise _damaged(path)
            return []
        shape, count = (values["Columns"], values["Rows"], values.get("SamplesPerPixel", 1)), _frame_count(values)
        syntax = dataset.file_meta.TransferSyntaxUID
        is_raw = not (syntax.is_transfer_syntax and (syntax.is_compressed or syntax.is_deflated))
        if is_raw and count * shape[0] * shape[1] * values["BitsAllocated"] > 8 * path.stat().st_size:
            raise _damaged(path)
        for group in values.get("SharedFunctionalGroupsSequence", ()):
            values |= _group_values(group)
        own = [_group_values(group) for group in values.get("PerFrameFunctionalGroupsSequence", ())]
        if own and len(own) != count:
            raise _damaged(path)
        return [_frame(path, n, shape, values | more) for n, more in enumerate(own or _stacked(values, count))]


def _frame_count(values: dict[str, Any]) -> int:
    return int(values.get("NumberOfFrames", 1))


def _damaged(path: Path) -> MpvError:
    return ScanError(f"has a truncated or damaged DICOM file, {path.name}. Copy it again, or remove it.")


def _group_values(group: Any) -> dict[str, Any]:
    items = ((item, names) for sequence, names in _GROUPS.items() for item in group.get(sequence, ()))
    return {name: value for item, names in items for name in names if (value := item.get(name)) not in (None, "")}


def _stacked(values: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """An older multi-frame file gives its first frame's position, and the way to the others."""
    if count == 1:
        return [{}]
    offsets = values.get("GridFrameOffsetVector") or np.arange(count) * float(values.get("SpacingBetweenSlices", 0))
    if "ImagePositionPatient" not in values or not np.any(offsets):
        return [{"ImagePositionPatient": ()}] * count  # a film
    normal = np.cross(*np.reshape(_numbers(values.get("ImageOrientationPatient", AXIAL)), (2, 3)))
    start = np.array(_numbers(values["ImagePositionPatient"]))
    return [{"ImagePositionPatient": start + float(offset - offsets[0]) * normal} for offset in offsets]


def _numbers(value: Any) -> tuple[float, ...]:
    return (float(value),) if isinstance(value, int | float | str) else tuple(map(float, value))


def _frame(path: Path, number: int, shape: tuple[int, int, int], values: dict[str, Any]) -> Frame:
    spacing = values.get("PixelSpacing") or values.get("ImagerPixelSpacing")
    kind = values.get("FrameType") or values.get("ImageType", ())
    component = [values["ComplexImageComponent"]] if "ComplexImageComponent" in values else []
    return Frame(
        file=path,
        number=number,
        instance=str(values.get("SOPInstanceUID", path)),
        series=str(values.get("SeriesInstanceUID", "")),
        title=f"{values.get('SeriesNumber', '?')} {values.get('SeriesDescription', '')}".strip(),
        shape=shape,
        position=_numbers(values.get("ImagePositionPatient", ())) or None,
        orientation=_numbers(values.get("ImageOrientationPatient", AXIAL)),
        pixel_mm=_numbers(spacing)[::-1] if spacing else None,
        stated_steps_mm=tuple(abs(float(values.get(name, 0))) for name in _STEP_TAGS),
        echo=(
            float(values.get("EffectiveEchoTime", values.get("EchoTime", 0))),
            _numbers(values.get("EchoNumbers", 0))[0],
        ),
        rescale=(float(values.get("RescaleSlope", 1)), float(values.get("RescaleIntercept", 0))),
        image_type=(*([kind] if isinstance(kind, str) else kind), *component),
        segment=int(values.get("ReferencedSegmentNumber", 0)),
    )


def read_pixels(path: Path) -> np.ndarray:
    """A file's stored values, (frames, rows, columns, samples), with white as the highest."""
    dataset = read_dataset(path, pixels=True)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise ScanError(f"is compressed as {syntax.name}, which mpv cannot read. Export it uncompressed.") from None
    if not decoder.is_available:
        raise ScanError(f"is compressed as {syntax.name}. Install the `dicom-codecs` extra to read it.")
    try:
        with _tolerant():
            pixels = pixel_array(dataset)
    except (ValueError, AttributeError) as error:  # too few bytes, or none
        raise _damaged(path) from error
    except RuntimeError as error:
        raise ScanError(
            f"has a file, {path.name}, whose {syntax.name} data could not be decoded. If other programs open it, "
            "install the `dicom-codecs` extra; otherwise copy it again."
        ) from error
    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        pixels = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - pixels
    return np.asarray(pixels.reshape(-1, dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1)))
