"""The tables of a study, each ready for a page, a spreadsheet and LaTeX."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cbook import boxplot_stats

from mpunet_variants.evaluation.pooled import POOLED
from mpunet_variants.evaluation.results import Results
from mpunet_variants.evaluation.statistics import (
    RUN,
    class_summary,
    model_tests,
    subject_dice,
    view_tests,
)
from mpunet_variants.support.console import say_table
from mpunet_variants.support.tables import table_bytes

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
    "Only subjects with a score in both runs are paired. Holm's correction runs over all rows of this table."
)
TABLE_NAMES = ("summary", "classes", "pooled", "model_tests", "view_tests", "boxes", "worst")
DISTANCES = ("hd95_mm", "assd_mm")
DISTANCE_NOTE = "distance_note"  # a spreadsheet's cells stay numbers; elsewhere each distance carries the note


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    frame: pd.DataFrame

    @property
    def _columns(self) -> list[str]:
        return [column for column in self.frame if column != DISTANCE_NOTE]

    @property
    def header(self) -> list[str]:
        return [HEADINGS.get(column, column.replace("_", " ")) for column in self._columns]

    @property
    def numeric(self) -> list[bool]:
        return [pd.api.types.is_numeric_dtype(self.frame[column]) for column in self._columns]

    @property
    def cells(self) -> list[list[str]]:
        return [[_cell(column, row) for column in self._columns] for row in self.frame.to_dict("records")]

    def say(self, title: str, columns: Collection[str] = ()) -> None:
        """Print these columns, or all. A console is narrow, so the limits go into the title."""
        if "limited_by" in self.frame:
            title += f", limited by {self.frame['limited_by'].iloc[0]}"
        kept = [c for c in self.frame if c != "limited_by" and (not columns or c in (*columns, DISTANCE_NOTE))]
        shown = replace(self, frame=self.frame[kept])
        say_table(f"{title}:", shown.header, shown.cells)

    def csv(self) -> bytes:
        return table_bytes(self.frame.to_dict("records"), list(self.frame))

    def latex(self) -> bytes:
        head, *body = (
            " & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in [self.header, *self.cells]
        )
        columns = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""]
        return "\n".join(lines).encode()


def _cell(column: str, row: dict[Any, Any]) -> str:
    text = _shown(column, row[column])
    return f"{text} (without {row['missed']} missed)" if column in DISTANCES and row.get(DISTANCE_NOTE) else text


def _shown(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if column in ("parameters", "pixels") else str(value)
    if np.isnan(value):
        return "-"
    return f"{value:.2g}" if column.startswith("p_") else f"{value:,.{DECIMALS.get(column, 3)}f}"


def _table(results: Results, name: str, title: str, note: str, frame: pd.DataFrame) -> Table:
    """Each table says for itself what limits its scores, since it may be copied out alone."""
    frame = frame.drop(columns="limited_by", errors="ignore")
    return Table(name, title, note, frame.assign(limited_by=results.limited_by) if results.limited_by else frame)


def main_table(results: Results) -> Table:
    rows = [(*run, dice.mean(), dice.std(), len(dice)) for run, dice in subject_dice(results.scores).items()]
    frame = pd.DataFrame(rows, columns=[*RUN, "dice", "dice_sd", "subjects"]).set_index(RUN)
    frame["cases"] = results.scores.groupby(RUN)["case"].nunique()
    note = "Mean and SD over subjects. A subject's Dice is the mean of its cases' mean foreground Dice."
    if frame["subjects"].nunique() > 1:
        note += " The rows have different subjects, so their differences are not those of the paired tests."
    if len(results.trainings):
        frame = frame.join(results.trainings.groupby(RUN)[["minutes", "steps", "parameters"]].mean())
        note += " Minutes, steps and parameters are those of one training, averaged over folds."
    return _table(results, "summary", "Dice by architecture and views", note, frame.reset_index())


def class_table(results: Results) -> Table:
    note = (
        "Means over each subject's cases, then over subjects. A class that only one of a case's two label maps has "
        "is missed: it counts as 0 in the overlap scores, and is left out of the mean distances, as is the volume "
        "error of a class that the reference lacks. A class in neither is undefined. Both are counted in cases."
    )
    if len(tolerances := results.scores["tolerance_mm"].dropna()):
        note += f" Surface Dice has a tolerance of {tolerances.iloc[0]:g} mm."
    frame = class_summary(results.scores)
    left_out = [
        f"HD95 and ASSD leave out {missed} missed of {cases} cases" if missed else ""
        for missed, cases in zip(frame["missed"], frame["cases"], strict=True)
    ]
    frame.insert(list(frame).index("assd_mm") + 1, DISTANCE_NOTE, left_out)
    return _table(results, "classes", "Scores by class", note, frame)


def pooled_table(results: Results) -> Table:
    note = "Each class against the rest, over all cases' pixels together. AUC needs probabilities."
    return _table(results, "pooled", "Pooled scores", note, results.pooled)


def model_test_table(results: Results) -> Table:
    return _table(results, "model_tests", "Architectures compared", TEST_NOTE, model_tests(results.scores))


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
        | {"mean": box["mean"], "outliers": len(box["fliers"])}
        for run, dice in subject_dice(scores).items()
        for box in boxplot_stats(dice.to_numpy())
    ]
    worst = scores.dropna(subset="dice").groupby([*RUN, "case"], sort=False)["dice"].mean().nsmallest(10).reset_index()
    tables = [
        main_table(results),
        class_table(results),
        pooled_table(results),
        model_test_table(results),
        _table(results, "view_tests", "Views compared", TEST_NOTE, view_tests(scores)),
        _table(results, "boxes", "The box plot's statistics", "Of subjects' mean Dice.", pd.DataFrame(boxes)),
        _table(results, "worst", "The lowest scores", "Mean foreground Dice of single cases.", worst),
    ]
    return [table for table in tables if len(table.frame)]
