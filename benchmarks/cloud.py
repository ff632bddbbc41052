"""Buckets and clusters. A bucket is on loopback, and shares this machine's cores.

It is the tests' stand-in for GCS, or for the `s3_` parts SeaweedFS, which `make test-buckets` installs.
"""

import contextlib
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dz
from benchmarks import workloads
from benchmarks.harness import folder, isolated, main, report
from dz.storage import Location
from dz.store.manifest import read_manifest
from tests.buckets import serve
from tests.services.proxy import Proxy
from tests.services.servers import WEED, SeaweedFs

LATENCY = 0.03
MB = 1_000_000


def fingerprint(path: Path) -> list[Any]:
    """Equal for stores of the same rows: every shard is checked against the digests that are returned."""
    dz.open(path).verify()
    return [(split.rows, split.arrays) for split in read_manifest(Location.of(path)).splits]


def check(equal: bool, what: str) -> None:
    if not equal:
        raise SystemExit(f"{what} differ, so the figure would mean nothing.")


def bare_reads(url: str, options: dict) -> tuple[float, int]:
    """Every shard by gcsfs or s3fs, in ranges of 1 MB in random order, 32 at a time."""
    import fsspec

    pool_size = {"config_kwargs": {"max_pool_connections": 32}} if url.startswith("s3://") else {}
    fs = fsspec.url_to_fs(url, **options, **pool_size)[0]
    sizes = {name: about["size"] for name, about in fs.find(url, detail=True).items() if "/c/" in name}
    ranges = [(name, at, min(at + MB, size)) for name, size in sizes.items() for at in range(0, size, MB)]
    order = np.random.default_rng(0).permutation(len(ranges))

    def read(index: int) -> int:
        name, first, last = ranges[index]
        return len(fs.cat_file(name, start=first, end=last))

    start = time.perf_counter()
    with ThreadPoolExecutor(32) as pool:
        size = sum(pool.map(read, order))
    return time.perf_counter() - start, size


def shuffled_epoch(url: str, options: dict, batch_size: int) -> tuple[float, float, np.ndarray]:
    """Seconds for the epoch; seconds from `open` to the first batch; and each row's first value, sorted."""
    importlib.import_module(
        "s3fs" if url.startswith("s3://") else "gcsfs"
    )  # Ahead of the clock, as for the bare reads.

    opening = time.perf_counter()
    dataset = dz.open(url, storage_options=options)["train"]
    start, first, seen = time.perf_counter(), 0.0, []
    for batch in dataset.loader(batch_size, shuffle=True):
        first = first or time.perf_counter() - opening
        seen.append(batch["x"].reshape(len(batch["x"]), -1)[:, 0].copy())
    return time.perf_counter() - start, first, np.sort(np.concatenate(seen))


def array_store(root: Path) -> np.ndarray:
    """Build `root / "store"` from `root / "in.npy"`, and return each row's first value, sorted."""
    rows = np.load(root / "in.npy", mmap_mode="r")
    expected = np.sort(rows.reshape(len(rows), -1)[:, 0])
    dz.read_npy(root / "in.npy").write(root / "store")
    (root / "in.npy").unlink()
    return expected


def volumes_store(root: Path, scale: float) -> np.ndarray:
    workloads.write_volumes(str(root / "in.npy"), max(64, int(4_000 * scale)))
    return array_store(root)


def noise_store(root: Path, scale: float) -> np.ndarray:
    np.save(root / "in.npy", np.random.default_rng(0).random((int(500_000 * scale), 1000), "f4"))
    return array_store(root)


def compare_epoch(url: str, options: dict, expected: np.ndarray, what: str, goal: float, batch_size: int = 16) -> None:
    runs = []
    for _ in range(3):
        bare, size = isolated(bare_reads, url, options).result
        ours, first, seen = isolated(shuffled_epoch, url, options, batch_size).result
        check(np.array_equal(seen, expected), "The epoch and the source")
        runs.append((bare, ours, first))
    bare, ours, first = np.median(runs, axis=0)
    measured = f"{ours:.2f} s against {bare:.2f} s for bare reads: {bare / ours:.2f} times as fast"
    report(f"Shuffled epoch of {size / MB:,.0f} MB of {what}", measured, f"{goal}", bare / ours >= goal)
    report("From `open` to its first batch", f"{first:.2f} s", "1 s", first <= 1)


def epoch(scale: float) -> None:
    for name, build, batch_size in [("volumes", volumes_store, 16), ("noise in rows of 4 kB", noise_store, 1024)]:
        with folder() as root, serve() as new_bucket:
            expected, bucket = build(root, scale), new_bucket()
            for file in (root / "store").rglob("*"):
                if file.is_file():
                    bucket.link(file, str(file.relative_to(root)))
            bucket.set_latency(LATENCY)
            compare_epoch(bucket / "store", bucket.options, expected, f"{name}, 30 ms a request", 0.85, batch_size)


def has_seaweedfs() -> bool:
    if not WEED.exists():
        report("On S3", "not run: `make test-buckets` installs the server")
    return WEED.exists()


def s3_epoch(scale: float) -> None:
    if has_seaweedfs():
        with folder() as root, SeaweedFs(root / "s3") as server:
            expected, url = volumes_store(root, scale), f"{server.new_bucket()}/store"
            server.filesystem().put(f"{root}/store/", f"{url}/", recursive=True, batch_size=4)
            compare_epoch(url, server.options(server.port), expected, "volumes, from S3 (SeaweedFS)", 0.8)


def s3_requests(scale: float) -> None:
    if has_seaweedfs():
        with folder() as root, SeaweedFs(root / "s3") as server, Proxy(server.port) as proxy:
            bucket, options = server.new_bucket(), {"storage_options": server.options(proxy.port)}
            workloads.write_csv("wide", str(root / "in.csv"), 76_000)
            server.filesystem().put_file(root / "in.csv", f"{bucket}/in.csv")
            pipeline = workloads.wide_pipeline(f"{bucket}/in.csv", shuffle=True, **options)
            store = pipeline.write(f"{bucket}/store", progress=False, **options)
            check(sum(map(len, store.values())) == 76_000, "The rows of the store and the source")
            count = len(proxy.requests())
            pipeline.write(f"{bucket}/store", **options)
            writes = sum(request.is_write for request in proxy.requests())
        report("Requests to build 10 MB of CSV on S3, split and shuffled", f"{count}", "150", count <= 150)
        report("Write requests when `write` finds its store finished", f"{writes}", "none", not writes)


def downloads(scale: float) -> None:
    with folder() as root, serve() as new_bucket:
        workloads.write_volumes(str(root / "in.npy"), max(64, int(1_000 * scale)))
        workloads.write_csv("wide", str(root / "in.csv"), int(1_500_000 * scale))
        for name, goal in (("in.npy", 1.05), ("in.csv", 1.3)):
            bucket = new_bucket()
            url, options, size = bucket.link(root / name), bucket.options, (root / name).stat().st_size
            if name == "in.npy":
                pipeline = dz.read_npy(url, storage_options=options)
            else:
                pipeline = workloads.wide_pipeline(url, shuffle=True, storage_options=options)
            store = pipeline.write(bucket / "store", storage_options=options, progress=False)
            requests = bucket.requests()
            store.verify()
            ratio = sum(request.sent for request in requests if request.name == name) / size
            measured = f"{ratio:.3f} times the source; {len(requests):,} requests in all"
            report(f"Downloaded to build {size / MB:,.0f} MB of {name[2:]}", measured, f"{goal}", ratio <= goal)
            bucket.drop()


def build_wide(source: Path, store: Path, client: Any = None) -> None:
    workloads.wide_pipeline(str(source), shuffle=True).write(store, client=client, progress=False)


def shards_in(store: Path) -> int:
    return len(list(store.glob("*/x/c/*/0")))


def rerun(scale: float) -> None:
    with folder() as root:
        workloads.write_csv("wide", str(root / "in.csv"), int(7_500_000 * scale))
        whole = isolated(build_wide, root / "in.csv", root / "whole").seconds
        total = shards_in(root / "whole")
        doomed = multiprocessing.get_context("spawn").Process(target=build_wide, args=(root / "in.csv", root / "store"))
        doomed.start()
        while doomed.is_alive() and shards_in(root / "store") < int(0.9 * total):
            time.sleep(0.02)
        doomed.kill()
        doomed.join()
        done = shards_in(root / "store")
        check(not (root / "store" / "zarr.json").exists(), "A killed build and an unfinished one")
        again = isolated(build_wide, root / "in.csv", root / "store").seconds
        check(fingerprint(root / "store") == fingerprint(root / "whole"), "The rerun and the clean build")
    measured = f"{again:.1f} s against {whole:.1f} s: {again / whole:.0%}"
    report(f"Rerun after a kill at {done} of {total} shards", measured, "30%", again / whole <= 0.3)


@contextlib.contextmanager
def cluster(root: Path, workers: int) -> Iterator[tuple[Any, psutil.Process]]:
    """A client, and its scheduler's process. Each worker is a process of one thread, with its imports done."""
    from distributed import Client

    about = root / f"scheduler-{time.monotonic_ns()}.json"
    common = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard", f"--scheduler-file={about}"]
    commands = [["scheduler", "--port=0"], *[["worker", "--nthreads=1", "--no-nanny"]] * workers]
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            processes.append(
                subprocess.Popen([sys.executable, "-m", "dask", *command, *common], stderr=subprocess.DEVNULL)
            )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        client = stack.enter_context(Client(scheduler_file=str(about), set_as_default=False))
        client.wait_for_workers(workers, timeout=60)
        client.run(exec, "import dz, pandas, pyarrow.csv, pyarrow.compute, numcodecs", {})
        yield client, psutil.Process(processes[0].pid)


def scaling(scale: float) -> None:
    """In a worker's first large build it loads the compiled kernels, which takes as long for two workers as for one."""
    seconds, builds = {}, ("first large build", "second build")
    with folder() as root:
        workloads.write_csv("wide", str(root / "in.csv"), int(5_000_000 * scale))
        workloads.write_csv("wide", str(root / "warm.csv"), 20_000)
        for workers in (1, 2):
            with cluster(root, workers) as (client, _):
                build_wide(root / "warm.csv", root / f"warm-{workers}", client)
                for build in builds:
                    shutil.rmtree(root / f"store-{workers}", ignore_errors=True)
                    os.sync()
                    start = time.perf_counter()
                    build_wide(root / "in.csv", root / f"store-{workers}", client)
                    seconds[build, workers] = time.perf_counter() - start
        check(fingerprint(root / "store-1") == fingerprint(root / "store-2"), "The two stores")
    for build in builds:
        one, two = seconds[build, 1], seconds[build, 2]
        measured = f"{two:.1f} s against {one:.1f} s: {one / two:.2f} times as fast"
        report(f"Two worker processes against one, in their {build}", measured, "1.7", one / two >= 1.7)


def build_shards(root: Path, count: int) -> dict[str, float]:
    """One row to a shard, so that nearly all the time is scheduling and bookkeeping."""
    from dz.store import layout

    layout.CHUNK_BYTES = layout.SHARD_BYTES = 8
    np.save(root / "in.npy", np.arange(count))
    peaks, done = {"client": 0, "scheduler": 0}, threading.Event()
    with cluster(root, 2) as (client, scheduler):

        def watch() -> None:
            while not done.wait(0.1):
                for name, process in (("client", psutil.Process()), ("scheduler", scheduler)):
                    peaks[name] = max(peaks[name], process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        start, cpu = time.perf_counter(), sum(scheduler.cpu_times()[:2])
        store = dz.read_npy(root / "in.npy").write(root / "store", client=client, progress=False)
        seconds, cpu = time.perf_counter() - start, sum(scheduler.cpu_times()[:2]) - cpu
        done.set()
    some = np.arange(0, count, 97)
    check(np.array_equal(store["train"][some]["x"], some), "The store and the source")
    check(len(os.listdir(root / "store/train/x/c")) == count, "The shards written and those meant")
    shutil.rmtree(root / "store")
    return {"seconds": seconds, "cpu": cpu, **peaks}


def shards(scale: float) -> None:
    count = max(100, int(100_000 * scale))
    # Where it can be, the store is in memory: on a disk, this would measure little but its time to sync.
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 10_000 * count
    with tempfile.TemporaryDirectory(prefix="dz-benchmark-", dir="/dev/shm" if in_memory else None) as root:
        small, large = (isolated(build_shards, Path(root), number).result for number in (count // 10, count))
    memory = f"client {large['client'] / MB:,.0f} MB, scheduler {large['scheduler'] / MB:,.0f} MB"
    report(f"Memory for {count:,} shards", memory, "1 GB each", max(large["client"], large["scheduler"]) < 1e9)
    ratio, where = large["seconds"] / small["seconds"], "on tmpfs" if in_memory else "on disk"
    measured = f"{large['seconds']:.1f} s against {small['seconds']:.1f} s: {ratio:.1f} times"
    report(f"Time for {count:,} shards against {count // 10:,}, {where}", measured, "linear: about 10", ratio <= 12)
    report("The scheduler's share", f"{large['cpu']:.1f} s of CPU")


if __name__ == "__main__":
    parts = (epoch, s3_epoch, s3_requests, downloads, rerun, scaling, shards)
    main(__doc__, {part.__name__: part for part in parts})
