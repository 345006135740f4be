"""Predict a batch of scans, reading the next and writing the last while the network works."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpunet_variants.cohort.discovery import CHANNEL_SUFFIX, by_name, images_at, with_channels_grouped
from mpunet_variants.errors import MpvError, ScanError, raise_all, unknown
from mpunet_variants.formats.colours import class_colours
from mpunet_variants.formats.headers import has_identity_affine, header_problems
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels
from mpunet_variants.formats.reading import errors_about, load_image, one_echo, open_scan, split_name
from mpunet_variants.formats.source import Source
from mpunet_variants.formats.writing import LABEL_FORMATS, fractions_bytes, labels_bytes, output_suffix
from mpunet_variants.inference.model_file import models_digest
from mpunet_variants.inference.prediction import Prediction
from mpunet_variants.inference.prediction_folder import (
    PredictionFolder,
    Record,
    Status,
    probability_names,
    write_classes,
)
from mpunet_variants.inference.segmenter import Segmenter
from mpunet_variants.reports.overlays import thumbnail
from mpunet_variants.reports.quality import Quality, thumbnail_name
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.console import progress
from mpunet_variants.support.files import digest_files, digest_text
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.volume import Image, LabelMap

SMALL_VOXELS = 4e6
Scans = dict[str, tuple[Path, ...]]


def file_name(case: str, scan: tuple[Path, ...], label_format: str = "nifti") -> str:
    return case + output_suffix(scan[0], label_format)


def _place(scan: tuple[Path, ...]) -> str:
    return digest_text([str(path.resolve()) for path in scan])


@dataclass
class Tally:
    written: int = 0
    skipped: int = 0
    corrected: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """What to predict with, and where to put it; small enough to send to a worker."""

    model: Path
    output: Path
    views: int | None = None
    dense: bool = False
    probabilities: bool = False
    uncertainty: bool = False
    orientation: str | None = None
    overwrite: bool = False
    series: str | None = None
    echo: int | None = None
    label_format: str = "nifti"
    classes: dict[int, str] | None = None  # their present names, for formats that hold them

    def run(self, scans: Scans) -> Tally:
        return Batch(self).run(scans)


@dataclass(frozen=True)
class _Loaded:
    case: str
    source: Source
    image: Image
    record: Record


class Batch:
    def __init__(self, request: Request) -> None:
        self.request, self.segmenter, self.tally = request, Segmenter(request.model), Tally()
        self.outputs, members = PredictionFolder(request.output), self.segmenter.members
        given = {"orientation": request.orientation, "series": request.series, "echo": request.echo}
        stated = validated(Reading, given, "The options").orientation
        if request.label_format not in LABEL_FORMATS:
            raise unknown("format", request.label_format, LABEL_FORMATS)
        self.orientation = stated or self.segmenter.settings.data.orientation
        count = min(len(member.fusion(request.views).weights) for member in members)
        options = models_digest(member.file for member in members), count, request.dense
        echo = [request.echo] if request.echo not in (None, self.segmenter.settings.data.echo) else []
        # Format 1 counted a stated orientation among the options, even for scans that have their own.
        self.recipes = [
            digest_text(*options, o, *echo) for o in (self.segmenter.settings.data.orientation, self.orientation)
        ]

    def find(self, paths: list[Path]) -> Scans:
        clashes: list[str] = []
        named = by_name(images_at(paths, self.tally.failures, self.request.series), clashes)
        inputs = {path.resolve() for path in named.values()}
        grouped = with_channels_grouped(named, whole=[n for n, path in named.items() if not self._is_channel(n, path)])
        # However it is reached, a scan keeps the name under which it was first predicted here.
        earlier = {record.input_path: case for case, record in self.outputs.records().items()}
        renamed = [(earlier.get(_place(scan), case), scan) for case, scan in grouped.items()]
        by_name(((case, scan[0]) for case, scan in renamed), clashes)
        scans = dict(renamed)
        clashes += [
            f"{target} is an input, and is never overwritten. Choose another folder with -o."
            for case, scan in scans.items()
            for name in self._names(case, scan)
            if (target := self.outputs.path / name).resolve() in inputs
        ]
        if not clashes and self.outputs.path.resolve() in {path.resolve() for path in paths}:
            clashes.append(f"Predictions in {self.outputs.path} would pass for scans. Choose another folder with -o.")
        raise_all(clashes)
        return scans

    def _is_channel(self, name: str, path: Path) -> bool:
        """Whether a file is one of nnU-Net's case_0000, case_0001, ..., judged by itself and the model alone."""
        match, channels = CHANNEL_SUFFIX.fullmatch(name), self.segmenter.settings.data.channels
        if not match:
            return False
        if channels > 1 or self.request.echo:
            with suppress(MpvError):  # reported when the scan is read
                return open_scan(path).channels < max(channels, 2)
            return True
        # In case_0000 the number is all that tells cases apart; in case_7_0000 it is not.
        return self.segmenter.manifest.seen.channel_files or (match[2] == "0000" and match[1][-1].isdecimal())

    def run(self, scans: Scans) -> Tally:
        write_classes(self.request.output, self.segmenter.settings.data)
        writing: Future[None] | None = None
        loads, seen = threaded(self._load, scans.items(), 1), self.segmenter.manifest.seen
        small = np.prod(np.divide(seen.extent_mm[1], seen.spacing_mm[0])) < SMALL_VOXELS
        # One small scan leaves cores idle between its steps; two large ones would double the memory.
        results = threaded(self._predict, loads, 2) if small and cores() > 1 else map(self._predict, loads)
        with ThreadPoolExecutor(1) as writer, progress("Predicting") as update:
            for done, result in enumerate(results, 1):
                if isinstance(result, tuple):
                    source = result[0].source
                    self.tally.notes += [*source.notes, *(f"{source.path} {note}" for note in result[1].notes)]
                    if writing:
                        writing.result()  # a full disk ends the batch
                    writing = writer.submit(self._write, *result)
                elif result:
                    self.tally.failures.append(result)
                else:
                    self.tally.skipped += 1
                update(done / len(scans), f"{done} of {len(scans)}")
            if writing:
                writing.result()
        return self.tally

    def _predict(self, scan: _Loaded | str | None) -> tuple[_Loaded, Prediction] | str | None:
        if not isinstance(scan, _Loaded):
            return scan
        request = self.request
        maps = {"probabilities": request.probabilities, "uncertainty": request.uncertainty}
        return scan, self.segmenter.predict(scan.image, views=request.views, dense=request.dense, **maps)

    def _load(self, scan: tuple[str, tuple[Path, ...]]) -> _Loaded | str | None:
        """The scan, or why it cannot be predicted, or None if it already has been."""
        case, paths = scan
        try:
            source = self._open(paths, self.orientation)
            raise_all(header_problems([source]))
            with errors_about(paths[0]):
                self._check_orientation(source)
                self.segmenter.check(source.grid, source.channels)
                record = self._record(case, paths, source)
            status = Status.TO_DO if self.request.overwrite else self.outputs.status(case, record)
            if status is Status.CORRECTED:
                self._show_correction(case, source, (self.outputs.record(case) or record).names[0])
            if status is not Status.TO_DO:
                return None
            return _Loaded(case, source, load_image(source), record)
        except MpvError as error:
            return str(error)

    def _open(self, paths: tuple[Path, ...], orientation: str | None) -> Source:
        """A scan with several echoes gives the one that the model was trained on, unless another is named."""
        source = open_scan(paths, orientation, series=self.request.series, echo=self.request.echo)
        trained_on = self.segmenter.settings.data.echo
        source = one_echo(source, trained_on) if trained_on and source.channels > 1 else source
        if self.request.label_format == "dicom-seg" and not source.dicom_frames:
            raise MpvError(f"{source.path} is not DICOM, so no DICOM SEG can refer to it. Choose another --format.")
        return source

    def _record(self, case: str, paths: tuple[Path, ...], source: Source) -> Record:
        recipe, contents = self.recipes[0], digest_files(source.files)
        if recipe != self.recipes[1]:
            if (earlier := self.outputs.record(case)) and earlier.recipe == self.recipes[1]:
                recipe = earlier.recipe
            elif not self._open(paths, None).oriented:  # the stated orientation is then part of the input
                contents = digest_text(contents, self.orientation)
        return Record(recipe=recipe, input_path=_place(paths), input_contents=contents, names=self._names(case, paths))

    def _show_correction(self, case: str, source: Source, name: str) -> None:
        files = self.outputs.files(str(self.outputs.files().digest(name)))
        if not files.is_this_work(thumbnail_name(case)):
            classes = self.request.classes or self.segmenter.settings.data.classes
            labels = load_labels(on_grid_of(open_labels(files.path / name, self.orientation), source), classes)
            labels = LabelMap(labels.lookup(classes)[labels.indices], np.array([0, *classes]), labels.grid)
            files.write(thumbnail_name(case), thumbnail(load_image(source), labels), durable=False)
        self.tally.corrected.append(case)

    def _check_orientation(self, source: Source) -> None:
        unlike = [name for name, *_ in self.segmenter.manifest.seen.unlike_grid(source.grid.canonical)]
        if source.oriented and has_identity_affine(source.grid) and "spacing" in unlike:
            raise ScanError(
                "has an identity affine, as if saved without its header, and the training scans' voxels are far from "
                "1 mm. Copy the scan's own header; if its voxels really are 1 mm, give it an origin other than 0."
            )
        if self.segmenter.manifest.seen.oriented and not source.oriented:
            raise ScanError(
                "has no orientation in its header (neither qform nor sform), but the training scans had. "
                "State where its axes point, as in --orientation RAS."
            )
        if source.oriented and not self.segmenter.manifest.seen.oriented:
            raise ScanError(
                "has an orientation, but the training scans had none, so their axes cannot be matched. "
                "Train again after stating theirs, as in --set orientation=RAS."
            )

    def _names(self, case: str, scan: tuple[Path, ...]) -> list[str]:
        """A scan's files in the output folder, in the order in which `_write` makes them."""
        maps = probability_names(case, output_suffix(scan[0]), self.segmenter.settings.data.classes)
        names = [file_name(case, scan, self.request.label_format), *(maps if self.request.probabilities else [])]
        return names + [f"uncertainty/{file_name(case, scan)}"] * self.request.uncertainty

    def _write(self, scan: _Loaded, prediction: Prediction) -> None:
        source, indices = scan.source, range(len(prediction.values))
        classes, suffix = (
            self.request.classes or self.segmenter.settings.data.classes,
            split_name(scan.record.names[0])[1],
        )
        contents = [labels_bytes(prediction.labels, source, suffix, classes, class_colours(len(classes)))]
        if self.request.probabilities:
            files = [range(index, index + 1) for index in indices[1:]] if source.is_picture_file else [indices]
            contents += [fractions_bytes(map(prediction.probability, file), len(file), source) for file in files]
        if self.request.uncertainty:
            contents.append(fractions_bytes([prediction.uncertainty()], 1, source))
        scan.record.quality = self._quality(scan, prediction)
        picture = thumbnail(scan.image, prediction.labels)
        self.outputs.write(scan.case, scan.record, dict(zip(scan.record.names, contents, strict=True)), picture)
        self.tally.written += 1

    def _quality(self, scan: _Loaded, prediction: Prediction) -> Quality:
        seen, names = self.segmenter.manifest.seen, self.segmenter.settings.data.classes
        volumes = dict(zip(names, (prediction.counts[1:] * scan.image.grid.voxel_mm3).tolist(), strict=True))
        return Quality(
            agreement=prediction.agreement(seen.always_present),
            entropy=prediction.entropy,
            flags=prediction.flags,
            islands_mm3=round(prediction.islands_mm3, 3),
            unit="pixels" if scan.source.is_picture_file else "volume_mm3",
            volumes={names[value]: round(volume, 3) for value, volume in volumes.items()},
        )
