"""The cores and GPUs that this process may use, and work spread over them."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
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


def set_cores(count: int) -> None:
    """Give a worker process its share, before it loads a network. The other limits still hold."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    cores.cache_clear()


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
    """The GPUs that this process may use, each by a name that selects it in a child's CUDA_VISIBLE_DEVICES."""
    cards = _cards()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return [name for devices in cards.values() for name in devices]
    entries = [entry.strip() for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    names: list[str] = []
    for entry in entries:
        name = _cuda_name(entry, cards)
        if name is None or entry.isdecimal() != entries[0].isdecimal():
            break
        if name in names:  # CUDA then refuses the whole list
            return []
        names.append(name)
    return names


def _cuda_name(entry: str, cards: dict[str, list[str]]) -> str | None:
    if entry.isdecimal():
        # An index stays one: it counts in CUDA's order, which children share and NVML does not know.
        return str(int(entry)) if int(entry) < len(cards) else None
    if older_mig := re.fullmatch(r"MIG-(GPU-[^/]+)/\d+/\d+", entry):
        return entry if _cuda_name(older_mig[1], cards) else None
    uuids = {uuid for card, devices in cards.items() for uuid in (card, *devices)}
    matches = [uuid for uuid in uuids if uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 and entry.startswith(("GPU-", "MIG-")) else None


@cache
def _cards() -> dict[str, list[str]]:
    """By each card's UUID, those of its devices: itself, or the instances into which MIG has split it."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError:  # no driver
        return {}
    cards: dict[str, list[str]] = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # NVML also counts cards that a scheduler has closed to this job
            card = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(card)
            cards[uuid] = [uuid]
            if nvml.nvmlDeviceGetMigMode(card)[0]:  # raises on a card without MIG
                cards[uuid] = []
                for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                    with suppress(nvml.NVMLError):  # empty, or another job's
                        cards[uuid].append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)))
    nvml.nvmlShutdown()
    return cards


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
