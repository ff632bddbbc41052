"""Lists, bytes and sparse rows, from chunks to batches."""

import tracemalloc

import numpy as np
import pytest

import dz
from dz.core.arrays import objects
from dz.core.ragged import Ragged
from dz.store import layout
from tests.loader.stores import ids, least_memory

COUNT = 900
ROWS = {
    "tokens": lambda n: list(range(n, n + n % 23)),
    "points": lambda n: [[n, k] for k in range(n % 3)],
    "words": lambda n: [f"w{n}"] * (n % 4),
    "file": lambda n: b"\xff" * (n == 0) + b"a" * (n % 7),
}


def pipeline():
    columns = {name: Ragged.from_rows(map(ROWS[name], range(COUNT))) for name in ("tokens", "points", "words")}
    numbers = np.arange(COUNT)
    others = {"file": objects(map(ROWS["file"], range(COUNT))), "id": numbers, "y": (numbers % 50 == 0).astype("i1")}
    return dz.from_numpy(columns | others)


def checked_ids(batches):
    batches = list(batches)
    for batch in batches:
        assert list(batch) == ["tokens", "points", "words", "file", "id", "y"]
        for name, row in ROWS.items():
            assert batch[name].tolist() == [row(number) for number in batch["id"].tolist()]
    return ids(batches)


@pytest.fixture(params=["store", "source"])
def dataset(request, small, build):
    return build(pipeline())["train"] if request.param == "store" else pipeline().dataset()


def test_lists_and_bytes_keep_their_rows_in_any_order_and_memory(dataset, tmp_path):
    assert checked_ids(dataset.loader(64)) == list(range(COUNT))
    order = checked_ids(dataset.loader(64, shuffle=True))
    assert sorted(order) == list(range(COUNT)) != order
    for options in [{"memory": least_memory(dataset, 64, shuffle=True)}, *[{"cache": tmp_path / "cache"}] * 2]:
        assert checked_ids(dataset.loader(64, shuffle=True, **options)) == order
    assert len(checked_ids(dataset.loader(64, shuffle=True, balance="y"))) == COUNT
    assert sorted(checked_ids(dataset.subset(range(0, COUNT, 7)).loader(9, shuffle=True))) == list(range(0, COUNT, 7))


def test_lists_are_read_by_number_into_arrays_that_the_caller_owns(dataset):
    for index in ([5, 700, 5, 23], slice(10, 400), [0]):
        dataset[index]["tokens"].values[:] = -1
        assert checked_ids([dataset[index]]) == np.arange(COUNT)[index].tolist()
    assert dataset[30]["tokens"].tolist() == ROWS["tokens"](30)
    assert dataset[:0]["points"].shape == (0, None, 2)


def test_a_padded_last_batch_ends_in_empty_lists(dataset):
    *_, last = dataset.loader(64, last_batch="pad", transform=lambda batch, rng: batch)
    assert last["tokens"].tolist() == [*map(ROWS["tokens"], range(896, COUNT)), *[[]] * 60]


@pytest.mark.parametrize("stored", [True, False])
def test_sparse_rows_come_as_csr(small, build, tmp_path, stored):
    scipy = pytest.importorskip("scipy.sparse")
    rng = np.random.default_rng(0)
    dense = rng.random((500, 300), "f4") * (rng.random((500, 300)) < 0.01)
    source = dz.from_numpy({"x": scipy.csr_array(dense), "id": np.arange(500)})
    dataset = build(source)["train"] if stored else source.dataset()
    for _ in range(2):
        for batch in dataset.loader(64, shuffle=True, last_batch="pad", cache=tmp_path / "cache"):
            assert isinstance(batch["x"], scipy.csr_array)
            np.testing.assert_array_equal(batch["x"].toarray(), dense[batch["id"]] * batch["mask"][:, None])
    np.testing.assert_array_equal(dataset[[9, 2]]["x"].toarray(), dense[[9, 2]], strict=True)


def test_long_lists_that_begin_late_are_loaded_within_memory(build, monkeypatch):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(layout, "VARYING_BYTES", 2_000_000)
    rows = Ragged.from_rows([np.full(0 if row < 2000 else 2500, row, "i4") for row in range(4000)])
    dataset = build(dz.from_numpy({"id": np.arange(4000), "tokens": rows}))["train"]
    tracemalloc.start()
    try:
        for batch in dataset.loader(16, shuffle=True, memory="8MB"):
            assert (batch["tokens"].values == np.repeat(batch["id"], (batch["id"] >= 2000) * 2500)).all()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8e6
