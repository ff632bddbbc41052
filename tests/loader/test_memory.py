"""What `memory` bounds, and what it leaves alone."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from dz.loader.local import _ShardChunks
from dz.store import layout
from dz.store.shard import ShardIndex
from tests.loader.stores import checked_ids, ids, least_memory


def test_memory_fields_threads_cache_and_batch_size_leave_the_order_alone(numbers, tmp_path):
    expected = ids(numbers.loader(50, shuffle=True))
    least = least_memory(numbers, 50, shuffle=True)
    choices = [{"memory": m} for m in (least, "150kB", "400kB")] + [
        {"fields": "id"},
        {"threads": 5},
        {"cache": tmp_path},
    ]
    for options in choices:
        assert checked_ids(numbers.loader(50, shuffle=True, **options)) == expected
    assert ids(numbers.loader(13, shuffle=True)) == expected


def test_the_least_memory_that_is_named_is_the_least(numbers):
    least = dz.core.units.parse_bytes(least_memory(numbers, 50, shuffle=True), "memory")
    with pytest.raises(ArgumentError, match="too small"):
        numbers.loader(50, shuffle=True, memory=int(least * 0.98))


@pytest.mark.parametrize("shuffle", [False, True])
def test_long_text_that_begins_late_is_loaded_within_memory(build, monkeypatch, shuffle):
    """It shrinks a hundredfold in the store, so neither its stored size nor its mean says what it takes."""
    monkeypatch.setattr(layout, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(layout, "VARYING_BYTES", 2_000_000)
    notes = np.array([""] * 2000 + [f"{row:05} " + "x" * 10_000 for row in range(2000, 4000)], object)
    dataset = build(dz.from_numpy({"id": np.arange(4000), "notes": notes}))["train"]
    loader, seen = dataset.loader(16, shuffle=shuffle, memory="8MB"), []
    tracemalloc.start()
    try:
        for batch in loader:
            assert (batch["notes"] == notes[batch["id"]]).all()
            seen += ids([batch])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sorted(seen) == list(range(4000))
    assert peak < 8e6


@pytest.mark.usefixtures("either_loops")
def test_the_indexes_of_many_shards_are_not_all_kept(small, build, monkeypatch):
    def indexes_alive():
        gc.collect()
        return sum(type(item) in (ShardIndex, _ShardChunks) for item in gc.get_objects())

    monkeypatch.setattr(layout, "CHUNK_BYTES", 32)
    monkeypatch.setattr(layout, "SHARD_BYTES", 64)
    dataset = build(dz.from_numpy({"id": np.arange(1600)}))["train"]
    before, batches = indexes_alive(), iter(dataset.loader(100, shuffle=True, memory="400kB"))
    seen = ids(itertools.islice(batches, 15))
    assert 0 < indexes_alive() - before < 50  # Of 200.
    assert sorted(seen + ids(batches)) == list(range(1600))
