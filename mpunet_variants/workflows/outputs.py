"""A folder of predictions, with a record of what made each, so that no work is repeated or overwritten."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mpunet_variants.cohort.cases import relative
from mpunet_variants.errors import MpvError
from mpunet_variants.settings.schema import Data
from mpunet_variants.support.files import digest_text, write_bytes

RECORDS = ".mpv"


def claim_folder(folder: Path, command: str, *inputs: Path, overwrite: bool) -> None:
    """Take a folder for a report, unless it holds the results of other inputs."""
    marker = folder / RECORDS / "report"
    purpose = digest_text(command, [relative(path, folder) for path in inputs]).encode()
    taken = [name for name in ("scores.csv", "report.html", "tables", "figures") if (folder / name).exists()]
    if taken and not overwrite and not (marker.is_file() and marker.read_bytes() == purpose):
        raise MpvError(f"{folder / taken[0]} exists, from other work. Choose another folder, or add --overwrite.")
    write_bytes(marker, purpose)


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


@dataclass(frozen=True)
class Outputs:
    folder: Path
    overwrite: bool

    def is_done(self, case: str, wanted: Record, names: list[str]) -> bool:
        """Whether these files already hold this work. Raises if writing them would destroy other work."""
        if self.overwrite:
            return False
        record = self._record(case)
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
        old = self._record(case)
        record.replaced = old.files if old else {}
        write_bytes(self._record_path(case), record.model_dump_json().encode())
        for name, content in files.items():
            write_bytes(self.folder / name, content)

    def _record_path(self, case: str) -> Path:
        return self.folder / RECORDS / f"{case}.json"

    def _record(self, case: str) -> Record | None:
        try:
            return Record.model_validate_json(self._record_path(case).read_bytes())
        except (OSError, ValidationError):
            return None

    def _digest(self, name: str) -> str | None:
        path = self.folder / name
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
