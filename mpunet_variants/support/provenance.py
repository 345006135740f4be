"""The one record of what mpv wrote. Nothing else, and nothing that has changed since, is replaced or deleted."""

import hashlib
import io
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import notice
from mpunet_variants.support.files import atomic, check_writable, digest_text, relative, write_bytes

RECORDS = ".mpv"
STAMP = ".stamp"


def purpose_of(command: str, inputs: Iterable[Path], folder: Path) -> str:
    """What tells one piece of work in `folder` from another. It survives moving the folder with its inputs."""
    return digest_text(command, [relative(path, folder) for path in inputs])


@dataclass(frozen=True)
class OutputFolder:
    """A folder that mpv writes into. Names are relative to it, and may lead into subfolders.

    Each written file has a stamp under `.mpv/`, with the SHA-256 of its content and the `purpose` that it served.
    """

    path: Path
    purpose: str = ""
    aside: str = ""  # a subfolder for what is moved aside; without one, it stays here under another name

    def claim(self, names: Iterable[str], *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        """Before any work, refuse names that hold other work. `inputs` are refused even with `overwrite`."""
        taken = [name for name in names if (self.path / name).exists()]
        protected = {path.resolve() for path in inputs} if taken else set()
        for name in taken:
            target = self.path / name
            if target.resolve() in protected:
                raise MpvError(f"{target} is an input, and is never overwritten. Choose another name with -o.")
            if not overwrite and not self.is_this_work(name):
                edited = self._stamp(name).exists() and not self.wrote(name)
                origin = "has been edited since mpv wrote it" if edited else "exists, from other work"
                kept = "" if self.wrote(name) else f", which keeps it as {self._free_name(name)}"
                raise MpvError(f"{target} {origin}. Choose another output, or add --overwrite{kept}.")
        check_writable(self.path)

    def write(self, name: str, content: bytes | IO[bytes], *, durable: bool = True) -> Path:
        """Write a file whole. Whatever is in its place and is not mpv's own is first moved aside."""
        stream: Any = io.BytesIO(content) if isinstance(content, bytes) else content
        stream.seek(0)
        target, digest = self.path / name, hashlib.file_digest(stream, "sha256").hexdigest()
        replaced = self.digest(name)
        if target.exists() and replaced != digest and not self.wrote(name):
            self.set_aside(name)
        # The stamp goes first and still vouches for the file that is replaced, in case of a kill between the two.
        kept = [token for token in self._tokens(name) if replaced and replaced != digest and token.startswith(replaced)]
        self._write_stamp(name, [f"{digest}:{self.purpose}", *kept[:1]])
        stream.seek(0)
        with stream, atomic(target, durable=durable) as file:
            shutil.copyfileobj(stream, file)
        return target

    def remove(self, name: str) -> None:
        """Delete a file that would pass for part of new work. If edited, it is moved aside; a stranger is left."""
        if self.wrote(name):
            (self.path / name).unlink()
        elif self._stamp(name).exists() and (self.path / name).exists():
            self.set_aside(name)
        self._stamp(name).unlink(missing_ok=True)

    def set_aside(self, name: str) -> None:
        kept = self._free_name(name)
        kept.parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(kept)
        reason = (
            "has been edited since mpv wrote it" if self._tokens(name) else "is not on mpv's record of its own files"
        )
        notice(f"{self.path / name} {reason}, so it is kept as {kept}.")

    def adopt(self, name: str, digests: Iterable[str]) -> None:
        """Record that mpv wrote a file with one of these SHA-256 digests, as another record has shown."""
        self._write_stamp(name, [f"{digest}:{self.purpose}" for digest in digests])

    def wrote(self, name: str) -> bool:
        """Whether the file is there, as mpv wrote it."""
        recorded = {token.partition(":")[0] for token in self._tokens(name)}
        return bool(recorded) and self.digest(name) in recorded

    def names(self, subfolder: str = "") -> list[str]:
        """Every name on record, whether or not its file is still as it was written."""
        root = self.path / RECORDS
        return sorted(p.relative_to(root).as_posix().removesuffix(STAMP) for p in (root / subfolder).rglob(f"*{STAMP}"))

    def digest(self, name: str) -> str | None:
        if not (self.path / name).is_file():
            return None
        with (self.path / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_this_work(self, name: str) -> bool:
        """Whether the file is there, as mpv wrote it for this purpose."""
        if self._stamp(name).exists():
            return f"{self.digest(name)}:{self.purpose}" in self._tokens(name)
        # Format 1 marked a whole folder. Edits cannot be told there, so `write` moves aside whatever differs.
        markers = (self.path / RECORDS / marker for marker in ("report", "measure"))
        return any(marker.is_file() and marker.read_text() == self.purpose for marker in markers)

    def _stamp(self, name: str) -> Path:
        return self.path / RECORDS / f"{name}{STAMP}"

    def _tokens(self, name: str) -> list[str]:
        stamp = self._stamp(name)
        tokens = stamp.read_text(errors="replace").split() if stamp.is_file() else []
        if tokens and ":" not in tokens[0] and (self.path / name).is_file():
            # Format 1 had one digest of the purpose and the content.
            joint = hashlib.sha256(self.purpose.encode() + (self.path / name).read_bytes()).hexdigest()
            return [f"{self.digest(name)}:{self.purpose}"] if joint in tokens else []
        return tokens

    def _write_stamp(self, name: str, tokens: list[str]) -> None:
        write_bytes(self._stamp(name), " ".join(tokens).encode(), durable=False)  # losing it errs on the safe side

    def _free_name(self, name: str) -> Path:
        target = self.path / self.aside / name
        if not target.exists():
            return target
        suffix = "".join(target.suffixes[-2:]) if name.endswith((".nii.gz", ".seg.nrrd")) else target.suffix
        stem = target.name.removesuffix(suffix)
        return next(path for n in count(1) if not (path := target.with_name(f"{stem}_yours{n}{suffix}")).exists())
