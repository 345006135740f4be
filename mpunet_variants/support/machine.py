"""The cores and GPUs that this process may use, and work spread over them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Schedulers that do not pin a job to its cores still say how many it has.
CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "NCPUS", "PBS_NUM_PPN", "NSLOTS", "LSB_DJOB_NUMPROC", "OMP_NUM_THREADS")


@cache
def cores() -> int:
    from joblib import cpu_count  # knows about affinity masks and container quotas

    limits = [int(value) for name in CORE_VARIABLES if (value := os.environ.get(name, "")).isdecimal()]
    return max(1, min([cpu_count(), *filter(None, limits)]))


def free_memory() -> int:
    """Free bytes, within any limit that a container or a scheduler has put on this process."""
    import psutil

    free = [psutil.virtual_memory().available]
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        folder = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
        for limit in (
            up / name for up in (folder, *folder.parents) for name in ("memory.max", "memory.limit_in_bytes")
        ):
            if limit.exists() and (text := limit.read_text().strip()).isdecimal():
                free.append(int(text) - psutil.Process().memory_info().rss)
    return int(min(free))


def nvidia_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [name for name in named.split(",") if count and name not in ("", "-1")]


def threaded(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `map`, on threads, holding only a few results ahead of the consumer."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
