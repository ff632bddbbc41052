"""Whole builds and epochs on each service, against the same on local disk."""

import json
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest

import dz
from benchmarks import workloads
from tests.processes import started, wait_until
from tests.support import ROOT, assert_same_store, everything

ROWS = 20_000


def csv(first, rows):
    return ("n,kind\n" + "".join(f"{n},{'pqr'[n % 3]}\n" for n in range(first, first + rows))).encode()


def pipeline_of(pattern, options=None):
    rows = dz.read_csv(pattern, storage_options=options).split({"train": 0.8, "val": 0.2})
    return rows.one_hot("kind").shuffle()


def test_a_build_an_append_and_an_overwrite_give_what_they_give_on_disk(cloud, tmp_path, small_shards):
    for day, mode in enumerate(["create", "append", "overwrite"]):
        cloud.put(f"in/{day}.csv", csv(day * 2000, 2000))
        (tmp_path / f"{day}.csv").write_bytes(csv(day * 2000, 2000))
        store = pipeline_of(cloud / "in/*.csv", cloud.options).write(
            cloud / "s", mode=mode, storage_options=cloud.options
        )
        store.verify()
        assert_same_store(store, pipeline_of(tmp_path / "*.csv").write(tmp_path / "s", mode=mode))
        assert cloud.names("s/.dz") == []


def test_ten_megabytes_of_csv_take_few_requests_and_a_second_call_writes_nothing(cloud, tmp_path):
    workloads.write_csv("wide", str(tmp_path / "in.csv"), 76_000)
    assert (tmp_path / "in.csv").stat().st_size > 10e6
    url = cloud.put("in.csv", (tmp_path / "in.csv").read_bytes())
    options = {"storage_options": {**cloud.options, "lease_seconds": 3600}}  # Renewals depend on the machine's speed.
    pipeline = workloads.wide_pipeline(url, shuffle=True, **options)
    pipeline.write(cloud / "s", **options)
    requests = cloud.proxy.requests()
    print(f"{len(requests)} requests on {cloud.protocol}")
    assert len(requests) <= 150
    for mode in ("create", "append"):
        pipeline.write(cloud / "s", mode=mode, **options)
    assert [request for request in cloud.proxy.requests() if request.is_write] == []


def test_of_writers_that_start_together_one_builds(cloud):
    options = {**cloud.options, "lease_seconds": 12}
    pipeline = dz.read_csv(cloud.put("in.csv", csv(0, 100)), storage_options=options)
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(lambda _: pipeline.write(cloud / "s", storage_options=options), range(3)))
    assert [everything(store["train"])["n"].tolist() for store in stores] == [list(range(100))] * 3
    assert sum(each.is_write and "s/zarr.json" in each.path for each in cloud.proxy.requests()) == 1


STALLING_BUILD = f"""
import json, pathlib, sys, time
import numpy as np
import dz
from dz.store import layout

layout.CHUNK_BYTES, layout.SHARD_BYTES = 1024, 16384
url, options, folder = sys.argv[1], json.loads(sys.argv[2]), pathlib.Path(sys.argv[3])

def stall(batch):
    while batch["x"][0] > {ROWS // 2} and not (folder / "go").exists():
        (folder / "waiting").touch()
        time.sleep(0.01)
    return batch

dz.from_numpy({{"x": np.arange({ROWS})}}).map(stall, version="1").write(url, storage_options=options, progress=False)
"""


def stalling_build(cloud, folder, **settings):
    """A build that stands still half-way until the file `go` exists."""
    command = [sys.executable, "-c", STALLING_BUILD, cloud / "s", json.dumps({**cloud.options, **settings}), folder]
    return started(command, cwd=ROOT, stderr=subprocess.PIPE)


def assert_counts_up(cloud):
    store = dz.open(cloud / "s", storage_options=cloud.options)
    np.testing.assert_array_equal(everything(store["train"])["x"], np.arange(ROWS))
    assert cloud.names("s/.dz") == []


def test_a_rerun_after_a_kill_keeps_the_finished_shards(cloud, tmp_path):
    with stalling_build(cloud, tmp_path, lease_seconds=2 if cloud.options else 12) as doomed:
        wait_until((tmp_path / "waiting").exists)
        wait_until(lambda: "s/train/x/c/0" in cloud.names())
        doomed.send_signal(signal.SIGKILL)
    with pytest.raises(dz.IncompleteStoreError):
        dz.open(cloud / "s", storage_options=cloud.options)
    (tmp_path / "go").touch()
    with stalling_build(cloud, tmp_path) as rerun:
        assert rerun.wait() == 0, rerun.stderr.read()
    assert_counts_up(cloud)
    first_shard = [each for each in cloud.proxy.requests() if each.is_write and "s/train/x/c/0" in each.path]
    assert len(first_shard) == 1


def test_a_build_outlasts_a_server_that_is_stopped_and_started(cloud, tmp_path):
    with stalling_build(cloud, tmp_path, retry_delay=0.05, retry_attempts=100, lease_seconds=200) as build:
        wait_until((tmp_path / "waiting").exists)
        cloud.proxy.fail("down", -1)
        if cloud.protocol != "gs":  # The stand-in keeps nothing over a restart, so it is only cut off.
            cloud.server.stop()
            cloud.proxy.heal()
        try:
            cloud.proxy.requests()
            (tmp_path / "go").touch()
            wait_until(lambda: sum(each.status is None for each in cloud.proxy.log) >= 3)
        finally:
            if cloud.protocol != "gs":
                cloud.server.start()
            cloud.proxy.heal()
        assert build.wait() == 0, build.stderr.read()
    assert_counts_up(cloud)


def test_a_source_that_changes_during_a_build_raises(cloud, tmp_path, small_shards):
    np.save(tmp_path / "in.npy", np.arange(ROWS))
    content, once = (tmp_path / "in.npy").read_bytes(), threading.Lock()

    def change(batch):
        if ROWS // 4 in batch["x"] and once.acquire(blocking=False):
            cloud.put("in.npy", content[:-1] + b"\1")
        return batch

    pipeline = dz.read_npy(cloud.put("in.npy", content), storage_options=cloud.options).map(change, version="1")
    with pytest.raises(dz.SourceError, match=r"in\.npy changed"), dask.config.set(num_workers=1):
        pipeline.write(cloud / "s", storage_options=cloud.options)
    with pytest.raises(dz.IncompleteStoreError):
        dz.open(cloud / "s", storage_options=cloud.options)


@pytest.fixture
def dataset(cloud, small_shards):
    return dz.from_numpy({"x": np.arange(8000)}).write(cloud / "s", storage_options=cloud.options)["train"]


def rows_of(loader):
    return [x for batch in loader for x in batch["x"].tolist()]


def test_ranks_share_an_epoch(dataset):
    shares = [rows_of(dataset.loader(100, shuffle=True, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(8000))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_load_after_their_parent_has(dataset):
    def load(rank):
        results.put(rows_of(dataset.loader(100, rank=rank, world_size=2)))

    assert dataset[5]["x"] == 5
    context = multiprocessing.get_context("fork")
    results, workers = context.Queue(), [context.Process(target=load, args=(rank,), daemon=True) for rank in range(2)]
    for worker in workers:
        worker.start()
    assert sorted(results.get(timeout=100) + results.get(timeout=100)) == list(range(8000))
    assert dataset[7000]["x"] == 7000


def test_a_second_epoch_comes_from_the_cache(cloud, dataset, tmp_path):
    assert sorted(rows_of(dataset.loader(100, shuffle=True, cache=tmp_path))) == list(range(8000))
    cloud.proxy.requests()
    assert sorted(rows_of(dataset.loader(100, shuffle=True, seed=1, cache=tmp_path))) == list(range(8000))
    assert cloud.proxy.requests() == []
