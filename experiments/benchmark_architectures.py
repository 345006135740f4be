"""The knee paper's five architectures on one split, with equal time for each, and paired tests over the subjects.

    benchmark_architectures.py TRAIN_DIR TEST_DIR WORK_DIR --minutes 5

Both folders hold images/ and labels/, of different subjects. Run it again to continue.
"""

import argparse
from pathlib import Path

import pandas as pd

import mpunet_variants as mpv
from mpunet_variants.evaluation.statistics import holm, paired, subject_dice
from mpunet_variants.inference.model_file import ModelFile

ARCHITECTURES = ["unet", "unet2plus", "unet2plus-ds", "unet3plus", "unet3plus-ds"]


def tested(name, args):
    """The training's record, and each test subject's Dice."""
    project, predictions, scores = (args.work / name / part for part in ("project", "predictions", "scores"))
    if not project.exists():
        mpv.init_project(project, args.train, model=name)
    mpv.train(project, minutes=args.minutes)
    mpv.predict(project, args.test / "images", predictions)
    subjects = table if (table := args.test / "subjects.csv").exists() else None
    rows = mpv.evaluate(predictions, args.test / "labels", scores, subjects=subjects, overwrite=True)
    [dice] = subject_dice(rows.fillna({"views": ""})).values()
    return ModelFile.open(project).manifest.run, dice


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument in ("train", "test", "work"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    arguments = parser.parse_args()
    results = {name: tested(name, arguments) for name in ARCHITECTURES}
    rows = {
        name: {"dice": dice.mean(), "sd": dice.std(), "steps": run.steps, "parameters": run.parameters}
        | (paired(dice, results["unet"][1]) if name != "unet" else {})
        for name, (run, dice) in results.items()
    }
    table = pd.DataFrame(rows).T
    print(table.assign(p_wilcoxon_holm=holm(table["p_wilcoxon"])).round(4).to_string())
