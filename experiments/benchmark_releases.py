"""Time two checkouts of mpv against each other.

    benchmark_releases.py train OLD NEW PROJECT_OLD PROJECT_NEW [--cores 0,1]
    benchmark_releases.py predict OLD NEW MODEL_OLD MODEL_NEW SCAN... [OPTION OF MPV...]

OLD and NEW are checkouts, and each has its own project or model. `train` restarts both projects. A shared machine's
speed drifts within a minute, so the two take turns: trainings every half second, and predictions run by run.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TURN_SECONDS = 0.5
FIRST_EPOCH, LAST_EPOCH = 1, 3  # timed between their ends, which leaves out start-up


def start(checkout, *words, cores=None):
    command = [*(["taskset", "-c", cores] if cores else []), sys.executable, "-P", "-m", "mpunet_variants", *words]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL)


def steps_by_epoch(project):
    path = project / "history.csv"
    return [int(line.split(",")[1]) for line in path.read_text().splitlines()[1:]] if path.exists() else []


def train(args):
    runs = []
    for checkout, project, cores in zip(args.checkouts, args.targets, (args.cores * 2)[:2], strict=True):
        (project / "history.csv").unlink(missing_ok=True)
        runs.append((start(checkout, "train", project, "--steps", 10**5, "--restart", cores=cores), project, []))
        runs[-1][0].send_signal(signal.SIGSTOP)
    seconds = [0.0, 0.0]
    try:
        while any(len(ends) < LAST_EPOCH for _, _, ends in runs):
            for index, (process, project, ends) in enumerate(runs):
                began = time.monotonic()
                process.send_signal(signal.SIGCONT)
                while time.monotonic() - began < TURN_SECONDS:
                    time.sleep(0.02)
                    if len(steps_by_epoch(project)) > len(ends):
                        ends.append(seconds[index] + time.monotonic() - began)
                if process.poll() is not None:
                    sys.exit(f"The training of {project} ended")
                process.send_signal(signal.SIGSTOP)
                seconds[index] += time.monotonic() - began
    finally:
        for process, _, _ in runs:
            process.kill()
    times = []
    for _, project, ends in runs:
        steps = steps_by_epoch(project)
        times.append(1000 * (ends[-1] - ends[FIRST_EPOCH - 1]) / (steps[len(ends) - 1] - steps[FIRST_EPOCH - 1]))
    print(f"ms a step: {times[0]:.1f}, {times[1]:.1f}; ratio {times[0] / times[1]:.2f}")


def predict(args):
    seconds, peaks = np.zeros((2, args.repeats, 2))
    for repeat in range(args.repeats):
        for index, (checkout, model) in enumerate(zip(args.checkouts, args.targets, strict=True)):
            with tempfile.TemporaryDirectory() as folder:
                began = time.monotonic()
                _, status, usage = os.wait4(start(checkout, "predict", model, *args.rest, "-o", folder).pid, 0)
                seconds[repeat, index], peaks[repeat, index] = time.monotonic() - began, usage.ru_maxrss / 2**20
            if status:
                sys.exit(f"Predicting with {model} failed")
    old, new = np.median(seconds, axis=0)
    print(f"median seconds: {old:.2f}, {new:.2f}; ratio {old / new:.2f}; peak GiB: {peaks.max(axis=0).round(2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["train", "predict"])
    parser.add_argument("checkouts", type=Path, nargs=2)
    parser.add_argument("targets", type=Path, nargs=2)
    parser.add_argument("rest", nargs="*")
    parser.add_argument("--cores", action="append", default=[], help="for taskset; twice, to give each its own")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, options = parser.parse_known_args()
    arguments.rest += options
    arguments.cores = arguments.cores or [None]
    {"train": train, "predict": predict}[arguments.work](arguments)
