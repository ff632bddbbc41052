"""The folder that keeps what was fetched."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from tests.loader.stores import checked_ids, ids, numbered, remote, series

ALL = list(range(3001))


def entries(folder):
    return sorted(folder.rglob("*.block"))


def size(folder):
    return sum(path.stat().st_size for path in entries(folder))


def test_a_cached_epoch_makes_no_request_whatever_the_options(bucket, noise, tmp_path):
    cache = tmp_path / "cache"
    expected = ids(remote(bucket, noise).loader(256, shuffle=True, cache=cache))
    for options in ({"shuffle": True}, {"memory": "20MB"}, {"shuffle": True, "seed": 1, "memory": "16MB"}):
        loader = dz.open(bucket / "s", storage_options=bucket.options)["train"].loader(256, cache=cache, **options)
        bucket.requests()
        found = ids(loader)
        assert found == expected if options == {"shuffle": True} else sorted(found) == sorted(expected)
        assert bucket.requests() == [] and loader.stats.requests == 0 < loader.stats.cache_hits


def test_windows_and_classes_are_cached_too(small, build, numbers, tmp_path):
    windows = build(series(2000), compact=True)["train"]
    for dataset, options in [(windows, {}), (numbers, {"balance": "y", "epoch_size": 4000})]:
        first, second = None, None
        for _ in range(2):
            loader = dataset.loader(64, shuffle=True, cache=tmp_path / "cache", **options)
            first, second = second, ids(loader)
        assert first == second and loader.stats.requests == 0


def test_a_source_in_a_bucket_is_cached(small, bucket, tmp_path):
    records = np.zeros(900, [("id", "i8"), ("text", "U5"), ("when", "M8[s]")])
    records["id"] = records["text"] = records["when"] = np.arange(900)
    np.save(tmp_path / "a.npy", records)
    dataset = dz.read_npy(bucket.upload(tmp_path / "a.npy"), storage_options=bucket.options).dataset()
    loader = dataset.loader(64, shuffle=True, cache=tmp_path / "cache")
    list(loader)
    bucket.requests()
    batches = list(loader)
    assert bucket.requests() == [] and sorted(ids(batches)) == ALL[:900]
    assert all((b["text"].astype(int) == b["id"]).all() and (b["when"].astype(int) == b["id"]).all() for b in batches)


def test_a_cache_smaller_than_the_store_keeps_its_limit_and_still_hits(noise, tmp_path):
    loader = dz.open(noise)["train"].loader(256, shuffle=True, cache=tmp_path / "cache", cache_size="10MB")
    list(loader)
    first = loader.stats.bytes
    assert sorted(ids(loader)) == list(range(6000))
    assert 8e6 < size(tmp_path / "cache") <= 10e6
    assert loader.stats.bytes - first < first - 8e6
    dz.open(noise)["train"].loader(256, cache=tmp_path / "cache", cache_size="3MB")
    assert 0 < size(tmp_path / "cache") <= 3e6


def test_a_replaced_store_is_noticed_and_takes_over_the_room_but_no_other_file_goes(small, tmp_path):
    cache = tmp_path / "cache"
    list(numbered(tmp_path / "s", 3001).loader(64, cache=cache))
    limit = int(size(cache) * 1.1)
    foreign = [cache / "notes.txt", entries(cache)[0].parent / "mine.block", entries(cache)[0].parent.parent / "a"]
    for path in foreign:
        path.touch()
    loader = numbered(tmp_path / "s", 3001, 9, mode="overwrite").loader(64, cache=cache, cache_size=limit)
    assert checked_ids(loader) == [number + 9 for number in ALL]
    requests = loader.stats.requests
    list(loader)
    assert loader.stats.requests == requests and size(cache) <= limit
    assert all(path.exists() for path in foreign)


def test_damaged_entries_are_fetched_again_and_mended(numbers, tmp_path):
    list(numbers.loader(64, cache=tmp_path))
    for path, keep in zip(entries(tmp_path), itertools.cycle([0, 5, None])):
        data = path.read_bytes()
        path.write_bytes(data[:keep] if keep is not None else bytes([data[0] ^ 1]) + data[1:])
    left_by_a_kill = entries(tmp_path)[0].with_suffix(".partial")
    left_by_a_kill.write_bytes(b"half")
    assert checked_ids(numbers.loader(64, cache=tmp_path)) == ALL
    loader = numbers.loader(64, cache=tmp_path)
    assert checked_ids(loader) == ALL and loader.stats.requests == 0
    assert not left_by_a_kill.exists()


def test_ranks_share_a_cache_that_a_killed_one_left(noise, tmp_path):
    code = (
        "import dz, os, sys; rank = int(sys.argv[3]); data = dz.open(sys.argv[1])['train']\n"
        "for batch in data.loader(64, rank=rank % 2, world_size=2, cache=sys.argv[2], cache_size='30MB'):\n"
        "    if rank == 2: os.kill(os.getpid(), 9)"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", code, noise, tmp_path / "cache", str(rank)]) for rank in range(3)]
    assert [rank.wait(120) for rank in ranks] == [0, 0, -9]
    loader = dz.open(noise)["train"].loader(256, shuffle=True, cache=tmp_path / "cache")
    assert sorted(ids(loader)) == list(range(6000)) and loader.stats.requests == 0


def test_a_cache_that_fails_warns_and_the_epoch_goes_on(numbers, tmp_path):
    loader = numbers.loader(64, cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    with pytest.warns(dz.DzWarning, match="takes no more"):
        assert checked_ids(loader) == ALL
    for folder, message in [(tmp_path / "cache", "cannot use"), ("memory://cache", "local folder")]:
        with pytest.raises(ArgumentError, match=message):
            numbers.loader(64, cache=folder)
