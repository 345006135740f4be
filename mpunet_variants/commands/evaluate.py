"""Score any tool's predictions against references."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.discovery import by_name, scans_at
from mpunet_variants.cohort.label_folders import Surroundings, with_masks_grouped
from mpunet_variants.cohort.pairing import partners
from mpunet_variants.cohort.subjects import with_subjects
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.evaluation.pooled import POOLED, Counts
from mpunet_variants.evaluation.results import Results, file_row, joined_limits
from mpunet_variants.evaluation.scorer import Opened, Scored, Scorer, unlisted_caveats
from mpunet_variants.evaluation.scores import TOLERANCE_MM
from mpunet_variants.formats.headers import header_problems, warn_of_notes
from mpunet_variants.formats.label_names import plain, relabelled_classes, shared_classes
from mpunet_variants.formats.labels import load_labels, open_labels
from mpunet_variants.formats.reading import is_picture_file, split_name
from mpunet_variants.inference.prediction_folder import read_classes, read_quality
from mpunet_variants.reports.study import report_names, say_conditions, write_report
from mpunet_variants.reports.tables import class_table, main_table, pooled_table
from mpunet_variants.settings.config_file import validated
from mpunet_variants.settings.schema import Reading, unnamed
from mpunet_variants.support.console import listed, progress, say, warn
from mpunet_variants.support.files import PathLike
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.support.provenance import OutputFolder, purpose_of
from mpunet_variants.support.tables import read_table
from mpunet_variants.volumes.volume import is_white

Item = TypeVar("Item")
Result = TypeVar("Result")


def evaluate(
    predictions: PathLike,
    references: PathLike,
    output: PathLike,
    *,
    masks: PathLike | None = None,
    subjects: PathLike | None = None,
    subject_pattern: str | None = None,
    independent_cases: bool = False,
    ignore_label: int | None = None,
    orientation: str | None = None,
    relabel: Mapping[int | str, int] | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `scores.csv`, a report and, for pictures or probabilities, `pooled.csv`; return the scores.

    Every reference needs a prediction. One bad case does not stop the others; an `MpvError` lists the failures.
    """
    predictions, references, folder = Path(predictions), Path(references), Path(output)
    if not tolerance_mm >= 0:
        raise MpvError("--tolerance-mm must be 0 or more.")
    home = predictions if predictions.is_dir() else predictions.parent
    around, made = Surroundings(references), read_classes(home)
    ignore_label = ignore_label or around.dataset.ignore_label or (made.ignore_label if made else None)
    orientation = orientation or (made.orientation if made else None)
    options: dict[str, Any] = made.model_dump(include={"series", "echo", "relabel"}) if made else {}
    options |= {"ignore_label": ignore_label, "orientation": orientation} | ({"relabel": relabel} if relabel else {})
    reading = validated(Reading, options, "The options")
    if renumbered := [f"{old} as {new}" for old, new in reading.relabel.items() if old.isdecimal()]:
        say(f"The references' labels are read{' as in training' * (not relabel)}: {listed(renumbered, 30)}.")
    masks, table = Path(masks) if masks else around.masks(), Path(subjects) if subjects else None
    cases, guesses = _matched(predictions, references, masks, around)
    stated = table or subject_pattern or independent_cases
    if made and not stated and (studied := _with_subjects_of_study(cases, home)):
        cases = studied
    else:
        table = table if stated else around.dataset.subjects_table
        cases = with_subjects(cases, table, subject_pattern, independent=independent_cases)
    out = OutputFolder(folder, purpose_of("evaluate", (predictions, references), folder))
    out.claim(_output_names(folder, home, guesses), overwrite=overwrite, inputs=[table] if table else [])

    of_model = {value: name for value, name in made.classes.items() if value != ignore_label} if made else {}
    known = of_model or around.dataset.class_names or _named_classes(cases, guesses, reading)
    if not made and (white := _white([*(path for case in cases for path in case.labels), *guesses.values()])):
        known = {white: known.get(white, unnamed(white))}
    scorer = Scorer(known, reading, tolerance_mm, pooled=True, model_classes=tuple(made.classes) if made else ())
    problems: list[str] = []
    opened = _opened(scorer, cases, guesses, problems, masked=bool(masks))
    scored, pooled = _scored(scorer, opened, problems)
    _check_one_spelling(opened, scored, set(of_model))

    # The model's own classes are scored, as in cross-validation. Of another tool nothing tells what it left out.
    values = set(of_model).union(*(case.predicted_values for case in scored.values()))
    values = values if made else values.union(*(case.reference_values for case in scored.values()))
    if not any(case.measures for case in scored.values()):
        raise_all(problems or [f"Neither {references} nor {predictions} has any foreground."])
    names = around.dataset.class_names | known
    classes = {value: names.get(value, unnamed(value)) for value in sorted(values)}
    caveats = unlisted_caveats({case.name: result.reference_values for case, result in scored.items()}, classes)
    caveats += _correction_caveats(home, [guesses[case.name] for case in scored])
    for caveat in caveats:
        warn(caveat)
    caveats += [f"Not scored: {problem}" for problem in problems]
    name = split_name(predictions.resolve().name)[0]
    results = _results(name, reading, guesses, scored, pooled, classes, caveats)
    _publish(out, results)
    raise_all(problems)
    return results.scores


def _named_classes(cases: list[Case], guesses: dict[str, Path], reading: Reading) -> dict[int, str]:
    """Labels that carry names get one value for each name, in references and predictions alike."""
    stated, references, predictions = relabelled_classes(reading.relabel), [], []
    for case in cases:
        if case.name in guesses and not is_picture_file(case.labels[0]):
            with suppress(MpvError):  # scoring reports it
                references.append(case.open_labels(reading, stated).label_names)
                predictions.append(open_labels(guesses[case.name]).label_names)
    classes = shared_classes(references + predictions, stated)
    own = {(value, plain(name)) for names in references + predictions for value, name in names.items()}
    is_renumbered = not own <= {(value, plain(name)) for value, name in classes.items()}
    are_masks = any(len(case.labels) > 1 for case in cases)
    if classes and not stated and not all(references + predictions) and (is_renumbered or are_masks):
        raise MpvError(
            f"Some files name their labels ({listed(classes.values())}) and others only number them, and nothing says "
            "which number is which name. Say so for each, as in --relabel NAME=VALUE."
        )
    return classes


def _output_names(folder: Path, home: Path, guesses: dict[str, Path]) -> list[str]:
    """Only what will be written is claimed, so a user's own roc.csv is in nobody's way."""
    has_probabilities = (home / "probabilities").is_dir()
    names = ["scores.csv", "files.csv", *report_names(folder)]
    if has_probabilities or any(map(is_picture_file, guesses.values())):
        names.append("pooled.csv")
    return [*names, "roc.csv"] if has_probabilities else names


def _with_subjects_of_study(cases: list[Case], home: Path) -> list[Case] | None:
    """Out-of-fold predictions keep the subjects by which their folds were made."""
    path = home.resolve().parent.parent / "folds.csv"
    if path.parent.name != "cv" or not path.is_file():
        return None
    subject_of = {row["case"]: row["subject"] for row in read_table(path, ["case", "subject"])}
    if not any(case.name in subject_of for case in cases):
        return None
    evidence = "the cross-validation's folds.csv"
    return [replace(case, subject=subject_of.get(case.name, case.name), subject_from=evidence) for case in cases]


def _or_problem(work: Callable[[Item], Result]) -> Callable[[Item], Result | str]:
    def attempt(item: Item) -> Result | str:
        try:
            return work(item)
        except MpvError as error:
            return str(error)

    return attempt


def _opened(
    scorer: Scorer, cases: list[Case], guesses: dict[str, Path], problems: list[str], *, masked: bool
) -> list[Opened]:
    """Check all headers before any voxel is read."""

    def open_case(case: Case) -> Opened:
        if case.name not in guesses or (masked and not case.mask):
            kind = "mask" if case.name in guesses else "prediction"
            raise MpvError(f"{case.labels[0]} has no {kind} of the same name. Add it, or remove the reference.")
        return scorer.open(case, guesses[case.name])

    outcomes = list(map(_or_problem(open_case), cases))
    problems += [outcome for outcome in outcomes if isinstance(outcome, str)]
    opened = [outcome for outcome in outcomes if isinstance(outcome, Opened)]
    # Predictions and masks lie on their references' grids, so the references speak for them.
    if wrong := header_problems([files.reference for files in opened]):
        raise_all(wrong + problems)
    warn_of_notes(source for files in opened for source in (files.reference, files.prediction, files.mask) if source)
    return opened


def _scored(scorer: Scorer, opened: list[Opened], problems: list[str]) -> tuple[dict[Case, Scored], dict[int, Counts]]:
    scored: dict[Case, Scored] = {}
    pooled: dict[int, Counts] = {}
    with progress("Scoring") as update:
        outcomes = threaded(_or_problem(scorer.score), opened, min(cores(), 4))
        for done, (files, outcome) in enumerate(zip(opened, outcomes, strict=True), 1):
            if isinstance(outcome, str):
                problems.append(outcome)
            else:
                _pool(pooled, outcome.counts)
                scored[files.case] = replace(outcome, counts={})  # a megabyte a class
            update(done / len(opened), files.case.name)
    return scored, pooled


def _check_one_spelling(opened: list[Opened], scored: dict[Case, Scored], of_model: set[int]) -> None:
    """Refuse one structure that is 1 in some files and 255 in others, which would score 0."""
    values: dict[Path, set[int]] = {}
    for files in opened:
        if result := scored.get(files.case):
            values |= {files.case.labels[0]: result.reference_values, files.path: result.predicted_values}
    if {frozenset(found) for found in (*values.values(), of_model) if found} == {frozenset({1}), frozenset({255})}:
        ones, whites = ([path for path, found in values.items() if value in found] for value in (1, 255))
        raise MpvError(
            f"The only label is 1 in {listed(ones, 4) or 'the model'}, but 255 in {listed(whites, 4) or 'the model'}. "
            "If they are one structure, read the references with --relabel 255=1 or 1=255; "
            "if 255 marks unlabelled voxels, add --ignore-label 255."
        )


def _correction_caveats(home: Path, predictions: list[Path]) -> list[str]:
    corrected = {case for case, quality in read_quality(home).items() if quality.corrected}
    if cases := sorted(corrected & {split_name(path.name)[0] for path in predictions}):
        return [
            f"{len(cases)} of the {len(predictions)} predictions were corrected by hand ({listed(cases, 4)}), "
            "so these scores are not the model's alone."
        ]
    return []


def _matched(
    predictions: Path, references: Path, masks: Path | None, around: Surroundings
) -> tuple[list[Case], dict[str, Path]]:
    """The cases and their predictions. Image_01L_1stHO is the case Image_01L, as in a project."""
    problems: list[str] = []
    truths, guesses, insides = (
        by_name(scans_at([p] if p else [], problems), problems) for p in (references, predictions, masks)
    )
    sets = with_masks_grouped(truths, {*guesses, *around.image_names})
    images = around.images({name: files[0] for name, files in sets.items()})
    named = partners(guesses, {name: files[0] for name, files in sets.items()}, problems)
    if predictions.is_file() and references.is_file():
        named = dict(zip(guesses, sets, strict=True))
    name_of = {truth: guess for guess, truth in named.items() if len(guess) < len(truth) and predictions.is_dir()}
    names = {truth: images[truth][0] if truth in images else name_of.get(truth, truth) for truth in sets}
    unmet = sets.keys() - named.values()  # a prediction may be named without the patient, and its reference not
    named |= {names[truth]: truth for truth in unmet if names[truth] in guesses}
    mask_of = partners(names.values(), insides, problems)
    if masks and masks.is_file():
        mask_of = dict.fromkeys(names.values(), next(iter(insides)))
    raise_all(problems)
    if unmatched := sorted(guesses.keys() - named.keys()):
        warn(f"These predictions have no reference, and are not scored: {listed(unmatched)}.")
    cases = [
        Case(name, images[truth][1] if truth in images else (), sets[truth], mask=insides.get(mask_of.get(name, "")))
        for truth, name in names.items()
    ]
    return cases, {names[truth]: guesses[guess] for guess, truth in named.items()}


def _white(paths: list[Path]) -> int | None:
    """How the first of these label pictures spells white; nothing if any has other classes, or is a volume."""
    spellings: list[int] = []
    for path in paths:
        with suppress(MpvError):  # scoring reports it
            values = load_labels(open_labels(path)).values[1:].tolist() if is_picture_file(path) else [0]
            if values and not is_white(set(values)):
                return None
            spellings += values
    return next(iter(spellings), None)


def _pool(pooled: dict[int, Counts], case: dict[int, Counts]) -> None:
    """Under the key 0 is what a class adds where it is in neither map, nor among the model's."""
    for value in sorted({*pooled, *case}, reverse=True) if case else ():
        own, before = case.get(value, case[0]), pooled.get(value, pooled.get(0))
        pooled[value] = before + own if before else own


def _results(
    name: str,
    reading: Reading,
    guesses: dict[str, Path],
    scored: dict[Case, Scored],
    pooled: dict[int, Counts],
    classes: dict[int, str],
    caveats: list[str],
) -> Results:
    run = {"model": name, "views": "", "fold": ""}
    run |= {"limited_by": joined_limits(result.conditions["limited_by"] for result in scored.values())}
    counted = [(run | {"label": v, "name": classes[v]}, pooled[v]) for v in classes if v in pooled]
    rows: dict[str, list[dict[str, Any]]] = {
        "scores": [
            run | row | {"case": case.name, "subject": case.subject, "name": classes[row["label"]]}
            for case, result in scored.items()
            for row in result.rows(classes)
        ],
        "files": [run | file_row(case, guesses[case.name], reading) for case in scored],
        "pooled": [head | counts.scores() for head, counts in counted],
        "roc": [head | point for head, counts in counted for point in counts.curve()],
        "caveats": [{"caveat": caveat} for caveat in caveats],
    }
    return Results.of_rows(name, rows)


def _publish(output: OutputFolder, results: Results) -> None:
    results.write(output)
    report = write_report(output, [results])
    shown = ["name", "dice", "hd95_mm", "assd_mm", "surface_dice", "cases", "missed", "undefined"]
    class_table(results).say("Means over subjects", shown)
    if len(results.pooled):
        pooled_table(results).say("All pixels together (pooled.csv)", ["name", *POOLED])
    say_conditions(results)
    limits = f", limited by {results.limited_by}" if results.limited_by else ""
    dice = main_table(results).frame["dice"].iloc[0]
    say(f"Mean Dice: {dice:.4f}{limits}. Wrote {output.path / 'scores.csv'} and {report}.")
    say(f"Next, beside other runs: mpv compare {output.path} OTHER -o DIR")
