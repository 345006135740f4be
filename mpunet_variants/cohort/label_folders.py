"""A folder of label maps, and what the data folder around it says of them."""

import os
from pathlib import Path

from mpunet_variants.cohort.finding import by_name, child, is_dicom_series, scans_in, with_channels_grouped
from mpunet_variants.cohort.layouts import Dataset, describe_from_json, masks_beside
from mpunet_variants.cohort.pairing import partners
from mpunet_variants.support.tables import normal_text
from mpunet_variants.volumes.reading import split_name


def scans_at(paths: list[Path], problems: list[str]) -> list[tuple[str, Path]]:
    """The case name and path of each scan that is named, or that lies in a named folder."""
    found: list[tuple[str, Path]] = []
    for path in paths:
        if not path.exists():
            problems.append(f"{path} does not exist. Check the path.")
        elif not path.is_dir() or is_dicom_series(path):
            found.append((normal_text(split_name(Path(os.path.abspath(path)).name)[0]), path))
        elif inside := list(scans_in(path)):
            found += inside
        else:
            problems.append(f"{path} holds no scans in a known format. Give the folder that they are in.")
    # A file named twice, or by both halves of a .hdr/.img pair, is one scan.
    once = {(n, path.parent.resolve(), split_name(path.name)[1].replace(".img", ".hdr")): path for n, path in found}
    return [(name, path) for (name, *_), path in once.items()]


class Surroundings:
    """Nothing is known of a folder that is not a data folder's `labels...`, apart from a subjects table inside it."""

    def __init__(self, labels: Path) -> None:
        self._labels = labels = Path(os.path.abspath(labels))
        self._in_dataset = labels.is_dir() and labels.name.lower().startswith("labels")
        folders = [labels] * labels.is_dir() + [labels.parent] * self._in_dataset
        tables = (child(folder, "subjects.csv", "subjects.tsv") for folder in folders)
        self.dataset = Dataset(subjects_table=next(filter(None, tables), None))
        if self._in_dataset and (description := child(labels.parent, "dataset.json")):
            describe_from_json(self.dataset, description)

    def masks(self) -> Path | None:
        return masks_beside(self._labels) if self._in_dataset else None

    def images(self, cases: dict[str, Path]) -> dict[str, tuple[str, tuple[Path, ...]]]:
        """The name and files of each case's image."""
        folder = self._in_dataset and child(self._labels.parent, "images" + self._labels.name[len("labels") :])
        images = with_channels_grouped(by_name(scans_in(folder), []), whole=cases) if folder else {}
        return {case: (name, images[name]) for name, case in partners(images, cases, []).items()}
