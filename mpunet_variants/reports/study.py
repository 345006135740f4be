"""One self-contained page for a study, with each table and figure also as files."""

import base64
from pathlib import Path

import pandas as pd

from mpunet_variants.analysis.results import Results
from mpunet_variants.reports.figures import save_figure
from mpunet_variants.reports.pages import render
from mpunet_variants.reports.study_figures import Plate, study_figures
from mpunet_variants.reports.tables import Table, main_table, study_tables
from mpunet_variants.support.files import write_bytes

REPORT = "report.html"


def write_report(folder: Path, cohorts: list[Results], notes: list[str]) -> Path:
    """Write the page, `tables/` and `figures/`. With several cohorts, file names start with the cohort's number."""
    sections = []
    if len(cohorts) > 1:
        frame = pd.concat([main_table(cohort).frame.assign(cohort=cohort.name) for cohort in cohorts])
        overview = Table("summary", "Dice by cohort, core and views", "", frame.set_index("cohort").reset_index())
        overview.save(folder / "tables")
        sections.append({"name": "All cohorts", "tables": [overview], "plates": []})
    for number, cohort in enumerate(cohorts, 1):
        prefix = f"{number}_" * (len(cohorts) > 1)
        tables = [Table(prefix + table.name, table.title, table.note, table.frame) for table in study_tables(cohort)]
        for table in tables:
            table.save(folder / "tables")
        plates = [_saved(folder / "figures", prefix + plate.name, plate) for plate in study_figures(cohort)]
        sections.append({"name": cohort.name, "tables": tables, "plates": plates})
    write_bytes(folder / REPORT, render("study.html", sections=sections, notes=notes))
    return folder / REPORT


def _saved(folder: Path, name: str, plate: Plate) -> dict[str, str]:
    for suffix in ("png", "pdf"):
        save_figure(folder / f"{name}.{suffix}", plate.figure)
    png = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
    return {"name": name, "title": plate.title, "note": plate.note, "png": png}
