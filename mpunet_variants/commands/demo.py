"""The whole job on knee phantoms."""

from pathlib import Path

import numpy as np

from mpunet_variants.commands.init_project import init_project
from mpunet_variants.commands.predict import predict
from mpunet_variants.commands.train import train
from mpunet_variants.errors import MpvError
from mpunet_variants.evaluation.scores import score_case
from mpunet_variants.formats.objects import read_image, read_labels
from mpunet_variants.reports.figures import figure_bytes
from mpunet_variants.reports.slices import overlays
from mpunet_variants.support.console import say, say_table
from mpunet_variants.support.extras import check_training_is_installed
from mpunet_variants.support.files import PathLike, write_bytes
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.synthesis.phantoms import CLASSES, write_phantoms

MARKER = ".mpv-demo"
TRAINING_PHANTOMS = 8
STEPS = 600


def demo(folder: PathLike = "mpv-demo", *, steps: int = STEPS) -> float:
    """Make phantoms, train on them, predict an unseen one, and return its mean Dice."""
    check_training_is_installed()
    folder = Path(folder)
    if folder.is_dir() and any(folder.iterdir()) and not (folder / MARKER).exists():
        raise MpvError(f"{folder} already holds other files. Name a new or empty folder for the demo.")
    write_bytes(folder / MARKER, b"")
    say(f"Making knee phantoms in {folder}. They show the method at work, not its accuracy on real knees.")
    write_phantoms(folder / "data", range(TRAINING_PHANTOMS))
    write_phantoms(folder / "unseen", range(TRAINING_PHANTOMS, TRAINING_PHANTOMS + 1))
    init_project(folder / "project", folder / "data", settings={"classes": CLASSES}, overwrite=True)
    train(folder / "project", steps=steps, restart=True)
    [path] = predict(folder / "project", folder / "unseen/images", folder / "predictions", overwrite=True).values()

    image = read_image(folder / "unseen/images" / path.name)
    reference, prediction = read_labels(folder / "unseen/labels" / path.name), read_labels(path)
    dice = np.array([row["dice"] for row in score_case(reference, prediction, reference.grid)])
    figure = overlays(["phantom, reference", "phantom, predicted"], [(image, reference), (image, prediction)], CLASSES)
    OutputFolder(folder).write("overlay.png", figure_bytes(figure))
    say_table("The unseen phantom:", ["class", "Dice"], zip(CLASSES.values(), dice.tolist(), strict=True))
    say(f"Mean Dice on the unseen phantom: {dice.mean():.3f}")
    say(f"Wrote {folder / 'overlay.png'}. Next, with your own scans: mpv init-project PROJECT --data DIR")
    return float(dice.mean())
