"""Predict a batch of scans, reading the next and writing the last while the network works."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote

import numpy as np

from mpunet_variants.cohort.cases import path_cell
from mpunet_variants.cohort.dicom_cases import without_patient_name
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.labels import load_labels, on_grid_of, open_labels
from mpunet_variants.formats.reading import errors_about, load_image, open_scan, split_name
from mpunet_variants.formats.source import Source
from mpunet_variants.formats.writing import fractions_file, output_suffix
from mpunet_variants.inference.batch_inputs import Scans
from mpunet_variants.inference.model_file import models_digest
from mpunet_variants.inference.prediction import Prediction
from mpunet_variants.inference.prediction_folder import (
    Pictures,
    PredictionFolder,
    Record,
    Status,
    place_of,
    probability_names,
    write_classes,
)
from mpunet_variants.inference.segmenter import Segmenter
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.console import progress
from mpunet_variants.support.files import digest_files, digest_text
from mpunet_variants.support.kernels import start_numba
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.volume import Image, LabelMap

SMALL_VOXELS = 4e6
Draw = Callable[[Image, LabelMap, str], Pictures]  # for the review page; the last is the label map's id


def file_name(case: str, scan: tuple[Path, ...], label_format: str = "nifti") -> str:
    return case + output_suffix(scan[0], label_format)


@dataclass
class Tally:
    written: list[str] = field(default_factory=list)  # cases
    skipped: list[str] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)  # these are also skipped
    failures: list[str] = field(default_factory=list)  # messages
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)


@dataclass(frozen=True)
class Request:
    """What to predict with, and where to put it; small enough to send to a worker."""

    model: Path
    output: Path
    draw: Draw | None
    reading: Reading = field(default_factory=Reading)
    views: int | None = None
    dense: bool = False
    probabilities: bool = False
    uncertainty: bool = False
    label_format: str = "nifti"
    overwrite: bool = False

    def run(self, scans: Scans) -> Tally:
        return Batch(self).run(scans)


class _Task(NamedTuple):
    case: str
    record: Record
    source: Source
    image: Image


class Batch:
    def __init__(self, request: Request) -> None:
        self.request, self.segmenter, self._tally = request, Segmenter(request.model), Tally()
        self.folder, self.data = PredictionFolder(request.output), self.segmenter.settings.data
        members, reading = self.segmenter.members, request.reading
        views = min(len(member.fusion(request.views).weights) for member in members)
        options = models_digest(member.file for member in members), views, request.dense
        echo = [reading.echo] if reading.echo not in (None, self.data.echo) else []
        self._orientation = reading.orientation or self.data.orientation
        # Format 1 counted a stated orientation among the options, even for scans that have their own.
        self.recipes = [digest_text(*options, codes, *echo) for codes in (self.data.orientation, self._orientation)]

    def check_outputs(self, scans: Scans, given: list[Path]) -> None:
        inputs = {path.resolve() for scan in scans.values() for path in scan}
        for case, scan in scans.items():
            for target in (self.folder.path / name for name in self._names(case, scan)):
                if target.resolve() in inputs:
                    raise MpvError(f"{target} is an input, and is never overwritten. Choose another folder with -o.")
        if self.folder.path.resolve() in {path.resolve() for path in given}:
            raise MpvError(f"Predictions in {self.folder.path} would pass for scans. Choose another folder with -o.")

    def run(self, scans: Scans) -> Tally:
        write_classes(self.request.output, self.data)
        tasks, training = threaded(self._load, scans.items(), 1), self.segmenter.manifest.fingerprint
        is_small = np.prod(np.divide(training.extent_mm[1], training.spacing_mm[0])) < SMALL_VOXELS
        # One small scan leaves cores idle between its steps; two large ones would double the memory.
        results = threaded(self._predict, tasks, 2) if is_small and cores() > 1 else map(self._predict, tasks)
        writing: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer, progress("Predicting") as update:
            writer.submit(start_numba)
            for done, result in enumerate(results, 1):
                if result:
                    if writing:
                        writing.result()  # a full disk ends the batch
                    writing = writer.submit(self._write, *result)
                update(done / len(scans), f"{done} of {len(scans)}")
            if writing:
                writing.result()
        return self._tally

    def _load(self, scan: tuple[str, tuple[Path, ...]]) -> _Task | None:
        """None for a scan that is done, or cannot be predicted; the tally says which."""
        case, paths = scan
        try:
            source = self.segmenter.open(paths, self.request.reading)
            if self.request.label_format == "dicom-seg" and not source.dicom_frames:
                raise MpvError(f"{source.path} is not DICOM, so no DICOM SEG can refer to it. Choose another --format.")
            record = self._record(case, paths, source)
            status = Status.TO_DO if self.request.overwrite else self.folder.status(case, record)
            if status is Status.TO_DO:
                return _Task(case, record, source, load_image(source))
            self._draw_again(case, source, (self.folder.record(case) or record).names[0])
            if status is Status.CORRECTED:
                self._tally.corrected.append(case)
            self._tally.skipped.append(case)
        except MpvError as error:
            self._tally.failures.append(str(error))
        return None

    def _predict(self, task: _Task | None) -> tuple[_Task, Prediction] | None:
        if task is None:
            return None
        request = self.request
        maps = request.probabilities or request.uncertainty
        return task, self.segmenter.predict_loaded(
            task.source, task.image, views=request.views, dense=request.dense, maps=maps
        )

    def _write(self, task: _Task, prediction: Prediction) -> None:
        source, record, indices = task.source, task.record, range(self.data.class_count)
        contents: list[bytes | IO[bytes]] = [prediction.file_bytes(split_name(record.names[0])[1])]
        if self.request.probabilities:
            files = [range(index, index + 1) for index in indices[1:]] if source.is_picture_file else [indices]
            contents += [fractions_file(map(prediction.stored_probability, file), len(file), source) for file in files]
        if self.request.uncertainty:
            contents.append(fractions_file([prediction.stored_uncertainty()], 1, source))
        record.quality = prediction.quality
        self.folder.write(task.case, record, dict(zip(record.names, contents, strict=True)))
        if draw := self.request.draw:
            written = self.folder.prediction(record.names[0])
            self.folder.write_pictures(task.case, written, draw(task.image, prediction.labels, written))
        self._tally.written.append(task.case)
        self._tally.notes += prediction.source.notes

    def _record(self, case: str, paths: tuple[Path, ...], source: Source) -> Record:
        with errors_about(source.path):
            recipe, contents = self.recipes[0], digest_files(source.files)
        if recipe != self.recipes[1]:
            if (earlier := self.folder.record(case)) and earlier.recipe == self.recipes[1]:
                recipe = earlier.recipe
            elif not open_scan(paths, series=self.request.reading.series).oriented:
                contents = digest_text(contents, self._orientation)  # which is then part of the input
        names = self._names(case, paths)
        scan = path_cell(paths, self.folder.path)
        scan = quote(scan, errors="surrogateescape") if without_patient_name(scan, paths[0]) == scan else ""
        return Record(recipe=recipe, input_path=place_of(paths), input_contents=contents, scan=scan, names=names)

    def _names(self, case: str, scan: tuple[Path, ...]) -> list[str]:
        """A scan's files in the output folder, in the order in which `_write` makes them."""
        names = [file_name(case, scan, self.request.label_format)]
        if self.request.probabilities:
            names += probability_names(case, output_suffix(scan[0]), self.data.classes)
        if self.request.uncertainty:
            names.append(f"uncertainty/{file_name(case, scan)}")
        return names

    def _draw_again(self, case: str, source: Source, name: str) -> None:
        """Where the pictures are missing, from an earlier release, or of a label map that has been corrected."""
        draw, classes, present = self.request.draw, self.data.classes, self.folder.prediction(name)
        if draw and not self.folder.has_pictures(case, present):
            stored = on_grid_of(open_labels(self.folder.path / name, self._orientation), source)
            labels = load_labels(stored, classes, self.data.ignore_label)
            labels = LabelMap(labels.lookup(classes)[labels.indices], np.array([0, *classes]), labels.grid)
            self.folder.write_pictures(case, present, draw(load_image(source), labels, present))
