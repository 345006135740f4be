"""Measure mpv's accuracy, speed and memory as whole processes, beside nnU-Net.

    benchmark.py train TRAIN_DIR TEST_DIR WORK_DIR --minutes 10
    benchmark.py predict MODEL TRAIN_DIR SCAN... --work WORK_DIR [--nnunet PYTHON [--mirroring]]

TRAIN_DIR and TEST_DIR hold images/ and labels/ of different subjects. PYTHON is the interpreter of an
environment that has nnunetv2. Run nothing else meanwhile.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np

from mpunet_variants.inference.model_file import ModelFile

MPV = [sys.executable, "-m", "mpunet_variants"]


def timed(title, command):
    """Run a command, print its time and peak memory, and return the seconds."""
    began = time.monotonic()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if status:
        sys.exit(f"{title} failed")
    print(f"{title}: {seconds:.2f} s, peak {usage.ru_maxrss / 1024:.0f} MiB", flush=True)
    return seconds


def print_dice(title, predictions, references):
    """Plain NumPy, so that the toolkit does not mark its own work."""
    scores = {}
    for path in sorted(references.glob("*.nii.gz")):
        reference, prediction = (np.asarray(nib.load(file).dataobj) for file in (path, predictions / path.name))
        for value in np.union1d(reference[reference > 0], prediction[prediction > 0]):
            a, b = reference == value, prediction == value
            scores.setdefault(value, []).append(2 * np.sum(a & b) / (a.sum() + b.sum()))
    means = [np.mean(scores[value]) for value in sorted(scores)]
    print(f"{title}: mean Dice {np.mean(means):.4f}; by class {np.round(means, 4).tolist()}", flush=True)


def train(args):
    project, images = args.work / "project", args.test / "images"
    timed("init-project", [*MPV, "init-project", project, "--data", args.train, "--overwrite"])
    timed("train", [*MPV, "train", project, "--minutes", args.minutes, "--restart"])
    effort = ModelFile.open(project).manifest.run
    print(f"{effort.steps} steps; waited for batches {effort.waiting_seconds / effort.seconds:.2%} of the time")
    for name, flags in {"default": [], **({"dense": ["--dense"]} if args.dense else {})}.items():
        timed(f"predict, {name}", [*MPV, "predict", project, images, "-o", args.work / name, "--overwrite", *flags])
        print_dice(name, args.work / name, args.test / "labels")


def predict(args):
    timed("mpv --help", [*MPV, "--help"])
    command = [*MPV, "predict", args.model, *args.scans, "-o", args.work / "mpv", "--overwrite"]
    ours = np.median([timed(f"mpv, {len(args.scans)} scans", command) for _ in range(3)])
    if args.nnunet:
        peer = [args.nnunet, Path(__file__).with_name("nnunet_peer.py"), args.work / "nnunet"]
        timed("nnU-Net's planning, not counted", [*peer, "plan", args.train])
        flags = ["--mirroring"] if args.mirroring else []
        theirs = timed(f"nnU-Net 3D, {len(args.scans)} scans", [*peer, "predict", *args.scans, *flags])
        print(f"mpv's median run is {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    training = commands.add_parser("train")
    training.set_defaults(run=train)
    for name in ("train", "test", "work"):
        training.add_argument(name, type=Path)
    training.add_argument("--minutes", type=float, required=True)
    training.add_argument("--dense", action="store_true", help="also predict without the cascade")
    predicting = commands.add_parser("predict")
    predicting.set_defaults(run=predict)
    for name in ("model", "train"):
        predicting.add_argument(name, type=Path)
    predicting.add_argument("scans", type=Path, nargs="+")
    predicting.add_argument("--work", type=Path, required=True)
    predicting.add_argument("--nnunet", metavar="PYTHON")
    predicting.add_argument("--mirroring", action="store_true", help="nnU-Net's default: eight passes")
    arguments = parser.parse_args()
    arguments.run(arguments)
