"""A folder of label maps, and what the data folder around it says of them."""

import os
from pathlib import Path

from mpunet_variants.cohort.finding import by_name, child, scans_at, scans_in, with_channels_grouped
from mpunet_variants.cohort.layouts import SUBJECT_TABLES, Dataset, describe_from_json
from mpunet_variants.cohort.pairing import partners
from mpunet_variants.support.console import say
from mpunet_variants.volumes.reading import is_picture_file

__all__ = ["Surroundings", "scans_at"]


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
        say(f"{folder} is not used. If it holds fields of view that should limit the scores, name it with --masks.")
        return None

    def images(self, cases: dict[str, Path]) -> dict[str, tuple[str, tuple[Path, ...]]]:
        """The name and files of each case's image."""
        folder = self._in_dataset and child(self._labels.parent, "images" + self._labels.name[len("labels") :])
        images = with_channels_grouped(by_name(scans_in(folder), []), whole=cases) if folder else {}
        return {case: (name, images[name]) for name, case in partners(images, cases, []).items()}
