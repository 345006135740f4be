"""Train `calm` undisturbed, and `killed` under SIGKILL at random moments; print the stage that each kill left.

Each training is a fork of this process, which spares it TensorFlow's import.
"""

import gc
import os
import random
import signal
import sys
import time
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

import keras  # noqa: F401

from mpunet_variants.commands.train import train
from mpunet_variants.training import checkpointer
from mpunet_variants.training.checkpoint import Checkpoint

gc.freeze()  # or each fork goes over, and so copies, all of TensorFlow's objects
folder, steps, kills = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
checkpointer.SAVE_SECONDS, checkpointer.SAVING_SHARE = (
    0,
    1,
)  # half the time goes to saving, so that kills land in writes too


def attempt(project, ticks=None, delay=0.0):
    """Train in a child, which is killed `delay` seconds after so many steps."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    tick, count = checkpointer.Checkpointer.tick, iter(range(ticks or 10**9, -(10**9), -1))
    if ticks:
        import threading

        def ticking(self, *variables):
            if not next(count):
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            tick(self, *variables)

        checkpointer.Checkpointer.tick = ticking
    train(project, steps=steps)
    time.sleep(delay + 1 if ticks else 0)
    os._exit(0)


assert attempt(folder / "calm") == 0
rng = random.Random(0)
for left in range(kills, 0, -1):
    path = folder / "killed/checkpoint.npz"
    state = Checkpoint.load(path).state if path.exists() else None
    to_go = steps * 1.25 - sum(part.step for part in (state.localiser, state.main) if part) if state else steps * 1.25
    assert (
        attempt(folder / "killed", max(1, int(to_go / (left + 1) * rng.uniform(0.3, 1.3))), rng.uniform(0, 0.02)) == -9
    )
    print(Checkpoint.load(path).state.stage, flush=True)
assert attempt(folder / "killed") == 0
