"""Time every command on the first so many cases of a data folder, as a process and as a call in a running Python.

    benchmark_commands.py DATA_DIR WORK_DIR COUNT... [--model MODEL]

Training is 20 steps, so its time is all overhead. Without --model, the model of those 20 steps predicts.
"""

import argparse
import shutil
import time
from pathlib import Path

from benchmark import MPV, timed

import mpunet_variants as mpv
from mpunet_variants.support.console import console

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("data", "work"):
    parser.add_argument(name, type=Path)
parser.add_argument("counts", type=int, nargs="+")
parser.add_argument("--model", type=Path)
args = parser.parse_args()
console.quiet = True

calls = []
for count in args.counts:
    data, out = args.work / str(count) / "data", args.work / str(count) / "out"
    for part in ("images", "labels"):
        (data / part).mkdir(parents=True)
        for path in sorted((args.data / part).glob("*"))[:count]:
            shutil.copy(path, data / part)
    project, predictions, scores = out / "project", out / "predictions", out / "scores"
    model = args.model or project
    jobs = {  # a function, its arguments, and its options by their flags
        "check": ([data], {"-o": ("picture", out / "check.png")}),
        "init-project": ([project], {"--data": ("data", data)}),
        "train": ([project], {"--steps": ("steps", 20)}),
        "info": ([model], {}),
        "predict": ([model, data / "images"], {"-o": ("output", predictions)}),
        "evaluate": ([predictions, data / "labels"], {"-o": ("output", scores)}),
        "compare": ([scores], {"-o": ("output", out / "comparison")}),
        "measure": ([predictions], {"-o": ("output", out / "measures.csv")}),
    }
    for name, (inputs, options) in jobs.items():
        flags = [word for flag, (_, value) in options.items() for word in (flag, value)]
        timed(f"{count} cases, mpv {name}", [*MPV, name, *inputs, *flags])
        calls.append((count, name.replace("-", "_"), inputs, dict(options.values())))
    shutil.rmtree(out)

# Last, since a process's peak memory starts from its parent's.
for count, name, inputs, options in calls:
    call, began = getattr(mpv, name), time.monotonic()
    call(*inputs, **options)
    print(f"{count} cases, mpv.{name}(): {time.monotonic() - began:.2f} s", flush=True)
