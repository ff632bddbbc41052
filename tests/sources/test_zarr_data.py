import json
import shutil

import numpy as np
import pytest
import zarr

import dz
from tests.support import assert_same_batch, everything

CUBE = np.arange(1, 1 + 50 * 6 * 10, dtype="f4").reshape(50, 6, 10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (7, 4, 10)},
        {"chunks": (50, 2, 3)},
        {"chunks": (5, 3, 10), "shards": (20, 6, 10)},
        {"chunks": (7, 6, 10), "zarr_format": 2, "order": "F"},
    ],
)
def test_a_lone_array_is_x_in_every_layout(path, rows, small_tables, options):
    zarr.create_array(path, data=CUBE.astype(">f4"), **options)
    assert_same_batch(rows(dz.read_zarr(path)), {"x": CUBE})


def test_groups_are_searched_and_keys_pick_from_them(path):
    group = zarr.open_group(path, mode="w")
    group.create_array("train/x", data=CUBE)
    group.create_array("test/x", data=CUBE[:5])
    with pytest.raises(dz.SourceError, match=r'"test/x" has 5, "train/x" has 50.*keys='):
        dz.read_zarr(path).head()
    assert_same_batch(dz.read_zarr(path, keys="test/x").head(9), {"test/x": CUBE[:5]})
    assert_same_batch(dz.read_zarr(path / "test").head(9), {"x": CUBE[:5]})


def test_absent_chunks_are_pointed_out_and_damaged_ones_refused(path, rows):
    zarr.create_array(path, data=CUBE, chunks=(25, 6, 10))
    chunk = path / "c/1/0/0"
    for data, message in ((chunk.read_bytes()[:-9], "cannot be read"), (b"", "empty chunk")):
        chunk.write_bytes(data)
        with pytest.raises(dz.SourceError, match=f"a.zarr.*{message}"):
            rows(dz.read_zarr(path))
    chunk.unlink()
    with pytest.warns(dz.DzWarning, match="1 of the 2 chunk files"):
        assert_same_batch(rows(dz.read_zarr(path)), {"x": zarr.open_array(path)[:]})


def test_a_changed_chunk_is_noticed(path, tmp_path):
    array = zarr.create_array(path, data=CUBE, chunks=(25, 6, 10))
    dz.read_zarr(path).write(tmp_path / "store")
    array[30] = 7
    with pytest.raises(dz.StoreError):
        dz.read_zarr(path).write(tmp_path / "store")


@pytest.mark.parametrize(
    "change",
    [
        {"filters": [{"id": "pickle"}]},
        {"compressor": {"id": "pickle"}},
        {"dtype": "|O", "fill_value": "", "filters": [{"id": "vlen-utf8"}, {"id": "pickle"}]},
    ],
)
def test_the_pickle_codec_is_never_run(path, tmp_path, change):
    zarr.create_array(path, shape=(1,), dtype="u1", zarr_format=2, compressors=None)
    (path / ".zarray").write_text(json.dumps({**json.loads((path / ".zarray").read_text()), **change}))
    (path / "0").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'marker'}\ntR.".encode())
    with pytest.raises(dz.SourceError, match=r"a\.zarr.*pickle"):
        dz.read_zarr(path).head()
    assert not (tmp_path / "marker").exists()


def test_what_is_not_zarr_is_named(path):
    path.mkdir()
    with pytest.raises(dz.SourceError, match=r"no Zarr array or group at .*a\.zarr"):
        dz.read_zarr(path).head()
    (path / "zarr.json").write_text("{")
    with pytest.raises(dz.SourceError, match=r"a\.zarr"):
        dz.read_zarr(path).head()


@pytest.fixture
def store(path):
    data = {"x": CUBE, "when": np.arange(50).astype("M8[s]"), "kind": np.array([*"abcde"] * 10)}
    return dz.from_numpy(data).split({"train": 0.7, "val": 0.3}).one_hot("kind").write(path, compact=True)


def test_a_split_of_a_dz_store_reads_as_dz_opens_it(store, path, rows):
    wanted = everything(store["val"])
    assert_same_batch(rows(dz.read_zarr(path / "val")), wanted)
    assert_same_batch(dz.read_zarr(path / "val/when").head(50), {"x": wanted["when"]})
    assert_same_batch(dz.read_zarr(path, keys=["val/kind"]).head(50), {"val/kind": wanted["kind"]})
    with pytest.raises(dz.SourceError, match='"train", "val"'):
        dz.read_zarr(path).head()


def test_a_lost_shard_of_a_dz_store_is_an_error(store, path, rows):
    shutil.rmtree(path / "val/x/c")
    with pytest.raises(dz.CorruptStoreError):
        rows(dz.read_zarr(path / "val"))


def test_a_store_is_not_overwritten_from_itself(store, path):
    with pytest.raises(dz.StoreError, match="source"):
        dz.read_zarr(path / "val").write(path, mode="overwrite")
    dz.open(path).verify()
