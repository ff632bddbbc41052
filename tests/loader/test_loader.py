import gc
import itertools
import pickle
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError, UnknownNameError
from dz.loader.sampler import grid
from dz.store import layout
from tests.loader.stores import checked_ids, ids, loader_threads, numbered, series, source, table
from tests.support import assert_same_batch, everything, python

ALL = list(range(3001))


def least_memory(dataset, batch_size, **options):
    with pytest.raises(ArgumentError, match="least that works") as caught:
        dataset.loader(batch_size, memory=1, **options)
    return re.search(r'memory="(.*?)"', str(caught.value))[1]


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
def test_the_caller_owns_its_batches(tmp_path, shuffle):
    x = np.arange(4000 * 512, dtype="f4").reshape(4000, 512)
    dataset = dz.from_numpy({"id": np.arange(4000), "x": x}).write(tmp_path / "s")["train"]
    kept = []
    for number, batch in enumerate(dataset.loader(500, shuffle=shuffle, memory="16MB")):
        assert all(v.flags.writeable and v.flags.c_contiguous and v.ctypes.data % 64 == 0 for v in batch.values())
        np.testing.assert_array_equal(batch["x"], x[batch["id"]])
        if number % 2:
            batch["x"][:] = -1
        else:
            kept.append((batch["id"][3:5], batch["x"].T[:, 3:5].T))
    for rows, view in kept:
        np.testing.assert_array_equal(view, x[rows])


@pytest.mark.parametrize("size", [100, 257])
@pytest.mark.parametrize("noise", [False, True])
def test_batches_that_are_kept_outlive_their_shuffle_buffers(build, monkeypatch, size, noise):
    monkeypatch.setattr(grid, "BUFFER_BYTES", 3 << 20)
    monkeypatch.setattr(layout, "CHUNK_BYTES", 1 << 15)
    x = np.random.default_rng(0).random((20_000, 333), "f4")
    x[x < (0 if noise else 0.98)] = 0
    dataset = build(dz.from_numpy({"id": np.arange(len(x)), "x": x, "text": np.arange(len(x)).astype(str)}))["train"]
    loader = dataset.loader(size, shuffle=True, memory="30MB")
    kept, seen = [], []
    for number, batch in enumerate(loader):
        assert batch["x"].ctypes.data % 64 == 0 and batch["text"].astype(int).tolist() == ids([batch])
        np.testing.assert_array_equal(batch["x"], x[batch["id"]])
        seen += ids([batch])
        if number % 23 == 1:
            kept.append((batch["id"][1:], batch["x"][1:]))
    assert seen == ids(dataset.loader(size, shuffle=True, fields="id"))
    for rows, view in kept:
        np.testing.assert_array_equal(view, x[rows])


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
        numbers.loader(10)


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
        ({"world_size": 2}, "both rank and world_size"),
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


def test_text_times_and_many_narrow_fields_come_through(small, build):
    count = 2500
    columns = {f"c{n}": (np.arange(count) * n).astype(["i2", "f8", "u1", "c8"][n % 4]) for n in range(40)}
    columns["id"] = np.arange(count)
    columns["when"] = np.datetime64("2026-01-01", "s") + np.arange(count)
    columns["text"] = np.array([f"é{n}" * (n % 5) for n in range(count)], object)
    dataset = build(dz.from_numpy(columns))["train"]
    *batches, last = dataset.loader(300, shuffle=True, last_batch="pad")
    for batch in batches:
        assert batch.pop("mask").all()
        assert_same_batch(batch, {name: values[batch["id"]] for name, values in columns.items()})
    assert set(last["text"][~last["mask"]]) == {""}


def test_a_sorted_store_of_many_narrow_fields_is_mixed(build):
    count, noise = 100_000, np.random.default_rng(0).random(100_000)
    columns = {"label": np.arange(count) * 10 // count, **{f"c{n}": noise for n in range(100)}}
    loader = build(dz.from_numpy(columns))["train"].loader(250, shuffle=True, fields="label")
    shares = np.array([np.bincount(batch["label"], minlength=10) / 250 for batch in loader])
    assert shares.std() < 1.6 * np.sqrt(0.1 * 0.9 / 250)


@pytest.mark.parametrize("direct", [False, True])
def test_large_rows_are_read_straight_into_batches(tmp_path, direct):
    x = np.random.default_rng(0).random((41, 125_000), "f4")
    np.save(tmp_path / "a.npy", x)
    np.save(tmp_path / "a_id.npy", np.arange(41))
    pipeline = dz.read_npy({"x": tmp_path / "{p}.npy", "id": tmp_path / "{p}_id.npy"})
    dataset = pipeline.dataset() if direct else pipeline.write(tmp_path / "s")["train"]
    orders = []
    for memory in ("8MB", "512MB"):
        loader = dataset.loader(4, shuffle=True, memory=memory)
        batches = list(loader)
        orders.append(ids(batches))
        np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in batches]), x[orders[-1]])
        assert loader.stats.bytes < 1.01 * x.nbytes
    assert orders[0] == orders[1] and sorted(orders[0]) == list(range(41))


@pytest.mark.parametrize("kind", ["npy", "zarr"])
def test_a_source_is_loaded_with_its_steps_and_no_store(small, tmp_path, kind):
    columns = source(3001)
    if kind == "npy":
        for name, values in columns.items():
            np.save(tmp_path / f"{name}.npy", values)
        pipeline = dz.read_npy({name: tmp_path / f"{name}.npy" for name in columns})
    else:
        import zarr

        group = zarr.open_group(tmp_path / "in.zarr", mode="w")
        for name, values in columns.items():
            group.create_array(name, data=values, chunks=(700, *values.shape[1:]))
        pipeline = dz.read_zarr(tmp_path / "in.zarr")
    dataset = pipeline.map(lambda batch: {**batch, "twice": 2 * batch["id"]}).dataset()
    assert checked_ids(dataset.loader(640)) == ALL
    batches = list(dataset.loader(64, shuffle=True))
    assert sorted(checked_ids(batches)) == ALL != ids(batches)
    assert all((batch["twice"] == 2 * batch["id"]).all() for batch in batches)
    assert sorted(checked_ids(dataset.subset(range(1, 3001, 9)).loader(64, shuffle=True))) == ALL[1::9]


@pytest.mark.parametrize("pipeline", [table(3000), series(3000), series(3000, stride=5), series(3000, stride=40)])
def test_a_compact_store_gives_the_rows_of_the_dense_one(small, build, pipeline):
    dense, compact = everything(build(pipeline)["train"]), build(pipeline, compact=True)["train"]
    assert_same_batch(everything(compact), dense)
    place = {number: row for row, number in enumerate(dense["id"].tolist())}
    least = least_memory(compact, 16, shuffle=True, rank=0, world_size=2)
    for options in ({}, {"shuffle": True}, {"shuffle": True, "memory": least}):
        batches = [batch for rank in range(2) for batch in compact.loader(16, rank=rank, world_size=2, **options)]
        assert sorted(ids(batches)) == sorted(place)
        for batch in batches:
            rows = [place[number] for number in batch["id"]]
            assert_same_batch(batch, {name: values[rows] for name, values in dense.items()})


def test_a_transform_runs_on_every_batch_with_its_own_random_numbers(numbers):
    def noisy(batch, rng):
        return {"id": batch["id"], "noise": rng.random(len(batch["id"]))}

    loader = numbers.loader(1000, transform=noisy, last_batch="pad")
    batches = [*loader, *loader, *numbers.loader(1000, transform=noisy, last_batch="pad", rank=1, world_size=2)]
    assert {tuple(batch) for batch in batches} == {("id", "noise", "mask")}
    assert len({batch["noise"][0] for batch in batches}) == len(batches)


@pytest.mark.parametrize("result", [None, {}, {"a": np.zeros(2), "b": np.zeros(3)}, {"a": 1}])
def test_a_transform_must_return_a_batch(numbers, result):
    with pytest.raises(ArgumentError, match="transform returned"):
        list(numbers.loader(8, transform=lambda batch, rng: result))


@pytest.mark.parametrize(("error", "arrives"), [(ZeroDivisionError, ZeroDivisionError), (StopIteration, RuntimeError)])
def test_an_error_in_a_transform_arrives_after_the_batches_before_it(numbers, error, arrives):
    def failing(batch, rng):
        if batch["id"][0] == 800:
            raise error
        return batch

    seen = []
    with pytest.raises(arrives):
        for batch in numbers.loader(100, transform=failing):
            seen += ids([batch])
    assert seen == ALL[:800] and not loader_threads()


@pytest.mark.parametrize("damage", ["flip", "lose", "cut"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_damaged_shard_reaches_the_loop_as_its_own_error(small, tmp_path, damage, shuffle):
    dataset = numbered(tmp_path / "s", 3001)
    shard = tmp_path / "s/train/x/c/3/0"
    data = shard.read_bytes()
    shard.unlink()
    if damage != "lose":
        shard.write_bytes(data[:-9] if damage == "cut" else bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(dz.CorruptStoreError, match=r'field "x": shard 3'):
        list(dataset.loader(64, shuffle=shuffle))
    assert not loader_threads()


@pytest.mark.parametrize("width", [16, 70_000])
def test_raw_chunks_that_are_read_in_place_are_checked_too(tmp_path, width):
    x = np.random.default_rng(0).random((1_400_000 // width, width), dtype="f4")
    x[:, 0] = np.arange(len(x))
    store = dz.from_numpy({"x": x}).write(tmp_path / "s")
    (spec,) = store.manifest.layout.arrays
    assert spec.codec == "raw"
    loader = store["train"].loader(len(x) // 5, shuffle=True)
    rows = np.concatenate([batch["x"] for batch in loader])
    assert np.array_equal(rows[rows[:, 0].argsort()], x)
    shard, size = tmp_path / "s/train/x/c/0/0", spec.chunk_rows * 4 * width + 4
    data = shard.read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (size + 9, size - 1)]
    swapped = data[size : 2 * size] + data[:size] + data[2 * size :]
    for damaged in (*flipped, swapped, data[: size + 9], None):
        shard.unlink() if damaged is None else shard.write_bytes(damaged)
        with pytest.raises(dz.CorruptStoreError, match="shard 0"):
            list(loader)


def test_an_open_loader_keeps_its_rows_through_an_append(small, tmp_path):
    for name, values in source(700).items():
        np.save(tmp_path / f"p1_{name}.npy", values)
    pipeline = dz.read_npy({name: tmp_path / f"{{part}}_{name}.npy" for name in source(1)})
    loader = pipeline.write(tmp_path / "s")["train"].loader(50, shuffle=True)
    assert sorted(ids(loader)) == ALL[:700]
    for name, values in source(300, 700).items():
        np.save(tmp_path / f"p2_{name}.npy", values)
    grown = pipeline.write(tmp_path / "s", mode="append")["train"]
    assert sorted(checked_ids(loader)) == ALL[:700]
    assert sorted(checked_ids(grown.loader(50, shuffle=True))) == ALL[:1000]


def test_a_loop_that_is_left_early_leaves_no_thread_or_buffer(tmp_path, monkeypatch):
    from dz.loader.buffers import BufferPool
    from dz.loader.fetch import Reply

    monkeypatch.setattr(layout, "CHUNK_BYTES", 1 << 14)
    loader = numbered(tmp_path / "s", 30_000).loader(8, shuffle=True)
    gc.collect()
    gc.disable()
    try:
        for _ in loader:
            assert loader_threads()
            break
        assert not loader_threads()
        assert not [item for item in gc.get_objects() if type(item) in (Reply, BufferPool)]
    finally:
        gc.enable()


def test_the_interpreter_exits_in_mid_epoch_and_on_ctrl_c(numbers):
    start = f"import dz, time; it = iter(dz.open({numbers._reader.store.url!r})['train'].loader(8, shuffle=True%s))\n"
    assert python(start % "" + "next(it); print('done')", timeout=60) == "done\n"
    stuck = start % ", transform=lambda b, r: (print('stuck', flush=True), time.sleep(600))" + "next(it)"
    with subprocess.Popen([sys.executable, "-c", stuck], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]


def test_loading_imports_no_heavy_library(build):
    path = build(series(500), compact=True).location.url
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
