"""A table and a review page that put the predictions most in doubt first."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mpunet_variants.cohort.names import printable
from mpunet_variants.errors import MpvError
from mpunet_variants.formats.colours import class_colours, colour_tables
from mpunet_variants.inference.label_next import label_next
from mpunet_variants.inference.prediction_folder import PredictionFolder, read_quality, write_classes
from mpunet_variants.inference.quality import Quality
from mpunet_variants.inference.review import find_review
from mpunet_variants.reports.pages import render
from mpunet_variants.settings.schema import Data
from mpunet_variants.support.console import warn
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import table_bytes

TABLE, PAGE = "qc.csv", "qc.html"


def write_overview(folder: Path, data: Data) -> tuple[dict[str, Quality], list[str]]:
    """Write the class names, the quality table and page of all the folder's predictions, and the colour tables.

    Return each case's quality, and the cases to label next.
    """
    names = list(data.classes.values())
    predictions = PredictionFolder(folder)
    with predictions.lock():  # batches may share a folder
        write_classes(folder, data)
        scans = {case: quality.renamed(names) for case, quality in read_quality(folder).items()}
        ranked = sorted(scans.items(), key=lambda item: (_rank(item[1]), item[0]))
        review, accepted = _verdicts(predictions)
        turns = {case: turn for turn, case in enumerate(label_next(scans, accepted), 1)}
        page = _page(predictions, dict(ranked), names, review, turns)
        table = table_bytes(_row(case, quality) | {"label_next": turns.get(case)} for case, quality in ranked)
        for name, content in ({TABLE: table, PAGE: page} | colour_tables(data.classes)).items():
            OutputFolder(folder).write(name, content)
    return scans, list(turns)


def _page(
    predictions: PredictionFolder,
    scans: dict[str, Quality],
    names: list[str],
    review: dict[str, Any],
    turns: dict[str, int],
) -> bytes:
    records = predictions.records()
    cases = [
        {
            "name": case,
            "prediction": predictions.prediction(records[case].names[0]),
            "agreement": quality.agreement and round(quality.agreement, 3),
            "entropy": round(quality.entropy, 3),
            "flags": quality.flags,
            "volumes": [round(volume) for volume in quality.volumes.values()],
            "corrected": quality.corrected,
            "turn": turns.get(case, 0),
        }
        for case, quality in scans.items()
        if case in records
    ]
    return render(
        "quality.html",
        cases=cases,
        classes=names,
        colours=["#" + bytes(round(255 * part) for part in colour).hex() for colour in class_colours(len(names))],
        unit="pixels" if any(quality.unit == "pixels" for quality in scans.values()) else "mm³",
        origins=dict.fromkeys(quality.origin for quality in scans.values() if quality.origin and not quality.corrected),
        folder=printable(predictions.path.resolve().name),
        review=review,
    )


def _verdicts(predictions: PredictionFolder) -> tuple[dict[str, Any], list[str]]:
    """`review.csv` for the page, which saves all of it again, and its accepted cases. Its faults stop no prediction."""
    review = find_review(predictions.path)
    digest = predictions.files().digest(review.path.name)
    saved_at = review.path.stat().st_mtime * 1000 if digest else 0
    try:
        review = predictions.review()
    except MpvError as error:
        review.problems.append(str(error))
        digest = "unreadable"  # so that the page does not write over it
    for message in review.problems + review.remarks:
        warn(message)
    return {
        "name": review.path.name,
        "digest": digest,
        "savedAt": saved_at,
        "rows": [asdict(row) for row in review.rows],
        "furtherColumns": review.further_columns,
        # Without the folder's path, which need not be where the page is opened.
        "messages": [
            message.replace(str(review.path), review.path.name).removeprefix(f"{predictions.path}: ")
            for message in review.problems + review.remarks
        ],
    }, review.accepted


def _rank(quality: Quality) -> tuple[bool, float, bool, float]:
    """Lower is worse. Format 1 stored no agreement for one view: an empty class then comes first."""
    agreement = any(quality.volumes.values()) if quality.agreement is None else quality.agreement
    return quality.corrected, agreement, all(quality.volumes.values()), -quality.entropy


def _row(case: str, quality: Quality) -> dict[str, Any]:
    return {
        "case": case,
        "agreement": quality.agreement,
        "entropy": None if quality.corrected else quality.entropy,
        "flags": "; ".join(quality.flags),
        **{f"{quality.unit}_{name.replace(' ', '_')}": volume for name, volume in quality.volumes.items()},
        "corrected": "yes" if quality.corrected else "no",
        "islands_removed_mm3": quality.islands_mm3,
    }
