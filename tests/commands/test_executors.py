"""A real Dask scheduler and two worker processes, all on the loopback address."""

import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pandas as pd
import psutil
import pytest
from joblib import cpu_count

import mpunet_variants as mpv
from helpers import COMMAND, TINY, run, voxels_of
from mpunet_variants import MpvError
from mpunet_variants.commands import executors
from mpunet_variants.support.machine import CORE_VARIABLES, cores


@pytest.fixture
def home(tmp_path, monkeypatch):
    pytest.importorskip("dask_jobqueue")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def slurm(home, tmp_path, monkeypatch):
    """An `sbatch` and a `qsub` that run the job script here, and keep a copy."""
    start = (
        f"cp $1 {tmp_path}/job.sh; setsid bash {tmp_path}/job.sh >{tmp_path}/log 2>&1 & echo $! | tee {tmp_path}/job"
    )
    for name, line in {"sbatch": start, "scancel": "true", "qsub": start, "qdel": "true"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    yield mpv.Cluster("slurm", 1, {"interface": "lo", "cores": "1"})
    with suppress(ProcessLookupError):
        os.killpg(int((tmp_path / "job").read_text()), signal.SIGKILL)


@pytest.fixture
def scheduler(tmp_path):
    distributed = pytest.importorskip("distributed")
    local = distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", processes=True)
    with local, ExitStack() as stack:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--host", "127.0.0.1"]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--local-directory", tmp_path]
        workers = [stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.kill)
        local.wait_for_workers(2, timeout=120)
        yield local.scheduler_address, workers


def test_a_worker_killed_mid_fold_loses_nothing(scheduler, blobs, unseen, tmp_path):
    address, workers = scheduler
    project = tmp_path / "p"
    mpv.init_project(project, blobs, views=1, settings=TINY | {"epoch_slices": 80})
    command = [*COMMAND, "cv", project, "--folds", "2", "--steps", "300", "--cluster", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as study:
        while not (started := list(project.glob("cv/*/fold_*/history.csv"))):
            assert study.poll() is None, study.stderr.read()
            time.sleep(0.02)
        fold = started[0].parent
        [victim] = [w for w in workers if str(fold / ".lock") in [f.path for f in psutil.Process(w.pid).open_files()]]
        victim.kill()
        assert not (fold / "model.mpv").exists()
        _, errors = study.communicate(timeout=600)
    assert study.returncode == 0, errors
    scores = pd.read_csv(project / "cv/scores.csv")
    assert (scores["case"].nunique(), scores["dice"].mean() > 0.8) == (5, True)

    far = mpv.predict(project, unseen / "images", tmp_path / "far", cluster=mpv.Cluster(address))
    near = mpv.predict(project, unseen / "images", tmp_path / "near")
    assert len(far) == 3
    for case in far:
        np.testing.assert_array_equal(voxels_of(far[case]), voxels_of(near[case]))


@pytest.mark.parametrize(("workers", "threads", "share"), [(1, 2, 2), (1, 1, 1), (2, os.cpu_count(), None)])
def test_a_task_under_a_nanny_has_its_workers_cores(workers, threads, share, no_core_limits, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--host", "127.0.0.1"]
        command += ["--nworkers", str(workers), "--nthreads", str(threads), "--local-directory", tmp_path]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as nanny:
            try:
                local.wait_for_workers(workers, timeout=120)
                with distributed.Client(local) as client:
                    assert set(client.run(cores).values()) == {1}  # the nanny's doing, and now cached
                results = dict(executors.run_tasks({0: cores, 1: cores}, mpv.Cluster(local.scheduler_address)))
            finally:
                os.killpg(nanny.pid, signal.SIGKILL)
    assert set(results.values()) == {min(cpu_count(), share or max(1, threads // 2))}


@pytest.fixture
def no_core_limits(monkeypatch):
    for name in CORE_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("where", "options"), [("slurm", {"cores": "2"}), ("pbs", {"resources": "select=1:ncpus=2"})])
def test_a_jobs_cores_reach_its_tasks_through_the_nanny(where, options, slurm, no_core_limits):
    tasks = {"cores": cores, "threads": partial(os.getenv, "OMP_NUM_THREADS")}
    results = dict(executors.run_tasks(tasks, mpv.Cluster(where, 1, options | {"interface": "lo"})))
    assert results == {"cores": min(2, cpu_count()), "threads": "2"}


@pytest.mark.parametrize("line", ["select=1:ncpus=8:ngpus=1:mem=16gb", "nodes=1:ppn=8:gpus=1"])
def test_pbs_takes_a_resource_line(line, home):
    with executors.job_queue(mpv.Cluster("pbs", 1, {"resources": line, "interface": "lo"})) as queue:
        script = queue.job_script().splitlines()
    assert [text for text in script if text.startswith("#PBS -l")] == [f"#PBS -l {line}", "#PBS -l walltime=24:00:00"]
    assert "export OMP_NUM_THREADS=8" in script


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("slurm", {"resources": "select=1"}, "For SLURM"),
        ("pbs", {"resources": "select=1", "memory": "8GB"}, "replaces --job memory"),
        ("pbs", {"resources": "select=1\ntouch x"}, "not allowed"),
    ],
)
def test_a_resource_line_that_cannot_be_followed_is_refused(where, options, message):
    with pytest.raises(MpvError, match=message):
        mpv.Cluster(where, 1, options)


@pytest.mark.parametrize(("where", "line"), [("slurm", "#SBATCH -p gpu"), ("PBS", "#PBS -q gpu")])
def test_job_scripts(where, line, home):
    with executors.job_queue(mpv.Cluster(where, 1, {"queue": "gpu", "cores": "2", "interface": "lo"})) as queue:
        script = queue.job_script()
    assert line in script
    assert "OMP_NUM_THREADS=2" in script
    assert " tls://127.0.0.1:" in script
    assert f"--tls-key {home}/" in script


def test_only_the_run_that_started_a_cluster_can_use_it(slurm, home, tmp_path):
    from distributed import Client, Security

    earlier = set(listening(psutil.Process()))
    with executors._dask(slurm) as executor:
        worker = psutil.Process(executor.submit(os.getpid).result(timeout=120))
        assert worker.pid != os.getpid()

        [folder] = home.iterdir()
        assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
        script = (tmp_path / "job.sh").read_text()
        assert (folder / "key.pem").read_text().splitlines()[1] not in script

        [address] = [word.removeprefix("tls://") for word in script.split() if word.startswith("tls://127")]
        other = Security.temporary()
        other.tls_ca_file = str(folder / "certificate.pem")  # it trusts the scheduler, so the scheduler must refuse
        for protocol, security in (("tcp", None), ("tls", other)):
            with pytest.raises(OSError, match=r"Timed out|Stream is closed|SSL|reset"):
                Client(f"{protocol}://{address}", security=security, timeout=1, set_as_default=False)

        ports = {*listening(psutil.Process()), *listening(worker), *listening(worker.parent())} - earlier
        assert {port.ip for port in ports} == {"127.0.0.1"}
        for port in ports:
            with pytest.raises(OSError) as refusal:
                build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port.port}/health", timeout=10)
            assert not isinstance(refusal.value, HTTPError) or refusal.value.code == 404
        assert executor.submit(abs, -2).result(timeout=120) == 2
    assert not list(home.iterdir())


def listening(process):
    return [connection.laddr for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN]


def test_each_run_has_its_own_key_in_the_folder_named(home, tmp_path):
    keys = set()
    for _ in range(2):
        with executors.job_queue(mpv.Cluster("slurm", 1, {"interface": "lo", "keys": str(tmp_path)})) as queue:
            key = Path(queue.security.tls_worker_key)
            keys.add(key.read_text())
    assert (len(keys), key.parents[1], key.parent.exists()) == (2, tmp_path, False)


@pytest.mark.parametrize("name", ["absent", "two words"])
def test_a_folder_that_cannot_hold_the_keys_is_refused(name, home):
    (home / "two words").mkdir()
    cluster = mpv.Cluster("slurm", 1, {"interface": "lo", "keys": str(home / name)})
    with pytest.raises(MpvError, match="--job keys=DIR"):
        dict(executors.run_tasks({0: int}, cluster))


@pytest.mark.parametrize("options", [{"queue": "a\ntouch x"}, {"account": "$(touch x)"}, {"python": "x"}])
def test_users_text_cannot_become_a_command_in_a_job_script(options):
    with pytest.raises(MpvError, match="not allowed"):
        mpv.Cluster("slurm", 1, options)


def test_a_refused_job_is_an_error_not_a_wait(trained, unseen, home, tmp_path):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2\nexit 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    words = [
        "predict",
        trained,
        unseen / "images",
        "-o",
        tmp_path / "out",
        "--cluster",
        "slurm",
        "--job",
        "interface=lo",
    ]
    result = run(*words, env=os.environ | {"PATH": str(tmp_path)}, timeout=120)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot use the cluster 'slurm'"), result.stderr
    assert "invalid partition" in result.stderr
    assert not list(home.glob(".mpv-keys-*"))
