"""A store is plain Zarr: zarr-python, xarray and TensorStore read it with no dz."""

import json
from pathlib import Path

import numpy as np
import pytest
import zarr

import dz
from dz.store import layout, shard
from tests.support import assert_same_batch, everything

ROWS = 700
RNG = np.random.default_rng(0)
DATA = {
    "zeros": np.zeros((ROWS, 3, 2), "f4"),
    "noise": RNG.random((ROWS, 5)),
    "count": np.arange(ROWS),
    "small": RNG.integers(0, 255, ROWS).astype("u1"),
    "half": RNG.random(ROWS).astype("f2"),
    "wave": RNG.random(ROWS) + 1j,
    "flag": RNG.random(ROWS) < 0.5,
    "text": np.array(["", "día", "x" * 40, "行"] * (ROWS // 4), object),
    "when": np.append(np.datetime64("2026-01-01T00:00:00.5", "us") + np.arange(ROWS - 1), np.datetime64("NaT", "us")),
}


@pytest.fixture(params=["one chunk", "many shards"])
def store(request, build):
    if request.param == "many shards":
        request.getfixturevalue("small_shards")
    return build(dz.from_numpy(DATA))


def test_dz_and_zarr_python_read_the_same_values(store):
    assert_same_batch(everything(dz.open(store.path)["train"]), DATA)
    root = zarr.open_group(store.path, mode="r")
    assert (list(root), sorted(root["train"])) == (["train"], sorted(DATA))
    assert root.attrs["dz"]["format"] == 1
    for name, values in DATA.items():
        assert root[f"train/{name}"][:].tolist() == (values.view("i8") if name == "when" else values).tolist()


def test_xarray_reads_it_and_decodes_times(store):
    found = pytest.importorskip("xarray").open_zarr(store.path, group="train", consolidated=False)
    assert found["zeros"].dims == ("row", "zeros_axis1", "zeros_axis2")
    for name, values in DATA.items():
        np.testing.assert_array_equal(found[name].values.astype(values.dtype), values)


def test_tensorstore_reads_all_but_text(store):
    tensorstore = pytest.importorskip("tensorstore")
    for name in DATA.keys() - {"text"}:
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{store.path}/train/{name}"}}
        values = tensorstore.open(spec).result().read().result()
        np.testing.assert_array_equal(values, DATA[name].view("i8") if name == "when" else DATA[name], strict=True)


def test_chunks_of_zeros_are_written_and_other_readers_check_them(store):
    path = Path(store.path, "train/zeros/c/0/0/0")
    data = bytearray(path.read_bytes())
    data[20] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        zarr.open_group(store.path, mode="r")["train/zeros"][:]


@pytest.mark.parametrize("codec", ["raw", "lz4", "shuffle-lz4"])
def test_our_decoder_reads_a_shard_that_zarr_python_wrote_from_our_metadata(tmp_path, codec):
    from dz.core.schema import Field
    from dz.store.metadata import array_document

    values = np.arange(48, dtype="i4").reshape(16, 3) + 1
    spec = layout.ArraySpec("x", "x", Field(values.dtype, (3,)), 4, codec)
    (tmp_path / "zarr.json").write_text(json.dumps(array_document(spec, 16, 16)))
    zarr.open_array(tmp_path, mode="r+")[:] = values
    data = (tmp_path / "c/0/0").read_bytes()
    chunks = [data[offset : offset + size] for offset, size in np.frombuffer(data[-68:-4], "<u8").reshape(4, 2)]
    assert all(shard.crc(chunk[:-4]).to_bytes(4, "little") == chunk[-4:] for chunk in chunks)
    np.testing.assert_array_equal(np.concatenate([shard.decode(chunk, spec) for chunk in chunks]), values)


def test_any_name_comes_back_unchanged_and_stays_inside_the_store(tmp_path):
    names = [
        "a/b",
        "..",
        "../up",
        "zarr.json",
        "__x",
        "",
        "a\\b",
        "A",
        "a",
        "a%2Fb",
        "c",
        "<b>\n",
        "é" * 300,
        "kg (net)",
    ]
    data = {name: np.full(40, index) for index, name in enumerate(names)}
    store = dz.from_numpy(data).split({"../train": 0.5, ".dz": 0.5}).write(tmp_path / "store")
    store.verify()
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert dz.open(store.path)[".dz"][0] == dict(zip(names, range(len(names)), strict=True))
    group = zarr.open_group(store.path, mode="r")["%2Edz"]
    assert sorted(array[0] for array in group.array_values()) == list(range(len(names)))
    assert group["kg (net)"][0] == len(names) - 1


def test_what_does_not_compress_is_stored_raw_and_a_shard_holds_at_most_256_mb(build):
    data = {"noise": RNG.random((50, 20_000), "f4"), "zeros": np.zeros((50, 200_000), "f4")}
    root = zarr.open_group(build(dz.from_numpy(data)).path, mode="r")
    assert [len(root[f"train/{name}"].compressors) for name in data] == [1, 2]
    assert np.prod(root["train/zeros"].shards) * 4 <= 256e6
