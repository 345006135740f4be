"""Writes that either finish or change nothing, locks, and digests."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mpunet_variants.errors import MpvError

PathLike = str | os.PathLike[str]


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def relative(file: Path, folder: Path) -> str:
    """A path for a table in `folder`: relative, so that the table and the file can move together."""
    # Not through the file's own link: data managers keep contents under names that say nothing.
    file, folder = file.parent.resolve() / file.name, folder.resolve()
    return Path(os.path.relpath(file, folder) if file.drive == folder.drive else file).as_posix()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MpvError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Free some space or use a folder that you may write to, then run the command again."
        ) from error


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is complete; `durable` also outlasts a power cut."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with _writing(path):
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    with atomic(path, durable=durable) as file:
        file.write(content)


def check_writable(folder: Path) -> None:
    """Fail now, not after the work."""
    from tempfile import TemporaryFile

    with _writing(folder / "files"), TemporaryFile(dir=folder):
        pass


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`. The system frees the lock however this process ends.

    Without `flock`, as on some Lustre mounts, filelock takes the file's existence as the lock. It can then tell that
    the holder was killed only on the holder's own machine.
    """
    from filelock import FileLock, Timeout

    check_writable(folder)
    lock = FileLock(folder / ".lock", blocking=False)
    with _writing(folder / ".lock"):
        try:
            lock.acquire()
        except Timeout:
            raise MpvError(
                f"Another mpv process is already working on {folder}. Wait for it, or stop it. If none is running on "
                f"any machine, remove {folder / '.lock'}, which a kill can leave on a file system such as Lustre."
            ) from None
    try:
        for leftover in folder.glob(f".{'[0-9a-f]' * 32}.part"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the files' contents alone, so that it survives moving them."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


def digest_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read_text(path: Path) -> str:
    """Read a file that a user saved, in UTF-8, UTF-16 or Windows-1252."""
    from ftfy import guess_bytes  # It goes by rules; detectors that count letters misread short tables.

    try:
        return guess_bytes(path.read_bytes())[0].removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError as error:
        raise MpvError(f"{path} is cut short, or is not text. Save it again as UTF-8.") from error
    except OSError as error:
        raise MpvError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
