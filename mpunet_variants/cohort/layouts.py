"""Find a data folder's cases, whatever its layout: sort the files by kind, then pair them by name."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mpunet_variants.cohort.cases import TEST, Case, read_cases
from mpunet_variants.cohort.description import Description, read_description
from mpunet_variants.cohort.dicom_cases import without_patient_name
from mpunet_variants.cohort.discovery import Search, by_name, child, entries, with_channels_grouped
from mpunet_variants.cohort.names import Found, bare_name, printable, split_contrast
from mpunet_variants.cohort.pairing import matches, owner_among, partners
from mpunet_variants.cohort.sorting import lying_below
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.reading import is_picture_file, split_name
from mpunet_variants.support.console import listed, notice, say
from mpunet_variants.support.grouping import by_key

SUBJECT_TABLES = ("subjects.csv", "subjects.tsv", "subjects.xlsx")
BY_PLACE = "a folder that they have to themselves, or the series that a DICOM SEG refers to"
IN_SUBFOLDERS = "files in subfolders that pair with nothing"


@dataclass
class Dataset(Description):
    cases: list[Case] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    subjects_table: Path | None = None
    reasons: Counter[str] = field(default_factory=Counter)  # why images and labels were paired
    search: Search | None = None
    unlabelled: dict[str, Path] = field(default_factory=dict)  # images that lack their labels
    unlabelled_names: list[str] = field(default_factory=list)  # of the scans that were given as such
    tables: list[Path] = field(default_factory=list)  # at the top of the folder

    def join_pool(self, pool: list[Case]) -> None:
        """These scans are given as unlabelled, so it is no fault that they lack labels, or have rows in the table."""
        files = {path.resolve() for case in pool for path in case.image}
        excused = {_lacks_labels(path) for path in self.unlabelled.values() if path.resolve() in files}
        self.problems = [problem for problem in self.problems if problem not in excused]
        self.unlabelled_names = [case.name for case in pool]

    def report(self, table: Path | None = None) -> None:
        """Say what was paired and why, and what was left out. `table` is the subjects table in use."""
        if self.search and self.cases:
            case, root = self.cases[0], self.search.root
            example = " with ".join(listed(_shown(p, root) for p in paths) for paths in (case.image, case.labels))
            why = "; ".join(f"{count} by {reason}" for reason, count in self.reasons.items())
            names_patient = without_patient_name(example, case.image[0]) != example
            instance = "" if names_patient else f" For instance, the case {case.name} is {example}."
            say(f"Paired images and labels: {why}.{instance}")
        if self.search:
            self.search.report()
        if unread := [path for path in self.tables if not (table and path.resolve() == table.resolve())]:
            notice(f"Not read: {listed(unread)}. To take subjects or splits from a table, name it with --subjects.")


def find_dataset(data: Path, series: str | None = None) -> Dataset:
    """Find the cases of a data folder, or of a CSV of paths."""
    if data.is_file():
        return Dataset(cases=read_cases(data, ("image", "labels")))
    if not data.is_dir():
        raise MpvError(f"{data} does not exist. Give a folder that holds images/ and labels/.")
    dataset = Dataset(subjects_table=child(data, *SUBJECT_TABLES))
    dataset.tables = [path for path in entries(data) if path.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    if description := child(data, "dataset.json"):
        describe_from_json(dataset, description)
    if dataset.listed_cases:
        dataset.cases = dataset.listed_cases
        return dataset
    dataset.search = search = Search.of(data, series)
    all_labels = [scan for scan in search.scans if scan.evidence.kind == "labels"]
    images, labels, masks = _by_kind(search)
    if not (images and labels):
        raise MpvError(_nothing_to_pair(search, images, labels))
    for role in sorted({scan.role for scan in images + labels}):
        _add_pairs(dataset, search, role, *([scan for scan in s if scan.role == role] for s in (images, labels, masks)))
    dataset.problems += _rival_labels(dataset.cases, set(all_labels) - set(labels))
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
    images, labels = (_without_deeper_namesakes(search, scans) for scans in (images, labels))
    label_files, mask_files = (by_name(((s.name, s.path) for s in scans), problems) for scans in (labels, masks))
    image_files = with_channels_grouped(by_name(((s.name, s.path) for s in images), problems), whole=label_files)
    image_files = _with_contrasts_grouped(image_files, label_files)
    found, mask_of = matches(image_files, label_files, problems), partners(image_files, mask_files, problems)
    renamed = {scan.name for scan in labels if scan.alias and not scan.session}
    for name, match in sorted(found.items()):
        if masks and name not in mask_of:
            problems.append(f"{image_files[name][0]} has no mask of the same name in {masks[0].path.parent}. Add one.")
        files = tuple(label_files.pop(partner) for partner in match.partners)
        dataset.cases.append(
            Case(name, image_files[name], files, role=role, mask=mask_files.get(mask_of.get(name, "")))
        )
        dataset.reasons[BY_PLACE if name in renamed else match.reason] += 1
    paired = {path for name in found for path in image_files[name]}
    further = _further_images(images, paired, renamed)
    search.leave_out(further, "further images in the cases' folders, of a kind that has no labels")
    used = paired | {scan.path for scan in labels if scan.name not in label_files}
    deeper = _in_unused_subfolders(images, used) + _in_unused_subfolders(labels, used)
    search.leave_out(deeper, IN_SUBFOLDERS)
    accounted = paired | {scan.path for scan in further + deeper}
    alone = {name: paths[0] for name, paths in image_files.items() if paths[0] not in accounted}
    dataset.unlabelled |= alone
    problems += map(_lacks_labels, alone.values())
    owners = {bare_name(case.name): case for case in dataset.cases}
    for name, path in label_files.items():
        if path in accounted:
            continue
        if owner := owners.get(owner_among(name, owners)):
            problems.append(_two_readings(owner, [path]))
        else:
            problems.append(
                f"{path} has no image of the same name. Add or remove it; or list the cases in a CSV with the columns "
                "image and labels, with | between the files of several channels."
            )


def _lacks_labels(image: Path) -> str:
    return f"{image} has no labels of the same name. Add them, or remove it; or name its folder with --unlabelled."


def _without_deeper_namesakes(search: Search, scans: list[Found]) -> list[Found]:
    """Such as images/raw/k1 below images/k1."""
    deeper = [scan for same in by_key(scans, lambda scan: scan.name).values() for scan in lying_below(same, same)]
    search.leave_out(deeper, IN_SUBFOLDERS)
    gone = set(deeper)
    return [scan for scan in scans if scan not in gone]


def _in_unused_subfolders(scans: list[Found], used: set[Path]) -> list[Found]:
    paired = [scan for scan in scans if scan.path in used]
    folders = {scan.folders for scan in paired}
    return lying_below((scan for scan in scans if scan.folders not in folders), paired)


def _with_contrasts_grouped(images: dict[str, tuple[Path, ...]], labels: Iterable[str]) -> dict[str, tuple[Path, ...]]:
    """Images that share one label map, and have the same endings in every case, are channels: k_flair and k_t1."""
    labelled = set(map(bare_name, labels))
    groups = by_key(sorted(images, key=str.casefold), lambda name: split_contrast(name)[0])
    shared = {case: names for case, names in groups.items() if bare_name(case) in labelled}
    endings = {tuple(split_contrast(name)[1] for name in names) for names in shared.values()}
    if len(endings) != 1 or len(*endings) < 2 or labelled & set(map(bare_name, images)):
        return images
    return {case: tuple(path for name in names for path in images[name]) for case, names in groups.items()}


def _rival_labels(cases: list[Case], unused: Iterable[Found]) -> list[str]:
    """KiTS21 keeps each rater's masks in a subfolder, and whole label maps beside the image."""
    in_folder = by_key(sorted(scan.path for scan in unused), lambda path: path.parent)
    return [
        _two_readings(case, in_folder[folder])
        for case in cases
        if len(case.labels) > 1 and (folder := case.image[0].parent) in in_folder and folder in case.labels[0].parents
    ]


def _two_readings(case: Case, others: list[Path]) -> str:
    return (
        f"The labels of {case.name} may be {listed(case.labels)}; or else {listed(others)}. Move one kind away, or "
        "list the cases in a CSV with the columns image and labels."
    )


def _further_images(images: list[Found], paired: set[Path], chosen: set[str]) -> list[Found]:
    """Such as ACDC's patient001_4d: beside a labelled image in a case's own folder, and never labelled itself.

    So are the other series of a study, once a DICOM SEG has `chosen` one.
    """

    labelled = [scan for scan in images if scan.path in paired]
    kinds, folders = {scan.pattern for scan in labelled}, {scan.folders for scan in labelled if scan.evidence.doubt}
    studies = {scan.folders for scan in labelled if scan.folders and scan.name in chosen}
    return [
        scan
        for scan in images
        if scan.path not in paired and scan.folders in folders
        if scan.folders in studies or (len(folders) > 1 and scan.pattern not in kinds)
    ]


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


def shared_contrasts(cases: list[Case]) -> list[str]:
    """The last words of the channels' files, where they tell the channels apart alike in every case."""
    first, *others = {
        tuple(split_contrast(f"{case.name}_{split_name(path.name)[0]}")[1] for path in case.image) for case in cases
    }
    return list(first) if not others and all(first) and 1 < len(first) == len(set(first)) else []
