"""Score any tool's predictions against references."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd

from mpunet_variants.analysis.pooled import Counts
from mpunet_variants.analysis.results import Results
from mpunet_variants.analysis.scores import TOLERANCE_MM, score_case, with_undefined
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
    blaming,
    check_same_grid,
    is_picture_file,
    open_scan,
    read_labels,
    split_name,
)
from mpunet_variants.volumes.source import Source
from mpunet_variants.volumes.volume import IGNORED, LabelMap, is_white
from mpunet_variants.volumes.writing import fractions, output_suffix
from mpunet_variants.workflows.outputs import claim_folder, probability_names, read_classes

Scored = tuple[list[dict[str, Any]], dict[int, Counts]]  # a case's rows, and its share of the pooled scores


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
    white = [] if is_white({ignore_label or 0}) else known or _white([*(c.labels for c in cases), *guesses.values()])
    scorer = _Scorer(guesses, bool(masks), known, white, reading, tolerance_mm)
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
        Case(name, images[truth][1] if truth in images else (), truths[truth], mask=insides.get(mask_of.get(name, "")))
        for truth, name in names.items()
    ]
    return cases, {names[truth]: guesses[guess] for guess, truth in named.items()}


def _white(paths: list[Path]) -> list[int]:
    """How the first of these label pictures spells white; nothing if any has other classes, or is a volume."""
    spellings = []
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


@dataclass(frozen=True)
class _Scorer:
    guesses: dict[str, Path]
    masked: bool
    classes: list[int]  # the model's, where the predictions are this toolkit's
    white: list[int]  # its one spelling, where all labels are black and white pictures
    reading: Reading
    tolerance_mm: float

    def __call__(self, case: Case) -> Scored | str:
        """A case's scores, or why it has none."""
        try:
            return self._scored(case)
        except MpvError as error:
            return str(error)

    def _scored(self, case: Case) -> Scored:
        if case.name not in self.guesses or (self.masked and not case.mask):
            kind = "mask" if case.name in self.guesses else "prediction"
            raise MpvError(f"{case.labels} has no {kind} of the same name. Add it, or remove the reference.")
        path, ignore = self.guesses[case.name], self.reading.ignore_label
        reference, *others = (open_scan(p, self.reading.orientation) for p in (case.labels, path, case.mask) if p)
        for other in others:
            check_same_grid(other, reference)
        truth, guess, *mask = map(read_labels, (reference, *others))
        truth, guess = truth.respelt(self.white), guess.respelt(self.white)
        inside = mask[0].indices > 0 if mask else None
        rows = score_case(truth, guess, reference.grid, ignore=ignore, inside=inside, tolerance_mm=self.tolerance_mm)
        return rows, self._counts(path, others[0], truth, guess, inside)

    def _counts(
        self, path: Path, source: Source, truth: LabelMap, guess: LabelMap, inside: np.ndarray | None
    ) -> dict[int, Counts]:
        names = probability_names(split_name(path.name)[0], output_suffix(path), self.classes)
        files = [path.parent / name for name in names]
        classes = self.classes or [value for value in guess.values[1:].tolist() if len(guess.values) == 2]
        mapped = all(file.is_file() for file in files)
        if not (mapped or truth.grid.is_picture):
            return {}
        values = sorted(
            {*classes, *truth.values[1:].tolist(), *guess.values[1:].tolist()} - {self.reading.ignore_label}
        )
        true = truth.lookup(values, self.reading.ignore_label)[truth.indices]
        counted = true != IGNORED if inside is None else inside & (true != IGNORED)
        true, said = true[counted], guess.lookup(values)[guess.indices[counted]]
        counts = {0: Counts.of(np.zeros(len(true), bool), np.zeros(len(true), bool), None)}
        for index, value in enumerate(values, 1):
            known = mapped and value in classes
            levels = _probability(files, classes.index(value), len(classes), source)[counted] if known else None
            counts[value] = Counts.of(true == index, said == index, levels)
        return counts


def _probability(files: list[Path], index: int, count: int, like: Source) -> np.ndarray:
    """The 16-bit map of one of `count` foreground classes, on the canonical grid."""
    file = files[index if len(files) > 1 else 0]
    source = open_scan(file)
    with blaming(file):
        if source.grid.shape != like.grid.shape or source.channels != (1 if like.is_picture_file else count + 1):
            raise MpvError("does not match its prediction. Make both again with `mpv predict --probabilities`.")
        if not like.is_picture_file:
            volumes: Any = nib.load(file)
            return like.grid.to_canonical(fractions(volumes.dataobj[..., index + 1]))
        pixels = source.load()[..., 0]
        return like.grid.to_canonical(fractions(pixels / np.iinfo(pixels.dtype).max))


def _results(
    name: str,
    scorer: _Scorer,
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
            run | {"case": c.name, "prediction": (scorer.guesses[c.name],), "labels": (c.labels,), "image": c.image}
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
