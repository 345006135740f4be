"""Pair images with labels in the folder layouts that users bring."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from mpunet_variants.cohort.cases import ROLE_OF_WORD, TEST, Case, read_cases
from mpunet_variants.cohort.finding import by_name, child, entries, scans_in, with_channels_grouped
from mpunet_variants.cohort.pairing import partners
from mpunet_variants.errors import MpvError
from mpunet_variants.support.files import read_text
from mpunet_variants.support.tables import normal_text
from mpunet_variants.volumes.reading import split_name


@dataclass
class Dataset:
    cases: list[Case] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    class_names: dict[int, str] = field(default_factory=dict)
    ignore_label: int | None = None
    channels: int | None = None
    subjects_table: Path | None = None


def find_dataset(data: Path) -> Dataset:
    """Find the cases of a data folder, or of a CSV of paths."""
    if data.is_file():
        return Dataset(read_cases(data, ("image", "labels")))
    if not data.is_dir():
        raise MpvError(f"{data} does not exist. Give a folder that holds images/ and labels/.")
    dataset = Dataset(subjects_table=child(data, "subjects.csv", "subjects.tsv"))
    role_folders = [path for path in entries(data) if path.is_dir() and path.name.lower() in ROLE_OF_WORD]
    if child(data, "images", "labels"):
        _add_pairs(dataset, data, "images", "labels")
    elif child(data, "imagesTr", "labelsTr"):
        _add_pairs(dataset, data, "imagesTr", "labelsTr")
        _add_tests(dataset, data, "imagesTs", "labelsTs")
    elif role_folders:
        for folder in role_folders:
            role = ROLE_OF_WORD[folder.name.lower()]
            if role == TEST:
                _add_tests(dataset, folder, "images", "labels")
            elif entries(folder):
                _add_pairs(dataset, folder, "images", "labels", role)
    else:
        raise MpvError(
            f"{data} has no known layout. Put the scans in images/ and their labels, under the same names, in labels/; "
            "or use train/, val/ and test/; or imagesTr/ and labelsTr/; or give a CSV with image and labels columns."
        )
    if description := child(data, "dataset.json"):
        describe_from_json(dataset, description)
    by_name(((case.name, case.labels[0]) for case in dataset.cases), dataset.problems)
    if not dataset.cases and not dataset.problems:
        dataset.problems.append(f"{data} holds no scans in a known format. Add some, as NIfTI for instance.")
    return dataset


def _add_tests(dataset: Dataset, root: Path, images: str, labels: str) -> None:
    """Test scans often come without labels, and are then of no use to a project."""
    if (folder := child(root, labels)) and any(scans_in(folder)):
        _add_pairs(dataset, root, images, labels, TEST)


def _add_pairs(dataset: Dataset, root: Path, images_name: str, labels_name: str, role: str = "") -> None:
    images_folder, labels_folder = child(root, images_name), child(root, labels_name)
    if not (images_folder and labels_folder):
        dataset.problems.append(f"{root / (labels_name if images_folder else images_name)} is missing. Add it.")
        return
    labels = by_name(scans_in(labels_folder), dataset.problems)
    images = with_channels_grouped(by_name(scans_in(images_folder), dataset.problems), whole=labels)
    labels_of = partners(images, labels, dataset.problems)
    masks_folder = masks_beside(labels_folder)
    masks = by_name(scans_in(masks_folder), dataset.problems) if masks_folder else {}
    mask_of = partners(images, masks, dataset.problems)
    for name, paths in images.items():
        if name not in labels_of:
            dataset.problems.append(f"{paths[0]} has no labels of the same name in {labels_folder}. Add or remove it.")
            continue
        if masks and name not in mask_of:
            dataset.problems.append(f"{paths[0]} has no mask of the same name in {masks_folder}. Add one.")
        mask = masks.get(mask_of.get(name, ""))
        dataset.cases.append(Case(name, paths, (labels.pop(labels_of[name]),), role=role, mask=mask))
    dataset.problems += [
        f"{path} has no image of the same name in {images_folder}. Add or remove it." for path in labels.values()
    ]


def masks_beside(labels: Path) -> Path | None:
    """The folder of field-of-view masks that goes with labels/, labelsTr/ or labelsTs/."""
    ending = labels.name[len("labels") :]
    return child(labels.parent, *(name + ending for name in ("masks", "mask", "fov")))


def describe_from_json(dataset: Dataset, path: Path) -> None:
    """Take names and channels from the Decathlon's (value: name) or nnU-Net's (name: value) description."""
    text = read_text(path)
    try:
        description = {key.lower(): value for key, value in json.loads(text).items()}
        for key, item in description.get("labels", {}).items():
            if isinstance(item, list) and len(item) != 1:
                continue  # a union of labels, which nnU-Net calls a region
            item = item[0] if isinstance(item, list) else item
            value, name = (int(key), str(item)) if key.isdecimal() and isinstance(item, str) else (int(item), key)
            if name.lower() == "ignore":
                dataset.ignore_label = value
            elif value:
                dataset.class_names[value] = name
        dataset.channels = len(description.get("channel_names") or description.get("modality") or ()) or None
    except (ValueError, TypeError, AttributeError) as error:
        dataset.problems.append(f"{path} is not a valid description of a data set ({error}). Correct or remove it.")


def has_channel_files(case: Case) -> bool:
    return normal_text(split_name(case.image[0].name)[0]) == f"{case.name}_0000"
