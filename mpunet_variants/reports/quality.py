"""A table and a page that put the predictions most in doubt first."""

from pathlib import Path
from typing import Any

from mpunet_variants.formats.colours import class_colours, colour_tables
from mpunet_variants.inference.prediction_folder import PredictionFolder, read_quality, thumbnail_name, write_classes
from mpunet_variants.inference.quality import Quality
from mpunet_variants.reports.pages import render
from mpunet_variants.settings.schema import Data
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import table_bytes

TABLE, PAGE = "qc.csv", "qc.html"


def write_overview(folder: Path, data: Data) -> dict[str, Quality]:
    """Write the class names, the quality table and page of all the folder's predictions, and the colour tables."""
    names = list(data.classes.values())
    with PredictionFolder(folder).lock():  # batches may share a folder
        write_classes(folder, data)
        scans = {case: quality.renamed(names) for case, quality in read_quality(folder).items()}
        ranked = sorted(scans.items(), key=lambda item: (_rank(item[1]), item[0]))
        colours = ["#" + bytes(round(255 * part) for part in colour).hex() for colour in class_colours(len(names))]
        legend = list(zip(names, colours, strict=True))
        page = render("quality.html", scans=ranked, legend=legend, thumbnail_name=thumbnail_name)
        table = table_bytes(_row(case, quality) for case, quality in ranked)
        for name, content in ({TABLE: table, PAGE: page} | colour_tables(data.classes)).items():
            OutputFolder(folder).write(name, content)
    return scans


def _rank(quality: Quality) -> tuple[bool, float, bool, float]:
    """Lower is worse. Without agreement, an empty class comes first, however sure the network is of it."""
    agreement = 1 if quality.agreement is None else quality.agreement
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
