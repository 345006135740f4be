"""Find the scans in a folder, and name them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpunet_variants.support.tables import normal_text
from mpunet_variants.volumes.reading import is_picture_file, split_name

CHANNEL_SUFFIX = re.compile(r"(.+)_(00\d\d)")


def entries(folder: Path) -> list[Path]:
    """A folder's contents, without what operating systems leave in it."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def child(folder: Path, *names: str) -> Path | None:
    """The entry with one of these names, in any letter case."""
    found = {path.name.lower(): path for path in entries(folder)}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def is_dicom_series(folder: Path) -> bool:
    files = [path for path in entries(folder) if path.is_file() and path.name.upper() != "DICOMDIR"]
    files = [path for path in files if not is_picture_file(path)]
    if any(split_name(path.name)[1] not in ("", ".dcm") for path in files):
        return False
    return any(_is_dicom(path) for path in files)


def _is_dicom(path: Path) -> bool:
    if split_name(path.name)[1] == ".dcm":
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def scans_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield (case name, path) for the scan files in a folder, and the DICOM series at any depth below it.

    Pictures beside volumes are previews, and are skipped.
    """
    found = list(_scans_in(folder))
    yield from [scan for scan in found if not is_picture_file(scan[1])] or found


def _scans_in(folder: Path) -> Iterator[tuple[str, Path]]:
    paths = entries(folder)
    headers = {name for name, suffix in (split_name(path.name) for path in paths) if suffix.startswith(".hdr")}
    for path in paths:
        name, suffix = split_name(path.name)
        if path.is_dir():
            yield from ((normal_text("_".join(s.relative_to(folder).parts)), s) for s in _series_below(path))
        elif suffix and not (suffix.startswith(".img") and name in headers):
            yield normal_text(name), path


def _series_below(folder: Path) -> Iterator[Path]:
    if is_dicom_series(folder):
        yield folder
        return
    for path in entries(folder):
        if path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            yield from _series_below(path)


def by_name(scans: Iterable[tuple[str, Path]], problems: list[str]) -> dict[str, Path]:
    """Index scans by case name, noting every name that two of them give."""
    paths = defaultdict(list)
    for name, path in scans:
        paths[name].append(path)
    problems += [
        f"{' and '.join(map(str, same))} give the same case name, {name}. Rename or remove one."
        for name, same in paths.items()
        if len(same) > 1
    ]
    return {name: same[0] for name, same in paths.items()}


def with_channels_grouped(scans: dict[str, Path], whole: Iterable[str] = ()) -> dict[str, tuple[Path, ...]]:
    """Gather nnU-Net's `case_0000`, `case_0001`, ... under `case`. Names in `whole` stay as they are."""
    whole = set(whole)
    grouped: dict[str, tuple[Path, ...]] = defaultdict(tuple)
    for name, path in sorted(scans.items()):
        match = CHANNEL_SUFFIX.fullmatch(name)
        follows = match and match[1] not in scans and len(grouped.get(match[1], ())) == int(match[2])
        grouped[match[1] if match and follows and name not in whole else name] += (path,)
    return dict(grouped)
