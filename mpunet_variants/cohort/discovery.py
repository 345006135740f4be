"""Find the scans in a folder, at any depth, and name whatever is passed over."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpunet_variants.cohort.contents import is_copy
from mpunet_variants.cohort.dicom_cases import dicom_scans, reason_to_skip, useful_name, without_patient_name
from mpunet_variants.cohort.names import Found, printable, split_contrast
from mpunet_variants.cohort.sorting import (
    images_among_labels,
    images_and_labels,
    other_contrasts,
    parts_of_label_maps,
    with_contents,
    with_final_names,
)
from mpunet_variants.formats.dicom_files import RTSTRUCT_CONVERTERS, Kind, dicom_kind
from mpunet_variants.formats.reading import is_picture_file, split_name
from mpunet_variants.support.console import listed, notice
from mpunet_variants.support.files import read_text
from mpunet_variants.support.grouping import by_key
from mpunet_variants.support.provenance import RECORDS, OutputFolder

CHANNEL_SUFFIX = re.compile(r"(.+)_(00\d\d)")
FILE_LIST = "list_of_files.txt"  # mpunet's folders may list their scans instead of holding them
# Sidecars, tables and notes, and the voxels that a header file names.
NO_SCAN = re.compile(
    r"thumbs\.db|desktop\.ini|dicomdir|readme.*|licen[cs]e.*|changes|"
    r".*\.(json|csv|tsv|xlsx|txt|md|pdf|html|xml|ya?ml|cfg|log|ctbl|bval|bvec|z?raw(\.gz)?)",
    re.IGNORECASE,
)


def entries(folder: Path) -> list[Path]:
    """A folder's contents, without what operating systems leave in it."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def child(folder: Path, *names: str) -> Path | None:
    """The entry with one of these names, in any letter case."""
    found = {path.name.lower(): path for path in entries(folder)}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


@dataclass
class Search:
    """The scans below a folder, and what was left out, by the reason."""

    root: Path
    series: str | None = None
    scans: list[Found] = field(default_factory=list)
    left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, root: Path, series: str | None = None) -> "Search":
        search = cls(root, series)
        search.scans = list(search._below(root, ()))
        if not all(is_picture_file(scan.path) for scan in search.scans):
            search.leave_out([scan for scan in search.scans if is_picture_file(scan.path)], "pictures beside volumes")
        search.scans = with_contents(search.scans)
        search.leave_out(parts_of_label_maps(search.scans), "further labels of cases that have a whole label map")
        search.leave_out(other_contrasts(search.scans), "contrasts that have no labels")
        search.scans = with_final_names(search.scans)
        return search

    def leave_out(self, scans: Iterable[Found], reason: str) -> None:
        unwanted = dict.fromkeys(scans)
        self.left_out[reason] += [scan.path for scan in unwanted]
        self.scans = [scan for scan in self.scans if scan not in unwanted]

    def report(self) -> None:
        for reason, paths in self.left_out.items():
            if paths:
                names = (printable(os.path.relpath(path, self.root)) for path in paths)
                notice(f"Left out of {self.root}, as {reason}: {listed(names)}.")

    def _below(self, folder: Path, folders: tuple[str, ...]) -> Iterator[Found]:
        paths = entries(folder)
        if listing := next((path for path in paths if path.name.lower() == FILE_LIST), None):
            paths += [folder / line.strip() for line in read_text(listing).splitlines() if line.strip()]
        headers = {name for name, suffix in (split_name(path.name) for path in paths) if suffix.startswith(".hdr")}
        holds_predictions = _holds_predictions(folder)
        own = set() if holds_predictions else set(OutputFolder(folder).names())
        kinds: dict[Path, Kind] = {}
        found = []
        for path in paths:
            stem, suffix = split_name(path.name)
            if path.is_dir():
                if not holds_predictions:  # its subfolders hold maps, pictures and earlier corrections
                    yield from self._in_subfolder(path, folders)
            elif path.name in own or (not suffix and NO_SCAN.fullmatch(path.name)):
                continue
            elif suffix in ("", ".dcm") and path.is_file() and (kind := dicom_kind(path)):
                kinds[path] = kind
            elif not suffix:
                self.left_out["files in no known format"].append(path)
            elif not (suffix.startswith(".img") and stem in headers):
                found.append(Found(path, folders, printable(stem), is_segmentation=suffix == ".seg.nrrd"))
        series = list(self._dicom(folder, folders, kinds))
        volumes = [scan for scan in found if series and scan.is_image and not is_picture_file(scan.path)]
        copies = [scan for scan in volumes if any(is_copy(scan.path, of.path, self.series) for of in series)]
        self.left_out["converted copies of the DICOM series beside them"] += [scan.path for scan in copies]
        yield from series + [scan for scan in found if scan not in copies]

    def _dicom(self, folder: Path, folders: tuple[str, ...], kinds: dict[Path, Kind]) -> Iterator[Found]:
        images = [file for file, kind in kinds.items() if kind in (Kind.SLICE, Kind.VOLUME)]
        for scan in dicom_scans(folder, kinds):
            if scan != self.root and (reason := reason_to_skip(scan, images, self.series)):
                self.left_out[reason].append(scan)
            elif scan == folder:
                yield Found(folder, folders[:-1], printable(Path(os.path.abspath(folder)).name))
            else:
                yield Found(scan, folders, printable(split_name(scan.name)[0]))
        for file, kind in kinds.items():
            if kind is Kind.SEGMENTATION:
                yield Found(file, folders, printable(split_name(file.name)[0]), is_segmentation=True)
            elif kind is Kind.RTSTRUCT:
                self.left_out[f"RTSTRUCT contours (convert them to masks, {RTSTRUCT_CONVERTERS})"].append(file)
            elif kind is Kind.OTHER:
                self.left_out["DICOM objects without an image"].append(file)

    def _in_subfolder(self, folder: Path, folders: tuple[str, ...]) -> Iterator[Found]:
        is_project = (folder / "config.yaml").exists() and (folder / "cases.csv").exists()
        if is_project or _holds_predictions(folder) or (folder / ".lock").exists():
            self.left_out["mpv's own work"].append(folder)
        elif not any(above.resolve() == folder.resolve() for above in folder.absolute().parents):  # a loop of links
            yield from self._below(folder, (*folders, printable(folder.name)))


def _holds_predictions(folder: Path) -> bool:
    return (folder / RECORDS / "classes").exists()


def scans_in(folder: Path) -> list[tuple[str, Path]]:
    """The case name and path of every scan below a folder."""
    return [(scan.name, scan.path) for scan in Search.of(folder).scans]


def scans_at(paths: list[Path], problems: list[str]) -> list[tuple[str, Path]]:
    """The case name and path of each label map that is named, or that lies in a named folder."""
    return _found_at(paths, problems, None, images_among_labels, "images")


def images_at(paths: list[Path], problems: list[str], series: str | None) -> list[tuple[str, Path]]:
    """Likewise of each image."""

    def labels(scans: list[Found]) -> list[Found]:
        return images_and_labels(scans)[1]

    found = _found_at(paths, problems, series, labels, "labels or masks (name such a file itself to predict it)")
    return [(without_patient_name(useful_name(name, path), path), path) for name, path in found]


def _found_at(
    paths: list[Path], problems: list[str], series: str | None, unwanted: Callable[[list[Found]], list[Found]], why: str
) -> list[tuple[str, Path]]:
    found: list[tuple[str, Path]] = []
    for path in (path.parent if path.name.upper() == "DICOMDIR" else path for path in paths):
        if not path.exists():
            problems.append(f"{path} does not exist. Check the path.")
        elif not path.is_dir():
            found.append((printable(split_name(path.name)[0]), path))
        else:
            search = Search.of(path, series)
            search.leave_out([scan for scan in unwanted(search.scans) if scan.path != path], why)
            search.report()
            found += [(scan.name, scan.path) for scan in search.scans]
            if not search.scans:
                only = (
                    "; ".join(reason for reason, left in search.left_out.items() if left)
                    or "no scans in a known format"
                )
                problems.append(f"{path} has nothing to use: it holds {only}. Give the folder that the scans are in.")
    # A file named twice, or by both halves of a .hdr/.img pair, is one scan.
    once: dict[tuple[Path, str], tuple[str, Path]] = {}
    for name, path in found:
        file = re.sub(r"\.img(\.gz)?$", r".hdr\1", path.name, flags=re.IGNORECASE)
        once.setdefault((path.parent.resolve(), file), (name, path))
    return list(once.values())


def by_name(scans: Iterable[tuple[str, Path]], problems: list[str]) -> dict[str, Path]:
    """Index scans by case name, noting every name that two of them give."""
    paths = defaultdict(list)
    for name, path in scans:
        paths[name].append(path)
    problems += [
        f"{' and '.join(map(str, same))} give the same case name, {name}. Rename one, or leave it out."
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


def with_contrasts_grouped(scans: dict[str, tuple[Path, ...]], contrasts: Sequence[str]) -> dict[str, tuple[Path, ...]]:
    """Gather case_flair, case_t1, ... under `case`, in the order of `contrasts`, where it has them all."""
    grouped = dict(scans)
    for case, names in by_key(scans, lambda name: split_contrast(name)[0]).items():
        name_of = {split_contrast(name)[1]: name for name in names}
        if contrasts and case not in scans and name_of.keys() >= set(contrasts):
            grouped[case] = tuple(path for contrast in contrasts for path in grouped.pop(name_of[contrast]))
    return grouped
