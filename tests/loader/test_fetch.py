"""Requests: from a bucket, from a disk, and read ahead."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import dz
from dz.loader import fetch
from tests.loader.stores import checked_ids, ids, loader_threads, numbered, remote

ALL = list(range(3001))


def test_an_epoch_from_a_bucket_makes_few_requests_and_many_at_once(bucket, noise):
    expected = ids(dz.open(noise)["train"].loader(256, shuffle=True))
    loader = remote(bucket, noise).loader(256, shuffle=True)
    bucket.requests()
    bucket.set_latency(0.05)
    assert ids(loader) == expected
    log = bucket.requests()
    assert len(log) == loader.stats.requests <= 24 + 4
    assert max(request.concurrent for request in log) >= 8
    assert loader.stats.bytes < 1.03 * 24e6
    list(loader)
    assert len(bucket.requests()) == len(log) - 2


def test_each_index_is_fetched_once_however_the_rows_are_read(bucket, numbers):
    dataset = remote(bucket, numbers._reader.store.url).subset(range(700))
    bucket.requests()
    assert sorted(checked_ids(dataset.loader(64, shuffle=True))) == ALL[:700]
    assert checked_ids([dataset[[5, 699, 300]]]) == [5, 699, 300]
    tails = Counter(request.name for request in bucket.requests() if "=-" in request.range)
    assert set(tails.values()) == {1}


def test_transient_faults_are_retried_and_lasting_ones_reach_the_loop(bucket, noise):
    loader = remote(bucket, noise).loader(256, shuffle=True)
    bucket.fail(503, 2)
    bucket.fail("cut", 2)
    assert sorted(ids(loader)) == list(range(6000))
    bucket.fail(403, 1000, match="/x/")
    with pytest.raises(dz.StoreError, match="403"):
        list(loader)
    assert not loader_threads()


@pytest.mark.usefixtures("either_loops")
def test_a_store_that_is_replaced_in_mid_epoch_raises(small, tmp_path):
    batches = iter(numbered(tmp_path / "s", 3001).loader(10, shuffle=True, memory="120kB"))
    next(batches)
    numbered(tmp_path / "s", 3001, 1, mode="overwrite")
    with pytest.raises(dz.CorruptStoreError, match="overwritten"):
        list(batches)


@pytest.mark.usefixtures("either_loops")
@pytest.mark.parametrize("memory", ["12MB", "512MB"])
def test_a_disk_is_read_ahead_only_past_the_page_cache_and_no_byte_twice(noise, monkeypatch, memory):
    x = dz.open(noise)["train"][:]["x"]
    for cached in (True, False):
        monkeypatch.setattr(fetch, "is_in_page_cache", lambda path, fraction, cached=cached: cached)
        loader, threads = dz.open(noise)["train"].loader(64, memory=memory), set()
        for batch in loader:
            np.testing.assert_array_equal(batch["x"], x[batch["id"]])
            threads.update(loader_threads())
        assert ("dz-read" in threads) is not cached
        assert loader.stats.rows == len(x) and loader.stats.bytes < 1.05 * x.nbytes


def test_rows_by_index_from_a_bucket_share_requests_and_survive_a_failed_one(bucket, noise):
    dataset = remote(bucket, noise)
    bucket.fail(403, 1, match="/x/")
    with pytest.raises(dz.StoreError, match="403"):
        dataset[7]
    assert dataset[7]["id"] == 7
    bucket.requests()
    assert ids([dataset[::2]]) == list(range(0, 6000, 2))
    assert len(bucket.requests()) < 15


def test_the_room_of_replies_that_are_used_up_goes_to_prefetching():
    started = []
    prefetcher = fetch.Prefetcher(SimpleNamespace(submit=started.append), limit=30)
    tasks = [[SimpleNamespace(nbytes=10, chunks=number)] for number in range(5)]
    first = prefetcher.add(tasks[0], kept_bytes=10)
    finishing = prefetcher.add([], kept_bytes=0)
    for task in tasks[1:]:
        prefetcher.add(task, kept_bytes=0)
    first()
    assert started == [0, 1, 2]
    finishing()
    assert started == [0, 1, 2, 3]
