"""One self-contained page for a study, with each table and figure also as files."""

import base64
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from mpunet_variants.evaluation.results import Results
from mpunet_variants.reports.figures import figure_bytes
from mpunet_variants.reports.pages import render
from mpunet_variants.reports.study_figures import FIGURE_NAMES, study_figures
from mpunet_variants.reports.tables import TABLE_NAMES, Table, main_table, study_tables
from mpunet_variants.support.console import say
from mpunet_variants.support.provenance import OutputFolder

REPORT = "report.html"
PART = re.compile(
    rf"tables/(\d+_)?({'|'.join(TABLE_NAMES)})\.(csv|tex)|figures/(\d+_)?({'|'.join(FIGURE_NAMES)})\.(png|pdf)"
)


def report_names(folder: Path) -> list[str]:
    """The page, and the files in `folder` that have the name of one of a report's tables or figures."""
    found = (f"{part}/{path.name}" for part in ("tables", "figures") for path in sorted((folder / part).glob("*")))
    return [REPORT, *filter(PART.fullmatch, found)]


def write_report(output: OutputFolder, cohorts: list[Results], notes: Sequence[str] = ()) -> Path:
    """Write the page, `tables/` and `figures/`. With several cohorts, file names start with the cohort's number."""
    sections: list[dict[str, Any]] = []
    files: dict[str, bytes] = {}
    if len(cohorts) > 1:
        sections.append(
            {"name": "All cohorts", "tables": [_overview(cohorts)], "figures": [], "caveats": [], "subjects": ""}
        )
    for number, cohort in enumerate(cohorts, 1):
        prefix = f"{number}_" if len(cohorts) > 1 else ""
        figures = []
        for shown in study_figures(cohort):
            name = prefix + shown.name
            files |= {f"figures/{name}.{kind}": figure_bytes(shown.figure, kind) for kind in ("png", "pdf")}
            png = base64.b64encode(files[f"figures/{name}.png"]).decode()
            figures.append({"name": name, "title": shown.title, "note": shown.note, "png": png})
        sections.append(
            {
                "name": cohort.name,
                "tables": [replace(table, name=prefix + table.name) for table in study_tables(cohort)],
                "figures": figures,
                "caveats": [*_limits_in_words(cohort), *cohort.caveats["caveat"]],
                "subjects": _subjects_in_words(cohort),
            }
        )
    for table in (table for section in sections for table in section["tables"]):
        files |= {f"tables/{table.name}.csv": table.csv(), f"tables/{table.name}.tex": table.latex()}
    files[REPORT] = render("study.html", sections=sections, notes=notes)
    for name in report_names(output.path):
        if name not in files:
            output.remove(name)  # an earlier run's would pass for this one's
    for name, content in files.items():
        output.write(name, content)
    return output.path / REPORT


def say_conditions(results: Results) -> None:
    for sentence in (_subjects_in_words(results), *_limits_in_words(results)):
        say(sentence)


def _overview(cohorts: list[Results]) -> Table:
    frame = pd.concat([main_table(cohort).frame.assign(cohort=cohort.name) for cohort in cohorts])
    if "limited_by" in frame:
        frame["limited_by"] = frame["limited_by"].fillna("nothing")
    note = "Mean and SD over subjects. Different cohorts are not tested against each other."
    return Table("summary", "Dice by cohort, architecture and views", note, frame.set_index("cohort").reset_index())


def _subjects_in_words(results: Results) -> str:
    subjects, cases = (results.scores[column].nunique() for column in ("subject", "case"))
    evidence = "; ".join(filter(None, results.files["subject_from"].unique())) or "not recorded"
    return (
        f"The unit of means, SDs, tests and the box plot is the subject: {subjects} of them, with {cases} "
        f"{'cases' if cases > 1 else 'case'}. Source of the subjects: {evidence}."
    )


def _limits_in_words(results: Results) -> list[str]:
    if not results.limited_by:
        return []
    cases = results.scores.drop_duplicates("case")
    return [
        f"The scores of {(cases['limited_by'] != '').sum()} of {len(cases)} cases are limited by "
        f"{results.limited_by}: errors in the voxels left out do not count."
    ]
