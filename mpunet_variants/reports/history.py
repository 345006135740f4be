"""The learning curves of one training."""

from pathlib import Path

from matplotlib.figure import Figure

from mpunet_variants.reports.figures import figure_bytes
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.training.history import HISTORY_PLOT, read_history


def write_history_plot(folder: Path) -> None:
    history = read_history(folder)
    figure = Figure((9, 3.2))
    figure.subplots_adjust(0.08, 0.16, 0.98, 0.9, 0.22)
    titles = {"loss": "Training loss", "validation_dice": "Dice on validation slices"}
    for axes, (column, title) in zip(figure.subplots(1, 2, sharex=True), titles.items(), strict=True):
        axes.plot([row["step"] for row in history], [row[column] for row in history], marker=".")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    OutputFolder(folder).write(HISTORY_PLOT, figure_bytes(figure))
