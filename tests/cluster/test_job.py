"""The batch job against `dask scheduler` and `dask worker` processes, each in a folder of its own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client

import dz
from tests.processes import started, wait_until
from tests.support import ROOT

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
NO_DZ = "import sys; sys.modules['dz'] = None"
JOB = [sys.executable, ROOT / "cluster" / "job.py"]


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduler")
    command = [sys.executable, "-m", "dask", "scheduler", *LOOPBACK, "--port=0", "--scheduler-file=about.json"]
    (folder / "preload.py").write_text(NO_DZ)
    command.append("--preload=preload.py")

    def address():
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((folder / "about.json").read_text())["address"]

    with started(command, cwd=folder), Client(wait_until(address), set_as_default=False) as client:
        yield client


@pytest.fixture
def add_worker(scheduler, tmp_path_factory):
    """`add_worker(preload)` starts a worker that first runs that code, and returns its process once it has joined."""
    with contextlib.ExitStack() as stack:

        def add(preload="", threads=1):
            folder = tmp_path_factory.mktemp("worker")
            (folder / "preload.py").write_text(preload)
            options = ["--no-nanny", f"--nthreads={threads}", "--preload=preload.py", f"--local-directory={folder}"]
            command = [sys.executable, "-m", "dask", "worker", scheduler.scheduler.address, *LOOPBACK, *options]
            before = set(scheduler.nthreads())
            process = stack.enter_context(started(command, cwd=folder))
            wait_until(lambda: set(scheduler.nthreads()) - before)
            return process

        yield add
    wait_until(lambda: not scheduler.nthreads())


def test_the_job_finishes_though_all_its_workers_are_replaced_in_mid_build(scheduler, add_worker, clicks):
    clicks.bucket.fail("stall", method="POST", match="/c/")
    env = {**os.environ, "DASK_SCHEDULER_ADDRESS": scheduler.scheduler.address}
    with started([*JOB, *clicks.arguments], env=env, stdout=subprocess.PIPE) as job:
        first = add_worker()
        wait_until(lambda: job.poll() is not None or any(request.stalled for request in clicks.bucket.requests()))
        first.kill()
        add_worker()
        assert "train: " in job.communicate()[0]
    assert job.returncode == 0
    clicks.assert_built()


def test_the_job_says_when_no_scheduler_answers(clicks):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"--scheduler=tcp://127.0.0.1:{unused.getsockname()[1]}"
        done = subprocess.run([*JOB, *clicks.arguments, address, "--wait=0.2"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "No scheduler answered" in done.stderr


@pytest.mark.parametrize(
    ("preload", "problem"),
    [
        (NO_DZ, "(?i)install"),
        ("import dz, dz.version; dz.__version__ = dz.version.__version__ = '0.0.1'", r"0\.0\.1"),
    ],
    ids=["no dz", "another version"],
)
def test_a_worker_without_this_dz_is_named_at_the_start(scheduler, add_worker, bucket, preload, problem):
    add_worker(preload)
    (address,) = scheduler.nthreads()
    with pytest.raises(dz.DzError, match=problem) as caught:
        dz.from_numpy({"x": np.arange(10)}).write(bucket / "s", client=scheduler, storage_options=bucket.options)
    assert address in str(caught.value)
    assert not [name for name in bucket.names() if "/c/" in name]


def test_a_worker_without_dz_that_joins_later_is_named_too(scheduler, add_worker, bucket):
    options = {"client": scheduler, "storage_options": bucket.options}
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(dz.from_numpy({"x": np.arange(10)}).write, bucket / "s", **options)
        wait_until(lambda: scheduler.futures)
        add_worker(NO_DZ)
        with pytest.raises(dz.DzError, match="has no dz"):
            build.result()


def test_a_task_of_a_stopped_build_cannot_spoil_the_next(scheduler, add_worker, tmp_path):
    code = """
import pathlib, sys, time, numpy, distributed, dz
from dz.store import layout
layout.CHUNK_BYTES = layout.SHARD_BYTES = 1 << 20
def slow(batch, running=pathlib.Path(sys.argv[2], "running")):
    if 500_000 in batch["x"]:
        running.touch()
        time.sleep(2)
        running.unlink()
    return batch
dz.from_numpy({"x": numpy.arange(510_000)}).map(slow).write(sys.argv[2] + "/s", client=distributed.Client(sys.argv[1]))
"""
    add_worker(threads=2)
    with started([sys.executable, "-c", code, scheduler.scheduler.address, tmp_path]):
        wait_until((tmp_path / "running").exists)
    wait_until(lambda: not any(scheduler.processing().values()))
    store = dz.from_numpy({"x": np.arange(9)}).write(tmp_path / "s", mode="overwrite", client=scheduler)
    assert not (tmp_path / "running").exists()
    assert os.listdir(tmp_path / "s/train/x/c") == ["0"]
    store.verify()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("unseen", ["source", "store", "scratch"])
def test_a_local_path_that_a_worker_cannot_see_is_named_at_the_start(
    scheduler, add_worker, tmp_path, monkeypatch, unseen
):
    # Every process has its own working folder, so this path is another place on the worker, as on another machine.
    monkeypatch.chdir(tmp_path)
    paths = {
        name: f"{'/proc/self/cwd' if name == unseen else tmp_path}/{name}" for name in ("source", "store", "scratch")
    }
    with open(paths["source"], "wb") as file:
        np.save(file, np.arange(10))
    add_worker()
    with pytest.raises(dz.DzError, match=f"(?s)(?=.*cannot see)(?=.*{unseen})"):
        dz.read_npy(paths["source"]).shuffle().write(paths["store"], scratch=paths["scratch"], client=scheduler)
