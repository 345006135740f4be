"""A folder of scans in the form that training samples from, mapped into memory a few at a time."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import Literal

import numpy as np
from cachetools import LRUCache
from isal import isal_zlib
from pydantic import BaseModel, ValidationError
from scipy import ndimage

from mpunet_variants.support.files import atomic, write_bytes
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED, Image, LabelMap

HELD_BYTES = 1024 * 2**20
MAPPED_FROM_BYTES = 8 * 2**20  # smaller arrays are read, since each map holds a file descriptor
POINTS_PER_CLASS = 2000
APART_VOXELS = 4
PARTS = ("image", "labels", "points")
ENTRY = re.compile(r"([0-9a-f]{32}(?:-[\w-]+)?)\.(?:json|(?:image|labels|points)\.npy)")
PARTIAL = re.compile(r"\.[0-9a-f]{32}\.part")


class CaseProperties(BaseModel):
    """What planning and checking need of a case. Lists follow `values`, without the background."""

    version: Literal[2] = 2  # raise it when an entry's meaning changes, and old ones are made again
    key: str
    digest: str  # of the image's voxels, whatever their format and axis order
    shape: tuple[int, ...]
    voxel_to_world: list[list[float]]
    scaling: list[list[float]]
    oriented: bool
    non_finite: int
    values: list[int]
    counts: list[int]
    outline: int  # in a picture, the pixel edges between different labels
    fingerprint: list[float]
    lateral_mm: list[tuple[float, float]]  # mean and standard deviation of the offset to the right of the centre
    in_padding: dict[int, int] = {}  # voxels of each label that were cropped with the image's padding
    names: dict[int, str] = {}  # of the labels, where the files give them

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, np.array(self.voxel_to_world))


@dataclass(frozen=True, eq=False)
class CachedCase:
    image: Image
    labels: LabelMap
    points: np.ndarray  # (label values without the background, POINTS_PER_CLASS, 3) voxel indices

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"image": self.image.voxels, "labels": self.labels.indices, "points": self.points}


def describe_case(key: str, image: Image, labels: LabelMap, *, oriented: bool) -> tuple[CaseProperties, CachedCase]:
    flat = labels.indices.reshape(-1)
    where = np.flatnonzero(flat != 0)
    where = where[flat[where] != IGNORED]
    counts = np.bincount(flat[where], minlength=len(labels.values))[1:]
    voxels = np.stack(np.unravel_index(where[np.argsort(flat[where], kind="stable")], image.grid.shape), axis=-1)
    points = _sampling_points(voxels, counts)
    lateral = (points - (np.array(image.grid.shape) - 1) / 2) @ image.grid.voxel_to_world[image.grid.across, :3]
    digest = hashlib.sha256(str(image.grid.shape).encode())
    for plane in image.voxels:
        digest.update(plane.astype(np.float32).data)
    properties = CaseProperties(
        key=key,
        digest=digest.hexdigest()[:32],
        shape=image.grid.shape,
        voxel_to_world=image.grid.voxel_to_world.tolist(),
        scaling=image.scaling.tolist(),
        oriented=oriented,
        non_finite=image.non_finite,
        values=labels.values[1:].tolist(),
        counts=counts.tolist(),
        outline=_outline(labels) if image.grid.is_picture else 0,
        fingerprint=image.fingerprint(),
        lateral_mm=[(float(row.mean()), float(row.std())) for row in lateral],
    )
    return properties, CachedCase(image, labels, points)


def _outline(labels: LabelMap) -> int:
    indices = np.where(labels.indices == IGNORED, 0, labels.indices)
    return sum(int(np.count_nonzero(np.diff(indices, axis=axis))) for axis in range(3))


def _sampling_points(voxels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Draw from each class's run of `voxels`. Small pieces that lie apart get more than their size would earn."""
    cells = tuple((voxels // APART_VOXELS).T)
    occupied = np.zeros(voxels.max(axis=0, initial=0) // APART_VOXELS + 1, bool)
    occupied[cells] = True
    pieces, rng = ndimage.label(occupied, np.ones((3, 3, 3)))[0][cells], np.random.default_rng(0)
    points = np.empty((len(counts), POINTS_PER_CLASS, 3), np.int32)
    for row, run in zip(points, np.split(np.arange(len(voxels)), np.cumsum(counts)), strict=False):
        weights = np.bincount(pieces[run])[pieces[run]] ** -0.5
        row[:] = voxels[rng.choice(run, POINTS_PER_CLASS, p=weights / weights.sum())]
    return points


class _Named(BaseModel):
    key: str
    digest: str


class _Entry(CaseProperties):
    """A properties as it is stored."""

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
        """An entry is its own record: a properties, of any version, that holds the digest it is named by."""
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
