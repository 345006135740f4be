"""Keep a training's clock and checkpoint: save often, and before a signal ends the process."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from mpunet_variants.support.console import say
from mpunet_variants.training.checkpoint import Checkpoint, Weights

SAVE_SECONDS = 8
SAVING_SHARE = 0.05  # a large network is saved less often, so that saving takes at most this share of the time


class Checkpointer:
    def __init__(self, path: Path, checkpoint: Checkpoint, started: float) -> None:
        """`started` is the `time.monotonic` from which this process's time counts."""
        self.checkpoint = checkpoint
        self._path = path
        self._origin = started - checkpoint.state.seconds
        self._next_save = time.monotonic() + SAVE_SECONDS
        self._signal: int | None = None

    @property
    def seconds(self) -> float:
        """Spent on this training, earlier processes included."""
        return time.monotonic() - self._origin

    @property
    def deadline(self) -> float | None:
        minutes = self.checkpoint.state.minutes
        return self._origin + 60 * minutes if minutes else None

    def save(self, variables: Callable[[], Weights] | None = None) -> None:
        began = time.monotonic()
        if variables:
            self.checkpoint.variables = variables()
        self.checkpoint.state.seconds = self.seconds
        self.checkpoint.save(self._path)
        self._next_save = time.monotonic() + max(SAVE_SECONDS, (time.monotonic() - began) / SAVING_SHARE)

    def tick(self, variables: Callable[[], Weights] | None = None) -> None:
        """Call wherever the checkpoint is consistent. `variables` gives those of a network that is in training."""
        if self._signal or time.monotonic() >= self._next_save:
            self.save(variables)
        if self._signal:
            say("Stopped, and saved. Run the same command, without --restart, to continue.")
            raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    @contextmanager
    def signals_deferred(self) -> Iterator[None]:
        """Hold Ctrl-C and SIGTERM back until the next `tick`. A second Ctrl-C stops at once."""

        first = 0.0

        def note(number: int, _: FrameType | None) -> None:
            nonlocal first
            first = first or time.monotonic()
            if number == signal.SIGINT and time.monotonic() > first + 1:  # wrappers pass one Ctrl-C on twice
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
