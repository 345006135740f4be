"""Score any tool's predictions against references."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mpunet_variants.analysis.results import FILE_COLUMNS, SCORE_COLUMNS, Results
from mpunet_variants.analysis.scores import TOLERANCE_MM, score_case, with_undefined
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.finding import by_name, child, scans_in, with_channels_grouped
from mpunet_variants.cohort.layouts import Dataset, describe_from_json
from mpunet_variants.cohort.subjects import with_subjects
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.reports.study import write_report
from mpunet_variants.reports.tables import class_table
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading
from mpunet_variants.support.console import listed, progress, say, say_table, warn
from mpunet_variants.support.files import PathLike
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.reading import open_scan, read_labels, split_name
from mpunet_variants.workflows.outputs import claim_folder, read_classes


def evaluate(
    predictions: PathLike,
    references: PathLike,
    output: PathLike,
    *,
    masks: PathLike | None = None,
    subjects: PathLike | None = None,
    ignore_label: int | None = None,
    orientation: str | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `scores.csv` and a report, and return the scores.

    Every reference needs a prediction. One bad case does not stop the others; an `MpvError` lists the failures.
    """
    predictions, references, folder = Path(predictions), Path(references), Path(output)
    if not tolerance_mm >= 0:
        raise MpvError("--tolerance-mm must be 0 or more.")
    problems: list[str] = []
    truths, guesses = (_scans(path, problems) for path in (references, predictions))
    if predictions.is_file() and references.is_file():
        guesses = dict.fromkeys(truths, predictions)
    insides = _scans(Path(masks), problems) if masks else None
    raise_all(problems)
    dataset, images = _surroundings(references, truths)
    made = read_classes(predictions)
    ignore_label = ignore_label or dataset.ignore_label or (made.ignore_label if made else None)
    reading = validated(Reading, {"ignore_label": ignore_label, "orientation": orientation}, "The options")
    cases = [Case(name, images.get(name, ()), path) for name, path in truths.items()]
    cases = with_subjects(cases, Path(subjects) if subjects else dataset.subjects_table)
    if unmatched := sorted({name.casefold() for name in guesses} - {name.casefold() for name in truths}):
        warn(f"These predictions have no reference, and are not scored: {listed(unmatched)}.")
    claim_folder(folder, "evaluate", predictions, references, overwrite=overwrite)

    scorer = _Scorer(predictions, guesses, insides, reading, tolerance_mm)
    scored = {}
    with progress("Scoring") as update:
        for done, (case, rows) in enumerate(zip(cases, threaded(scorer, cases, min(cores(), 4)), strict=True), 1):
            if isinstance(rows, str):
                problems.append(rows)
            else:
                scored[case] = rows
            update(done / len(cases), case.name)
    if values := sorted({row["label"] for rows in scored.values() for row in rows}):
        names = dataset.class_names | (made.classes if made else {})
        results = _results(scorer, scored, {value: names.get(value, f"class {value}") for value in values})
        results.write(folder)
        report = write_report(folder, [results], [f"Not scored: {problem}" for problem in problems])
        table = class_table(results).frame
        shown = ["name", "dice", "hd95_mm", "assd_mm", "surface_dice", "cases", "missed", "undefined"]
        say_table("Means over cases:", shown, table[shown].to_numpy().tolist())
        say(f"Mean Dice: {table['dice'].mean():.4f}. Wrote {folder / 'scores.csv'} and {report}.")
    raise_all(problems or ([] if values else [f"Neither {references} nor {predictions} has any foreground."]))
    return results.scores


def _scans(path: Path, problems: list[str]) -> dict[str, Path]:
    if path.is_file():
        return {split_name(path.name)[0]: path}
    scans = by_name(scans_in(path), problems) if path.is_dir() else {}
    if not scans:
        problems.append(f"{path} holds no scans in a known format. Give the folder that they are in.")
    return scans


def _surroundings(references: Path, truths: dict[str, Path]) -> tuple[Dataset, dict[str, tuple[Path, ...]]]:
    """Subjects, class names and images from the data folder that the references are in, if they are in one."""
    name, root = references.resolve().name, references.resolve().parent
    if not (references.is_dir() and name.lower().startswith("labels")):
        return Dataset(), {}
    dataset = Dataset(subjects_table=child(root, "subjects.csv", "subjects.tsv"))
    if description := child(root, "dataset.json"):
        describe_from_json(dataset, description)
    images = child(root, "images" + name[len("labels") :])
    return dataset, with_channels_grouped(by_name(scans_in(images), []), whole=truths) if images else {}


@dataclass(frozen=True)
class _Scorer:
    folder: Path
    guesses: dict[str, Path]
    insides: dict[str, Path] | None
    reading: Reading
    tolerance_mm: float

    def partner(self, case: Case, scans: dict[str, Path], kind: str) -> Path:
        found = scans.get(case.name) or next(
            (p for n, p in scans.items() if n.casefold() == case.name.casefold()), None
        )
        if not found:
            raise MpvError(f"{case.labels} has no {kind} of the same name. Add it, or remove the reference.")
        return found

    def __call__(self, case: Case) -> list[dict[str, Any]] | str:
        """A case's scores, or why it has none."""
        try:
            paths = [case.labels, self.partner(case, self.guesses, "prediction")]
            paths += [self.partner(case, self.insides, "mask")] if self.insides else []
            reference, *others = (open_scan(path, self.reading.orientation) for path in paths)
            for path, other in zip(paths[1:], others, strict=True):
                if not other.grid.same_voxels(reference.grid):
                    raise MpvError(
                        f"{path} and {case.labels} are on different grids: {other.grid}, against {reference.grid}. "
                        "Resample it onto the reference's grid, by nearest neighbour."
                    )
            truth, guess, *mask = map(read_labels, (reference, *others))
        except MpvError as error:
            return str(error)
        inside, ignore = mask[0].indices > 0 if mask else None, self.reading.ignore_label
        return score_case(truth, guess, reference.grid, ignore=ignore, inside=inside, tolerance_mm=self.tolerance_mm)


def _results(scorer: _Scorer, scored: dict[Case, list[dict[str, Any]]], classes: dict[int, str]) -> Results:
    name = split_name(scorer.folder.resolve().name)[0]
    run = {"model": name, "views": "", "fold": ""}
    run |= {"orientation": scorer.reading.orientation or "", "ignore_label": str(scorer.reading.ignore_label or "")}
    scores = [
        run | row | {"case": case.name, "subject": case.subject, "name": classes[row["label"]]}
        for case, rows in scored.items()
        for row in with_undefined(rows, classes)
    ]
    files = [
        run
        | {
            "case": c.name,
            "prediction": (scorer.partner(c, scorer.guesses, ""),),
            "labels": (c.labels,),
            "image": c.image,
        }
        for c in scored
    ]
    return Results(name, pd.DataFrame(scores, columns=SCORE_COLUMNS), pd.DataFrame(files, columns=FILE_COLUMNS))
