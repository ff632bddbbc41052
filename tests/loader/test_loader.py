import itertools
import pickle
import sys

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError, UnknownNameError
from tests.loader.stores import checked_ids, ids, least_memory, series
from tests.support import python

ALL = list(range(3001))


@pytest.mark.parametrize("batch_size", [1, 7, 64, 700, 5000])
def test_an_epoch_gives_every_row_once(numbers, batch_size):
    loader = numbers.loader(batch_size)
    assert checked_ids(loader) == ALL
    batches = list(numbers.loader(batch_size, shuffle=True))
    assert len(batches) == len(loader) == -(-3001 // batch_size)
    assert {len(batch["id"]) for batch in batches[:-1]} <= {batch_size}
    assert sorted(checked_ids(batches)) == ALL != ids(batches)


def test_epochs_differ_and_repeat(numbers):
    loader = numbers.loader(100, shuffle=True, seed=3)
    first, second = ids(loader), ids(loader)
    assert first != second and loader.epoch == 2
    again = numbers.loader(100, shuffle=True, seed=3)
    again.set_epoch(1)
    assert ids(again) == second
    assert ids(numbers.loader(100, shuffle=True, seed=4)) != first


def test_drop_gives_full_batches_and_leaves_out_other_rows_each_epoch(numbers):
    loader = numbers.loader(64, shuffle=True, last_batch="drop")
    first, second = ids(loader), ids(loader)
    assert len(set(first)) == len(first) == 64 * len(loader) == 3001 // 64 * 64
    assert set(first) != set(second)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("world", "size"), [(1, 64), (2, 100), (3, 1000), (7, 32)])
@pytest.mark.parametrize("last", ["keep", "pad"])
def test_ranks_have_as_many_batches_and_share_no_row(numbers, world, size, last, shuffle):
    seen = []
    for rank in range(world):
        loader = numbers.loader(size, shuffle=shuffle, rank=rank, world_size=world, last_batch=last)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-3001 // (world * size))
        if last == "pad":
            assert {len(values) for batch in batches for values in batch.values()} == {size}
            assert not any(batch["x"][~batch["mask"]].any() for batch in batches)
            batches = [{name: values[batch["mask"]] for name, values in batch.items()} for batch in batches]
        else:
            assert all(len(batch["id"]) for batch in batches)
        seen += checked_ids(batches)
        assert loader.stats.rows == len(ids(batches))
    assert sorted(seen) == ALL


def test_rows_that_cannot_be_shared_evenly_name_pad(numbers):
    with pytest.raises(ArgumentError, match='last_batch="pad"'):
        numbers.loader(1, rank=0, world_size=2)


def test_the_rank_comes_from_the_environment(numbers, monkeypatch):
    expected = ids(numbers.loader(10, rank=2, world_size=3))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(numbers.loader(10)) == expected
    assert ids(numbers.loader(10, world_size=1)) == ALL
    monkeypatch.delenv("RANK")
    with pytest.raises(ArgumentError, match="RANK=None"):
        iter(numbers.loader(10))


def test_a_peek_on_one_rank_cannot_put_it_out_of_step(numbers):
    loader = numbers.loader(100, shuffle=True, rank=0, world_size=2)
    first = next(iter(loader))
    with pytest.raises(ArgumentError, match="set_epoch"):
        iter(loader)
    loader.set_epoch(0)
    assert ids(itertools.islice(loader, len(loader)))[:100] == ids([first])
    assert len(list(loader)) == len(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"seed": None}, "seed"),
        ({"shuffle": "no"}, "shuffle"),
        ({"last_batch": "fill"}, '"keep", "drop", "pad"'),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"epoch_size": 0}, "epoch_size"),
        ({"fields": []}, "at least one"),
        ({"memory": "much"}, "not a size"),
        ({"cache_size": "1GB"}, "cache="),
        ({"transform": 3}, "function"),
        ({"balance": 3}, "balance"),
        ({"balance": "x"}, "not a one-hot"),
    ],
)
def test_a_bad_argument_is_named(numbers, options, message):
    with pytest.raises(ArgumentError, match=message):
        numbers.loader(**{"batch_size": 8, **options})


def test_an_unknown_field_gets_a_suggestion(numbers):
    with pytest.raises(UnknownNameError, match='Did you mean "sparse"'):
        numbers.loader(8, fields=["id", "sprase"])


def test_an_empty_subset_has_empty_epochs(numbers):
    loader = numbers.subset([]).loader(8, shuffle=True)
    assert len(loader) == 0 and list(loader) == []


@pytest.mark.parametrize("members", [range(0, 3001, 2), range(2900, 3001), [5, 3000, 5, 0], range(3000, 0, -7)])
def test_a_subset_is_loaded_in_its_own_order_or_shuffled(numbers, members):
    subset = numbers.subset(members)
    assert checked_ids(subset.loader(64)) == list(members)
    for memory in (least_memory(subset, 64, shuffle=True), "1GB"):
        assert sorted(checked_ids(subset.loader(64, shuffle=True, memory=memory))) == sorted(members)


def test_a_sorted_store_of_many_narrow_fields_is_mixed(build):
    count, noise = 100_000, np.random.default_rng(0).random(100_000)
    columns = {"label": np.arange(count) * 10 // count, **{f"c{n}": noise for n in range(100)}}
    loader = build(dz.from_numpy(columns))["train"].loader(250, shuffle=True, fields="label")
    shares = np.array([np.bincount(batch["label"], minlength=10) / 250 for batch in loader])
    assert shares.std() < 1.6 * np.sqrt(0.1 * 0.9 / 250)


def test_loading_imports_no_heavy_library(build):
    path = build(series(3000), compact=True).location.url
    code = (
        f"import dz, sys; data = dz.open({path!r})['train']; data[3]; list(data.loader(8, shuffle=True))\n"
        "print({'dask', 'pandas', 'pyarrow', 'zarr', 'torch', 'jax', 'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert python(code) == "set()\n"


def test_stats_count_what_was_read_and_handed_out(numbers):
    loader = dz.open(numbers._reader.store.url)["train"].loader(100, shuffle=True)
    list(loader)
    stats, stored = loader.stats, sum(record.nbytes for record in numbers._reader.split.arrays)
    assert (stats.rows, stats.batches, stats.cache_hits) == (3001, 31, 0)
    assert stored <= stats.bytes <= 1.1 * stored and stats.requests > 0
    assert min(stats.wait_seconds, stats.fetch_seconds, stats.stall_seconds, stats.decode_seconds) > 0


def test_a_loader_pickles_with_its_place(numbers):
    loader = numbers.loader(100, shuffle=True)
    list(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_a_missing_framework_names_its_extra(numbers, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ImportError, match=r"\.\[jax\]"):
        numbers.loader(8).jax()
