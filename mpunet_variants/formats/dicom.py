"""DICOM images: choose a series, sort its frames into slices and echoes, and stack them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpunet_variants.errors import ScanError
from mpunet_variants.formats.dicom_files import RTSTRUCT_CONVERTERS, Kind, dicom_kind
from mpunet_variants.formats.dicom_frames import Frame, read_frames, read_pixels
from mpunet_variants.formats.dicom_geometry import depths, same_place_mm, stack_grid
from mpunet_variants.formats.dicom_seg import open_segmentation
from mpunet_variants.formats.dicom_tags import LOCALISER, is_chosen
from mpunet_variants.formats.source import Source
from mpunet_variants.support.console import listed
from mpunet_variants.support.grouping import by_key

SAME_DIRECTION = 1e-3
FEWEST_SLICES = 3  # beside a volume, a smaller stack is a localiser or a screenshot
NOT_MAGNITUDE = {"P", "R", "I", "PHASE", "REAL", "IMAGINARY", "PHASE MAP"}
MAP = re.compile(r"(\b|_)MAP\b|\bADC\b")
HEADER_START = 132  # a file that is cut before this byte cannot be told from others


@dataclass(frozen=True)
class Stack:
    """The frames of one series that share a size and a direction."""

    frames: list[Frame]

    @property
    def is_localiser(self) -> bool:
        return bool(LOCALISER.search(" ".join([*self.frames[0].image_type, self.frames[0].title])))

    def __str__(self) -> str:
        first = self.frames[0]
        return f"series {first.title} ({first.shape[0]}x{first.shape[1]}x{len(self.frames)})"


def open_dicom(path: Path, series: str | None = None) -> Source:
    """Open a file, or the one volume in a folder; `series` chooses among several. Echoes become channels."""
    files = sorted(p for p in path.iterdir() if p.is_file() and p.name[0] != ".") if path.is_dir() else [path]
    kinds = {file: dicom_kind(file) for file in files}
    images = [file for file, kind in kinds.items() if kind in (Kind.SLICE, Kind.VOLUME)]
    frames_of = {file: read_frames(file) for file in images}
    once = {(f.series, f.instance, f.number, f.position, f.echo): f for file in images for f in frames_of[file]}
    if not once:
        return _without_images(kinds)
    if cut := next((file for file in files if not kinds[file] and _is_stump(file, images[0].suffix)), None):
        raise ScanError(
            f"has a truncated DICOM file, {cut.name} ({cut.stat().st_size} bytes). Copy it again, or remove it."
        )
    stacks = _stacks(list(once.values()))
    stack = _chosen(stacks, series)
    frames = _acquired(stack.frames)
    other_types = {_type(frame) for frame in stack.frames} - {_type(frame) for frame in frames}
    left_out = [str(other) for other in stacks if other is not stack]
    left_out += [f"its phase images, maps or the like ({listed(sorted(other_types))})"] if other_types else []
    left_out += [f"{file.name} (no image)" for file in images if not frames_of[file]]
    choice = " --series chooses another." if len(stacks) > 1 else ""
    return _stacked(frames, (f"is read as {stack}, without {listed(left_out)}.{choice}",) if left_out else (), path)


def _is_stump(file: Path, suffix: str) -> bool:
    """Whether a file is numbered like a slice, and holds no more than a part of a preamble."""
    is_numbered = re.search(r"\d", file.name) and (file.suffix == suffix or file.suffix[1:].isdecimal())
    return bool(is_numbered and file.stat().st_size < HEADER_START and b"\0" in (file.read_bytes() or b"\0"))


def _type(frame: Frame) -> str:
    """The image type, without the echo's number that Siemens adds."""
    return "/".join(part for part in frame.image_type if not re.fullmatch(r"TE\d+", part))


def _acquired(frames: list[Frame]) -> list[Frame]:
    """A series' magnitude images, without what the scanner computed from them."""
    frames = [frame for frame in frames if not NOT_MAGNITUDE & set(frame.image_type[2:])] or frames
    if len({frame.position for frame in frames}) < len(frames) and len(set(map(_type, frames))) > 1:
        frames = [frame for frame in frames if not MAP.search(_type(frame))] or frames
        frames = [frame for frame in frames if frame.echo[0]] or frames
    return frames


def _without_images(kinds: dict[Path, Kind | None]) -> Source:
    segmentations = [file for file, kind in kinds.items() if kind is Kind.SEGMENTATION]
    if len(segmentations) == 1:
        return open_segmentation(segmentations[0])
    if segmentations:
        raise ScanError(f"holds {len(segmentations)} DICOM SEG files. Name one.")
    if Kind.RTSTRUCT in kinds.values():
        raise ScanError(f"is a DICOM RTSTRUCT: contours, not voxels. Convert it to masks, {RTSTRUCT_CONVERTERS}.")
    raise ScanError("holds no DICOM image: only a report, a directory, raw data or the like. Give an image series.")


def _stacks(frames: list[Frame]) -> list[Stack]:
    groups: dict[tuple[object, ...], list[list[Frame]]] = defaultdict(list)
    for frame in frames:
        alike = groups[frame.series, frame.shape, tuple(round(mm, 3) for mm in frame.pixel_mm or ())]
        group = next((each for each in alike if _parallel(each[0], frame)), None)
        if group:
            group.append(frame)
        else:
            alike.append([frame])
    return [Stack(group) for alike in groups.values() for group in alike]


def _parallel(a: Frame, b: Frame) -> bool:
    return all(abs(x - y) < SAME_DIRECTION for x, y in zip(a.orientation, b.orientation, strict=True))


def _chosen(stacks: list[Stack], series: str | None) -> Stack:
    named = [stack for stack in stacks if is_chosen(stack.frames[0].title, series)] if series else stacks
    if not named:
        raise ScanError(f"has no series that matches '{series}', only {listed(stacks, 30)}. Change --series.")
    placed = [stack for stack in named if any(frame.position for frame in stack.frames)] or named
    volumes = [stack for stack in placed if len(stack.frames) >= FEWEST_SLICES and not stack.is_localiser] or placed
    exact = [s for s in volumes if series and s.frames[0].title.partition(" ")[2].casefold() == series.casefold()]
    [stack, *rivals] = exact or volumes
    if rivals and {rival.frames[0].series for rival in rivals} == {stack.frames[0].series}:
        raise ScanError(
            f"has DICOM slices of different sizes or orientations in one series, as a localiser has: "
            f"{listed([stack, *rivals])}. Keep one volume's files."
        )
    if rivals:
        raise ScanError(
            f"holds {len(volumes)} DICOM series: {listed(volumes, 30)}. Choose one with --series, by its number or a "
            "part of its description."
        )
    return stack


def _stacked(frames: list[Frame], notes: tuple[str, ...], path: Path) -> Source:
    if "MOSAIC" in frames[0].image_type:
        raise ScanError("is a Siemens mosaic, which holds a time series. Convert one volume of it to NIfTI.")
    along = depths(frames)
    order = np.argsort(along, kind="stable")
    frames = [frames[index] for index in order]
    slices = np.cumsum(np.diff(along[order], prepend=along.min()) > same_place_mm(frames[0]))
    grid = stack_grid(frames, slices)
    if len(frames) > grid.shape[2] and len(types := sorted(set(map(_type, frames)))) > 1:
        raise ScanError(
            f"has several types of image in one DICOM series, as water and fat are: {listed(types)}. "
            "Keep the files of one, or convert them to NIfTI."
        )
    # Only frames that share a place can be echoes; otherwise a slightly varying echo time means nothing.
    echoes = sorted({frame.echo for frame in frames}) if len(frames) > grid.shape[2] else []
    channels = [echoes.index(frame.echo) if echoes else 0 for frame in frames]
    places = dict(zip(frames, zip(slices.tolist(), channels, strict=True), strict=True))
    if len(set(places.values())) < len(frames):
        raise ScanError("has several DICOM images at one position, as in a time series. Keep one volume's files.")
    if echoes and len(frames) < len(echoes) * grid.shape[2]:
        raise ScanError(
            f"has {len(frames)} images for {len(echoes)} echoes of {grid.shape[2]} slices: some are missing. "
            "Copy the whole series."
        )
    count = max(1, len(echoes))
    return Source(
        files=tuple(dict.fromkeys(frame.file for frame in frames)),
        grid=grid,
        channels=count * frames[0].shape[2],
        oriented=True,
        load=lambda: _voxels(places, grid.shape[2], count),
        notes=notes,
        echo_times_ms=tuple(time for time, _ in echoes),
        dicom_frames=tuple(frame for frame, (_, channel) in places.items() if channel == 0),
        folder=path if path.is_dir() else None,
    )


def _voxels(places: dict[Frame, tuple[int, int]], slices: int, echoes: int) -> np.ndarray:
    by_file = by_key(places, lambda frame: frame.file)
    columns, rows, samples = next(iter(places)).shape
    is_plain = all(frame.rescale == (1, 0) for frame in places)
    voxels = None
    for file, frames in by_file.items():
        stored = read_pixels(file)
        if voxels is None:
            voxels = np.empty((echoes, samples, slices, rows, columns), stored.dtype if is_plain else np.float32)
        for frame in frames:
            (index, echo), (slope, intercept) = places[frame], frame.rescale
            pixels = (
                stored[frame.number] if is_plain else stored[frame.number] * np.float32(slope) + np.float32(intercept)
            )
            voxels[echo, :, index] = np.moveaxis(pixels, -1, 0)
    assert voxels is not None
    return voxels.reshape(-1, slices, rows, columns).T
