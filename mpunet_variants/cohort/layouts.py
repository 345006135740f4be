"""Find a data folder's cases, whatever its layout: sort the files by kind, then pair them by name."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mpunet_variants.cohort.cases import TEST, Case, read_cases
from mpunet_variants.cohort.description import Description, read_description
from mpunet_variants.cohort.discovery import Search, by_name, child, with_channels_grouped
from mpunet_variants.cohort.names import Found, bare_name, printable
from mpunet_variants.cohort.pairing import matches, partners
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.reading import is_picture_file, split_name
from mpunet_variants.support.console import listed, say
from mpunet_variants.support.grouping import by_key

SUBJECT_TABLES = ("subjects.csv", "subjects.tsv", "subjects.xlsx")


@dataclass
class Dataset(Description):
    cases: list[Case] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    subjects_table: Path | None = None
    reasons: Counter[str] = field(default_factory=Counter)  # why images and labels were paired
    search: Search | None = None
    unlabelled: dict[str, Path] = field(default_factory=dict)  # images that lack their labels

    def report(self) -> None:
        """Say what was paired and why, and what was left out."""
        if self.search and self.cases:
            case, root = self.cases[0], self.search.root
            example = " with ".join(listed(_shown(p, root) for p in paths) for paths in (case.image, case.labels))
            why = "; ".join(f"{count} by {reason}" for reason, count in self.reasons.items())
            say(f"Paired images and labels: {why}. For instance, the case {case.name} is {example}.")
        if self.search:
            self.search.report()


def find_dataset(data: Path, series: str | None = None) -> Dataset:
    """Find the cases of a data folder, or of a CSV of paths."""
    if data.is_file():
        return Dataset(cases=read_cases(data, ("image", "labels")))
    if not data.is_dir():
        raise MpvError(f"{data} does not exist. Give a folder that holds images/ and labels/.")
    dataset = Dataset(subjects_table=child(data, *SUBJECT_TABLES))
    if description := child(data, "dataset.json"):
        describe_from_json(dataset, description)
    if dataset.listed_cases:
        dataset.cases = dataset.listed_cases
        return dataset
    dataset.search = search = Search.of(data, series)
    images, labels, masks = _by_kind(search)
    if not (images and labels):
        raise MpvError(_nothing_to_pair(search, images, labels))
    for role in sorted({scan.role for scan in images + labels}):
        _add_pairs(dataset, search, role, *([scan for scan in s if scan.role == role] for s in (images, labels, masks)))
    by_name(((case.name, case.labels[0]) for case in dataset.cases), dataset.problems)
    return dataset


def describe_from_json(dataset: Dataset, path: Path) -> None:
    try:
        vars(dataset).update(vars(read_description(path)))
    except MpvError as error:
        dataset.problems.append(str(error))


def _by_kind(search: Search) -> tuple[list[Found], list[Found], list[Found]]:
    """The images, the labels, and pictures' masks of the field of view."""

    def clearest(kind: str) -> list[Found]:
        scans = [scan for scan in search.scans if scan.evidence.kind == kind]
        best = min((scan.evidence.rank for scan in scans), default=None)
        return [scan for scan in scans if scan.evidence.rank == best]

    images, labels, masks = clearest("image"), clearest("labels"), clearest("mask")
    if labels and not labels[0].is_in_images:  # there, a name such as gt_07 is just a name
        stems = {scan.stem for scan in labels}
        images += [s for s in search.scans if s.is_in_images and s.evidence.kind != "image" and s.stem in stems]
    if not labels:
        labels, masks = masks, []
    elif masks and not (is_picture_file(masks[0].path) and masks[0].folders):
        # Beside volumes they are as often an organ's outline, which would limit training and flatter the scores.
        search.leave_out(masks, "masks, which volumes use only from the `mask` column of a CSV of paths")
        masks = []
    used = {*images, *labels, *masks}
    search.leave_out([scan for scan in search.scans if scan not in used], "neither the images nor their labels")
    return images, labels, masks


def _add_pairs(
    dataset: Dataset, search: Search, role: str, images: list[Found], labels: list[Found], masks: list[Found]
) -> None:
    problems = dataset.problems
    if role == TEST and not labels:
        search.leave_out(images, "test scans without labels")
        return
    label_files, mask_files = (by_name(((s.name, s.path) for s in scans), problems) for scans in (labels, masks))
    images = _without_other_contrasts(search, images, labels)
    image_files = with_channels_grouped(by_name(((s.name, s.path) for s in images), problems), whole=label_files)
    found, mask_of = matches(image_files, label_files, problems), partners(image_files, mask_files, problems)
    for name, match in sorted(found.items()):
        if masks and name not in mask_of:
            problems.append(f"{image_files[name][0]} has no mask of the same name in {masks[0].path.parent}. Add one.")
        files = tuple(label_files.pop(partner) for partner in match.partners)
        dataset.cases.append(
            Case(name, image_files[name], files, role=role, mask=mask_files.get(mask_of.get(name, "")))
        )
        dataset.reasons[match.reason] += 1
    paired = {path for name in found for path in image_files[name]}
    further = _further_images(images, paired)
    search.leave_out(further, "further images in the cases' folders, of a kind that has no labels")
    accounted = paired | {scan.path for scan in further}
    alone = {name: paths[0] for name, paths in image_files.items() if paths[0] not in accounted}
    dataset.unlabelled |= alone
    problems += [f"{path} has no labels of the same name. Add them, or remove it." for path in alone.values()]
    problems += [
        f"{path} has no image of the same name. Add or remove it; or list the cases in a CSV with the columns "
        "image and labels, with | between the files of several channels."
        for path in label_files.values()
    ]


def _without_other_contrasts(search: Search, images: list[Found], labels: list[Found]) -> list[Found]:
    """BIDS gives a session's contrasts one case name. The labels' file name may say which one they were drawn on."""
    rivals, labelled = by_key(images, lambda scan: scan.name), {bare_name(scan.stem) for scan in labels}
    others = {
        scan
        for group in rivals.values()
        if any(bare_name(scan.stem) in labelled for scan in group)
        for scan in group
        if bare_name(scan.stem) not in labelled
    }
    search.leave_out(sorted(others, key=lambda scan: scan.path), "contrasts that have no labels")
    return [scan for scan in images if scan not in others]


def _further_images(images: list[Found], paired: set[Path]) -> list[Found]:
    """Such as ACDC's patient001_4d: beside a labelled image in a case's own folder, and never labelled itself."""

    def kind(scan: Found) -> str:
        return re.sub(r"\d+", "0", scan.stem.replace(scan.folders[-1], "") if scan.folders else scan.stem)

    labelled = [scan for scan in images if scan.path in paired]
    kinds, folders = set(map(kind, labelled)), {scan.folders for scan in labelled if scan.evidence.doubt}
    return [scan for scan in images if len(folders) > 1 and scan.folders in folders and kind(scan) not in kinds]


def _nothing_to_pair(search: Search, images: list[Found], labels: list[Found]) -> str:
    seen = {
        "images": [scan.path for scan in images],
        "labels": [scan.path for scan in labels],
        **search.left_out,
    }
    found = "; ".join(
        f"{len(paths)} {what} ({listed((_shown(path, search.root) for path in paths), 3)})"
        for what, paths in seen.items()
        if paths
    )
    return (
        f"{search.root} has no {'labels' if images else 'images'} in a known layout. Found: {found or 'no scans'}. "
        "Put the scans in images/ and their labels, under the same names, in labels/; or end the labels' names in "
        "_seg; or give a CSV with the columns image and labels."
    )


def _shown(path: Path, root: Path) -> str:
    return printable((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())


def has_channel_files(case: Case) -> bool:
    stem = printable(split_name(case.image[0].name)[0])
    return stem.endswith("_0000") and not case.name.endswith(stem)
