"""A folder of results, from cross-validation or from scoring any tool's predictions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mpunet_variants.analysis.pooled import CURVE, POOLED
from mpunet_variants.analysis.scores import MEASURES
from mpunet_variants.cohort.cases import located, path_cell
from mpunet_variants.errors import MpvError
from mpunet_variants.support.tables import read_table, write_table

SCORE_COLUMNS = ["model", "views", "fold", "case", "label", *MEASURES, "name", "subject"]
FILE_COLUMNS = ["model", "views", "case", "prediction", "labels", "image", "orientation", "ignore_label"]
TRAINING_COLUMNS = ["model", "views", "fold", "minutes", "steps", "parameters"]
CURVE_COLUMNS = ["model", "views", "fold", "step", "loss", "validation_dice"]
COLUMNS = {
    "scores": SCORE_COLUMNS,
    "files": FILE_COLUMNS,
    "trainings": TRAINING_COLUMNS,
    "curves": CURVE_COLUMNS,
    "pooled": ["model", "views", "label", "name", *POOLED],
    "roc": ["model", "views", "label", "name", *CURVE],
}
NUMBERS = {"label", *MEASURES, *POOLED, *CURVE, "minutes", "steps", "parameters", "step", "loss", "validation_dice"}
PATHS = ("prediction", "labels", "image")


@dataclass
class Results:
    """`views` and `fold` are text, and empty for another tool's predictions. Paths are tuples of `Path`."""

    name: str
    scores: pd.DataFrame
    files: pd.DataFrame
    trainings: pd.DataFrame
    curves: pd.DataFrame  # of learning
    pooled: pd.DataFrame
    roc: pd.DataFrame

    @classmethod
    def of_rows(cls, name: str, rows: Mapping[str, list[dict[str, Any]]]) -> "Results":
        return cls(name, **{part: pd.DataFrame(rows.get(part), columns=names) for part, names in COLUMNS.items()})

    def write(self, folder: Path) -> None:
        for name, columns in COLUMNS.items():
            table = getattr(self, name)
            if len(table):
                table = table.assign(
                    **{
                        column: [path_cell(files, folder) for files in table[column]]
                        for column in PATHS
                        if column in columns
                    }
                )
                write_table(folder / f"{name}.csv", table.to_dict("records"), columns)
            else:
                (folder / f"{name}.csv").unlink(missing_ok=True)  # an earlier run's would be read as this one's

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """Read the output folder of `evaluate` or `cv`, or a cross-validated project."""
        folder = folder / "cv" if (folder / "cv" / "scores.csv").exists() else folder
        if not (folder / "scores.csv").is_file():
            raise MpvError(f"{folder} has no scores.csv. Give a project after `mpv cv`, or `mpv evaluate`'s folder.")
        name = folder.resolve().parent.name if folder.resolve().name == "cv" else folder.resolve().name
        return cls(name, **{part: _read(folder / f"{part}.csv", columns) for part, columns in COLUMNS.items()})


def _read(path: Path, columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(read_table(path, columns) if path.exists() else [], columns=columns, dtype=object)
    for column in columns:
        if column in PATHS:
            table[column] = pd.Series([located(cell, path.parent) for cell in table[column]], dtype=object)
        elif column in NUMBERS:
            try:
                table[column] = pd.to_numeric(table[column])
            except ValueError as error:
                raise MpvError(f"{path}, column {column}: {error}. Save numbers with a decimal point.") from None
    return table
