"""Take an output folder or file, unless it holds other work."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.errors import MpvError
from mpunet_variants.support.files import digest_text, relative, write_bytes

RECORDS = ".mpv"
REPORT_TABLES = ("scores", "files", "trainings", "curves", "pooled", "roc")
REPORT_FILES = (*(f"{name}.csv" for name in REPORT_TABLES), "report.html", "tables", "figures")


def claim_folder(
    folder: Path, command: str, *inputs: Path, overwrite: bool, names: Collection[str] = REPORT_FILES
) -> None:
    """Take a folder for a report, unless it holds the results of other inputs."""
    marker = folder / RECORDS / ("report" if names is REPORT_FILES else command)
    purpose = digest_text(command, [relative(path, folder) for path in inputs]).encode()
    taken = [name for name in names if (folder / name).exists()]
    if taken and not overwrite and not (marker.is_file() and marker.read_bytes() == purpose):
        raise MpvError(f"{folder / taken[0]} exists, from other work. Choose another folder, or add --overwrite.")
    write_bytes(marker, purpose)


@dataclass(frozen=True)
class Stamped:
    """A file that a command writes anew each time. Its stamp tells whether it is still as the command left it."""

    path: Path
    purpose: str = ""

    @property
    def _stamp(self) -> Path:
        return self.path.parent / RECORDS / f"{self.path.name}.stamp"

    def _digest(self, content: bytes) -> str:
        return hashlib.sha256(self.purpose.encode() + content).hexdigest()

    def is_other_work(self) -> bool:
        known = self._stamp.read_text() if self._stamp.is_file() else ""
        return self.path.exists() and self._digest(self.path.read_bytes()) not in known

    def write(self, content: bytes) -> None:
        """The stamp goes first and also vouches for the file that is replaced, in case of a kill between the two."""
        contents = [content, *([self.path.read_bytes()] if self.path.is_file() else [])]
        write_bytes(self._stamp, " ".join(map(self._digest, contents)).encode())
        write_bytes(self.path, content)
