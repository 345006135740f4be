"""One report from several runs or cohorts."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from mpunet_variants.analysis.results import COLUMNS, Results
from mpunet_variants.analysis.statistics import RUN
from mpunet_variants.reports.study import write_report
from mpunet_variants.reports.tables import main_table
from mpunet_variants.support.console import say, say_table
from mpunet_variants.support.files import PathLike, as_paths
from mpunet_variants.workflows.claims import claim_folder


def compare(runs: PathLike | Iterable[PathLike], output: PathLike, *, overwrite: bool = False) -> Path:
    """Report on cross-validated projects and evaluation folders together, and return the page's path.

    Those that scored the same cases are one cohort, and are tested against each other.
    """
    paths = list(dict.fromkeys(as_paths(runs)))
    by_cases = defaultdict(list)
    for results in map(Results.read, paths):
        # The reference volumes tell apart cohorts that happen to share their case names.
        volumes = results.scores.groupby(["case", "label"])["reference_mm3"].max().groupby("case").sum().round()
        by_cases[tuple(volumes.items())].append(results)
    claim_folder(Path(output), "compare", *paths, overwrite=overwrite)
    cohorts = [_merged(parts) for parts in by_cases.values()]
    report = write_report(Path(output), cohorts, [])
    for cohort in cohorts:
        table = main_table(cohort)
        say_table(f"{cohort.name}:", table.header, table.cells)
    say(f"Wrote {report}. Next: open it; for a manuscript, take tables/*.tex and figures/*.pdf from beside it.")
    return report


def _merged(parts: list[Results]) -> Results:
    runs = [run for part in parts for run, _ in part.scores.groupby(RUN)]
    names = [part.name for part in parts]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    tables = {}
    for kind in COLUMNS:
        frames = [getattr(part, kind) for part in parts]
        if len(set(runs)) < len(runs):
            frames = [
                f.assign(model=[f"{name}: {m}" for m in f["model"]]) for name, f in zip(names, frames, strict=True)
            ]
        tables[kind] = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    # Pairing needs one grouping; the coarsest is the one that knew of repeat scans.
    coarsest = min((part.scores for part in parts), key=lambda scores: scores["subject"].nunique())
    tables["scores"]["subject"] = tables["scores"]["case"].map(dict(coarsest[["case", "subject"]].to_numpy().tolist()))
    return Results(" and ".join(names), **tables)
