"""The learning curves of one training."""

import numpy as np
from matplotlib.figure import Figure

from mpunet_variants.reports.figures import figure_bytes


def history_plot(history: list[dict[str, float | None]]) -> bytes:
    figure = Figure((9, 3.2))
    figure.subplots_adjust(0.08, 0.16, 0.98, 0.9, 0.22)
    steps = [row["step"] for row in history]
    titles = {"loss": "Training loss", "validation_dice": "Dice on validation slices"}
    for axes, (column, title) in zip(figure.subplots(1, 2, sharex=True), titles.items(), strict=True):
        axes.plot(steps, np.array([row[column] for row in history], float), marker=".")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    return figure_bytes(figure)
