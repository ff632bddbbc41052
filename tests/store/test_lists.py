"""List, bytes and sparse columns go through a build, and zarr-python alone reads them back."""

import numpy as np
import pytest
import zarr

import dz
from dz.core.table import concat_values
from dz.errors import CorruptStoreError
from dz.storage import Location
from dz.store import layout, shard
from dz.store.array import StoredArray
from dz.store.manifest import read_manifest

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(layout, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(layout, "BLOCK_BYTES", 512)
    monkeypatch.setattr(layout, "_LEAST_RESERVED_BYTES", 40_000)


def columns(ids):
    return {
        "id": np.array(ids),
        "tokens": dz.Ragged.from_rows([np.arange(i % 37, dtype="i4") + i for i in ids]),
        "words": dz.Ragged.from_rows([[f"ü{i}"] * (i % 3) for i in ids]),
        "points": dz.Ragged.from_rows([np.full((i % 4, 2), i / 7) for i in ids]),
        "file": np.array([b"\xff" + bytes(i % 50) for i in ids], object),
    }


def zarr_rows(path, split, name):
    group = zarr.open_group(path, mode="r")[split]
    if f"{name}.spans" not in group:
        return group[name][:].tolist()
    items = group[name][:]
    assert len(items) == group[f"{name}.spans"][-1].sum()
    return [items[start : start + length].tolist() for start, length in group[f"{name}.spans"][:]]


def check_rows(path, ids):
    store = dz.open(path)
    store.verify()
    found = []
    for split in store:
        found += (own := zarr_rows(path, split, "id"))
        for name, expected in columns(own).items():
            assert zarr_rows(path, split, name) == expected.tolist()
    assert sorted(found) == list(ids)


@pytest.mark.parametrize("compact", [False, True])
def test_rows_survive_splits_functions_a_shuffle_and_appends(tmp_path, compact):
    def write(ids, mode):
        rows = dz.from_numpy(columns(ids)).filter(lambda b: b["tokens"].lengths < 99).map(lambda b: b)
        rows = rows.split({"train": 0.7, "val": 0.3}).flat_map(lambda b: b).augment(lambda row, *_: row, 1)
        rows.shuffle().write(tmp_path / "s", mode=mode, compact=compact)

    write(range(700), "create")
    check_rows(tmp_path / "s", range(700))
    write(range(700, 705), "append")
    write(range(705, 1000), "append")
    check_rows(tmp_path / "s", range(1000))
    manifest = read_manifest(Location.of(tmp_path / "s"))
    assert manifest.format == 2 and manifest.layout.shards(manifest.splits[0].rows) > 2


def test_chunks_decode_to_the_rows(build):
    store = build(dz.from_numpy(columns(range(300))))
    manifest = read_manifest(location := Location.of(store.path))
    for number, (name, expected) in enumerate(columns(range(300)).items()):
        array = StoredArray(location, manifest.layout, manifest.splits[0], number)
        decoded = concat_values([shard.decode(chunk, array.spec) for chunk in array.fetch(0, array.chunks)])
        assert array.spec.slot == name and decoded[:300].tolist() == expected.tolist()


@pytest.mark.parametrize("compact", [False, True])
def test_sparse_rows_are_two_lists(build, compact):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.random_array((200, 10**6), density=4e-6, rng=0, dtype="f4").tocsr()
    rows = dz.from_numpy({"x": matrix, "id": np.arange(200)}).map(lambda b: {**b, "x": b["x"] * 2}).shuffle()
    store = build(rows, compact=compact)
    store.verify()
    assert str(store.fields["x"]) == "sparse float32 (1000000,)" and isinstance(rows.head()["x"], sparse.csr_array)
    expected = (matrix * 2)[zarr_rows(store.path, "train", "id")].tolil()
    assert zarr_rows(store.path, "train", "x.indices") == expected.rows.tolist()
    assert zarr_rows(store.path, "train", "x.values") == expected.data.tolist()


def test_head_and_plan_show_lists():
    rows = dz.from_numpy(columns(range(50)))
    assert rows.head(4)["words"].tolist() == [[], ["ü1"], ["ü2", "ü2"], []]
    assert "int32 (None,)" in repr(rows.plan()) and rows.plan().output_bytes > 4 * 700


def test_only_empty_lists_are_stored(build):
    store = build(dz.from_numpy({"x": dz.Ragged(np.zeros(0, "i2"), [0, 0, 0])}))
    store.verify()
    assert zarr_rows(store.path, "train", "x") == [[], []]


def test_verify_notices_a_changed_byte_anywhere_in_a_shard(build, tmp_path):
    store = build(dz.from_numpy({"x": columns(range(100))["tokens"]}))
    (file,) = (tmp_path / store.path / "train/x/c").iterdir()
    sound = file.read_bytes()
    for position in range(0, len(sound), len(sound) // 40):
        file.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
        with pytest.raises(CorruptStoreError):
            dz.open(store.path).verify()


def test_an_append_that_outgrows_the_reserved_range_is_refused_and_harms_nothing(tmp_path):
    dz.from_numpy({"x": dz.Ragged([1, 2, 3], [0, 1, 3])}).write(tmp_path / "s")
    with pytest.raises(dz.StoreError, match="too long"):
        dz.from_numpy({"x": dz.Ragged(np.arange(10**6), [0, 10**6])}).write(tmp_path / "s", mode="append")
    assert zarr_rows(tmp_path / "s", "train", "x") == [[1], [2, 3]]


def test_a_row_beyond_the_limit_is_named(build, monkeypatch):
    monkeypatch.setattr("dz.execute.measure.MAX_ROW_BYTES", 100)
    with pytest.raises(dz.StepError, match=r'"x" holds 164 B in one row.*row 1 '):
        build(dz.from_numpy({"x": dz.Ragged(np.arange(22), [0, 1, 21, 22])}).shuffle())


def test_a_row_of_a_million_items_among_short_ones_loads_in_little_memory(build, monkeypatch):
    monkeypatch.undo()
    lengths = np.where(np.arange(5000) == 2500, 10**6, np.arange(5000) % 4)
    lists = dz.Ragged(np.arange(lengths.sum(), dtype="i4"), np.r_[0, lengths.cumsum()])
    store = build(dz.from_numpy({"x": lists}).shuffle(), memory="32MB")
    items = [batch["x"].values for batch in store["train"].loader(64, shuffle=True, memory="32MB")]
    np.testing.assert_array_equal(np.sort(np.concatenate(items)), lists.values)
