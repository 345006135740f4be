"""A folder of scans in the form that training samples from, mapped into memory a few at a time."""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np
from cachetools import LRUCache
from isal import isal_zlib
from pydantic import BaseModel, ValidationError

from mpunet_variants.cohort.properties import CachedCase, CaseProperties, describe_case
from mpunet_variants.support.files import atomic, write_bytes
from mpunet_variants.volumes.volume import Image, LabelMap

__all__ = ["Cache", "CachedCase", "CaseProperties", "describe_case"]

HELD_BYTES = 1024 * 2**20
MAPPED_FROM_BYTES = 8 * 2**20  # smaller arrays are read, since each map holds a file descriptor
PARTS = ("image", "labels", "points")
ENTRY = re.compile(r"([0-9a-f]{32}(?:-[\w-]+)?)\.(?:json|(?:image|labels|points)\.npy)")
PARTIAL = re.compile(r"\.[0-9a-f]{32}\.part")


class _Named(BaseModel):
    key: str
    digest: str


class _Entry(CaseProperties):
    """A case's properties as they are stored."""

    checksum: int  # of the properties and the arrays


class Cache:
    """Entries are named by their files' contents, so a stale one is never used, and any may be deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: LRUCache[str, CachedCase] = LRUCache(HELD_BYTES, _held_size)
        self._lock = threading.Lock()
        self._verified: set[tuple[object, ...]] = set()

    def properties(self, key: str) -> CaseProperties | None:
        """The entry's properties if the entry is whole; a power cut may have left it short, or full of zeros."""
        try:
            entry = _Entry.model_validate_json((self.folder / f"{key}.json").read_bytes())
            properties = CaseProperties(**entry.model_dump(exclude={"checksum"}))
            if (state := self._state(key)) not in self._verified:
                arrays = (np.load(self._path(key, part), mmap_mode="r") for part in PARTS)
                if _checksum(properties, arrays) != entry.checksum:
                    return None
                self._verified.add(state)
        except (OSError, EOFError, ValueError, SyntaxError, TokenError, ValidationError):
            return None
        return properties

    def put(self, properties: CaseProperties, scan: CachedCase) -> None:
        for part, array in scan.arrays.items():
            with atomic(self._path(properties.key, part), durable=False) as file:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(array.reshape(-1).data)  # unlike np.save, this keeps the reason for a failure
        entry = _Entry(**properties.model_dump(), checksum=_checksum(properties, scan.arrays.values()))
        write_bytes(self.folder / f"{properties.key}.json", entry.model_dump_json().encode(), durable=False)
        self._verified.add(self._state(properties.key))

    def scan(self, properties: CaseProperties) -> CachedCase:
        with self._lock:
            if properties.key not in self._held:
                voxels, indices, points = (self._array(properties.key, part) for part in PARTS)
                grid = properties.grid
                image = Image(voxels, grid, np.array(properties.scaling, np.float32))
                self._held[properties.key] = CachedCase(
                    image, LabelMap(indices, np.array([0, *properties.values]), grid), points
                )
            return self._held[properties.key]

    def derived(self, properties: CaseProperties, name: str, change: Callable[[Image], Image]) -> CaseProperties:
        """Cache a scan once more, with its image changed and its labels kept."""
        key = f"{properties.key}-{name}"
        if stored := self.properties(key):
            return stored.model_copy(update={"values": properties.values})
        scan = self.scan(properties)
        image = change(scan.image)
        result = properties.model_copy(update={"key": key, "scaling": image.scaling.tolist()})
        self.put(result, replace(scan, image=image))
        return result

    def keep_only(self, keys: set[str], *, with_derived: bool) -> None:
        """Remove entries of data that has since changed. `key-...` is derived from `key`."""
        paths = list(self.folder.glob("*"))
        for key in {match[1] for path in paths if (match := ENTRY.fullmatch(path.name))}:
            if (key.partition("-")[0] if with_derived else key) not in keys and self._is_own(key):
                for path in self._files(key):
                    path.unlink(missing_ok=True)
        for path in paths:
            if PARTIAL.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _is_own(self, key: str) -> bool:
        """An entry is its own record: properties, of any version, that hold the key it is named by."""
        try:
            return _Named.model_validate_json((self.folder / f"{key}.json").read_bytes()).key == key
        except (OSError, ValidationError):
            return False

    def _files(self, key: str) -> list[Path]:
        return [*(self._path(key, part) for part in PARTS), self.folder / f"{key}.json"]

    def _state(self, key: str) -> tuple[object, ...]:
        """Changes with any of the entry's files, so that each is verified once."""
        return key, *((stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, self._files(key)))

    def _path(self, key: str, part: str) -> Path:
        return self.folder / f"{key}.{part}.npy"

    def _array(self, key: str, part: str) -> np.ndarray:
        path = self._path(key, part)
        # Copy-on-write, because numba would compile every kernel again for read-only arrays.
        return np.asarray(np.load(path, mmap_mode="c" if path.stat().st_size > MAPPED_FROM_BYTES else None))


def _checksum(properties: CaseProperties, arrays: Iterable[np.ndarray]) -> int:
    total = isal_zlib.crc32(properties.model_dump_json().encode())
    for array in arrays:
        total = isal_zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), total)
        total = isal_zlib.crc32(array.reshape(-1).data, total)
    return int(total)


def _held_size(scan: CachedCase) -> int:
    return min(HELD_BYTES, sum(array.nbytes for array in scan.arrays.values()))
