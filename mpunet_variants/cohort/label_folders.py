"""A folder of label maps, and what the data folder around it says of them."""

import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from mpunet_variants.cohort.dicom_cases import without_patient_name
from mpunet_variants.cohort.discovery import (
    Search,
    by_name,
    child,
    scans_in,
    with_channels_grouped,
)
from mpunet_variants.cohort.layouts import SUBJECT_TABLES, Dataset, describe_from_json
from mpunet_variants.cohort.pairing import BY_STRUCTURE, matches, partners
from mpunet_variants.cohort.sorting import images_among_labels
from mpunet_variants.formats.reading import is_picture_file
from mpunet_variants.support.console import notice
from mpunet_variants.support.grouping import by_key


class Surroundings:
    """Nothing is known of a folder that is not a data folder's `labels...`, apart from a subjects table inside it."""

    def __init__(self, labels: Path) -> None:
        self._labels = labels = Path(os.path.abspath(labels))
        self._in_dataset = labels.is_dir() and labels.name.lower().startswith("labels")
        folders = [labels] * labels.is_dir() + [labels.parent] * self._in_dataset
        tables = (child(folder, *SUBJECT_TABLES) for folder in folders)
        self.dataset = Dataset(subjects_table=next(filter(None, tables), None))
        if self._in_dataset and (description := child(labels.parent, "dataset.json")):
            describe_from_json(self.dataset, description)

    def masks(self) -> Path | None:
        """Pictures' masks of the field of view. Volumes use masks only where the user names them."""
        ending = self._labels.name[len("labels") :]
        folder = self._in_dataset and child(self._labels.parent, *(name + ending for name in ("masks", "mask", "fov")))
        if not (folder and folder.is_dir()):
            return None
        if all(is_picture_file(path) for _, path in scans_in(folder)):
            return folder
        notice(f"{folder} is not used. If it holds fields of view that should limit the scores, name it with --masks.")
        return None

    @cached_property
    def _images(self) -> dict[str, Path]:
        """Those in the images/ beside the labels, or in the same folders as they are."""
        beside = self._in_dataset and child(self._labels.parent, "images" + self._labels.name[len("labels") :])
        if beside:
            return by_name(scans_in(beside), [])
        scans = Search.of(self._labels).scans if self._labels.is_dir() else []
        return by_name(((scan.name, scan.path) for scan in images_among_labels(scans)), [])

    @property
    def image_names(self) -> list[str]:
        return list(with_channels_grouped(self._images))

    def images(self, cases: dict[str, Path]) -> dict[str, tuple[str, tuple[Path, ...]]]:
        """The name and files of each case's image."""
        images = with_channels_grouped(self._images, whole=cases)
        found = partners(images, cases, []).items()
        return {case: (without_patient_name(name, images[name][0]), images[name]) for name, case in found}


def with_masks_grouped(files: Mapping[str, Path], owners: Collection[str]) -> dict[str, tuple[Path, ...]]:
    """Gather the masks of single structures under the name of their owner: an image, or a prediction."""
    owner_of = {
        partner: owner
        for owner, match in matches(sorted(owners), files, []).items()
        if match.reason == BY_STRUCTURE
        for partner in match.partners
    }
    groups = by_key(files, lambda name: owner_of.get(name, name))
    return {owner: tuple(files[name] for name in names) for owner, names in groups.items()}
