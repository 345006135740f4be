"""Score any tool's predictions against references."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from mpunet_variants.analysis.pooled import Counts
from mpunet_variants.analysis.results import Results
from mpunet_variants.analysis.scores import TOLERANCE_MM, with_undefined
from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.finding import by_name
from mpunet_variants.cohort.label_folders import Surroundings, scans_at
from mpunet_variants.cohort.pairing import partners
from mpunet_variants.cohort.subjects import with_subjects
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.reports.study import write_report
from mpunet_variants.reports.tables import class_table, pooled_table
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading, unnamed
from mpunet_variants.support.console import listed, progress, say, say_table, warn
from mpunet_variants.support.files import PathLike
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.reading import (
    is_picture_file,
    open_scan,
    read_labels,
    split_name,
)
from mpunet_variants.volumes.volume import is_white
from mpunet_variants.workflows.case_scoring import Scorer
from mpunet_variants.workflows.claims import claim_folder
from mpunet_variants.workflows.outputs import read_classes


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
    """Write `scores.csv`, a report and, for pictures or probabilities, `pooled.csv`; return the scores.

    Every reference needs a prediction. One bad case does not stop the others; an `MpvError` lists the failures.
    """
    predictions, references, folder = Path(predictions), Path(references), Path(output)
    if not tolerance_mm >= 0:
        raise MpvError("--tolerance-mm must be 0 or more.")
    around, made = Surroundings(references), read_classes(predictions if predictions.is_dir() else predictions.parent)
    ignore_label = ignore_label or around.dataset.ignore_label or (made.ignore_label if made else None)
    reading = validated(Reading, {"ignore_label": ignore_label, "orientation": orientation}, "The options")
    masks = Path(masks) if masks else around.masks()
    cases, guesses = _matched(predictions, references, masks, around)
    cases = with_subjects(cases, Path(subjects) if subjects else around.dataset.subjects_table)
    claim_folder(folder, "evaluate", predictions, references, overwrite=overwrite)
    if masks:
        say(f"Only what lies inside the masks of {masks} counts.")

    known = list(made.classes) if made else []
    white = [] if is_white({ignore_label or 0}) else known or _white([*(c.labels[0] for c in cases), *guesses.values()])
    scorer = Scorer(guesses, bool(masks), known, white, reading, tolerance_mm)
    scored, problems = {}, []
    pooled: dict[int, Counts] = {}
    with progress("Scoring") as update:
        for done, (case, result) in enumerate(zip(cases, threaded(scorer, cases, min(cores(), 4)), strict=True), 1):
            if isinstance(result, str):
                problems.append(result)
            else:
                scored[case] = result[0]
                _pool(pooled, result[1])
            update(done / len(cases), case.name)
    if values := sorted({row["label"] for rows in scored.values() for row in rows}):
        names = around.dataset.class_names | (made.classes if made else {})
        classes = {value: names.get(value, unnamed(value)) for value in values}
        results = _results(split_name(predictions.resolve().name)[0], scorer, scored, pooled, classes)
        _publish(folder, results, problems)
    raise_all(problems or ([] if values else [f"Neither {references} nor {predictions} has any foreground."]))
    return results.scores


def _matched(
    predictions: Path, references: Path, masks: Path | None, around: Surroundings
) -> tuple[list[Case], dict[str, Path]]:
    """The cases and their predictions. Image_01L_1stHO is the case Image_01L, as in a project."""
    problems: list[str] = []
    truths, guesses, insides = (
        by_name(scans_at([p] if p else [], problems), problems) for p in (references, predictions, masks)
    )
    named = partners(guesses, truths, problems)
    if predictions.is_file() and references.is_file():
        named = dict(zip(guesses, truths, strict=True))
    images = around.images(truths)
    name_of = {truth: guess for guess, truth in named.items() if len(guess) < len(truth) and predictions.is_dir()}
    names = {truth: images[truth][0] if truth in images else name_of.get(truth, truth) for truth in truths}
    mask_of = partners(names.values(), insides, problems)
    if masks and masks.is_file():
        mask_of = dict.fromkeys(names.values(), next(iter(insides)))
    raise_all(problems)
    if unmatched := sorted(guesses.keys() - named.keys()):
        warn(f"These predictions have no reference, and are not scored: {listed(unmatched)}.")
    cases = [
        Case(
            name, images[truth][1] if truth in images else (), (truths[truth],), mask=insides.get(mask_of.get(name, ""))
        )
        for truth, name in names.items()
    ]
    return cases, {names[truth]: guesses[guess] for guess, truth in named.items()}


def _white(paths: list[Path]) -> list[int]:
    """How the first of these label pictures spells white; nothing if any has other classes, or is a volume."""
    spellings: list[int] = []
    for path in paths:
        with suppress(MpvError):  # scoring reports it
            values = read_labels(open_scan(path)).values[1:].tolist() if is_picture_file(path) else [0]
            if values and not is_white(set(values)):
                return []
            spellings += values
    return spellings[:1]


def _pool(pooled: dict[int, Counts], case: dict[int, Counts]) -> None:
    """Under the key 0 is what a class adds where it is in neither map, nor among the model's."""
    for value in sorted({*pooled, *case}, reverse=True) if case else ():
        own, before = case.get(value, case[0]), pooled.get(value, pooled.get(0))
        pooled[value] = before + own if before else own


def _results(
    name: str,
    scorer: Scorer,
    scored: dict[Case, list[dict[str, Any]]],
    pooled: dict[int, Counts],
    classes: dict[int, str],
) -> Results:
    run = {"model": name, "views": "", "fold": ""}
    run |= {"orientation": scorer.reading.orientation or "", "ignore_label": str(scorer.reading.ignore_label or "")}
    counted = [(run | {"label": v, "name": classes[v]}, pooled[v]) for v in classes if v in pooled]
    rows = {
        "scores": [
            run | row | {"case": case.name, "subject": case.subject, "name": classes[row["label"]]}
            for case, rows in scored.items()
            for row in with_undefined(rows, classes)
        ],
        "files": [
            run | {"case": c.name, "prediction": (scorer.guesses[c.name],), "labels": c.labels, "image": c.image}
            for c in scored
        ],
        "pooled": [head | counts.scores() for head, counts in counted],
        "roc": [head | point for head, counts in counted for point in counts.curve()],
    }
    return Results.of_rows(name, rows)


def _publish(folder: Path, results: Results, problems: list[str]) -> None:
    results.write(folder)
    report = write_report(folder, [results], [f"Not scored: {problem}" for problem in problems])
    table = class_table(results).frame
    shown = ["name", "dice", "hd95_mm", "assd_mm", "surface_dice", "cases", "missed", "undefined"]
    say_table("Means over cases:", shown, table[shown].to_numpy().tolist())
    if len(results.pooled):
        pooled = pooled_table(results)
        say_table("All pixels together (pooled.csv):", pooled.header[3:], [row[3:] for row in pooled.cells])
    say(f"Mean Dice: {table['dice'].mean():.4f}. Wrote {folder / 'scores.csv'} and {report}.")
    say(f"Next, beside other runs: mpv compare {folder} OTHER -o DIR")
