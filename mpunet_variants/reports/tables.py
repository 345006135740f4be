"""The tables of a study, each ready for a page, a spreadsheet and LaTeX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cbook import boxplot_stats

from mpunet_variants.analysis.pooled import POOLED
from mpunet_variants.analysis.results import Results
from mpunet_variants.analysis.statistics import (
    RUN,
    class_summary,
    mean_dice_by_run,
    model_tests,
    subject_dice,
    view_tests,
)
from mpunet_variants.support.files import write_bytes
from mpunet_variants.support.tables import write_table

LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " "}
)
HEADINGS = {
    "dice": "Dice",
    "dice_sd": "SD",
    "f1": "F1",
    "auc": "AUC",
    "hd95_mm": "HD95 (mm)",
    "assd_mm": "ASSD (mm)",
    "surface_dice": "surface Dice",
    "volume_error_percent": "volume error (%)",
    "p_t_test": "p, t-test",
    "p_wilcoxon": "p, Wilcoxon",
    "p_t_test_holm": "Holm, t-test",
    "p_wilcoxon_holm": "Holm, Wilcoxon",
    "ci95_low": "95% CI from",
    "ci95_high": "to",
}
DECIMALS = {"hd95_mm": 2, "volume_error_percent": 1, "minutes": 2, "steps": 0, "parameters": 0}
DECIMALS |= dict.fromkeys(("mean_difference", "ci95_low", "ci95_high", *POOLED), 4)
TEST_NOTE = (
    "Paired tests of a minus b. The unit is the subject: the mean of its cases' mean foreground Dice. "
    "Holm's correction runs over all rows of this table."
)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    frame: pd.DataFrame

    @property
    def header(self) -> list[str]:
        return [HEADINGS.get(column, column.replace("_", " ")) for column in self.frame]

    @property
    def numeric(self) -> list[bool]:
        return [pd.api.types.is_numeric_dtype(dtype) for dtype in self.frame.dtypes]

    @property
    def cells(self) -> list[list[str]]:
        return [[_shown(column, value) for column, value in row.items()] for row in self.frame.to_dict("records")]

    def save(self, folder: Path) -> None:
        write_table(folder / f"{self.name}.csv", self.frame.to_dict("records"), list(self.frame))
        head, *body = (
            " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in [self.header, *self.cells]
        )
        columns = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""]
        write_bytes(folder / f"{self.name}.tex", "\n".join(lines).encode())


def _shown(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if column in ("parameters", "pixels") else str(value)
    if np.isnan(value):
        return "-"
    return f"{value:.2g}" if column.startswith("p_") else f"{value:,.{DECIMALS.get(column, 3)}f}"


def main_table(results: Results) -> Table:
    by_subject = subject_dice(results.scores)
    frame = mean_dice_by_run(results.scores).rename("dice").to_frame()
    frame["dice_sd"] = [by_subject[run].std() for run in frame.index]
    frame["cases"] = results.scores.groupby(RUN)["case"].nunique()
    if len(results.trainings):
        frame = frame.join(results.trainings.groupby(RUN)[["minutes", "steps", "parameters"]].mean())
    note = "Dice is the mean over cases, then over foreground classes; SD is over subjects."
    note += " Minutes, steps and parameters are those of one training, averaged over folds." * bool(
        len(results.trainings)
    )
    return Table("summary", "Dice by core and views", note, frame.reset_index())


def class_table(results: Results) -> Table:
    note = (
        "Means over cases. A class in only one of the two masks is missed: it counts as 0 in the overlap scores, "
        "and its infinite distances are left out of their means. A class in neither is undefined."
    )
    return Table("classes", "Scores by class", note, class_summary(results.scores))


def pooled_table(results: Results) -> Table:
    note = "Each class against the rest, over all cases' pixels inside any masks. AUC needs probabilities."
    return Table("pooled", "Pooled scores", note, results.pooled)


def study_tables(results: Results) -> list[Table]:
    scores = results.scores
    parts = {
        "whislo": "low_whisker",
        "q1": "lower_quartile",
        "med": "median",
        "q3": "upper_quartile",
        "whishi": "high_whisker",
    }
    boxes = [
        dict(zip(RUN, run, strict=True))
        | {name: box[key] for key, name in parts.items()}
        | {"outliers": len(box["fliers"])}
        for run, dice in subject_dice(scores).items()
        for box in boxplot_stats(dice.to_numpy())
    ]
    worst = scores.dropna(subset="dice").groupby([*RUN, "case"], sort=False)["dice"].mean().nsmallest(10).reset_index()
    tables = [
        main_table(results),
        class_table(results),
        pooled_table(results),
        Table("model_tests", "Cores compared", TEST_NOTE, model_tests(scores)),
        Table("view_tests", "Views compared", TEST_NOTE, view_tests(scores)),
        Table("boxes", "The box plot's statistics", "Of subjects' mean Dice.", pd.DataFrame(boxes)),
        Table("worst", "The lowest scores", "Mean foreground Dice of single cases.", worst),
    ]
    return [table for table in tables if len(table.frame)]
