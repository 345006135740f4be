"""The table of a training's losses and validation scores."""

from pathlib import Path

from mpunet_variants.support.tables import read_table

HISTORY, HISTORY_PLOT = "history.csv", "history.png"


def read_history(folder: Path) -> list[dict[str, float]]:
    columns = ("step", "loss", "validation_dice")
    return [{name: float(row[name] or "nan") for name in columns} for row in read_table(folder / HISTORY, columns)]
