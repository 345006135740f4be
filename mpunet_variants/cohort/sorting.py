"""Settle what one path leaves open, from the files around it: which hold labels, and whose they are."""

import re
from collections.abc import Iterable
from dataclasses import replace

from mpunet_variants.cohort.contents import hold_labels
from mpunet_variants.cohort.names import BIDS_FOLDERS, Found, bare_name
from mpunet_variants.cohort.pairing import matches, owner_among
from mpunet_variants.formats.dicom_tags import referenced_series, series_uid
from mpunet_variants.formats.reading import is_picture_file
from mpunet_variants.support.grouping import by_key


def images_and_labels(scans: list[Found]) -> tuple[list[Found], list[Found]]:
    return [scan for scan in scans if scan.is_image], [scan for scan in scans if not scan.is_image]


def with_contents(scans: list[Found]) -> list[Found]:
    """A name only raises the suspicion of labels. The image of the same name confirms it, or else the voxels do."""
    names = {bare_name(scan.name) for scan in scans}
    images = {bare_name(scan.name) for scan in scans if scan.is_image and not scan.has_label_word}

    def is_open(scan: Found) -> bool:
        if scan.is_filed_as_labels or scan.path.is_dir():
            return False
        if not scan.is_image:
            return scan.is_in_images or bare_name(scan.name) not in images
        return scan.has_label_word or (not is_picture_file(scan.path) and bool(owner_among(scan.name, names)))

    found = hold_labels(filter(is_open, scans))
    return [replace(scan, holds_labels=found[scan]) if scan in found else scan for scan in scans]


def images_among_labels(scans: list[Found]) -> list[Found]:
    """Label maps may have any name, so a file is an image only by its folder or, beside labels, by its voxels."""
    images, labels = images_and_labels(scans)
    certain = dict.fromkeys(scan for scan in images if scan.is_in_images or scan.path.is_dir())
    unnamed = [scan for scan in images if scan not in certain and not scan.has_label_word]
    return [*certain, *(scan for scan, holds in hold_labels(unnamed if labels else []).items() if holds is False)]


def parts_of_label_maps(scans: list[Found]) -> list[Found]:
    """Further labels of an image that has its own: in subfolders, or beside a file that says it holds them all."""
    images, labels = images_and_labels(scans)
    names = {bare_name(scan.name) for scan in images}
    wholes = {name: s for s in labels if s.evidence.kind == "labels" and (name := bare_name(s.name)) in names}
    return [
        scan
        for scan in labels
        if bare_name(scan.name) not in names
        if (whole := wholes.get(owner_among(scan.name, names) or bare_name(scan.stem)))
        if whole.stem.lower().endswith("all") or lying_below([scan], [whole])
    ]


def lying_below(scans: Iterable[Found], others: Iterable[Found]) -> list[Found]:
    """The scans in subfolders of the others' folders."""
    folders = {other.folders for other in others}
    return [scan for scan in scans if any(scan.folders[:depth] in folders for depth in range(len(scan.folders)))]


def other_contrasts(scans: list[Found]) -> list[Found]:
    """Of a BIDS session's images, those count that its labels' names mention; failing that, those in anat/."""
    images, labels = (by_key(each, lambda scan: scan.session) for each in images_and_labels(scans))
    others = []
    for session, group in images.items():
        group = [scan for scan in group if session and set(scan.folders[-1:]) & BIDS_FOLDERS]
        words = {word for scan in labels.get(session, ()) for word in re.split("[_-]", scan.stem.lower())}
        drawn_on = [scan for scan in group if scan.stem.lower().rpartition("_")[2] in words]
        kept = drawn_on or [scan for scan in group if scan.folders[-1] == "anat"] or group
        others += [scan for scan in group if scan not in kept]
    return others


def with_final_names(scans: list[Found]) -> list[Found]:
    """Tell a BIDS session's contrasts apart, and call labels that match no name after the image they belong to."""
    rivals = by_key(scans, lambda scan: (scan.name, scan.is_image))
    scans = [replace(s, alias=s.stem) if s.session and len(rivals[s.name, s.is_image]) > 1 else s for s in scans]
    images, labels = images_and_labels(scans)
    if not (images and labels):
        return scans
    found = matches({scan.name for scan in images}, {scan.name: scan.path for scan in labels}, [])
    paired = {name for match in found.values() for name in match.partners}
    free = [scan for scan in images if scan.name not in found]
    loose = [scan for scan in labels if scan.name not in paired]
    aliases = _by_shared_folder(loose, free, images, labels) | _by_referenced_series(loose, free)
    return [replace(scan, alias=aliases[scan]) if aliases.get(scan) else scan for scan in scans]


def _by_shared_folder(
    loose: list[Found], free: list[Found], images: list[Found], labels: list[Found]
) -> dict[Found, str]:
    """A folder's only labels belong to its only image, unless a number of their own suggests another visit."""
    images_in, labels_in = (by_key(each, lambda scan: scan.folders) for each in (images, labels))
    alone = {scan.folders: scan for scan in free if len(images_in[scan.folders]) == 1}
    image_of = {
        scan: alone[scan.folders]
        for scan in loose
        if scan.folders in alone and len(labels_in[scan.folders]) == 1
        if _numbers(re.sub(r"^Segmentation_\d+$", "", scan.stem)) <= _numbers(alone[scan.folders].name)  # Slicer counts
    }
    holds_labels = hold_labels(image_of.values())
    return {scan: image.name for scan, image in image_of.items() if not holds_labels[image]}


def _numbers(name: str) -> set[str]:
    return set(re.findall(r"\d+", name))


def _by_referenced_series(loose: list[Found], free: list[Found]) -> dict[Found, str]:
    drawn_on = {scan: uid for scan in loose if scan.is_segmentation and (uid := referenced_series(scan.path))}
    name_of = {series_uid(scan.path): scan.name for scan in free} if drawn_on else {}
    return {scan: name_of[uid] for scan, uid in drawn_on.items() if uid in name_of}
