"""Where independent tasks run: in this process, on each GPU, or on a Dask cluster."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from mpunet_variants.commands.gpu_pool import run_on_gpus
from mpunet_variants.commands.tls import fresh_credentials
from mpunet_variants.errors import MpvError
from mpunet_variants.support.console import console, say, set_verbose
from mpunet_variants.support.machine import nvidia_gpus, set_cores

K = TypeVar("K")
R = TypeVar("R")

JOB_DEFAULTS = {"cores": "4", "memory": "8GB", "walltime": "24:00:00"}
JOB_OPTIONS = (*JOB_DEFAULTS, "queue", "account", "interface", "directive", "keys", "resources")
# These go into a shell script, where anything else could end a line or start a command.
PLAIN_TEXT = re.compile(r"[\w.:,=/@+-]+( [\w.:,=/@+-]+)*", re.ASCII)
LOOPBACK = "127.0.0.1:0"  # Dask always starts an HTTP server, without TLS; ours is local and has no pages
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Cluster:
    """`where` is a Dask scheduler's address, or `slurm` or `pbs` to start `jobs` workers with these `options`."""

    where: str
    jobs: int = 4
    options: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.where.lower() not in ("slurm", "pbs") and ":" not in self.where:
            raise MpvError(f"--cluster takes slurm, pbs or an address such as tcp://host:8786, not '{self.where}'.")
        if self.jobs < 1:
            raise MpvError("--jobs must be at least 1.")
        for name, value in self.options.items():
            if name not in JOB_OPTIONS or not PLAIN_TEXT.fullmatch(str(value)):
                raise MpvError(
                    f"--job {name}={value!r} is not allowed. Use one of {', '.join(JOB_OPTIONS)}, "
                    "with a value of letters, digits and .:,=/@+-_ only."
                )
        if "resources" in self.options and self.where.lower() != "pbs":
            raise MpvError("--job resources is PBS's resource line. For SLURM, use cores, memory and directive.")
        if {"resources", "memory"} <= set(self.options):
            raise MpvError("--job resources replaces --job memory. Put the memory in that line, as in :mem=16gb.")


def is_local(cluster: Cluster | None) -> bool:
    return cluster is None and len(nvidia_gpus()) < 2


def run_tasks(tasks: Mapping[K, Callable[[], R]], cluster: Cluster | None) -> Iterator[tuple[K, R | Exception]]:
    """Yield each task's result, or its exception, as it ends. Tasks must be safe to start again."""
    calls = {key: partial(_outcome, task, verbose=not console.quiet) for key, task in tasks.items()}
    if is_local(cluster) or not tasks:
        yield from ((key, call()) for key, call in calls.items())
        return
    if cluster is None:
        yield from run_on_gpus(calls, nvidia_gpus())
        return
    with _dask(cluster) as executor:
        futures = {executor.submit(_on_worker, call): key for key, call in calls.items()}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except Exception as error:  # its workers died
                yield futures[future], error


def _outcome(task: Callable[[], R], *, verbose: bool) -> R | Exception:
    set_verbose(verbose)  # a worker's log is as talkative as its caller
    # A task uses all of a worker's cores, and Keras's seeds are the process's.
    with _ONE_AT_A_TIME:
        try:
            return task()
        except Exception as error:
            return error


def _on_worker(call: Callable[[], R]) -> R:
    """Run on the Dask worker's share of its machine, unless its owner chose a number of threads."""
    from distributed import get_worker
    from distributed.comm import get_address_host
    from distributed.utils import sync

    worker, chosen = get_worker(), os.environ.get("OMP_NUM_THREADS")
    is_own_process = not worker.address.startswith("inproc:")
    if is_own_process and (not chosen or (worker.nanny and chosen == "1")):  # a nanny sets 1 where nothing is set
        threads, host = worker.state.nthreads, get_address_host(worker.address)
        everyone = sync(worker.loop, worker.scheduler.ncores)
        claimed = sum(count for address, count in everyone.items() if get_address_host(address) == host)
        # Workers that were started one by one each claim the whole machine.
        set_cores(max(1, min(threads, threads * (os.cpu_count() or 1) // max(claimed, 1))))
    return call()


@contextmanager
def job_queue(cluster: Cluster) -> Iterator[Any]:
    """The dask-jobqueue cluster that submits workers to SLURM or PBS. Only this run can connect to it."""
    import dask
    import dask_jobqueue

    options: dict[str, Any] = JOB_DEFAULTS | dict(cluster.options)
    if resources := options.pop("resources", None):
        options["resource_spec"] = resources
        if "cores" not in cluster.options and (asked := re.search(r"\b(?:ncpus|ppn)=(\d+)", resources)):
            options["cores"] = asked[1]
    if not str(options["cores"]).isdecimal():
        raise MpvError(f"--job cores takes a whole number, not '{options['cores']}'.")
    cores, directive = int(options.pop("cores")), options.pop("directive", None)
    slurm = cluster.where.lower() == "slurm"
    shared = _folder_for_keys(options.pop("keys", "~"))
    with (
        fresh_credentials(shared) as security,
        dask.config.set({"distributed.scheduler.http.routes": [], "distributed.diagnostics.nvml": False}),
        (dask_jobqueue.SLURMCluster if slurm else dask_jobqueue.PBSCluster)(
            cores=cores,
            processes=1,
            job_name="mpv",
            job_extra_directives=[directive] if directive else [],
            job_script_prologue=[
                f"export OMP_NUM_THREADS={cores}",
                "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'",
                "export DASK_DISTRIBUTED__DIAGNOSTICS__NVML=False",  # it raises on cards that a job may not use
            ],
            # One task at a time. The scheduler limits memory; Dask would count mapped scans and pause the worker.
            worker_extra_args=f"--nthreads 1 --memory-limit 0 --no-dashboard --dashboard-address {LOOPBACK}".split(),
            scheduler_options={"dashboard": False, "dashboard_address": LOOPBACK},
            security=security,
            **options,
        ) as queue,
    ):
        yield queue


def _folder_for_keys(named: str) -> Path:
    folder = Path(named).expanduser().absolute()
    # dask-jobqueue puts the path into the job script unquoted.
    if re.search(r"[^\w.:,=/@+-]", str(folder)) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise MpvError(
            f"Cannot keep the cluster's keys in {folder}. With --job keys=DIR, name a folder that you can write to "
            "and the workers can read, with no spaces or quotes in its path."
        )
    return folder


@contextmanager
def _dask(cluster: Cluster) -> Iterator[Executor]:
    with ExitStack() as stack:
        try:
            from distributed import Client

            scheduler: Any = cluster.where
            if ":" not in cluster.where:
                scheduler = stack.enter_context(job_queue(cluster))
                # `scale` would submit in the background, where a refused job leaves this waiting for ever.
                for _ in range(cluster.jobs):
                    scheduler.worker_spec.update(scheduler.new_worker_spec())
                stack.callback(scheduler._created.clear)  # or closing asserts that a refused job had started
                scheduler.sync(scheduler._correct_state)
            client = stack.enter_context(Client(scheduler, timeout=15))
        except ImportError as error:
            raise MpvError("Clusters need the `cluster` extra. Install it, as with `bin/setup cluster`.") from error
        except (OSError, RuntimeError, ValueError) as error:
            raise MpvError(f"Cannot use the cluster '{cluster.where}': {' '.join(str(error).split())}") from error
        say(f"Running on {cluster.where}; tasks start as workers arrive.")
        yield client.get_executor(pure=False)
