"""Each kind of array and source, from its chunks to batches."""

import numpy as np
import pytest

import dz
from tests.loader.stores import checked_ids, ids, source
from tests.support import assert_same_batch

ALL = list(range(3001))


@pytest.mark.usefixtures("either_loops")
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


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.usefixtures("either_loops")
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


@pytest.mark.parametrize("width", [16, 70_000])
@pytest.mark.usefixtures("either_loops")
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


@pytest.mark.usefixtures("either_loops")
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
