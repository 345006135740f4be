"""A folder of predictions, with a record of what made each, so that no work is repeated or overwritten."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from mpunet_variants.errors import MpvError
from mpunet_variants.reports.colours import colour_tables
from mpunet_variants.reports.quality import Quality, quality_files
from mpunet_variants.settings.schema import Data
from mpunet_variants.support.console import say
from mpunet_variants.support.files import write_bytes
from mpunet_variants.workflows.claims import RECORDS, Stamped


def write_overview(folder: Path, data: Data) -> dict[str, Quality]:
    """Write the quality table and page of all the folder's predictions, and the viewers' colour tables."""
    with FileLock(folder / RECORDS / "lock"):  # batches may share a folder
        records = {path.stem: _read_record(path) for path in (folder / RECORDS).glob("*.json")}
        scans = {
            case: record.quality
            for case, record in records.items()
            if record and record.quality and (folder / next(iter(record.files))).exists()
        }
        for name, content in (quality_files(scans, data.classes) | colour_tables(data.classes)).items():
            file = Stamped(folder / name)
            if file.is_other_work():
                kept = next(
                    p for n in count(1) if not (p := file.path.with_stem(f"{file.path.stem}_yours{n}")).exists()
                )
                file.path.rename(kept)
                say(f"{file.path} had been edited, so it is kept as {kept.name}.")
            file.write(content)
    return scans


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


class Record(BaseModel):
    recipe: str  # a digest of the model and of the options that affect the labels
    input_path: str  # digests too
    input_contents: str
    files: dict[str, str] = {}  # each output's SHA-256, by its path in the folder
    replaced: dict[str, str] = {}  # the same for the record before
    quality: Quality | None = None


def _read_record(path: Path) -> Record | None:
    try:
        return Record.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


@dataclass(frozen=True)
class Outputs:
    folder: Path
    overwrite: bool

    def is_done(self, case: str, wanted: Record, names: list[str]) -> bool:
        """Whether these files already hold this work. Raises if writing them would destroy other work."""
        if self.overwrite:
            return False
        record = _read_record(self._record_path(case))
        found = {name: self._digest(name) for name in names if (self.folder / name).exists()}
        present = list(found)
        intact = record is not None and found.items() <= {*record.files.items(), *record.replaced.items()}
        if record and intact and record.recipe == wanted.recipe:
            if record.input_contents == wanted.input_contents:
                return present == names and found.items() <= record.files.items()
            if record.input_path == wanted.input_path:
                return False  # the scan itself was replaced, so its prediction is stale
        if present:
            origin = "another model, other options or another scan" if intact else "something else, or edited since"
            raise MpvError(
                f"{self.folder / present[0]} exists, made by {origin}. Choose another folder, or add --overwrite."
            )
        return False

    def write(self, case: str, record: Record, files: dict[str, bytes]) -> None:
        """The record goes first and still vouches for the files it replaces, so a kill at any moment loses nothing."""
        record.files = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        old = _read_record(self._record_path(case))
        record.replaced = old.files if old else {}
        for name in record.replaced.keys() - files.keys():  # maps that were not asked for this time
            if old and (old.recipe, old.input_contents) == (record.recipe, record.input_contents):
                record.files[name] = record.replaced[name]
            elif self._digest(name) == record.replaced[name]:
                (self.folder / name).unlink()  # they would pass for this prediction's
        write_bytes(self._record_path(case), record.model_dump_json().encode())
        for name, content in files.items():
            write_bytes(self.folder / name, content)

    def _record_path(self, case: str) -> Path:
        return self.folder / RECORDS / f"{case}.json"

    def _digest(self, name: str) -> str | None:
        path = self.folder / name
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
