"""DICOM SEG: read it as named labels, and write it for a DICOM input."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpunet_variants import __version__
from mpunet_variants.errors import ScanError
from mpunet_variants.formats.dicom_frames import Frame, read_dataset, read_frames, read_pixels
from mpunet_variants.formats.dicom_geometry import TOLERANCE_STEPS, depths, same_place_mm, stack_grid
from mpunet_variants.formats.segments import segments_source
from mpunet_variants.formats.source import Source
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap

# A segmentation repeats these of its images. The standard lets them be empty, and anonymisers drop them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
SERIES_NUMBER = 900
LONGEST_NAME = 64


def open_segmentation(path: Path) -> Source:
    """Slices that the file leaves out, as most writers do with empty ones, are background."""
    dataset, frames = read_dataset(path), read_frames(path)
    names = {int(s.SegmentNumber): str(s.get("SegmentLabel") or s.SegmentNumber) for s in dataset.SegmentSequence}
    names.pop(0, None)  # a label map's background
    slices = _slice_indices(frames)
    grid = stack_grid(frames, slices)
    grid = Grid((*grid.shape[:2], max(2, grid.shape[2])), grid.voxel_to_world)  # one labelled slice is no picture
    fractional = dataset.SegmentationType == "FRACTIONAL"
    half = int(dataset.MaximumFractionalValue) / 2 if fractional else 0

    def masks() -> Iterator[tuple[int, np.ndarray]]:
        pixels = read_pixels(path)[..., 0]
        for number in names:
            mask = np.zeros(grid.shape[::-1], bool)
            for frame, index in zip(frames, slices, strict=True):
                if dataset.SegmentationType == "LABELMAP":
                    mask[index] = pixels[frame.number] == number
                elif frame.segment == number:
                    mask[index] = pixels[frame.number] > half
            yield number, mask.T

    notes = ["holds fractions; a voxel above one half counts as inside."] if fractional else []
    stated_mm, thickness_mm = frames[0].stated_steps_mm
    slices_touch = 1 in np.diff(np.unique(slices)) and np.isclose(thickness_mm, grid.spacing[2], TOLERANCE_STEPS)
    is_assumed = not (stated_mm or slices_touch)
    if is_assumed:
        notes.append(
            f"states no slice spacing. Where no image or label map gives it, {grid.spacing[2]:.4g} mm is assumed."
        )
    source = segments_source((path,), grid, names, masks, tuple(notes))
    return replace(source, is_segmentation_file=True, is_step_assumed=is_assumed)


def _slice_indices(frames: list[Frame]) -> np.ndarray:
    along = depths(frames) - depths(frames).min()
    gaps = np.diff(np.unique(along))
    gaps = gaps[gaps > same_place_mm(frames[0])]
    if not gaps.size:
        return np.zeros(len(frames), int)
    for step in filter(None, (*frames[0].stated_steps_mm, gaps.min())):  # slices may overlap, or have gaps
        if np.abs(gaps / step - np.rint(gaps / step).clip(min=1)).max() < TOLERANCE_STEPS:
            # Gap by gap, since a rounded step would add up over many slices.
            order = np.argsort(along)
            indices = np.empty(len(frames), int)
            indices[order] = np.cumsum(np.rint(np.diff(along[order], prepend=0) / step))
            return indices
    raise ScanError("has frames that lie on no even grid. Export the segmentation on its image's slices.")


def dicom_seg_bytes(labels: LabelMap, classes: Mapping[int, str], colours: np.ndarray, like: Source) -> bytes:
    """A binary SEG in the study of a DICOM scan. Its segments are `classes`, numbered from 1, in (n, 3) `colours`."""
    import highdicom as hd  # Deferred: it takes half a second.
    from pydicom.sr.codedict import codes

    frames, first = like.dicom_frames, like.dicom_frames[0]
    step_mm = round(like.grid.voxel_mm3 / float(np.prod(like.grid.spacing[:2])), 8)
    images = [_completed(read_dataset(file), step_mm) for file in dict.fromkeys(frame.file for frame in frames)]
    algorithm = hd.AlgorithmIdentificationSequence("mpunet-variants", codes.DCM.ArtificialIntelligence, __version__)
    segments = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=name.replace("\\", "/")[:LONGEST_NAME],
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=hd.color.CIELabColor.from_rgb(*np.rint(255 * colour).astype(int).tolist()),
        )
        for number, (name, colour) in enumerate(zip(classes.values(), colours, strict=True), 1)
    ]
    numbered = LabelMap(labels.lookup(classes)[labels.indices], np.arange(len(classes) + 1), labels.grid)
    segmentation = hd.seg.Segmentation(
        source_images=images,
        pixel_array=np.ascontiguousarray(numbered.to_array(like.grid).T),
        segmentation_type="BINARY",
        segment_descriptions=segments,
        series_instance_uid=hd.UID(),
        series_number=SERIES_NUMBER,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="mpunet-variants",
        manufacturer_model_name="mpv",
        software_versions=__version__,
        device_serial_number="0",
        series_description="mpv prediction, for research only",
        specific_character_set="ISO_IR 192",
        pixel_measures=hd.PixelMeasuresSequence(like.grid.spacing[1::-1].round(8).tolist(), step_mm, step_mm),
        plane_orientation=hd.PlaneOrientationSequence("PATIENT", first.orientation),
        plane_positions=[hd.PlanePositionSequence("PATIENT", frame.position) for frame in frames],
    )
    file = io.BytesIO()
    segmentation.save_as(file)
    return file.getvalue()


def _completed(image: Any, step_mm: float) -> Any:
    for keyword in _MAY_BE_EMPTY:
        image.setdefault(keyword, "")
    if "PerFrameFunctionalGroupsSequence" not in image:
        image.SliceThickness = image.get("SliceThickness") or step_mm
    image.setdefault("FrameOfReferenceUID", image.SeriesInstanceUID)
    return image
