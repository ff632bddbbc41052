"""From a bucket to a bucket, and from other URLs: the same rows, few requests and no secret."""

import collections
import functools
import logging
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask.threaded
import numpy as np
import pandas as pd
import pytest

import dz
from dz.store import layout
from tests.support import assert_same_batch, assert_same_store, everything

X = np.random.default_rng(0).random((3000, 3))
FRAME = pd.DataFrame({"a": X[:, 0], "b": np.arange(3000) % 5})


def save_hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["x"] = X


def save_zarr(path):
    import zarr

    zarr.open_group(path, mode="w").create_array("x", data=X, chunks=(500, 3))


def save_files(path):
    path.mkdir()
    for number in range(5):
        np.save(path / f"{number}.npy", X[number])


SOURCES = {
    "in.csv": (dz.read_csv, lambda path: FRAME.to_csv(path, index=False)),
    "in.csv.gz": (dz.read_csv, lambda path: FRAME.to_csv(path, index=False)),
    "in.parquet": (dz.read_parquet, FRAME.to_parquet),
    "in.npy": (dz.read_npy, lambda path: np.save(path, X)),
    "in.npz": (dz.read_npz, lambda path: np.savez_compressed(path, x=X)),
    "in.pkl": (dz.read_pickle, lambda path: path.write_bytes(pickle.dumps({"x": X}))),
    "in.h5": (dz.read_hdf5, save_hdf5),
    "in.zarr": (dz.read_zarr, save_zarr),
    "files": (dz.read_files, save_files),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_store_in_a_bucket_despite_faults(bucket, build, tmp_path, name):
    read, save = SOURCES[name]
    save(tmp_path / name)
    url = bucket.upload(tmp_path / name)
    if bucket.options:
        # In threes, all through the build. A request that met them all in a row would rightly give up.
        for number, fault in enumerate((503, "cut", 429, "short", "lost_reply") * 3):
            bucket.fail(fault, after=4 * (1 + number // 3))
    store = read(url, storage_options=bucket.options).shuffle().write(bucket / "s", storage_options=bucket.options)
    assert_same_store(store, build(read(tmp_path / name).shuffle()))
    assert bucket.names("s/.dz") == []


@pytest.fixture
def website(tmp_path):
    """Python's own server, which ignores ranges, over `tmp_path`."""
    handler = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *args: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)) as server:
        server.handle_error = lambda *args: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_reads_over_http(website, build, tmp_path, name):
    read, save = SOURCES[name]
    save(tmp_path / name)
    assert_same_store(build(read(f"http://{website}/{name}")), build(read(tmp_path / name)))


def test_a_store_is_read_over_http(website, tmp_path):
    dz.from_numpy({"x": X}).write(tmp_path / "s")
    assert_same_batch(everything(dz.open(f"http://{website}/s")["train"]), {"x": X})


@pytest.mark.parametrize("name", ["in.csv", "in.npy", "in.npz", "in.parquet"])
def test_no_secret_is_stored_shown_or_logged(website, bucket, tmp_path, caplog, capfd, name):
    caplog.set_level(logging.DEBUG)
    read, save = SOURCES[name]
    save(tmp_path / name)
    options = {**bucket.options, "session_kwargs": {"headers": {"X-Key": "s3cr3t"}}}

    def write(signature):
        url = f"http://me:s3cr3t@{website}/{name}?X-Goog-Signature={signature}"
        pipeline = read(url, storage_options={"headers": {"X-Key": "s3cr3t"}})
        return pipeline, pipeline.write(bucket / "s", storage_options=options, progress=True)

    write("s3cr3t-1")
    pipeline, store = write("s3cr3t-2")
    shown = [
        pipeline,
        pipeline.plan(),
        store,
        store["train"],
        store["train"].loader(2),
        caplog.text,
        capfd.readouterr(),
    ]
    assert "s3cr3t" not in "".join(f"{each} {each!r}" for each in shown)
    assert not [key for key in bucket.names() if b"s3cr3t" in bucket.get(key)]


def test_another_filesystem_builds_and_warns_that_it_has_no_lock(tmp_path):
    with pytest.warns(dz.DzWarning, match="second writer is not kept out"):
        store = dz.from_numpy({"x": X}).shuffle().write(f"memory://{tmp_path.name}/s")
    store.verify()
    np.testing.assert_array_equal(np.sort(everything(store["train"])["x"], axis=0), np.sort(X, axis=0))


def test_options_and_settings_reach_the_workers_and_their_errors_come_back(bucket, client, tmp_path):
    np.save(tmp_path / "in.npy", X)
    pipeline = dz.read_npy(bucket.upload(tmp_path / "in.npy"), storage_options=bucket.options)
    bucket.fail(503, -1, match="/c/")
    with pytest.raises(dz.StoreError, match="2 attempts failed"):
        pipeline.write(bucket / "s", client=client, storage_options={**bucket.options, "retry_attempts": 2})
    bucket.heal()
    store = pipeline.write(bucket / "s", client=client, storage_options=bucket.options)
    assert_same_batch(everything(store["train"]), {"x": X})


def test_a_source_that_is_replaced_during_a_build_raises(bucket, tmp_path, small_shards):
    np.save(tmp_path / "in.npy", np.arange(50_000))
    url = bucket.upload(tmp_path / "in.npy")

    def replace(batch):
        if 20_000 in batch["x"]:
            bucket.upload(tmp_path / "in.npy")
        return batch

    pipeline = dz.read_npy(url, storage_options=bucket.options).map(replace, version="1")
    with pytest.raises(dz.SourceError, match=r"in\.npy changed"):
        pipeline.write(bucket / "s", storage_options=bucket.options)
    with pytest.raises(dz.IncompleteStoreError):
        dz.open(bucket / "s", storage_options=bucket.options)


def test_a_dataset_straight_over_a_bucket_fetches_its_rows_and_notices_a_change(bucket, tmp_path):
    np.save(tmp_path / "in.npy", np.arange(1_000_000))
    dataset = dz.read_npy(bucket.upload(tmp_path / "in.npy"), storage_options=bucket.options).dataset()
    bucket.requests()
    assert dataset[[5, 900_000]]["x"].tolist() == [5, 900_000]
    assert sum(request.sent for request in bucket.requests()) < 1_000_000
    bucket.upload(tmp_path / "in.npy")
    with pytest.raises(dz.SourceError, match="changed"):
        dataset[400_000]


@pytest.mark.parametrize(("fault", "advice"), [(401, "credentials"), (403, "permissions"), (None, "does not exist")])
def test_reading_writing_and_opening_all_say_what_to_check(bucket, fault, advice):
    url, options = bucket.url if fault else "gs://no-such-bucket", {"storage_options": bucket.options}
    bucket.fail(fault, -1)
    with pytest.raises(dz.SourceError, match=advice):
        dz.read_csv(f"{url}/*.csv", **options).head()
    with pytest.raises(dz.StoreError, match=advice):
        dz.from_numpy({"x": X}).write(f"{url}/s", **options)
    with pytest.raises(dz.StoreError, match=advice):
        dz.open(f"{url}/s", **options)


def test_requests_are_capped(bucket, tmp_path, small_shards):
    np.save(tmp_path / "in.npy", np.random.default_rng(0).random((2000, 32)))
    pipeline = dz.read_npy(bucket.upload(tmp_path / "in.npy"), storage_options=bucket.options)
    pipeline.write(bucket / "s", storage_options=bucket.options)
    shards = bucket.names("s/train/x/c/")
    # For each shard: its rows, its checkpoint, and itself.
    assert len(bucket.requests()) <= 3 * len(shards) + 35 < 5 * len(shards)
    pipeline.write(bucket / "s", storage_options=bucket.options)
    assert len(bucket.requests()) <= 6
    dataset = dz.open(bucket / "s", storage_options=bucket.options)["train"]
    assert len(bucket.requests()) == 1
    loader = dataset.loader(100, shuffle=True)
    assert sum(len(batch["x"]) for _ in range(2) for batch in loader) == 4000
    indexes = collections.Counter(request.name for request in bucket.requests() if request.range.startswith("bytes=-"))
    assert indexes == dict.fromkeys(shards, 1)


def test_large_rows_share_a_request(bucket):
    rows = np.random.default_rng(0).random((200, 60_000))
    dataset = dz.from_numpy({"x": rows}).write(bucket / "s", storage_options=bucket.options)["train"]
    bucket.requests()
    firsts = [first for batch in dataset.loader(8, shuffle=True) for first in batch["x"][:, 0]]
    assert sorted(firsts) == sorted(rows[:, 0]) and len(bucket.requests()) <= 110


def test_a_build_of_millions_of_chunks_starts_at_once_on_a_small_graph(tmp_path, monkeypatch):
    def stop(batch):
        if 50_000 in batch["x"]:
            raise ValueError("far enough")
        return batch

    graphs, get = [], dask.threaded.get
    monkeypatch.setattr(dask.threaded, "get", lambda graph, *a, **k: graphs.append(len(graph)) or get(graph, *a, **k))
    monkeypatch.setattr(layout, "CHUNK_BYTES", 256)
    monkeypatch.setattr(layout, "SHARD_BYTES", 4096)
    rows = np.lib.format.open_memmap(tmp_path / "in.npy", "w+", "i4", (256_000_000,))  # A sparse file.
    rows[50_000] = 50_000
    rows.flush()
    with dask.config.set(num_workers=2), pytest.raises(dz.StepError, match="far enough"):
        dz.read_npy(tmp_path / "in.npy").map(stop).write(tmp_path / "s")
    assert 0 < max(graphs) <= 1024
