"""The label maps that are measured together, and what their own folders say of each."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.cohort.label_folders import Surroundings
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.support.console import listed, warn
from mpunet_variants.volumes.headers import header_problems
from mpunet_variants.volumes.reading import open_labels
from mpunet_variants.volumes.source import Source
from mpunet_variants.workflows.outputs import read_classes, read_quality, read_recipes

MOST_NOTES = 5


@dataclass(frozen=True)
class LabelFile:
    source: Source
    names: dict[int, str]
    ignore: int | None
    classes: list[int]  # of the model that predicted it; this and the rest are empty for other label maps
    flags: list[str]
    recipe: str


def open_label_files(
    files: Mapping[str, Path], names: Mapping[int, str], orientation: str | None, problems: list[str]
) -> dict[str, LabelFile]:
    """Read the headers. A bad file joins `problems`; files that cannot share a table are refused."""
    by_folder: dict[Path, dict[str, Source]] = defaultdict(dict)
    for case, path in files.items():
        try:
            source = open_labels(path, orientation)
        except MpvError as error:
            problems.append(str(error))
            continue
        if source.grid.is_picture:
            problems.append(f"{path} is a single plane, which has no volume. Give 3D label maps.")
        else:
            by_folder[path.parent][case] = source
    found: dict[str, LabelFile] = {}
    for folder, sources in by_folder.items():
        found |= _described(folder, sources, names)
    opened = {case: found[case] for case in files if case in found}
    raise_all(header_problems([file.source for file in opened.values()]) + _name_conflicts(opened, files))
    notes = [note for file in opened.values() for note in file.source.notes]
    for note in notes[:MOST_NOTES]:
        warn(note)
    if len(notes) > MOST_NOTES:
        noted = listed((case for case, file in opened.items() if file.source.notes), 20)
        warn(f"There are {len(notes) - MOST_NOTES} more such notes. They are on the headers of {noted}.")
    return opened


def _described(folder: Path, sources: dict[str, Source], names: Mapping[int, str]) -> dict[str, LabelFile]:
    dataset, made = Surroundings(folder).dataset, read_classes(folder)
    classes = made.classes if made else {}
    quality, recipes = read_quality(folder), read_recipes(folder)
    # Format 1 let a folder mix models, and kept only the last one's classes.
    own_classes = {case: list(quality[case].volumes) for case in sources if case in quality}
    strangers = [case for case, own in own_classes.items() if own and own != list(classes.values())]
    if strangers and len(set(recipes.values())) > 1:
        raise MpvError(
            f"{folder} mixes the predictions of different models: {listed(strangers)} have the classes "
            f"{listed(own_classes[strangers[0]])}, but the folder's are {listed(classes.values())}. "
            "Predict with each model into a folder of its own."
        )
    return {
        case: LabelFile(
            source,
            names=dataset.class_names | source.label_names | classes | dict(names),
            ignore=dataset.ignore_label,
            classes=list(classes),
            flags=quality[case].flags if case in quality else [],
            recipe=recipes.get(case, ""),
        )
        for case, source in sources.items()
    }


def _name_conflicts(opened: Mapping[str, LabelFile], files: Mapping[str, Path]) -> list[str]:
    meanings: dict[int, dict[str, str]] = defaultdict(dict)
    for case, file in opened.items():
        for value, name in file.names.items():
            meanings[value].setdefault(name.casefold().replace("_", " "), f"'{name}' in {files[case]}")
    return [
        f"Label {value} is {', but '.join(where.values())}. Measure them apart; if they are one structure, "
        f"add --name {value}=NAME."
        for value, where in meanings.items()
        if len(where) > 1
    ]
