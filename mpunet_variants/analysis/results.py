"""A folder of results, from cross-validation or from scoring any tool's predictions."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from mpunet_variants.analysis.scores import MEASURES
from mpunet_variants.cohort.cases import located, path_cell
from mpunet_variants.errors import MpvError
from mpunet_variants.support.tables import read_table, write_table

SCORE_COLUMNS = ["model", "views", "fold", "case", "label", *MEASURES, "name", "subject"]
FILE_COLUMNS = ["model", "views", "case", "prediction", "labels", "image", "orientation", "ignore_label"]
TRAINING_COLUMNS = ["model", "views", "fold", "minutes", "steps", "parameters"]
CURVE_COLUMNS = ["model", "views", "fold", "step", "loss", "validation_dice"]
COLUMNS = {"scores": SCORE_COLUMNS, "files": FILE_COLUMNS, "trainings": TRAINING_COLUMNS, "curves": CURVE_COLUMNS}
NUMBERS = {"label", *MEASURES, "minutes", "steps", "parameters", "step", "loss", "validation_dice"}
PATHS = ("prediction", "labels", "image")


@dataclass
class Results:
    """`views` and `fold` are text, and empty for another tool's predictions. Paths are tuples of `Path`."""

    name: str
    scores: pd.DataFrame
    files: pd.DataFrame
    trainings: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=TRAINING_COLUMNS))
    curves: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CURVE_COLUMNS))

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
