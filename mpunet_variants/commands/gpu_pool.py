"""A process for each GPU. A task is handed over only when a process is free, so none starts after a stop."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection, wait
from types import FrameType
from typing import Any, TypeVar

from mpunet_variants.errors import MpvError
from mpunet_variants.support.machine import cores, set_cores

K = TypeVar("K")
R = TypeVar("R")

SAVING_SECONDS = 60  # for a training to reach its next step and save; after that, its last checkpoint has to do


def run_on_gpus(tasks: Mapping[K, Callable[[], R]], gpus: list[str]) -> Iterator[tuple[K, R | Exception]]:
    """Yield each task's result as it ends, or an error if its process died."""
    waiting, gpus = deque(tasks), gpus[: len(tasks)]
    share = max(1, cores() // len(gpus))
    workers: dict[str, _Worker] = {}
    running: dict[Any, tuple[K, str]] = {}  # by connection

    def start_next(gpu: str) -> None:
        if not waiting:
            return
        if gpu not in workers:
            workers[gpu] = _Worker(gpu, share)
        key, connection = waiting.popleft(), workers[gpu].connection
        running[connection] = key, gpu
        with suppress(ConnectionError):  # a dead process shows when its answer is read
            connection.send(tasks[key])

    with _first_signal_raises():
        try:
            for gpu in gpus:
                start_next(gpu)
            while running:
                key, gpu = running.pop(wait(list(running))[0])
                try:
                    outcome = workers[gpu].connection.recv()
                except (EOFError, OSError):
                    _stop([dead := workers.pop(gpu)])
                    outcome = MpvError(
                        f"The process on GPU {gpu} ended with status {dead.process.exitcode}. "
                        "It may have run out of memory. Run the command again to continue."
                    )
                except Exception as error:  # the task's own exception cannot be rebuilt here
                    outcome = error
                start_next(gpu)
                yield key, outcome
        finally:
            _stop(workers.values())


class _Worker:
    def __init__(self, gpu: str, share: int) -> None:
        context = get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, gpu, share), daemon=True)
        self.process.start()
        theirs.close()


def _stop(workers: Collection[_Worker]) -> None:
    for worker in workers:
        worker.connection.close()
        worker.process.terminate()  # a training saves first
    deadline = time.monotonic() + SAVING_SECONDS
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()


@contextmanager
def _first_signal_raises() -> Iterator[None]:
    """Let SIGTERM unwind as Ctrl-C does. Later signals must not cut short the wait for the checkpoints."""
    stopping = False

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    defaults = (signal.SIG_DFL, signal.default_int_handler)  # a calling program's own handlers stay
    earlier = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) in defaults}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _serve(connection: Connection, gpu: str, share: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    set_cores(share)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            connection.send(connection.recv()())


def _end_with_parent() -> None:
    parent = parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SAVING_SECONDS)
    os._exit(1)
