"""A folder of predictions: what made each, so that no work is repeated, mixed or lost."""

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import IO, NamedTuple, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError, model_validator

from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.labels import load_labels, open_labels
from mpunet_variants.formats.reading import open_scan, split_name
from mpunet_variants.inference.quality import Quality
from mpunet_variants.inference.review import PresentLabels, Review, fill_review, find_review, prediction_id
from mpunet_variants.settings.schema import Data, Reading
from mpunet_variants.support.console import listed, notice, warn
from mpunet_variants.support.files import digest_files, digest_text, write_bytes
from mpunet_variants.support.provenance import RECORDS, OutputFolder

Scan = tuple[Path, ...]
CORRECTED = "corrected"  # where a corrected label map goes when it is replaced; beside it, it would pass for a case


class Record(BaseModel):
    """What made one case's prediction."""

    recipe: str  # a digest of the model and of the options that affect the labels
    input_path: str  # digests too
    input_contents: str
    scan: str = ""  # its files, from the folder and percent-encoded; not where their path shows a patient's name
    names: list[str] = []  # of its files in the folder, the label map first
    quality: Quality | None = None
    # Format 1 held the files' digests here, and those of the files that they replaced.
    files: dict[str, str] = Field({}, exclude=True)
    replaced: dict[str, str] = Field({}, exclude=True)

    @model_validator(mode="after")
    def _named(self) -> Self:
        self.names = self.names or list(self.files)
        if not self.names:
            raise ValueError("a record names its files")
        return self

    @property
    def purpose(self) -> str:
        return digest_text(self.recipe, self.input_contents)


class Pictures(NamedTuple):
    """What the review page shows of a case."""

    sheet: bytes  # a JPEG
    script: bytes  # the sheet's layout and labels


class Status(Enum):
    TO_DO = auto()
    DONE = auto()
    CORRECTED = auto()


@dataclass(frozen=True)
class PredictionFolder:
    path: Path

    def files(self, purpose: str = "") -> OutputFolder:
        return OutputFolder(self.path, purpose, aside=CORRECTED)

    def lock(self) -> FileLock:
        return FileLock(self.path / RECORDS / "lock")

    def record(self, case: str) -> Record | None:
        try:
            return Record.model_validate_json(self._record_path(case).read_bytes())
        except (OSError, ValidationError):
            return None

    def records(self) -> dict[str, Record]:
        """Of the cases whose label map is there."""
        found = {path.stem: self.record(path.stem) for path in sorted((self.path / RECORDS).glob("*.json"))}
        return {case: record for case, record in found.items() if record and (self.path / record.names[0]).exists()}

    def under_first_names(self, scans: Mapping[str, Scan], reading: Reading) -> list[tuple[str, Scan]]:
        """However it is reached, and wherever it has moved, a scan keeps the name under which it was predicted here."""
        records = self.records()
        by_place = {record.input_path: case for case, record in records.items()}
        names = {case: by_place.get(place_of(scan), case) for case, scan in scans.items()}
        unclaimed = {records[case].input_contents: case for case in sorted(records.keys() - names.values())}
        for case in (case for case in scans if unclaimed and names[case] not in records):
            with suppress(MpvError, OSError):  # reported when the scan is read
                contents = digest_files(open_scan(scans[case], series=reading.series, echo=reading.echo).files)
                if first := unclaimed.pop(contents, "") or unclaimed.pop(
                    digest_text(contents, reading.orientation), ""
                ):
                    notice(f"{scans[case][0]} is the scan that was predicted here as {first}, and keeps that name.")
                    names[case] = first
        return [(names[case], scan) for case, scan in scans.items()]

    def is_corrected(self, record: Record) -> bool:
        name = record.names[0]
        if record.files:
            return self.files().digest(name) not in (None, record.files[name], record.replaced.get(name))
        return (self.path / name).exists() and not self.files().wrote(name)

    def status(self, case: str, wanted: Record) -> Status:
        """Raises if the files that `wanted` names hold other work."""
        record = self._migrated(case)
        if not record:
            self.files(wanted.purpose).claim(wanted.names, overwrite=False)
            return Status.TO_DO
        labels = self.path / record.names[0]
        if not labels.exists():
            return Status.TO_DO
        if record.purpose == wanted.purpose:
            if self.is_corrected(record):
                return Status.CORRECTED
            done = all(map(self.files(wanted.purpose).is_this_work, wanted.names))
            return Status.DONE if done else Status.TO_DO
        if self.is_corrected(record):
            raise MpvError(
                f"{labels} was corrected by hand, but its scan or model has changed since. Choose another folder, "
                f"or add --overwrite, which keeps the correction in {self.path / CORRECTED}."
            )
        if record.input_path != wanted.input_path or record.recipe != wanted.recipe:
            raise MpvError(f"{labels} was made from another scan or model. Choose another folder, or add --overwrite.")
        return Status.TO_DO  # the scan itself was replaced, so its prediction is stale

    def write(self, case: str, record: Record, contents: dict[str, bytes | IO[bytes]]) -> None:
        """The label map goes last, so that a kill at any moment leaves the case to do."""
        files, old = self.files(record.purpose), self._migrated(case)
        further = [name for name in old.names if name not in contents] if old else []
        # Maps that were not asked for this time still hold, if nothing else has changed. A second label map never does.
        kept = [name for name in further if old and old.purpose == record.purpose and name != old.names[0]]
        for name in set(further) - set(kept):
            files.remove(name)
        record = record.model_copy(update={"names": [*record.names, *kept]})
        write_bytes(self._record_path(case), record.model_dump_json().encode())
        for name in reversed(contents):
            files.write(name, contents[name])

    def prediction(self, name: str) -> str:
        """What verdicts and pictures call this label map, as it is now."""
        return prediction_id(str(self.files().digest(name)))

    def has_pictures(self, case: str, prediction: str) -> bool:
        return all(map(self.files(prediction).is_this_work, picture_names(case)))

    def write_pictures(self, case: str, prediction: str, pictures: Pictures) -> None:
        """The old ones go first and the sheet last, so that a kill never leaves one's labels on the other's slices."""
        files, names = self.files(prediction), picture_names(case)
        for name in names:
            files.remove(name)
        for name, content in reversed(list(zip(names, pictures, strict=True))):
            files.write(name, content, durable=False)

    def review(self) -> Review:
        """Raises only if `review.csv` cannot be read at all."""
        review = find_review(self.path)
        if review.path.exists():
            records = self.records()
            names = {split_name(path.name)[0]: path.name for path in self.path.iterdir() if split_name(path.name)[1]}
            names |= {case: record.names[0] for case, record in records.items()}

            def labels_of(case: str) -> PresentLabels:
                is_corrected = case in records and self.is_corrected(records[case])
                return PresentLabels(self.path / names[case], self.prediction(names[case]), is_corrected)

            fill_review(review, names, labels_of)
        return review

    def remove(self, case: str) -> None:
        if record := self._migrated(case):
            for name in [*record.names, *picture_names(case)]:
                self.files().remove(name)
            self._record_path(case).unlink()

    @contextmanager
    def reserved(self, recipes: list[str], cases: Collection[str], *, overwrite: bool) -> Iterator[None]:
        """Keep other models and options out of the folder; runs of the same `recipes` may share it."""
        running = self.path / RECORDS / "running"
        running.mkdir(parents=True, exist_ok=True)
        own = FileLock(running / f"{recipes[0]}.{uuid.uuid4().hex}")
        with self.lock():
            if any(_is_held(lock) and lock.stem not in recipes for lock in list(running.iterdir())):
                raise MpvError(
                    f"Another mpv process is predicting into {self.path} with another model or other options. "
                    "Choose another folder."
                )
            others = [case for case, record in self.records().items() if record.recipe not in recipes]
            if staying := [case for case in others if not overwrite or case not in cases]:
                raise MpvError(
                    f"{self.path} holds predictions by another model or with other options: {listed(staying)}. Mixing "
                    "them would falsify the measures. Choose another folder, or predict them all with --overwrite."
                )
            # A table that cannot be read is named after the run, unless its verdicts are about to lose their meaning.
            with nullcontext() if overwrite else suppress(MpvError):
                self.review().remember()
            for case in others:  # at once, or a stop midway would leave a mix
                self.remove(case)
            own.acquire()
        try:
            yield
        finally:
            own.release()
            Path(own.lock_file).unlink(missing_ok=True)

    def _migrated(self, case: str) -> Record | None:
        """The case's record, after moving a format 1 record's digests into the folder's stamps."""
        record = self.record(case)
        if record and record.files:
            files = self.files(record.purpose)
            for name, digest in record.files.items():
                files.adopt(name, [digest])
                if name in record.replaced and files.digest(name) == record.replaced[name] != digest:
                    self.files().adopt(name, [record.replaced[name]])  # killed between the record and the file
            sheet = picture_names(case)[0]
            files.adopt(sheet, filter(None, [files.digest(sheet)]))
            record.files = record.replaced = {}
            write_bytes(self._record_path(case), record.model_dump_json().encode())
        return record

    def _record_path(self, case: str) -> Path:
        return self.path / RECORDS / f"{case}.json"


def _is_held(path: Path) -> bool:
    """Whether the run that made this lock is alive. A dead one's lock is removed."""
    try:
        with FileLock(path, blocking=False):
            path.unlink(missing_ok=True)
    except Timeout:
        return True
    return False


def remove_predictions(folder: Path, cases: Iterable[str] | None = None) -> None:
    """Delete what mpv wrote for these cases, or for all. A corrected label map is moved aside."""
    predictions = PredictionFolder(folder)
    predictions.review().remember()
    for case in predictions.records() if cases is None else cases:
        predictions.remove(case)


def read_review(folder: Path) -> Review:
    """The folder's `accepted` and `rejected` cases. Warns of verdicts that do not count; raises if one is unclear."""
    review = PredictionFolder(folder).review()
    for remark in review.remarks:
        warn(remark)
    raise_all(review.problems)
    return review


def read_recipes(folder: Path) -> dict[str, str]:
    """For each case, a digest of the model and the options that made it."""
    return {case: record.recipe for case, record in PredictionFolder(folder).records().items()}


def read_quality(folder: Path) -> dict[str, Quality]:
    """Of each prediction in the folder. One that was corrected by hand has its own volumes."""
    predictions, data = PredictionFolder(folder), read_classes(folder)
    found = {}
    for case, record in predictions.records().items():
        if quality := record.quality:
            corrected = predictions.is_corrected(record)
            found[case] = _of_correction(quality, folder / record.names[0], data) if corrected else quality
    return found


def _of_correction(predicted: Quality, path: Path, data: Data | None) -> Quality:
    names = data.classes if data else {}
    try:
        labels = load_labels(open_labels(path), names, data.ignore_label if data else None)
    except MpvError:
        return predicted.of_correction({}, "unreadable")
    counts, voxel_mm3 = labels.counts(), labels.grid.voxel_mm3
    return predicted.of_correction({name: round(counts.get(value, 0) * voxel_mm3, 3) for value, name in names.items()})


def place_of(scan: Scan) -> str:
    return digest_text([str(path.resolve()) for path in scan])


def picture_names(case: str) -> tuple[str, str]:
    """In the order of `Pictures`."""
    return f"qc/{case}.jpg", f"qc/{case}.js"


def probability_names(case: str, suffix: str, classes: Collection[int]) -> list[str]:
    """A volume's classes share a file, after the background. A picture has one for each foreground class."""
    parts = [f"_{value}" for value in classes] if suffix == ".png" and len(classes) > 1 else [""]
    return [f"probabilities/{case}{part}{suffix}" for part in parts]


def write_classes(folder: Path, data: Data) -> None:
    """Leave the class names with the predictions, for whatever reads them next."""
    write_bytes(folder / RECORDS / "classes", data.model_dump_json().encode())


def read_classes(folder: Path) -> Data | None:
    try:
        return Data.model_validate_json((folder / RECORDS / "classes").read_bytes())
    except (OSError, ValidationError):
        return None
